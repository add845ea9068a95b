"""`mode=export` and `checkpoint=average` give a plain mean's values, and never hold a sharded model in memory."""

import os
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import xltrain as xt
from tests.ranks import on_ranks
from tests.support import summary
from xltrain._utils.shards import ShardedTensor
from xltrain.app import main
from xltrain.checkpoint.formats import read_checkpoint

pytestmark = pytest.mark.slow


class Wide(xt.Task):
    def __init__(self, bf16=False):
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(1024, 512) for _ in range(4)))
        self.net[1].weight = self.net[0].weight
        self.net[2].weight = nn.Parameter(load_file("pretrained")["weight"])
        self.scale = nn.Parameter(torch.ones(()))
        self.register_buffer("count", torch.tensor([3]))
        if bf16:
            self.bfloat16()

    def step(self, batch):
        return sum(layer(batch).square().mean() for layer in self.net) * self.scale

    def eval_step(self, batch):
        self.run.log("sum", self.net[3](torch.ones(1024)).sum())
        return self.step(batch)


class Exports(Wide):
    def load_state_dict(self, state_dict, **options):
        self.loaded = set(state_dict)
        return super().load_state_dict(state_dict, **options)

    def export(self, folder):
        assert self.loaded == set(self.state_dict())
        assert all(layer.weight.untyped_storage().filename for layer in self.net)
        save_file({name: each.clone() for name, each in self.state_dict().items()}, folder / "model.safetensors")


def points():
    return torch.randn(4, 1024, generator=torch.Generator().manual_seed(0))


def train(folder, options):
    os.chdir(folder)
    data = " ".join(f"+dataset.{split}._target_={__name__}.points" for split in ("train", "val", "test"))
    line = f"{options} {data} loader.batch_size=2 accel=cpu optim=sgd optim.lr=0.01 engine.max_epochs=2"
    assert main(f"{line} callbacks.checkpoint.keep_best=2 checkpoint=average hydra.run.dir=run".split()) == 0


def export(folder, checkpoint):
    """The most matrices that were read and in memory at once."""
    os.chdir(folder)
    read_full, alive, counts = ShardedTensor.read_full, weakref.WeakSet(), []

    def counting(self):
        tensor = read_full(self)
        if tensor.dim() == 2:
            alive.add(tensor.untyped_storage())
        counts.append(len(alive))
        return tensor

    ShardedTensor.read_full = counting
    assert main(f"mode=export resume=run checkpoint={checkpoint}".split()) == 0
    return max(counts)


@pytest.mark.parametrize(
    ("parallel", "world", "task", "bf16"),
    [("replicate", 1, "Wide", False), ("fsdp", 2, "Exports", False), ("fsdp", 1, "Exports", True)],
)
def test_the_best_and_the_average_are_exact(parallel, world, task, bf16, tmp_path):
    save_file({"weight": torch.randn(512, 1024) / 32}, tmp_path / "pretrained")
    on_ranks(world, train, tmp_path, f"+model._target_={__name__}.{task} +model.bf16={bf16} parallel={parallel}")
    first, second = (read_checkpoint(path)["model"] for path in sorted(tmp_path.glob("run/checkpoints/top-*")))
    best = dict(read_checkpoint(tmp_path / "run/checkpoints/best.pt")["model"])
    mean = {name: ((first[name].double() + second[name]) / 2).to(best[name].dtype) for name in best}
    tested = summary(tmp_path / "run")["metrics"]["test/sum"]
    assert tested == pytest.approx((mean["net.3.weight"].sum() + mean["net.3.bias"].sum()).item(), abs=1e-4)
    for checkpoint, expected in (("best", best), ("average", mean)):
        (most,) = on_ranks(1, export, tmp_path, checkpoint)
        assert most == 1 or parallel == "replicate"
        torch.testing.assert_close(load_file(tmp_path / "run/export/model.safetensors"), expected, rtol=0, atol=0)
