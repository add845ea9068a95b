"""Tasks with blocks, and what the tests of `parallel=fsdp` share."""

import dataclasses
import functools
import os
import types

import torch
from torch import nn

import xltrain as xt
from tests.support import Claims, engine, features, quietly

ADAMW = functools.partial(torch.optim.AdamW, lr=0.02, weight_decay=0.1, eps=1e-3)
SIZES = (3, 5, 2, 8, 4, 1, 6)
UNEQUAL = [torch.arange(sum(SIZES[:at]), sum(SIZES[: at + 1])) for at in range(len(SIZES))]


class Block(nn.Module):
    def __init__(self, width, dropout=0.0, norm=False):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.BatchNorm1d(width) if norm else nn.Identity()

    def forward(self, x):
        return x + self.down(self.dropout(self.up(self.norm(x)).tanh()))


class Deep(xt.Task):
    """A regression on batches of ids. By default, no weight divides among 2 or 3 processes in all its dimensions."""

    def __init__(self, width=5, seed=7, depth=3, **options):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.first = nn.Linear(3, width)
            self.blocks = nn.ModuleList(Block(width, **options) for _ in range(depth))
            self.last = nn.Linear(width, 1)

    def forward(self, ids):
        x = self.first(features(ids)[0])
        for block in self.chosen(ids):
            x = block(x)
        return self.last(x)

    def chosen(self, ids):
        return self.blocks

    def step(self, batch):
        return (self(batch) - features(batch)[1]).square().mean()


class Tied(Deep):
    """One weight is in two blocks, one block runs twice, one never, and the first layer is frozen."""

    def __init__(self, width=5):
        super().__init__(width)
        self.blocks[1].up.weight = self.blocks[0].up.weight
        self.first.requires_grad_(False)

    def chosen(self, ids):
        return [self.blocks[0], self.blocks[1], self.blocks[0]]


class Routed(Deep):
    """Each batch takes a way of its own, and some are passed over."""

    def chosen(self, ids):
        return [self.blocks[int(each) % 3] for each in ids[:2].flip(0)]

    def step(self, batch):
        if len(batch) == 2:
            return xt.Out(None, weight=0)
        if len(batch) == 1:
            return xt.Out(super().step(batch) * float("nan"), weight=0) if self.training else xt.Out(None, weight=0)
        return super().step(batch)


class Phased(Deep):
    def optimizers(self, make):
        rest = [*self.first.parameters(), *self.blocks[1:].parameters(), *self.last.parameters()]
        return [xt.Phase("a", make(self.blocks[0]), self.step), xt.Phase("b", make(rest), self.step, every=2)]


class Toggling(Deep):
    """One block runs trained and then frozen, and another the other way round."""

    def step(self, batch):
        loss = 0
        for frozen in self.blocks[:2]:
            frozen.requires_grad_(False)
            loss = loss + super().step(batch)
            frozen.requires_grad_(True)
        return loss


@dataclasses.dataclass(slots=True)
class Slotted:
    x: torch.Tensor


class ChangingBlock(Block):
    calls = 0

    def forward(self, x):
        if isinstance(x, torch.Tensor):
            self.calls += 1
            x += self.calls
            return super().forward(x)
        if isinstance(x, dict):
            x["x"] = super().forward(x.pop("x"))
        elif isinstance(x, list):
            x.append(super().forward(x[-1].mul_(2)))
        else:
            x.x = super().forward(x.x)
        return x


class Changing(Deep):
    """Its blocks change their arguments, which come to them in the `way` that is named."""

    def __init__(self, way, width=5, depth=2):
        super().__init__(width, depth=depth)
        self.way = way
        for block in self.blocks:
            block.__class__ = ChangingBlock

    def chosen(self, ids):
        ways = {
            "place": lambda block, x: block(x),
            "keyword": lambda block, x: block(x=x),
            "dict": lambda block, x: block({"x": x})["x"],
            "list": lambda block, x: block([x])[-1],
            "object": lambda block, x: block(types.SimpleNamespace(x=x)).x,
            "slots": lambda block, x: block(Slotted(x)).x,
        }
        return [functools.partial(ways[self.way], block) for block in self.blocks]


def place():
    """The rank and the number of processes, also before they have joined."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def whole(task):
    """The task's weights, however they are sharded. All processes must call this."""
    values = {name: getattr(each, "full_tensor", each.detach)() for name, each in task.state_dict().items()}
    return {name: value.cpu().clone() for name, value in values.items()}


def own(batches):
    """This rank's shard of the batches. Some ranks get fewer than the others."""
    rank, world = place()
    return xt.Data(Claims(batches[rank::world], len(batches[rank::world])), shard="self")


def fit(task, train=UNEQUAL, val=UNEQUAL, resume=None, init=None, init_skip=(), gather=True, **settings):
    with quietly():
        run = engine(**{"optimizer": ADAMW, "max_epochs": 2, **settings})
        result = run.fit(task, own(train), val and own(val), resume=resume, init=init, init_skip=init_skip)
    return gather and whole(task), result
