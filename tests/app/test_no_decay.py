import re
import sys

import pytest
import torch
from torch import nn

from tests.support import Net, assert_same, batches, plain_loop

DATA = batches(range(12), 4)


EXPERIMENT = """
defaults: [override /loader: prebatched, override /optim: sgd, override /accel: cpu]
model: {_target_: tests.support.Net}
dataset:
  train: {_target_: tests.app.test_no_decay.data}
loader: {shuffle: false}
optim: {lr: 0.1, momentum: 0, weight_decay: 0.5}
engine: {max_epochs: 1}
"""


@pytest.fixture
def project(toy_project):
    toy_project.write("conf/experiment/decay.yaml", EXPERIMENT)
    return toy_project


def data():
    return DATA


def saved_groups():
    return torch.load("run/checkpoints/last.pt")["optimizers"][0]["optimizer"]["param_groups"]


def decaying(params):
    return torch.optim.SGD(params, lr=0.1, weight_decay=0.5)


@pytest.mark.parametrize(
    ("patterns", "spared"),
    [
        ("auto", {"net.0.bias", "net.1.weight", "net.1.bias", "net.4.bias"}),
        ("['4',net.*.bias]", {"net.0.bias", "net.1.bias", "net.4.weight", "net.4.bias"}),
    ],
)
def test_spared_parameters_train_as_in_a_plain_loop(project, patterns, spared):
    project.run(f'experiment=decay +model.norm=true "optim.no_decay={patterns}" hydra.run.dir=run')
    plain = Net(norm=True)
    groups = [{"params": [p], "weight_decay": 0.5 * (name not in spared)} for name, p in plain.named_parameters()]
    assert_same(project.weights("run"), plain_loop(DATA, lambda _: decaying(groups), task=plain), 1e-6)


class Grouped(Net):
    def __init__(self):
        super().__init__()
        self.net[2] = nn.LayerNorm(8)

    def optimizers(self, make):
        return make([{"params": self.net[0].parameters(), "lr": 0.5}, {"params": self.net[3].weight}])


def test_a_tasks_own_groups_keep_their_settings(project):
    project.run("experiment=decay model._target_=tests.app.test_no_decay.Grouped optim.no_decay=auto hydra.run.dir=run")
    assert [(group["lr"], group["weight_decay"]) for group in saved_groups()] == [(0.5, 0.5), (0.5, 0), (0.1, 0.5)]


def test_part_of_a_word_matches_nothing(project):
    assert re.search("'bia', which matches no weight.*'bias'", project.refusal("experiment=decay optim.no_decay=bia"))


def test_it_outlasts_a_change_of_optimizer_and_yields_to_a_targets_own(toy_project):
    toy_project.write("conf/experiment/spare.yaml", "defaults: [toy]\noptim: {no_decay: auto}")
    answer = toy_project.run("experiment=spare optim=sgd optim.weight_decay=0.1 schedule=wsd hydra.run.dir=run")
    assert "parameters: 17 (17 trained, 0 frozen)" in answer.out
    assert [(len(group["params"]), group["weight_decay"]) for group in saved_groups()] == [(2, 0.1), (2, 0)]

    module = "import torch\ndef make(params, lr, weight_decay, no_decay):\n  print('got', no_decay)\n"
    toy_project.write("own_optimizer.py", module + "  return torch.optim.SGD(params, lr)")
    assert "got mine" in toy_project.run("experiment=toy optim._target_=own_optimizer.make optim.no_decay=mine").out
    del sys.modules["own_optimizer"]
