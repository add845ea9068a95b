"""Detects what would make a replay differ from running the step's Python.

`PythonState` is a copy of all Python values that a step can reach, which is compared before every replay.
`SideEffectGuard` watches a traced step for effects on the host, which a replay would leave out.
"""

from __future__ import annotations

import contextlib
import dis
import logging
import operator
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import Field, dataclass
from functools import cache, lru_cache, partial
from itertools import chain
from types import CellType, CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from xltrain._compat.modules import BOOKKEEPING_ATTRIBUTES, MODULE_TABLES, require_module_internals, version_of
from xltrain._utils import random_state
from xltrain._utils.batches import ATOMS
from xltrain._utils.object_graph import (
    RNG_TYPES,
    code_objects,
    has_type,
    is_user_function,
    mentioned_names,
    slots,
    walk,
    wrapped_parts,
)
from xltrain._utils.parameters import params_of
from xltrain.accel.recording import caller_location, hyperparameters_of
from xltrain.hooks import Run
from xltrain.task import Task

_MAX_CONTAINERS = 100_000
_MAX_ITEMS = 4096
"""Of a longer container only the length is watched, and of a longer NumPy array only this many elements."""
_IGNORED_TYPES = (*ATOMS, Field, logging.Logger, threading.Thread)
_IGNORED_ATTRIBUTES = BOOKKEEPING_ATTRIBUTES | {"__slotnames__", "__annotations__"}
_NAMESPACE_TYPES = (ModuleType, LRScheduler, DataLoader, Dataset)
"""These hold much that no step reads, so only those attributes are watched that the user's functions mention."""
_WRAPPER_TYPES = (partial, classmethod, staticmethod, property)
_OMITTED_FROM_PATHS = tuple(f".{name}" for name in ("__dict__", *MODULE_TABLES))
_MISSING = object()

_Children = Iterable[tuple[str, Any]]
"""Objects to visit next, each with the path by which messages name it."""
_Getter = tuple[str, Callable[[], Any]]
"""A path, and a function that reads the current value there."""


@dataclass(frozen=True)
class Change:
    """One difference between a `PythonState` and the present."""

    name: str
    is_routine: bool
    """Whether runs make such changes all the time: train or eval mode, a frozen layer, a replaced device tensor."""


