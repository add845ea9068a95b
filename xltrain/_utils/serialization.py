"""Turns state into what `torch.load(weights_only=True)` opens on any machine, and back.

torch's pytrees don't serve here: they take sets and most mappings for leaves, and drop a `state_dict`'s `_metadata`.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xltrain.errors import CheckpointError

_PLAIN = {int, float, bool, str, complex, type(None), torch.dtype, torch.device, torch.Size}
_TAG = "__xltrain__"
_FACTORIES = {kind.__name__: kind for kind in (int, float, bool, str, list, tuple, set, dict, deque, Counter)}


def rebuilt(mapping: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    if isinstance(mapping, Counter):
        return Counter(items)
    if not isinstance(mapping, OrderedDict):
        return items
    ordered = OrderedDict(items)
    if hasattr(mapping, "_metadata"):  # A state_dict's module versions.
        ordered._metadata = mapping._metadata  # type: ignore[attr-defined]
    return ordered


def _convert(value: Any, tensor: Callable[[Tensor], Any], path: str) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return tensor(value)
    if isinstance(value, Mapping):
        items = {_convert(key, tensor, path): _convert(each, tensor, f"{path}[{key!r}]") for key, each in value.items()}
        if isinstance(value, defaultdict):
            for name, factory in _FACTORIES.items():
                if value.default_factory is factory:
                    return {_TAG: "defaultdict", "items": items, "factory": name}
        return rebuilt(value, items)
    if isinstance(value, (list, tuple, set, deque)):
        parts = [each if type(each) in _PLAIN else _convert(each, tensor, path) for each in value]
        if isinstance(value, deque):
            return {_TAG: "deque", "items": parts, "maxlen": value.maxlen}
        return next(kind for kind in (list, set, tuple) if isinstance(value, kind))(parts)
    if isinstance(value, np.generic):
        return _convert(value.item(), tensor, path)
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


def pack(state: Any, to_host: Callable[[Sequence[Tensor]], list[Tensor]]) -> Any:
    """A copy of `state` on the CPU. A tensor that appears twice is copied once."""
    found: dict[int, Tensor] = {}
    plain = _convert(state, lambda tensor: found.setdefault(id(tensor), tensor), "state")
    copies = dict(zip(found, to_host(list(found.values())), strict=True))
    return _convert(plain, lambda tensor: copies[id(tensor)], "state")


def check(state: Any) -> None:
    """Raise what `pack` would."""
    _convert(state, lambda tensor: tensor, "state")


def is_portable(state: Any) -> bool:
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
        return defaultdict(_FACTORIES[value["factory"]], unpack(value["items"]))
    if kind == "path":
        return Path(value["text"])
    return rebuilt(value, {key: unpack(each) for key, each in value.items()})
