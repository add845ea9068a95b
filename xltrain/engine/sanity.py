"""Undoes the side effects of an extra evaluation, such as the outputs that `eval_step` appends to a list.

The sanity run tries a few validation batches before training. Without an undo, those would count again in the first
real validation.
"""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from xltrain._compat.modules import registry_attributes
from xltrain._utils.batches import ATOMS, is_external
from xltrain._utils.object_graph import (
    Contents,
    closure_variables,
    global_variables,
    has_user_methods,
    is_user_function,
    walk,
)
from xltrain.task import Task

_MAX_DEPTH = 4
# A larger tensor, or the items of a longer container, are taken for data or a lookup table, which no step changes.
_MAX_ELEMENTS, _MAX_ITEMS = 1 << 24, 4096


class _Path(NamedTuple):
    """How an object was reached from the task."""

    depth: int
    is_users: bool
    """False once the path has gone through an object of a library's class."""


class TaskState:
    """A copy of the attributes, hooks and buffers of a task's modules, and of the variables that its steps use.

    Flags, caches and hooks are restored together, so whatever a first call sets up is set up again, and only once.
    """

    def __init__(self, task: Task) -> None:
        self._containers: list[Contents] = []
        self._library_containers: list[Contents] = []
        """These may hold files and locks, so they are compared, but never restored."""
        self._arrays: list[tuple[Any, Any]] = []
        """Tensors and NumPy arrays, each with a copy of its values."""
        roots, skipped = [], ("run", *registry_attributes())
        for module in task.modules():
            if not isinstance(module, nn.modules.lazy.LazyModuleMixin):  # Its first call changes its class.
                self._containers.append(Contents(vars(module)))
                roots += [value for name, value in vars(module).items() if name not in skipped]
        for method in (task.eval_step, task.step):
            function = inspect.unwrap(getattr(method, "__func__", method))
            if is_user_function(function):
                roots += [*global_variables(function).values(), *closure_variables(function).values()]
        walk([(_Path(0, True), root) for root in roots], self._save)

    def library_object_has_changed(self) -> bool:
        """Whether a step has changed something that `restore` cannot undo."""
        return any(contents.has_changed() for contents in self._library_containers)

    @torch.no_grad()
    def restore(self) -> None:
        for contents in self._containers:
            contents.restore()
        for array, before in self._arrays:
            if isinstance(array, np.ndarray):
                array[...] = before
            elif array.shape == before.shape and not array.cpu().equal(before):
                array.copy_(before)

    def _save(self, path: _Path, value: Any) -> list[tuple[_Path, Any]] | None:
        """Copy what `value` holds, and return the objects in it, for `walk`."""
        if isinstance(value, ATOMS) or is_external(value) or callable(value):
            return None
        if isinstance(value, (Tensor, np.ndarray)):
            if not path.is_users:
                return None  # It may still be reached by a path of the user's.
            self._save_array(value)
            return []
        if path.depth >= _MAX_DEPTH:
            return None
        if isinstance(value, tuple):
            return [(_Path(path.depth + 1, path.is_users), item) for item in value]
        is_users = path.is_users
        if not isinstance(value, (dict, list, set, deque)):
            # An iterable may be the validation data, whose pass carries on in the first validation.
            if isinstance(value, Iterable) or type(value).__module__.startswith(("xltrain.", "torch.")):
                return None
            is_users = is_users and has_user_methods(type(value))
        parts, inner = Contents.of(value), _Path(path.depth + 1, is_users)
        (self._containers if is_users else self._library_containers).extend(parts)
        return [(inner, item) for part in parts if len(part.values) <= _MAX_ITEMS for item in part.values]

    def _save_array(self, array: Any) -> None:
        if type(array) is np.ndarray and array.size <= _MAX_ELEMENTS and array.flags.writeable:
            self._arrays.append((array, array.copy()))
        elif type(array) is Tensor and array.numel() <= _MAX_ELEMENTS and _is_writable(array):
            # On XLA, reading a fresh clone makes it the owner of its original's buffer, which the next step consumes.
            self._arrays.append((array, array.clone().cpu()))


def _is_writable(tensor: Tensor) -> bool:
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_inference() or tensor.requires_grad
    return tensor.layout == torch.strided and not is_special and 0 not in tensor.stride()