class PythonState:
    """A shallow copy of all that `roots` refer to, also through the closures, globals and imports of user functions.

    The objects are walked once. That leaves flat lists of what to read again, so `is_unchanged` takes microseconds.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        """The device tensors that were found, parameters first."""
        self.rngs: list[Any] = []
        """The host's random number generators that were found."""
        self._containers: list[tuple[str, Any, dict[Any, Any]]] = []
        """Each container's path, itself, and a copy of its items. The items are compared by identity."""
        self._variables: list[_Getter] = []
        """Globals, closure cells and slots, which are compared by identity too."""
        self._summaries: list[_Getter] = []
        """Stand-ins for what is too large to copy, such as a host tensor's version. These are compared by value."""
        self._mentioned: set[str] = set()
        """The globals and attributes that the user's functions mention."""
        self._namespaces: list[tuple[str, Mapping[str, Any], set[str]]] = []
        """The objects of which only mentioned attributes are watched, each with those that are watched already."""
        self._packages = {type(root).__module__.partition(".")[0] for root in roots.values() if isinstance(root, Task)}

        require_module_internals("engine.capture")
        pending: list[tuple[str, Any]] = list(roots.items())
        seen: dict[int, Any] = {}
        while pending:
            walk(pending, self._visit, seen=seen)
            pending = self._watch_mentioned_attributes()

        self.tensors.sort(key=lambda tensor: not isinstance(tensor, nn.Parameter))
        self._live_items = [each.values() if isinstance(each, Mapping) else each for _, each, _ in self._containers]
        self._saved_items = list(chain.from_iterable(self._live_items))
        self._variable_getters = [get for _, get in self._variables]
        self._saved_variables = [get() for get in self._variable_getters]
        self._saved_summaries = [get() for _, get in self._summaries]
        self._saved_requires_grad = list(map(_requires_grad, self.tensors))

    def is_unchanged(self) -> bool:
        """The fast check before each step. False may only mean that a value was replaced by an equal one."""
        items = list(chain.from_iterable(self._live_items))
        return (
            len(items) == len(self._saved_items)
            and all(map(operator.is_, items, self._saved_items))
            and all(map(operator.is_, [get() for get in self._variable_getters], self._saved_variables))
            and all(map(_is_same, [get() for _, get in self._summaries], self._saved_summaries))
            and list(map(_requires_grad, self.tensors)) == self._saved_requires_grad
        )

    def changes(self) -> list[Change]:
        """The slow and exact check, which names what has changed."""
        found = []
        if list(map(_requires_grad, self.tensors)) != self._saved_requires_grad:
            found.append(Change("requires_grad", True))
        saved = self._saved_summaries + self._saved_variables
        for (path, get), before in zip(self._summaries + self._variables, saved, strict=True):
            found += _compare(path, before, get())
        for path, container, before in self._containers:
            now = _items_by_key(container)
            for key in {**before, **now}:
                if key not in _IGNORED_ATTRIBUTES:
                    found += _compare(_child_path(path, key), before.get(key, _MISSING), now.get(key, _MISSING))
        return found

    def _visit(self, path: str, value: Any) -> _Children | None:
        """Watch `value` itself, and return what it refers to."""
        kind = type(value)
        if issubclass(kind, _IGNORED_TYPES) or len(self._containers) >= _MAX_CONTAINERS:
            return None
        if issubclass(kind, Tensor):
            if value.is_cpu:
                self._summaries.append((path, partial(_summarize_host_tensor, value)))
            else:
                self.tensors.append(value)
        elif issubclass(kind, RNG_TYPES):
            self.rngs.append(value)
        elif kind is np.ndarray:
            self._summaries.append((path, lambda: value.flat[:_MAX_ITEMS].tobytes()))
        elif issubclass(kind, (dict, list, deque, set, tuple)):
            return self._visit_container(path, value)
        elif kind is FunctionType:
            return self._visit_function(value)
        elif kind is MethodType:
            return [(type(value.__self__).__name__, value.__self__), (path, value.__func__)]
        elif kind in _WRAPPER_TYPES:
            return [(path, part) for part in (wrapped_parts(value) or {}).values()]
        elif kind is ContextVar:
            return self._watch_variables([(path, partial(value.get, None))])
        elif issubclass(kind, type):
            return [*self._visit_class(value), *((path, base) for base in value.__bases__)]
        elif issubclass(kind, Optimizer):
            return self._visit_optimizer(path, value)
        elif issubclass(kind, Run):
            self._namespaces.append(("run", {"config": value.config}, set()))
        elif issubclass(kind, _NAMESPACE_TYPES):
            self._namespaces.append((vars(value).get("__name__", path), vars(value), set()))
        else:
            return self._visit_instance(path, value)
        return ()

    def _visit_container(self, path: str, container: Any) -> _Children:
        if len(container) > _MAX_ITEMS:
            self._summaries.append((path, container.__len__))
            return ()
        items = _items_by_key(container)
        if not isinstance(container, tuple):
            self._containers.append((path, container, items))
        return [(_child_path(path, key), item) for key, item in items.items() if not has_type(item, ATOMS)]

    def _visit_instance(self, path: str, value: Any) -> _Children:
        kind = type(value)
        getters = [(f"{path}.{slot.__name__}", partial(_read_slot, slot, value)) for slot in slots(kind)]
        children = self._watch_variables(getters)
        if issubclass(kind, threading.local):
            children.append((path, value.__dict__))
        elif kind.__dictoffset__:
            children.append((path, object.__getattribute__(value, "__dict__")))
        return [*children, (path, kind)] if children else ()

    def _visit_class(self, kind: type) -> _Children:
        """A class with a method of the user's is watched whole. Of any other, only the mentioned attributes are."""
        members = vars(kind)
        if any(type(member) is FunctionType and self._is_user_code(member) for member in members.values()):
            return self._visit_container(kind.__name__, members)
        if kind.__module__ != "builtins":
            self._namespaces.append((kind.__name__, members, set()))
        return ()

    def _visit_function(self, function: FunctionType) -> _Children:
        if not self._is_user_code(function):
            return [("", getattr(function, "__wrapped__", None))]  # A library's decorator may wrap the user's function.
        names, imports = _names_and_imports(function.__code__)
        self._mentioned.update(names)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        getters = [(name, partial(_read_cell, cell)) for name, cell in cells]
        getters += [(name, partial(function.__globals__.get, name)) for name in names if name in function.__globals__]
        if imports:  # A relative import reaches its module by name, from the top of the function's own package.
            imports = (*imports, function.__module__ or "")
        modules = [sys.modules.get(each) for name in imports for each in (name, name.partition(".")[0])]
        others = [*modules, function.__defaults__, function.__kwdefaults__, vars(function)]
        return self._watch_variables(getters) + [(function.__name__, each) for each in others]

    def _visit_optimizer(self, path: str, optimizer: Optimizer) -> _Children:
        """Only its structure is watched. The recorder follows its hyperparameters and state, which keep changing."""
        groups = optimizer.param_groups
        for container in (groups, optimizer.state, *(group["params"] for group in groups)):
            self._containers.append(("optimizer", container, _items_by_key(container)))
        self._summaries.append(("optimizer", lambda: id(optimizer.state)))
        device_lrs = [lr for group in groups if isinstance(lr := group.get("lr"), Tensor) and not lr.is_cpu]
        return [(path, tensor) for tensor in (*params_of(optimizer), *device_lrs)]

    def _watch_mentioned_attributes(self) -> list[tuple[str, Any]]:
        """Any function may be passed any module, so each mentioned name is looked for in each namespace."""
        getters = []
        for path, namespace, watched in self._namespaces:
            for name in sorted((self._mentioned & namespace.keys()) - watched - _IGNORED_ATTRIBUTES):
                watched.add(name)
                getters.append((f"{path}.{name}", partial(namespace.get, name)))
        return self._watch_variables(getters)

    def _watch_variables(self, getters: Sequence[_Getter]) -> list[tuple[str, Any]]:
        self._variables += getters
        return [(path, get()) for path, get in getters]

    def _is_user_code(self, function: FunctionType) -> bool:
        """The task's package counts as the user's even if it is installed among the libraries."""
        package = (function.__module__ or "").partition(".")[0]
        return is_user_function(function) or (package in self._packages and package != "xltrain")


