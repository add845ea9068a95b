"""The private attributes of modules and tensors that FSDP and activation checkpointing use."""

import pytest
import torch
from torch import nn

import xltrain as xt
from tests.distributed.models import Deep, fit
from tests.support import assert_same
from xltrain._compat import modules
from xltrain.distributed.model_init import parameters_on_disk


def gone(self):
    raise AttributeError


def test_each_attribute_means_what_it_is_taken_for():
    module = nn.BatchNorm1d(2)
    weight, tensor = module.weight, torch.zeros(2)
    assert modules.parameters_of(module)["weight"] is weight
    assert modules.buffers_of(module)["running_mean"] is module.running_mean
    assert modules.version_of(tensor) < modules.version_of(tensor.add_(1))
    assert not modules.may_share_storage(tensor)
    view = tensor[:1]
    assert modules.view_base_of(view) is tensor and modules.may_share_storage(tensor)
    assert not any(modules.gradient_hooks_of(weight)) and not modules.has_forward_pre_hooks(module)
    weight.register_hook(print), weight.register_post_accumulate_grad_hook(print)
    module.register_forward_pre_hook(print)
    assert all(modules.gradient_hooks_of(weight)) and modules.has_forward_pre_hooks(module)


def test_a_hugging_face_model_declares_its_blocks():
    transformers = pytest.importorskip("transformers")
    assert list(modules.declared_block_classes(transformers.GPT2Model)) == ["GPT2Block"]


def test_a_missing_attribute_costs_only_recompute(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "_post_accumulate_grad_hooks", property(gone))
    with pytest.raises(xt.ConfigError, match=r"recompute=true relies on torch\.Tensor\._post_accumulate_grad_hooks"):
        fit(Deep(), recompute=True)
    fit(Deep(), val=None, max_steps=1)


def test_without_a_count_of_a_storages_users_the_model_is_built_in_memory(monkeypatch):
    monkeypatch.delattr(torch._C, "_storage_Use_Count")
    with parameters_on_disk():
        task = Deep(512, depth=1)
    assert task.blocks[0].up.weight.untyped_storage().filename is None
    assert_same(task, Deep(512, depth=1))
