"""`parallel=fsdp` over gloo, against one replicated process. Each start of the processes runs many cases."""

import copy
import functools
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import xltrain as xt
from tests.distributed.models import ADAMW, UNEQUAL, Deep, Phased, Routed, Tied, fit, own, place
from tests.ranks import Ranks, on_ranks, wait_for
from tests.support import SGD, At, assert_same, engine
from xltrain.callbacks import EMA

slow = pytest.mark.slow


class Spoiled(Deep):
    def step(self, batch):
        return super().step(batch) * (float("nan") if len(batch) == 8 and self.training else 1)


class Checkpointed(Deep):
    def chosen(self, ids):
        return [functools.partial(checkpoint, block, use_reentrant=False) for block in self.blocks]


def thaw(run):
    run.task.first.requires_grad_(True)


def cases():
    return {
        "clipped, with EMA": (Deep, {"gradient_clip_val": 0.3, "callbacks": [EMA(0.5)], "epoch": xt.Exhaust()}),
        "tied and thawed": (Tied, {"epoch": xt.Length(), "callbacks": [At(2, thaw)]}),
        "routed": (Routed, {"epoch": xt.Steps(3), "recompute": True}),
        "phases": (Phased, {"optimizer": functools.partial(SGD, momentum=0.9)}),
        "skipping": (Spoiled, {"nonfinite": "skip"}),
        "the task's own checkpointing": (Checkpointed, {}),
    }


def train_cases(parallel, accumulate, names):
    found = {}
    for name, (kind, settings) in cases().items():
        if name in names:
            if parallel == "replicate":
                settings.pop("recompute", None)
            weights, result = fit(kind(), parallel=parallel, accumulate_grad_batches=accumulate, **settings)
            found[name] = weights, result.metrics, result.steps, result.skipped_steps
    return found


@pytest.mark.parametrize(
    ("world", "shards", "accumulate", "names"),
    [
        (2, None, 1, ["clipped, with EMA", "tied and thawed", "routed"]),
        pytest.param(2, None, 2, list(cases()), marks=slow),
        pytest.param(3, None, 1, list(cases()), marks=slow),
        pytest.param(4, 2, 1, list(cases()), marks=slow),
        pytest.param(2, 1, 1, ["routed"], marks=slow),
    ],
)
def test_sharded_processes_equal_one_on_unequal_batches_with_an_idle_rank(world, shards, accumulate, names):
    expected = train_cases("replicate", world * accumulate, names)
    for found in on_ranks(world, train_cases, xt.Fsdp(shards), accumulate, names):
        for name in names:
            assert_same(found[name][0], expected[name][0], 1e-5)
            assert found[name][1] == pytest.approx(expected[name][1], abs=1e-5), name
            assert found[name][2:] == expected[name][2:], name


def life_of_a_task():
    task, run = Deep(seed=place()[0]), engine(parallel="fsdp", optimizer=ADAMW, max_steps=2)
    run.fit(task, own(UNEQUAL))
    run.fit(task, own(UNEQUAL))
    rows = task.blocks[0].up.weight.to_local().shape[0]
    metrics, outputs = run.evaluate(task, own(UNEQUAL)), list(run.predict(task, own(UNEQUAL)))
    called = task(UNEQUAL[0])
    with pytest.raises(xt.ConfigError, match=r"Fsdp\.gather"):
        engine().evaluate(task, own(UNEQUAL))
    xt.Fsdp.gather(task)
    return task.state_dict(), rows, metrics, outputs, called


@slow
def test_a_sharded_task_starts_from_rank_zeros_weights_and_serves_later_runs():
    task, run = Deep(seed=0), engine(optimizer=ADAMW, max_steps=2, accumulate_grad_batches=2)
    run.fit(task, UNEQUAL)
    run.fit(task, UNEQUAL)
    for rank, (weights, rows, metrics, outputs, called) in enumerate(on_ranks(2, life_of_a_task)):
        assert_same(weights, task, 1e-5)
        assert rows == 5 and metrics == pytest.approx(run.evaluate(task, UNEQUAL), abs=1e-5)
        torch.testing.assert_close(outputs, list(run.predict(task, UNEQUAL[rank::2])))
        torch.testing.assert_close(called, task(UNEQUAL[0]))


