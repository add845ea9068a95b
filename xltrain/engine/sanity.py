"""Undoes what the sanity run leaves behind, such as the outputs that `eval_step` collects."""

from __future__ import annotations

import contextlib
import inspect
import operator
from collections import deque
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from xltrain._utils.batches import ATOMS, is_external
from xltrain._utils.contents import Contents, holders_of, read, write
from xltrain._utils.user_code import globals_named_by, is_users
from xltrain.task import Task

_DEEPEST = 4
_MOST_ELEMENTS, _MOST_ITEMS = 1 << 24, 4096
"""A larger tensor, or the items of a longer container, are data or a table, and no running total."""
_NOT_ITS_OWN = ("_modules", "_parameters", "run")


def _is_users_class(value: object) -> bool:
    members = (member for kind in type(value).__mro__ for member in vars(kind).values())
    return any(isinstance(member, FunctionType) and is_users(member) for member in members)


def _has_changed(holder: Any, before: Contents) -> bool:
    keys, values = read(holder)
    return keys != before[0] or len(values) != len(before[1]) or not all(map(operator.is_, values, before[1]))


class TaskState:
    """The attributes, hooks and buffers of a task's modules, and the variables that its `eval_step` names.

    Flags, caches and hooks come back together, so what a first call sets up is set up again, and once.
    """

    def __init__(self, task: Task) -> None:
        self._seen: set[int] = set()
        self._holders: list[tuple[Any, Contents]] = []
        self._of_libraries: list[tuple[Any, Contents]] = []
        """These may hold files and locks, so they are only compared."""
        self._arrays: list[tuple[Any, Any]] = []
        for module in task.modules():
            if not isinstance(module, nn.modules.lazy.LazyModuleMixin):  # Its first call makes it another class.
                self._holders.append((vars(module), read(vars(module))))
                self._visit([value for name, value in vars(module).items() if name not in _NOT_ITS_OWN], 1, True)
        for method in (task.eval_step, task.step):
            function = inspect.unwrap(getattr(method, "__func__", method))
            if isinstance(function, FunctionType) and is_users(function):
                self._visit([function.__globals__[name] for name in globals_named_by(function)], 1, True)
                for cell in function.__closure__ or ():
                    with contextlib.suppress(ValueError):  # The variable has no value yet.
                        self._visit([cell.cell_contents], 1, True)

    def library_object_has_changed(self) -> bool:
        return any(_has_changed(holder, contents) for holder, contents in self._of_libraries)

    @torch.no_grad()
    def restore(self) -> None:
        for holder, contents in self._holders:
            write(holder, contents)
        for array, before in self._arrays:
            if isinstance(array, np.ndarray):
                array[...] = before
            elif array.shape == before.shape and not array.cpu().equal(before):
                array.copy_(before)

    def _visit(self, values: Iterable[Any], depth: int, is_own: bool) -> None:
        for value in values:
            if isinstance(value, ATOMS) or id(value) in self._seen or is_external(value) or callable(value):
                continue
            self._seen.add(id(value))
            if isinstance(value, (Tensor, np.ndarray)):
                self._copy(value, is_own)
            elif depth > _DEEPEST:
                continue
            elif isinstance(value, tuple):
                self._visit(value, depth + 1, is_own)
            elif isinstance(value, (dict, list, set, deque)):
                self._hold(value, depth, is_own)
            # What can be iterated may be the data, whose pass goes on in the first validation.
            elif not isinstance(value, Iterable) and not type(value).__module__.startswith(("xltrain.", "torch.")):
                self._hold(value, depth, is_own and _is_users_class(value))

    def _hold(self, value: Any, depth: int, is_own: bool) -> None:
        for holder in holders_of(value):
            contents = read(holder)
            (self._holders if is_own else self._of_libraries).append((holder, contents))
            if len(contents[1]) <= _MOST_ITEMS:
                self._visit(contents[1], depth + 1, is_own)

    def _copy(self, array: Any, is_own: bool) -> None:
        if not is_own:
            return
        if type(array) is np.ndarray and array.size <= _MOST_ELEMENTS and array.flags.writeable:
            self._arrays.append((array, array.copy()))
        elif type(array) is Tensor and array.numel() <= _MOST_ELEMENTS and _is_plain(array):
            # On XLA, reading a fresh clone makes it the owner of its original's buffer, which the next step consumes.
            self._arrays.append((array, array.clone().cpu()))


def _is_plain(tensor: Tensor) -> bool:
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_inference() or tensor.requires_grad
    return tensor.layout == torch.strided and not is_special and 0 not in tensor.stride()
