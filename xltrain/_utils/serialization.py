"""Converts a run's state to the types that `torch.load(weights_only=True)` accepts on any machine, and back.

NumPy arrays, bytes, deques, defaultdicts and paths become tagged dictionaries, and other objects are refused. torch's
pytrees can't do this: they take sets and most mappings for leaves, and drop a `state_dict`'s module versions.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xltrain._compat.state_dict import module_versions, set_module_versions
from xltrain.errors import CheckpointError

_PLAIN_TYPES = {int, float, bool, str, complex, type(None), torch.dtype, torch.device, torch.Size}
_TAG = "__xltrain__"
_DEFAULT_FACTORIES = {kind.__name__: kind for kind in (int, float, bool, str, list, tuple, set, dict, deque, Counter)}


def pack(state: Any, to_host: Callable[[Sequence[Tensor]], list[Tensor]]) -> Any:
    """A portable copy of `state`. One call of `to_host` copies all tensors to the CPU, and each only once."""
    found: dict[int, Tensor] = {}
    plain = _convert(state, lambda tensor: found.setdefault(id(tensor), tensor), "state")
    copies = dict(zip(found, to_host(list(found.values())), strict=True))
    return _convert(plain, lambda tensor: copies[id(tensor)], "state")


def check(state: Any) -> None:
    """Raise the `CheckpointError` that `pack` would, without copying any tensor."""
    _convert(state, lambda tensor: tensor, "state")


def is_portable(state: Any) -> bool:
    """Whether `pack` accepts `state`."""
    try:
        check(state)
    except CheckpointError:
        return False
    return True


def unpack(value: Any) -> Any:
    """Restore the arrays, bytes, deques, defaultdicts and paths in what `pack` made."""
    if type(value) in (list, tuple):
        return type(value)(map(unpack, value))
    if not isinstance(value, dict):
        return value
    kind = value.get(_TAG)
    if kind == "array":
        return np.frombuffer(value["bytes"].encode("latin-1"), value["dtype"]).reshape(value["shape"]).copy()
    if kind == "bytes":
        return value["bytes"].encode("latin-1")
    if kind == "deque":
        return deque(unpack(value["items"]), value["maxlen"])
    if kind == "defaultdict":
        return defaultdict(_DEFAULT_FACTORIES[value["factory"]], unpack(value["items"]))
    if kind == "path":
        return Path(value["text"])
    return mapping_like(value, {key: unpack(each) for key, each in value.items()})


def mapping_like(original: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    """`items` as a `Counter` or an `OrderedDict` if `original` is one. A `state_dict` keeps its module versions."""
    if isinstance(original, Counter):
        return Counter(items)
    if not isinstance(original, OrderedDict):
        return items
    ordered = OrderedDict(items)
    if (versions := module_versions(original)) is not None:
        set_module_versions(ordered, versions)
    return ordered


def _convert(value: Any, on_tensor: Callable[[Tensor], Any], path: str) -> Any:
    """`value` in portable types, with `on_tensor(tensor)` for each tensor. An error names `path`."""
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, Tensor):
        return on_tensor(value)
    if isinstance(value, Mapping):
        items = {
            _convert(key, on_tensor, path): _convert(each, on_tensor, f"{path}[{key!r}]") for key, each in value.items()
        }
        if isinstance(value, defaultdict):
            for name, factory in _DEFAULT_FACTORIES.items():
                if value.default_factory is factory:
                    return {_TAG: "defaultdict", "items": items, "factory": name}
        return mapping_like(value, items)
    if isinstance(value, (list, tuple, set, deque)):
        parts = [each if type(each) in _PLAIN_TYPES else _convert(each, on_tensor, path) for each in value]
        if isinstance(value, deque):
            return {_TAG: "deque", "items": parts, "maxlen": value.maxlen}
        return next(kind for kind in (list, set, tuple) if isinstance(value, kind))(parts)
    if isinstance(value, np.generic):
        return _convert(value.item(), on_tensor, path)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return {
            _TAG: "array",
            "dtype": value.dtype.str,
            "shape": value.shape,
            "bytes": value.tobytes().decode("latin-1"),
        }
    if isinstance(value, bytes):
        return {_TAG: "bytes", "bytes": value.decode("latin-1")}
    if isinstance(value, PurePath):
        return {_TAG: "path", "text": str(value)}
    raise CheckpointError(
        f"The checkpoint's {path} holds a {type(value).__name__}, which only pickled code could restore. "
        "Keep to tensors, arrays, numbers, strings and containers of them in state_dict()."
    )
