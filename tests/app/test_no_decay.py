import sys

import pytest
import torch
from torch import nn

import xltrain as xt
from tests.support import Net, assert_same, batches, engine, plain_loop
from xltrain.engine.optim import NoDecay

DATA = batches(range(12), 4)


def decaying(params):
    return torch.optim.SGD(params, lr=0.1, weight_decay=0.5)


@pytest.mark.parametrize(
    ("patterns", "spared"),
    [
        (["auto"], {"net.0.bias", "net.1.weight", "net.1.bias", "net.4.bias"}),
        (["4", "net.*.bias"], {"net.0.bias", "net.1.bias", "net.4.weight", "net.4.bias"}),
    ],
)
def test_spared_parameters_train_as_in_a_plain_loop(patterns, spared):
    task, plain = Net(norm=True), Net(norm=True)
    engine(max_epochs=1, optimizer=NoDecay(decaying, patterns)).fit(task, DATA)
    groups = [{"params": [p], "weight_decay": 0.5 * (name not in spared)} for name, p in plain.named_parameters()]
    assert_same(task, plain_loop(DATA, lambda _: decaying(groups), task=plain), 1e-6)


def test_a_tasks_own_groups_keep_their_settings():
    class Grouped(Net):
        def optimizers(self, make):
            return make([{"params": self.net[0].parameters(), "lr": 0.5}, {"params": self.net[3].weight}])

    task = Grouped()
    task.net[2] = nn.LayerNorm(8)
    engine(max_steps=1, optimizer=NoDecay(decaying, ["auto"])).fit(task, DATA)
    groups = task.run.optimizers[0].param_groups
    assert [(group["lr"], group["weight_decay"]) for group in groups] == [(0.5, 0.5), (0.5, 0), (0.1, 0.5)]


def test_part_of_a_word_matches_nothing():
    with pytest.raises(xt.ConfigError, match="'bia', which matches no weight.*'bias'"):
        engine(max_steps=1, optimizer=NoDecay(decaying, ["bia"])).fit(Net(), DATA)


def test_it_outlasts_a_change_of_optimizer_and_yields_to_a_targets_own(toy_project):
    toy_project.write("conf/experiment/spare.yaml", "defaults: [toy]\noptim: {no_decay: auto}")
    answer = toy_project.run("experiment=spare optim=sgd optim.weight_decay=0.1 schedule=wsd hydra.run.dir=run")
    assert "parameters: 17 (17 trained, 0 frozen)" in answer.out
    groups = torch.load("run/checkpoints/last.pt")["optimizers"][0]["optimizer"]["param_groups"]
    assert [(len(group["params"]), group["weight_decay"]) for group in groups] == [(2, 0.1), (2, 0)]

    module = "import torch\ndef make(params, lr, weight_decay, no_decay):\n  print('got', no_decay)\n"
    toy_project.write("own_optimizer.py", module + "  return torch.optim.SGD(params, lr)")
    assert "got mine" in toy_project.run("experiment=toy optim._target_=own_optimizer.make optim.no_decay=mine").out
    del sys.modules["own_optimizer"]
