"""Undoes what the sanity run has left in the task, such as the outputs that `eval_step` collects."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from torch import nn

from xltrain._batches import ATOMS, is_referred_to
from xltrain._contents import Contents, holders_of, read, write
from xltrain._users_code import is_users

_DEEPEST = 4
_OF_TORCH = frozenset(vars(nn.Module())) - {"_buffers"}


def _is_users_class(value: object) -> bool:
    """Whether the user wrote its class, or a base of it. A library's object may hold files, locks or caches."""
    members = (member for kind in type(value).__mro__ for member in vars(kind).values())
    return any(isinstance(member, FunctionType) and is_users(member) for member in members)


def _visit(value: Any, held: dict[int, tuple[Any, Contents]], depth: int) -> None:
    if isinstance(value, ATOMS) or id(value) in held or depth > _DEEPEST or is_referred_to(value):
        return
    parts: Iterable[Any] = ()
    if isinstance(value, tuple):
        parts = value
    # What can be iterated may be the data, whose pass goes on in the first validation.
    elif isinstance(value, (dict, list, set, deque)) or (not isinstance(value, Iterable) and _is_users_class(value)):
        contents = [(holder, read(holder)) for holder in holders_of(value)]
        held.update({id(holder): (holder, each) for holder, each in contents})
        parts = [part for _, (_, values) in contents for part in values]
    for part in parts:
        _visit(part, held, depth + 1)


@contextlib.contextmanager
def leaving_no_trace(task: nn.Module) -> Iterator[None]:
    """Afterwards the attributes of the user's own modules, and the containers and objects in them, are as before."""
    held: dict[int, tuple[Any, Contents]] = {}
    modules = list(task.modules())
    own = {kind: _is_users_class(module) for kind, module in {type(each): each for each in modules}.items()}
    for module in modules:
        # A lazy module becomes another in its first call.
        if own[type(module)] and not isinstance(module, nn.modules.lazy.LazyModuleMixin):
            held[id(vars(module))] = vars(module), read(vars(module))
            for name, value in vars(module).items():
                if name not in _OF_TORCH:
                    _visit(value, held, 1)
    yield
    for holder, contents in held.values():
        write(holder, contents)
