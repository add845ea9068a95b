"""torch still keeps module versions, and names a compiled module's weights, as checkpoints expect."""

from collections import OrderedDict

import torch
from torch import nn

from xltrain._compat.state_dict import COMPILED_CHILD, module_versions, set_module_versions


def test_module_versions_reach_load_state_dict():
    norm = nn.BatchNorm1d(2)
    versions = module_versions(norm.state_dict())
    assert versions == {"": {"version": 2}} and module_versions({}) is None
    # Only the first version of BatchNorm may lack its counter.
    old = OrderedDict((name, value) for name, value in norm.state_dict().items() if name != "num_batches_tracked")
    assert not norm.load_state_dict(old, strict=False).missing_keys
    set_module_versions(old, versions)
    assert norm.load_state_dict(old, strict=False).missing_keys == ["num_batches_tracked"]


def test_a_compiled_module_is_a_child_of_its_wrapper():
    assert list(torch.compile(nn.Linear(1, 1, bias=False), backend="eager").state_dict()) == [
        f"{COMPILED_CHILD}.weight"
    ]
