"""The Python values that a step can see, kept so that a change in any of them shows within microseconds."""

from __future__ import annotations

import dis
import logging
import operator
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import Field, dataclass
from functools import lru_cache, partial
from itertools import chain
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from xltrain._utils.batches import ATOMS
from xltrain._utils.user_code import GENERATORS, is_users
from xltrain.hooks import Run
from xltrain.task import Task

_MOST_HOLDERS = 100_000
_MOST_ITEMS = 4096
_LEFT_OUT = (*ATOMS, Field, logging.Logger, threading.Thread)
_WATCHED_BY_NAME = (ModuleType, LRScheduler, DataLoader, Dataset)
"""These hold much that no step reads, so only the attributes count that the user's functions name."""
_BOOKKEEPING = {"_update_count", "_computed", "_forward_cache", "_opt_called", "__slotnames__", "__annotations__"}
"""What torchmetrics, schedulers and Python note of a call. No result depends on it."""
_INNER_NAMES = (".__dict__", "._modules", "._parameters", "._buffers")
_MISSING = object()


@dataclass(frozen=True)
class Change:
    name: str
    expected: bool
    """Whether it is of a kind that runs make all the time: a mode, a frozen layer, a tensor replaced by another."""


class PythonState:
    """All that `roots` hold, also through the closures, globals and imports of the user's own functions."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        """Those on a device, parameters first."""
        self.generators: list[Any] = []
        self._holders: list[tuple[str, Any, Any]] = []
        """Each container's name, itself and a copy."""
        self._readers: list[tuple[str, Callable[[], Any]]] = []
        """Summaries of what is not compared item by item."""
        self._variables: list[tuple[str, Callable[[], Any]]] = []
        self._names: set[str] = set()
        """The globals and attributes that the user's functions name."""
        self._namespaces: list[tuple[str, Mapping[str, Any], set[str]]] = []
        """Those that are watched by name, each with the names that are watched already."""
        self._packages = {type(root).__module__.partition(".")[0] for root in roots.values() if isinstance(root, Task)}
        self._walk(roots)
        self.tensors.sort(key=lambda tensor: not isinstance(tensor, nn.Parameter))
        self._views = [each.values() if isinstance(each, Mapping) else each for _, each, _ in self._holders]
        self._values = list(chain.from_iterable(self._views))
        self._read = [read() for _, read in self._readers]
        self._getters = [get for _, get in self._variables]
        self._got = [get() for get in self._getters]
        self._trained = list(map(_requires_grad, self.tensors))

    def is_unchanged(self) -> bool:
        """True is certain. False may mean no more than that a value was replaced by an equal one."""
        values = list(chain.from_iterable(self._views))
        return (
            len(values) == len(self._values)
            and all(map(operator.is_, values, self._values))
            and all(map(operator.is_, [get() for get in self._getters], self._got))
            and all(map(_is_same, [read() for _, read in self._readers], self._read))
            and list(map(_requires_grad, self.tensors)) == self._trained
        )

    def changes(self) -> list[Change]:
        found = [Change("requires_grad", True)] if list(map(_requires_grad, self.tensors)) != self._trained else []
        for (name, read), before in zip(self._readers + self._variables, self._read + self._got, strict=True):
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
            if not waiting:
                waiting.extend(self._enter_namespaces())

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
            self._readers.append((name, lambda: value.flat[:_MOST_ITEMS].tobytes()))
        elif issubclass(kind, (dict, list, deque, set, tuple)):
            return self._enter_container(name, value)
        elif kind is FunctionType:
            return self._enter_function(value)
        elif kind is MethodType:
            return [(type(value.__self__).__name__, value.__self__), (name, value.__func__)]
        elif kind is partial:
            return [(name, value.func), (name, value.args), (name, value.keywords)]
        elif kind in (classmethod, staticmethod):
            return [(name, value.__func__)]
        elif kind is property:
            return [(name, value.fget)]
        elif kind is ContextVar:
            return self._enter_variables([(name, partial(value.get, None))])
        elif issubclass(kind, type):
            return [*self._enter_class(value), *((name, base) for base in value.__bases__)]
        elif issubclass(kind, Optimizer):
            return self._enter_optimizer(name, value)
        elif issubclass(kind, Run):
            self._namespaces.append(("run", {"config": value.config}, set()))
        elif issubclass(kind, _WATCHED_BY_NAME):
            self._namespaces.append((vars(value).get("__name__", name), vars(value), set()))
        else:
            return self._enter_object(name, value)
        return ()

    def _enter_object(self, name: str, value: Any) -> Iterable[tuple[str, Any]]:
        kind = type(value)
        slots = [(f"{name}.{slot.__name__}", partial(_in_slot, slot, value)) for slot in _slots(kind)]
        held = self._enter_variables(slots)
        if issubclass(kind, threading.local):
            held.append((name, value.__dict__))
        elif kind.__dictoffset__:
            held.append((name, object.__getattribute__(value, "__dict__")))
        return [*held, (name, kind)] if held else ()

    def _enter_class(self, kind: type) -> Iterable[tuple[str, Any]]:
        """A class with methods of the user's is watched whole, and any other by name."""
        members = vars(kind)
        if any(type(member) is FunctionType and self._is_users(member) for member in members.values()):
            return self._enter_container(kind.__name__, members)
        if kind.__module__ != "builtins":
            self._namespaces.append((kind.__name__, members, set()))
        return ()

    def _enter_namespaces(self) -> Iterable[tuple[str, Any]]:
        """Any function may be handed any module, so each name is looked for in each."""
        variables = []
        for name, namespace, watched in self._namespaces:
            for key in sorted((self._names & namespace.keys()) - watched - _BOOKKEEPING):
                watched.add(key)
                variables.append((f"{name}.{key}", partial(namespace.get, key)))
        return self._enter_variables(variables)

    def _enter_variables(self, variables: Sequence[tuple[str, Callable[[], Any]]]) -> list[tuple[str, Any]]:
        self._variables += variables
        return [(name, get()) for name, get in variables]

    def _is_users(self, function: FunctionType) -> bool:
        """The task's package is the user's even if it is installed among the libraries."""
        package = (function.__module__ or "").partition(".")[0]
        return is_users(function) or (package in self._packages and package != "xltrain")

    def _enter_container(self, name: str, holder: Any) -> Iterable[tuple[str, Any]]:
        if len(holder) > _MOST_ITEMS:
            self._readers.append((name, holder.__len__))
            return ()
        copy = _by_name(holder)
        if not isinstance(holder, tuple):
            self._holders.append((name, holder, copy))
        return [(_joined(name, key), each) for key, each in copy.items() if not issubclass(type(each), ATOMS)]

    def _enter_function(self, function: FunctionType) -> Iterable[tuple[str, Any]]:
        if not self._is_users(function):
            return [("", getattr(function, "__wrapped__", None))]
        names, imports = _names_in(function.__code__)
        self._names.update(names)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        variables = [(name, partial(_contents, cell)) for name, cell in cells]
        variables += [(name, partial(function.__globals__.get, name)) for name in names if name in function.__globals__]
        if imports:  # A relative import reaches its module by name, from the top of the function's own package.
            imports = (*imports, function.__module__ or "")
        modules = [sys.modules.get(each) for name in imports for each in (name, name.partition(".")[0])]
        held = [*modules, function.__defaults__, function.__kwdefaults__, vars(function)]
        return self._enter_variables(variables) + [(function.__name__, each) for each in held]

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


def _in_slot(slot: MemberDescriptorType, value: Any) -> Any:
    try:
        return slot.__get__(value)
    except AttributeError:  # The slot is not set yet.
        return None


def _slots(kind: type) -> list[MemberDescriptorType]:
    members = [member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values()]
    return [member for member in members if type(member) is MemberDescriptorType]


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names that `code` uses, also as strings for `getattr`; and the modules that it imports."""
    imports = [each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"]
    names = [*code.co_names, *(part for name in imports for part in name.split("."))]
    for constant in code.co_consts:
        if isinstance(constant, str) and constant.isidentifier():
            names.append(constant)
        elif isinstance(constant, CodeType):
            inner_names, inner_imports = _names_in(constant)
            names += inner_names
            imports += inner_imports
    return tuple(dict.fromkeys(names)), tuple(imports)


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
