"""A missing private name of FSDP2 is refused before the task changes, and the patch of DTensor is still needed."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import xltrain as xt
from tests.distributed.models import Deep, fit
from tests.ranks import on_ranks
from tests.support import assert_same


def without_private_names():
    for owner, name in ((FSDPModule, "_get_fsdp_state"), (FSDPParam, "reset_sharded_param")):
        task = Deep()
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(owner, name)
            with pytest.raises(xt.ConfigError, match=rf"parallel=fsdp relies on .*{owner.__name__}\.{name}, which"):
                fit(task, parallel="fsdp")
            assert_same(task, Deep())
            fit(task, val=None, max_steps=1)


def test_a_missing_name_costs_only_fsdp():
    on_ranks(2, without_private_names)


def sums_after_a_run():
    task = Deep(depth=0)
    weights, _ = fit(task, val=None, max_steps=1, parallel="fsdp")
    kept = task.first.weight.detach().clone()
    xt.Fsdp.gather(task)
    foreign = DTensor.from_local(torch.tensor([dist.get_rank() + 1.0]), init_device_mesh("cpu", (2,)), [Shard(0)])
    return kept.sum().item(), weights["first.weight"].sum().item(), foreign.sum().item()


def test_the_patch_serves_tensors_that_outlive_the_run_and_leaves_other_meshes_alone():
    for rank, (found, expected, foreign) in enumerate(on_ranks(2, sums_after_a_run)):
        assert found == pytest.approx(expected)
        assert foreign == rank + 1, "if torch now gives the whole sum, 3, its item() needs no patch"
