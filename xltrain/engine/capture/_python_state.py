"""The Python values that a step can see, kept so that a change in any of them shows within microseconds."""

from __future__ import annotations

import logging
import operator
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from xltrain._batches import ATOMS
from xltrain._users_code import GENERATORS, globals_named_by, is_users
from xltrain.hooks import Run

_MOST_HOLDERS = 100_000
_MOST_ITEMS = 4096
_SMALL_ARRAY = 256
_LEFT_OUT = (*ATOMS, ModuleType, logging.Logger, threading.Thread, Run, LRScheduler, DataLoader, Dataset)
_BOOKKEEPING = {"_update_count", "_computed", "_forward_cache", "_opt_called"}
"""What torchmetrics and schedulers note of a call. No result depends on it."""
_INNER_NAMES = (".__dict__", "._modules", "._parameters", "._buffers")
_MISSING = object()


@dataclass(frozen=True)
class Change:
    name: str
    expected: bool
    """Whether it is of a kind that runs make all the time: a mode, a frozen layer, a tensor replaced by another."""


class PythonState:
    """All that `roots` hold, also through the closures and globals of the user's own functions."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        """Those on a device, parameters first."""
        self.generators: list[Any] = []
        self._holders: list[tuple[str, Any, Any]] = []
        """Each container's name, itself and a copy."""
        self._readers: list[tuple[str, Callable[[], Any]]] = []
        """Variables, and summaries of what is not compared item by item."""
        self._walk(roots)
        self.tensors.sort(key=lambda tensor: not isinstance(tensor, nn.Parameter))
        self._views = [each.values() if isinstance(each, Mapping) else each for _, each, _ in self._holders]
        self._values = list(chain.from_iterable(self._views))
        self._read = [read() for _, read in self._readers]
        self._trained = list(map(_requires_grad, self.tensors))

    def is_unchanged(self) -> bool:
        """True is certain. False may mean no more than that a value was replaced by an equal one."""
        values = list(chain.from_iterable(self._views))
        return (
            len(values) == len(self._values)
            and all(map(operator.is_, values, self._values))
            and all(map(_is_same, [read() for _, read in self._readers], self._read))
            and list(map(_requires_grad, self.tensors)) == self._trained
        )

    def changes(self) -> list[Change]:
        found = [Change("requires_grad", True)] if list(map(_requires_grad, self.tensors)) != self._trained else []
        for (name, read), before in zip(self._readers, self._read, strict=True):
            found += _compared(name, before, read())
        for name, holder, copy in self._holders:
            now = _by_name(holder)
            for key in {**copy, **now}:
                if key not in _BOOKKEEPING:
                    found += _compared(_joined(name, key), copy.get(key, _MISSING), now.get(key, _MISSING))
        return found

    def _walk(self, roots: Mapping[str, Any]) -> None:
        waiting, seen = deque(roots.items()), set()
        while waiting and len(self._holders) < _MOST_HOLDERS:
            name, value = waiting.popleft()
            if id(value) not in seen and not issubclass(type(value), _LEFT_OUT):
                seen.add(id(value))
                waiting.extend(self._enter(name, value))

    def _enter(self, name: str, value: Any) -> Iterable[tuple[str, Any]]:
        """Watch `value` itself, and give what it holds."""
        kind = type(value)
        if issubclass(kind, Tensor):
            if value.is_cpu:
                self._readers.append((name, partial(_version, value)))
            else:
                self.tensors.append(value)
        elif issubclass(kind, GENERATORS):
            self.generators.append(value)
        elif kind is np.ndarray:
            self._readers.append((name, lambda: value.flat[:_SMALL_ARRAY].tobytes()))
        elif issubclass(kind, (dict, list, deque, set, tuple)):
            return self._enter_container(name, value)
        elif kind is FunctionType:
            return self._enter_function(value)
        elif kind is MethodType:
            return [(type(value.__self__).__name__, value.__self__), (name, value.__func__)]
        elif kind is partial:
            return [(name, value.func), (name, value.args), (name, value.keywords)]
        elif issubclass(kind, type):
            own = [base for base in value.__mro__ if any(map(_is_users_function, vars(base).values()))]
            return chain.from_iterable(self._enter_container(base.__name__, vars(base)) for base in own)
        elif issubclass(kind, Optimizer):
            return self._enter_optimizer(name, value)
        elif kind.__dictoffset__:
            return [(name, object.__getattribute__(value, "__dict__")), (name, kind)]
        return ()

    def _enter_container(self, name: str, holder: Any) -> Iterable[tuple[str, Any]]:
        if len(holder) > _MOST_ITEMS:
            self._readers.append((name, holder.__len__))
            return ()
        copy = _by_name(holder)
        if not isinstance(holder, tuple):
            self._holders.append((name, holder, copy))
        return [(_joined(name, key), each) for key, each in copy.items() if not issubclass(type(each), ATOMS)]

    def _enter_function(self, function: FunctionType) -> Iterable[tuple[str, Any]]:
        if not is_users(function):
            return [("", getattr(function, "__wrapped__", None))]
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        readers = [(name, partial(_contents, cell)) for name, cell in cells]
        readers += [(name, partial(function.__globals__.get, name)) for name in globals_named_by(function)]
        readers = [(name, read) for name, read in readers if not isinstance(read(), (ModuleType, type))]
        self._readers += [(name, read) for name, read in readers if not isinstance(read(), FunctionType)]
        return [(name, read()) for name, read in readers]

    def _enter_optimizer(self, name: str, optimizer: Optimizer) -> Iterable[tuple[str, Any]]:
        """Its settings and its state move by themselves, and are the recorder's to follow."""
        for holder in (optimizer.param_groups, optimizer.state, *(each["params"] for each in optimizer.param_groups)):
            self._holders.append(("optimizer", holder, _by_name(holder)))
        self._readers.append(("optimizer", lambda: id(optimizer.state)))
        rates = [(name, group.get("lr")) for group in optimizer.param_groups]
        params = [(name, param) for group in optimizer.param_groups for param in group["params"]]
        return params + [(name, rate) for name, rate in rates if isinstance(rate, Tensor) and not rate.is_cpu]


_requires_grad = operator.attrgetter("requires_grad")


def _version(tensor: Tensor) -> Any:
    return tensor.item() if tensor.numel() == 1 else getattr(tensor, "_version", None)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not set yet.
        return None


def _is_users_function(member: Any) -> bool:
    return type(member) is FunctionType and is_users(member)


def _by_name(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, Mapping):
        return {id(key) if isinstance(key, Tensor) else key: value for key, value in list(holder.items())}
    return dict(enumerate(holder))


def _joined(name: str, key: Any) -> str:
    joined = f"{name}.{key}"
    return name if joined.endswith(_INNER_NAMES) or name == "optimizer" else joined


def _is_same(before: Any, now: Any) -> bool:
    return before is now or (type(before) is type(now) and isinstance(now, ATOMS) and bool(before == now))


def _compared(name: str, before: Any, now: Any) -> list[Change]:
    if _is_same(before, now):
        return []
    on_device = all(isinstance(each, Tensor) and not each.is_cpu for each in (before, now))
    return [Change(name, on_device or name.endswith(".training") or name == "optimizer")]
