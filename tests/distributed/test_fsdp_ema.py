"""EMA under FSDP, where averaged parameters are sharded and each rank has averaged statistics of its own."""

import pytest
from torch import nn

import xltrain as xt
from tests.ranks import on_ranks
from tests.support import SGD, assert_same, batches, engine, features, weights
from xltrain.callbacks import EMA


class Normalized(xt.Task):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        for parameter in self.parameters():
            nn.init.constant_(parameter, 0.3)

    def step(self, ids):
        x, y = features(ids)
        return (self.net(x)[:, 0] - y[:, 0]).square().mean()


def train(folder, parallel, budgets):
    for steps in budgets:
        ema, data = EMA(0.6), batches(range(48), 4)
        options = {"max_steps": steps, "run_dir": folder, "parallel": parallel, "callbacks": [ema]}
        result = engine(optimizer=SGD, **options).fit(Normalized(), data, data, resume="auto")
    averages = ema.state_dict()["averages"]
    return result.metrics["val/loss"], {name: each for name, each in averages.items() if "running" in name}


def all_three(folder):
    runs = {"replicated": ("replicate", [5]), "sharded": ("fsdp", [5]), "resumed": ("fsdp", [3, 5])}
    return [train(folder / name, *arguments) for name, arguments in runs.items()]


@pytest.mark.slow
def test_batch_norm_is_averaged_as_without_sharding_also_across_a_resume(tmp_path):
    ranks = on_ranks(2, all_three, tmp_path)
    for replicated, sharded, resumed in ranks:
        assert sharded[0] == resumed[0] == pytest.approx(replicated[0], abs=1e-5)
        assert_same(sharded[1], replicated[1], 1e-5)
        assert_same(resumed[1], sharded[1])
    assert not ranks[0][2][1]["net.1.running_mean"].equal(ranks[1][2][1]["net.1.running_mean"])
    loaded = [weights(xt.load(tmp_path / name, "last", Normalized())) for name in ("resumed", "replicated")]
    assert_same(*loaded, 1e-5)
