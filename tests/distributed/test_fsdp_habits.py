"""What tasks and callbacks commonly do with parameters comes out under `parallel=fsdp` as on one process."""

import functools
from collections import Counter, defaultdict, deque

import pytest
import torch
from torch import nn

import xltrain as xt
from tests.distributed.models import UNEQUAL, Block, Changing, Deep, Toggling, fit, own, place, whole
from tests.ranks import on_ranks
from tests.support import SGD, At, engine, features

OPTIMIZERS = ("SGD", "Adam", "AdamW", "Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop")


def train(task, **settings):
    """Three steps, of which rank 1 has no batch for the last."""
    settings = {"val": None, "optimizer": SGD, "max_epochs": 1, "parallel": parallel(), **settings}
    return fit(task, UNEQUAL[:5], accumulate_grad_batches=2 // place()[1], **settings)[0]


def parallel(**options):
    return xt.Fsdp(**options) if place()[1] > 1 else "replicate"


def each_step(action):
    return [At((1, 2, 3), action)]


class Taught(Deep):
    def __init__(self):
        super().__init__(depth=1)
        self.teacher = Deep(seed=1, depth=1).requires_grad_(False)

    def step(self, batch):
        return super().step(batch) + (self(batch) - self.teacher(batch)).square().mean()


def momentum_teacher():
    def follow(run):
        for student, teacher in zip(run.task.parameters(), run.task.teacher.parameters(), strict=False):
            teacher.data = teacher.data * 0.5 + student.data * 0.5

    return train(Taught(), callbacks=each_step(follow))


def swapping_and_back():
    outputs = []

    def swap(run):
        kept = [param.data for param in run.task.parameters()]
        for param in run.task.parameters():
            param.data = torch.arange(param.numel()).view(param.shape) / 50
        outputs.append(run.task(UNEQUAL[0]).detach())
        for param, values in zip(run.task.parameters(), kept, strict=True):
            param.data = values

    return train(Deep(depth=1), callbacks=each_step(swap)), outputs


class Gradients(xt.Callback):
    def __init__(self):
        self.seen = []

    def on_before_update(self, run):
        grad = run.task.first.weight.grad
        grad.data = grad.data * 0.5
        self.seen.append([grad.norm().item(), float(grad.sum()), grad.abs().max().item()])
        run.log("norm", grad.norm())
        run.log("mean", xt.Mean(grad.sum(), 2))

    def on_end(self, run, error):
        self.seen.append([run.metrics["norm"], run.metrics["mean"]])


def reading_gradients():
    callback = Gradients()
    return train(Deep(depth=1), callbacks=[callback]), callback.seen


def early_references():
    task = Deep(depth=1)
    decayed, frozen, bias = (
        task.last.weight,
        list(task.first.requires_grad_(False).parameters()),
        task.blocks[0].up.bias,
    )
    task.step = lambda batch: Deep.step(task, batch) + decayed.square().sum()

    def change(run):
        for param in frozen:
            param.requires_grad = True
        bias.data.mul_(0.5)
        bias.data = bias.data + 1

    weights, norm = train(task, callbacks=each_step(change)), bias.norm().item()
    xt.Fsdp.gather(task)
    assert task.last.weight is decayed and type(decayed) is nn.Parameter
    return weights, norm, whole(task)


def new_head():
    task = Deep(depth=1)
    train(task)
    task.last.weight = nn.Parameter(torch.ones(1, 5))
    xt.Fsdp.gather(task)
    return train(task)


class Recurrent(Deep):
    def __init__(self):
        super().__init__(depth=0)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.gru, self.blocks = nn.GRU(5, 5), nn.ModuleList([nn.LSTM(5, 5)])

    def forward(self, ids):
        return self.last(self.blocks[0](self.gru(self.first(features(ids)[0]))[0])[0])


class History(xt.Callback):
    """Its state is empty at the start. One part of it is sharded, and another of the same shape is not."""

    def __init__(self):
        self.state = {"sums": defaultdict(float), "recent": deque(maxlen=2), "whole": {}}

    def on_update(self, run):
        weight = run.task.last.weight.detach()
        self.state["sums"][run.step % 2] += weight
        self.state["recent"].append(weight.clone())
        self.state["whole"]["sum"] = self.state["whole"].get("sum", 0) + whole(run.task)["last.weight"]

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def resumed_history(folder):
    train(Deep(depth=1), callbacks=[History()], run_dir=folder, max_steps=1)
    history = History()
    train(Deep(depth=1), callbacks=[history], run_dir=folder, resume="auto")
    state = history.state
    return [each.norm().item() for each in (*state["sums"].values(), sum(state["recent"]), state["whole"]["sum"])]


class Signs(torch.optim.Optimizer):
    elementwise = True

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.sub_(param.grad.tanh(), alpha=self.param_groups[0]["lr"])


def named_blocks():
    task = Deep(depth=2)
    train(task, parallel=parallel(blocks="blocks.*.up"))
    return engine(parallel=parallel(blocks="blocks.*.up")).evaluate(task, own(UNEQUAL))


def habits(folder):
    found = {each.__name__: each() for each in (momentum_teacher, swapping_and_back, reading_gradients)}
    found |= {each.__name__: each() for each in (early_references, new_head, named_blocks)}
    for recompute in (False, True):
        for task in (Recurrent(), Toggling(depth=2), Changing("list")):
            found[type(task).__name__, recompute] = train(task, recompute=recompute and place()[1] > 1)
    for kind in (*(getattr(torch.optim, name) for name in OPTIMIZERS), Signs):
        found[kind.__name__] = train(Deep(depth=0), optimizer=functools.partial(kind, lr=0.01))
    return found | {"history": resumed_history(folder)}


@pytest.mark.slow
def test_two_sharded_processes_equal_one(tmp_path):
    expected = habits(tmp_path / "whole")
    for found in on_ranks(2, habits, tmp_path / "split"):
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("blocks", "names"),
    [
        (Block, ["blocks.0", "blocks.1"]),
        ("Block", ["blocks.0", "blocks.1"]),
        ("blocks.*", ["blocks.0", "blocks.1"]),
        (["*.up", "last"], ["blocks.0.up", "blocks.1.up", "last"]),
    ],
)
def test_blocks_are_named_by_class_or_pattern(blocks, names):
    task, calls = Deep(depth=2), []

    def counted(name, forward, x):
        calls.append(name)
        return forward(x)

    for name, module in task.named_modules():
        if isinstance(module, (Block, nn.Linear)):
            module.forward = functools.partial(counted, name, module.forward)
    fit(task, val=None, max_steps=1, parallel=xt.Fsdp(blocks=blocks), recompute=True)
    recomputed = [name for name, count in Counter(calls).items() if count == 2]
    assert [name for name in recomputed if name.rpartition(".")[0] not in recomputed] == names
