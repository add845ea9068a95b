"""What only a GPU shows. Tests that take the `accel` fixture run on one as well."""

import pytest
import torch
from torch.utils.data import DataLoader

import xltrain as xt
from tests.engine.test_processes import UNEQUAL, train
from tests.ranks import on_ranks
from tests.support import SGD, At, Claims, Ids, Net, assert_same, batches, engine

pytestmark = pytest.mark.gpu


class OnDevice(Net):
    def step(self, batch):
        x = batch.float().unsqueeze(1).expand(-1, 3).sin()
        return xt.Out(self.net(x).float().square().mean(), batch.ge(0).sum(), {"mean": x.mean()})


@pytest.mark.parametrize("nonfinite", ["stop", "skip"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_host_never_waits_between_two_logs(precision, nonfinite):
    modes = [
        At(3, lambda run: torch.cuda.set_sync_debug_mode("error")),
        At(9, lambda run: torch.cuda.set_sync_debug_mode("default")),
    ]
    settings = {"precision": precision, "nonfinite": nonfinite, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    task = OnDevice()
    try:
        result = engine(accel="gpu", max_epochs=1, callbacks=modes, **settings).fit(
            task, DataLoader(Ids(160), 8, num_workers=1)
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.steps == 10 and task.run.optimizers[0].param_groups[0]["fused"]


@pytest.mark.parametrize("mode", [True, "reduce-overhead"])
def test_compiled_steps_equal_eager_ones(mode):
    data = batches(range(64), 8)
    (found, result), (expected, eager) = (
        train(OnDevice, data, data, accel="gpu", optimizer=SGD, max_epochs=2, compile=each) for each in (mode, False)
    )
    assert_same(found, expected, 1e-5)
    assert result.metrics == pytest.approx(eager.metrics, abs=1e-5)


def test_two_gpus_equal_one_cpu_that_accumulates():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    data = Claims(UNEQUAL, 11)
    expected, _ = train(Net, data, max_epochs=2, accumulate_grad_batches=2)
    for found, _ in on_ranks(2, train, Net, data, accel="gpu", max_epochs=2):
        assert_same(found, expected, 1e-5)