_requires_grad = operator.attrgetter("requires_grad")


def _summarize_host_tensor(tensor: Tensor) -> object:
    return tensor.item() if tensor.numel() == 1 else version_of(tensor)


def _read_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not assigned yet.
        return None


def _read_slot(slot: MemberDescriptorType, value: Any) -> Any:
    try:
        return slot.__get__(value)
    except AttributeError:  # The slot is not assigned yet.
        return None


@lru_cache(maxsize=4096)
def _names_and_imports(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names that `code` mentions, among them the parts of dotted imports; and the modules that it imports."""
    instructions = chain.from_iterable(map(dis.get_instructions, code_objects(code)))
    imports = tuple(each.argval for each in instructions if each.opname == "IMPORT_NAME")
    names = [*mentioned_names(code), *(part for name in imports for part in name.split("."))]
    return tuple(dict.fromkeys(names)), imports


def _items_by_key(container: Any) -> dict[Any, Any]:
    if isinstance(container, Mapping):
        return {id(key) if isinstance(key, Tensor) else key: value for key, value in list(container.items())}
    return dict(enumerate(container))


def _child_path(path: str, key: Any) -> str:
    child = f"{path}.{key}"
    return path if child.endswith(_OMITTED_FROM_PATHS) or path == "optimizer" else child


def _is_same(before: Any, now: Any) -> bool:
    return before is now or (type(before) is type(now) and isinstance(now, ATOMS) and bool(before == now))


def _compare(path: str, before: Any, now: Any) -> list[Change]:
    if _is_same(before, now):
        return []
    are_device_tensors = all(isinstance(each, Tensor) and not each.is_cpu for each in (before, now))
    return [Change(path, are_device_tensors or path.endswith(".training") or path == "optimizer")]


_REPLAY_SAFE_RUN_ATTRIBUTES = frozenset(
    {"task", "optimizers", "accel", "device", "run_dir", "config", "settings", "resumed_from"}
    | {"rank", "world_size", "data_rank", "data_world_size"}
    | {"total_steps", "max_epochs", "stage", "loader", "validates", "default_monitor", "log", "say", "warn"}
)
"""What a step may use of the `Run`. The rest, such as `run.step`, changes from step to step or has side effects."""


class SideEffectGuard:
    """Watches one traced step. After `watching`, `obstacle` says what it has done, as in "uses run.step at a.py:7"."""

    def __init__(self, run: Run, state: PythonState, optimizers: Sequence[Optimizer]) -> None:
        self.obstacle = ""
        self._run = run
        self._state = state
        self._optimizers = optimizers
        self._draw_location = ""

    @contextlib.contextmanager
    def watching(self, locate: bool) -> Iterator[None]:
        """With `locate`, spend extra time to find the file and line of a random draw on the host."""
        rng_states, optimizer_state = self._host_rng_states(), self._host_optimizer_state()
        with self._watching_run(), self._locating_draws() if locate else contextlib.nullcontext():
            yield
        changes = [] if self._state.is_unchanged() else self._state.changes()
        if self.obstacle:
            return
        if self._host_rng_states() != rng_states or self._draw_location:
            self.obstacle = f"draws from a random generator on the host{self._draw_location}"
        elif changes:
            self.obstacle = f"changes {changes[0].name}"
        elif self._host_optimizer_state() != optimizer_state:
            self.obstacle = "has an optimizer that keeps count on the host"

    def _host_rng_states(self) -> bytes:
        """The states of the global generators and of those that the step can reach, in a form that can be compared."""
        reachable = [each.get_state() if isinstance(each, torch.Generator) else each for each in self._state.rngs]
        states = [each.numpy() if isinstance(each, Tensor) else each for each in (*random_state.capture(), *reachable)]
        return pickle.dumps([each for each in states if type(each).__name__ != "SystemRandom"])

    def _host_optimizer_state(self) -> list[Any]:
        """What the optimizers keep outside the device, such as step counts."""
        values = [value for each in self._optimizers for state in each.state.values() for value in state.values()]
        numbers = [value for value in values if isinstance(value, (int, float))]
        sums = [value.sum().item() for value in values if isinstance(value, Tensor) and value.is_cpu]
        return [hyperparameters_of(self._optimizers), numbers, sums]

    @contextlib.contextmanager
    def _watching_run(self) -> Iterator[None]:
        """Swap the run's class for one that reports attribute reads, so that untraced steps pay nothing for that."""
        run = self._run
        kind: type = type(run)
        _active_guards.append(self)
        run.__class__ = _reporting_subclass(kind)
        try:
            yield
        finally:
            run.__class__ = kind
            _active_guards.pop()

    @contextlib.contextmanager
    def _locating_draws(self) -> Iterator[None]:
        """Find the first call of an RNG's method with a profiling hook, unless a profiler is active already."""

        def on_call(frame: FrameType, event: str, function: Any) -> None:
            if event == "c_call" and isinstance(getattr(function, "__self__", None), RNG_TYPES):
                self._draw_location = self._draw_location or f" at {caller_location()}"

        before = sys.getprofile()
        sys.setprofile(before or on_call)
        try:
            yield
        finally:
            if before is None:
                sys.setprofile(None)


_active_guards: list[SideEffectGuard] = []


@cache
def _reporting_subclass(kind: type[Run]) -> type[Run]:
    """A subclass that reports the first use of an attribute that is not replay-safe to the active guard."""

    def __getattribute__(run: Run, name: str) -> Any:
        if name not in _REPLAY_SAFE_RUN_ATTRIBUTES and not name.startswith("_") and not _active_guards[-1].obstacle:
            _active_guards[-1].obstacle = f"uses run.{name} at {caller_location()}"
        return kind.__getattribute__(run, name)

    return type(kind.__name__, (kind,), {"__getattribute__": __getattribute__})
