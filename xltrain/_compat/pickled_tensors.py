"""The private functions that `torch.save` names in a pickle, and an unpickler, for a reader that calls no others.

Saved files hold these names, so torch is unlikely to change them.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from xltrain._compat.private import required

_FEATURE = "Reading a Lightning checkpoint"


def tensor_builders() -> dict[str, Callable[..., Any]]:
    """By its name in a pickle, each function that a tensor is made with. Attributes and subclasses are left out."""
    return {
        "torch._utils._rebuild_tensor_v2": required("torch._utils:_rebuild_tensor_v2", _FEATURE),
        "torch._utils._rebuild_tensor_v3": required("torch._utils:_rebuild_tensor_v3", _FEATURE),
        "torch._utils._rebuild_qtensor": required("torch._utils:_rebuild_qtensor", _FEATURE),
        "torch._utils._rebuild_sparse_tensor": required("torch._utils:_rebuild_sparse_tensor", _FEATURE),
        "torch.serialization._get_layout": required("torch.serialization:_get_layout", _FEATURE),
        "torch._utils._rebuild_parameter": lambda data, *_: data,
        "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
        "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda data, dtype, *_: data.to(dtype),
    }


WITH_ATTRIBUTES = "torch._tensor._rebuild_from_type_v2"
"""Its arguments are a function that builds the tensor, a class, that function's arguments, and the attributes."""


class UnpicklerWithoutExtensions(pickle._Unpickler):
    """Gets every class and function from `find_class`.

    `pickle.Unpickler` takes one that is named by a `copyreg` extension code from a cache that the whole process shares.
    """

    append: Callable[[Any], None]

    def get_extension(self, code: int) -> None:
        self.append(self.find_class("copyreg", f"extension {code}"))