def changed(change):
    task = Deep()
    change(task)
    return task


def with_step(step):
    return type("Odd", (Deep,), {"step": step})()


def penalty(task, batch):
    x = torch.ones(2, 5, requires_grad=True)
    return torch.autograd.grad(task.blocks[0](x).sum(), x, create_graph=True)[0].square().mean()


def clamping(task, batch):
    task.last.weight.data.clamp_(-0.01, 0.01)
    return Deep.step(task, batch)


def early_optimizer():
    task = Deep()
    optimizer = SGD(task.parameters())
    task.optimizers = lambda make: optimizer
    return task


def reentrant(task, ids):
    return [functools.partial(checkpoint, block, use_reentrant=True) for block in task.blocks]


def clamping_in_training(task, batch):
    return clamping(task, batch) if task.training else Deep.step(task, batch)


def validated_first():
    task = with_step(clamping_in_training)
    engine(parallel="fsdp").evaluate(task, own(UNEQUAL))
    return task


def after_a_run(change=lambda task: None):
    task = Deep(depth=1)
    fit(task, val=None, parallel="fsdp", max_steps=1)
    change(task)
    return task


def before_the_step(action):
    def step(task, ids):
        action(task)
        return Deep.step(task, ids)

    return with_step(step)


def around_all_blocks(task, ids):
    return [functools.partial(checkpoint, nn.Sequential(*task.blocks), use_reentrant=False)]


def frozen_on_rank_one(task):
    task.blocks[0].requires_grad_(place()[0] == 0)


def call_the_next_block(task):
    task.blocks[0].up.register_forward_pre_hook(lambda module, args: task.blocks[1](*args))


def in_a_function(task):
    class Square(torch.autograd.Function):
        forward = staticmethod(lambda ctx, weight: weight.square().sum())

    held = task.last.weight
    task.step = lambda ids: Deep.step(task, ids) + Square.apply(held)


def new_weight(task):
    task.last.weight = nn.Parameter(torch.zeros(1, 5))


def new_group(run):
    run.optimizers[0].add_param_group({"params": [nn.Parameter(torch.zeros(2))]})


def first_step(action):
    return {"callbacks": [At(1, lambda run: action(run.task))]}


