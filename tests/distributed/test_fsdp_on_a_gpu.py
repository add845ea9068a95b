"""What one GPU can show of `parallel=fsdp`."""

import pytest
import torch.distributed as dist

import xltrain as xt
from tests.distributed.models import Deep, Routed, Tied, fit
from tests.ranks import on_ranks
from tests.support import assert_same
from xltrain.callbacks import EMA

pytestmark = pytest.mark.gpu


class SharedGpu(xt.accel.Gpu):
    """NCCL needs a GPU for each process, and gloo does not."""

    backend = gradient_backend = "gloo"

    def start(self, process):
        super().start(xt.accel.ProcessInfo())
        self.identity = None


def cases(folder, **settings):

    for kind in (Tied, Routed):
        for epochs in (1, 2):
            more = {"callbacks": [EMA(0.5)], "gradient_clip_val": 0.3, "nonfinite": "skip", "max_epochs": epochs}
            fit(kind(), resume="auto", run_dir=folder / kind.__name__, gather=False, **more, **settings)


def split(folder, world):
    accel = SharedGpu()
    if world == 1:
        accel = "gpu"
        dist.init_process_group("cpu:gloo,cuda:nccl")
    cases(folder, accel=accel, parallel="fsdp", recompute=True, accumulate_grad_batches=2 // world)


@pytest.mark.parametrize("world", [1, 2], ids=["nccl", "two-processes"])
def test_fsdp_on_a_gpu_equals_the_cpu(tmp_path, world):
    on_ranks(world, split, tmp_path / "gpu", world)
    cases(tmp_path / "cpu", accumulate_grad_batches=2)
    for kind in (Tied, Routed):
        found, expected = (fit(kind(), init=tmp_path / at / kind.__name__, max_steps=0)[0] for at in ("gpu", "cpu"))
        assert_same(found, expected, 1e-4)


def test_recomputing_on_a_gpu_draws_the_same_dropout():
    assert_same(*(fit(Deep(dropout=0.3), accel="gpu", recompute=each)[0] for each in (True, False)), 1e-6)
