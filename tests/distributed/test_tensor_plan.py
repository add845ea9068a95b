"""Which layers a tensor-parallel plan splits, and the plans that are refused before any process has started."""

import pytest
from torch import nn

import xltrain as xt
from tests.distributed.models import Deep
from tests.distributed.split_models import Language
from tests.support import engine
from xltrain.distributed.tensor_plan import plan_for

MLP = {"up": "colwise", "down": "rowwise"}


def test_a_modules_own_plan_is_the_default_and_a_given_one_takes_its_place():
    task = Deep(depth=2)
    task.blocks[1].tp_plan = MLP
    plan = plan_for(task, xt.Fsdp(tensor=2))
    assert plan.split_dims == {"blocks.1.up.weight": 0, "blocks.1.up.bias": 0, "blocks.1.down.weight": 1}
    assert plan.regions == ["blocks.1"]
    given = plan_for(task, xt.Fsdp(tensor=2, plan={"first": "rowwise_split_input"}))
    assert (given.split_dims, given.regions) == ({"first.weight": 1}, [])


def test_a_misspelt_tp_plan_is_refused_and_null_leaves_a_layer_whole():
    task = Deep(depth=2)
    task.tp_plan = {**MLP, "blocks.1.*": None, "gone": None}
    assert plan_for(task, xt.Fsdp(tensor=2)).styles == {"blocks.0.up": "colwise", "blocks.0.down": "rowwise"}
    task.tp_plan = {**MLP, "frist": "colwise_gather_output"}
    with pytest.raises(xt.ConfigError, match="Deep.tp_plan has 'frist'.*Try first"):
        plan_for(task, xt.Fsdp(tensor=2))


def tied(**options):
    task = nn.ModuleDict({"embedding": nn.Embedding(6, 4, **options), "head": nn.Linear(4, 6, bias=False)})
    task.head.weight = task.embedding.weight
    return task


def test_a_tied_layer_is_split_with_the_planned_one():
    plan = plan_for(tied(), xt.Fsdp(tensor=2, plan={"head": "colwise_gather_output"}))
    assert plan.styles == {"head": "colwise_gather_output", "embedding": "embedding_rowwise"}


@pytest.mark.parametrize(
    ("build", "plan", "message"),
    [
        (Deep, None, "no module of Deep has a tp_plan"),
        (Deep, {"blocks.0.upp": "colwise"}, r"Try blocks\.\*\.up"),
        (Deep, {"up": "columnwise"}, "the styles are colwise, "),
        (Deep, {"dropout": "colwise"}, "takes a plain nn.Linear, but that is a Dropout"),
        (Deep, {"up": "colwise"}, "make it colwise_gather_output"),
        (Deep, {"last": "colwise_gather_output"}, "1 features are too few"),
        (Deep, {**MLP, "last": "replicated_with_grad_allreduce", "blocks.*.up": "rowwise"}, "holds both it and a col"),
        (Deep, {**MLP, "last": "replicated_with_grad_allreduce"}, "is for a layer between"),
        (tied, {"head": "rowwise_split_input"}, "is tied to embedding"),
        (lambda: tied(max_norm=1), {"head": "colwise_gather_output"}, "takes a plain nn.Embedding"),
    ],
)
def test_a_plan_that_does_not_fit_is_refused_with_the_cause(build, plan, message):
    with pytest.raises(xt.ConfigError, match=message):
        plan_for(build(), xt.Fsdp(tensor=2, plan=plan))


@pytest.mark.slow
def test_a_size_that_does_not_divide_the_heads_is_refused():
    with pytest.raises(xt.ConfigError, match=r"attention heads, and .*k_proj has 2. Try parallel.tensor=2"):
        plan_for(Language(), xt.Fsdp(tensor=4))


def test_sizes_that_do_not_fit_the_devices_and_plans_of_other_types_are_refused():
    with pytest.raises(xt.ConfigError, match="parallel.tensor=2 must divide the number of devices"):
        engine(parallel=xt.Fsdp(tensor=2))
    with pytest.raises(xt.ConfigError, match="shards=8 times parallel.tensor=2 must divide.*Try parallel.shards=4"):
        xt.Fsdp(shards=8, tensor=2).shards_among(8)
    with pytest.raises(xt.ConfigError, match="must map names of modules to the names of styles"):
        xt.Fsdp(tensor=2, plan=["up"])