def traps():
    """Each is built in its turn, as a failed run spoils the tasks that are sharded at that time."""
    yield "one type", changed(lambda task: task.last.double()), {}
    yield "gradient hook", changed(lambda task: task.last.weight.register_hook(torch.neg)), {}
    yield "untie", changed(lambda task: setattr(task.blocks[0].up.weight, "data", task.blocks[1].up.weight.data)), {}
    yield "different models", Deep(width=5 + place()[0]), {}
    yield "sparse=False", changed(lambda task: setattr(task, "table", nn.Embedding(4, 2, sparse=True))), {}
    yield "parallel=fsdp needs", changed(lambda task: setattr(task, "last", nn.LazyLinear(1))), {}
    yield "Adafactor may need a whole weight", Deep(), {"optimizer": torch.optim.Adafactor}
    yield "LBFGS may need", Deep(), {"optimizer": torch.optim.LBFGS}
    yield "Rprop assigns", Deep(), {"optimizer": torch.optim.Rprop}
    yield "would not be trained", early_optimizer(), {}
    yield "would not be trained", Deep(), {"callbacks": [At(1, new_group)]}
    yield "blocks=Block", Deep(), {"parallel": xt.Fsdp(blocks="Blok")}
    yield "must divide", Deep(), {"parallel": xt.Fsdp(shards=3)}
    yield "Use precision=bf16", Deep(), {"precision": "fp16"}
    yield "Use compile=true", Deep(), {"compile": "reduce-overhead"}
    yield "Use channels_last=false", Deep(), {"channels_last": True}
    yield "outside that block", with_step(lambda task, ids: Deep.step(task, ids) + task.blocks[0].up.weight.norm()), {}
    yield "outside that block", with_step(lambda task, ids: task.blocks[0].up(torch.ones(1, 5)).sum()), {}
    yield "outside that block", before_the_step(lambda task: task.blocks[0].up.weight.sum().item()), {}
    yield "outside that block", before_the_step(lambda task: task.run.log("sum", task.blocks[0].up.weight.sum())), {}
    yield "gradient penalty", with_step(penalty), {}
    yield "changes the parameter last.weight", with_step(clamping), {}
    yield "changes the parameter last.weight", validated_first(), {}
    yield "changes the parameter blocks.0", before_the_step(lambda task: nn.init.zeros_(task.blocks[0].up.bias)), {}
    yield "assigns to the .data", before_the_step(lambda task: setattr(task.blocks[0].up.bias, "data", None)), {}
    yield "keeps its shape", Deep(), first_step(lambda task: setattr(task.last.bias, "data", torch.zeros(2)))
    yield "use_reentrant=False", type("Odd", (Deep,), {"chosen": reentrant})(), {}
    yield "more than one block at a time", type("Odd", (Deep,), {"chosen": around_all_blocks})(), {}
    yield "calls another block", changed(call_the_next_block), {}
    yield "frozen on some processes", changed(frozen_on_rank_one), {}
    yield "autograd.Function", changed(in_a_function), {}
    yield "last.weight has a gradient hook", Deep(), first_step(lambda task: task.last.weight.register_hook(torch.neg))
    yield "cannot be copied", Deep(), first_step(lambda task: copy.deepcopy(task.blocks))
    yield "combines a whole tensor", Deep(), first_step(lambda task: task.first.bias + torch.ones(5))
    yield "last.weight has been added, replaced", Deep(), first_step(new_weight)
    yield "last.weight has been added, replaced", after_a_run(new_weight), {}
    yield "last.weight has been added", after_a_run(lambda task: setattr(task, "last", nn.Linear(5, 1))), {}
    yield "other shards or blocks", after_a_run(), {"parallel": xt.Fsdp(shards=1)}
    yield "outside that block", (failed := before_the_step(lambda task: float(task.blocks[0].up.bias.sum()))), {}
    yield "a run that failed", failed, {}
    uneven = At(1, lambda run: run.task(UNEQUAL[0]), rank=1)
    yield "Rank 1 calls the task .* equally often", Deep(), {"callbacks": [uneven], "timeout": "1s"}


def refusals():
    for remedy, task, settings in traps():
        with pytest.raises((xt.ConfigError, xt.PeerError, xt.StallError)) as raised:
            fit(task, val=None, **{"parallel": "fsdp", **settings})
        said = [None, None]
        dist.all_gather_object(said, str(raised.value))
        assert any(re.search(remedy, text) for text in said), (remedy, said)
    from torch.distributed.fsdp import fully_shard

    with pytest.raises(xt.ConfigError, match="sharded its own weights"):
        fit(fully_shard(Deep()))
    return fit(with_step(penalty), val=None, parallel=xt.Fsdp(blocks=[]))[0]


@slow
def test_each_trap_is_refused_with_its_remedy():
    expected, _ = fit(with_step(penalty), val=None, accumulate_grad_batches=2)
    assert_same(on_ranks(2, refusals)[0], expected, 1e-5)


def fail_in_a_block():
    def fail(module, args, output):
        if place()[0] == 1:
            raise ZeroDivisionError

    fit(changed(lambda task: task.blocks[1].up.register_forward_hook(fail)), parallel="fsdp")


@slow
def test_a_failure_on_one_process_ends_the_others():
    assert [outcome.kind for outcome in Ranks(2, fail_in_a_block).outcomes()] == ["PeerError", "ZeroDivisionError"]


def stall_in_a_backward_pass(gate):
    def hold(grad):
        if place()[0]:
            wait_for(gate.exists)

    def holding(x):
        x.register_hook(hold)
        return x

    task = Deep()
    task.chosen = lambda ids: [task.blocks[0], holding, task.blocks[1]]
    fit(task, val=None, parallel="fsdp", timeout="2s")


@pytest.mark.slow
def test_a_process_that_is_stuck_between_two_collectives_ends_the_other(tmp_path):
    ranks = Ranks(2, stall_in_a_backward_pass, tmp_path / "gate")
    wait_for(lambda: ranks.processes[0].exitcode is not None, 40)
    (tmp_path / "gate").touch()
    assert ranks.outcomes()[0].kind == "StallError"
