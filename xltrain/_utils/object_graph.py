"""Walks the objects that users hand to xltrain (datasets, tasks, a block's arguments) without running their code.

`walk` is the traversal. Each caller passes a `visit` function that says what it looks for and where to go next, built
from the accessors below: what an object, a callable or a function refers to. `Contents` saves what a container holds
and writes it back in place.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import operator
import random
import sys
import sysconfig
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch

Label = TypeVar("Label")

RNG_TYPES = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)

_MUTABLE_CONTAINERS = (OrderedDict, dict, list, deque, set)
_MAX_REFERENCES = 20_000
_MAX_REFERENTS = 64
_LIBRARY_PATHS = (
    *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")},
    str(Path(torch.__file__).parents[1]),
    str(Path(__file__).parents[1]) + "/",
    "<frozen",
)


def walk(
    roots: Iterable[tuple[Label, Any]],
    visit: Callable[[Label, Any], Iterable[tuple[Label, Any]] | None],
    *,
    max_depth: int = sys.maxsize,
    max_references: int = sys.maxsize,
    seen: dict[int, Any] | None = None,
) -> None:
    """Call `visit(label, value)` on each object that can be reached from `roots`, breadth first.

    Args:
        roots: Pairs of a label and an object. A label is whatever the caller tracks, such as an attribute path.
        visit: Returns the pairs to go on with, and then gets that object only once. If it returns None, the object
            is a leaf, which it gets again for each reference to it.
        max_depth: The depth of the last objects visited. The roots are at depth 0.
        max_references: How many references are followed in all, which bounds the cost.
        seen: Objects to skip, by id. Several walks that share it visit each object once. It keeps them alive, so that
            no temporary object's id is reused.
    """
    seen = {} if seen is None else seen
    queue = deque((label, value, 0) for label, value in roots)
    for _ in range(max_references):
        if not queue:
            return
        label, value, depth = queue.popleft()
        if id(value) in seen or (children := visit(label, value)) is None:
            continue
        seen[id(value)] = value
        if depth < max_depth:
            queue.extend((child_label, child, depth + 1) for child_label, child in children)


def referents(root: Any, skipped: tuple[type, ...] = ()) -> list[Any]:
    """The nearest objects that `root` keeps alive, other than through classes, modules, globals and `skipped` types.

    It asks the garbage collector, which alone sees the iterator of a `for` loop that a generator has suspended.
    """

    def visit(_: None, value: Any) -> Iterable[tuple[None, Any]]:
        if has_type(value, (type, ModuleType, *skipped)) or (type(value) is dict and "__name__" in value):
            return ()
        held = closure_variables(value).values() if type(value) is FunctionType else gc.get_referents(value)
        return [(None, each) for each in itertools.islice(held, _MAX_REFERENTS) if gc.is_tracked(each)]

    found: dict[int, Any] = {}
    walk([(None, root)], visit, max_references=_MAX_REFERENCES, seen=found)
    return list(found.values())


def has_type(value: Any, kinds: type | tuple[type, ...]) -> bool:
    """`isinstance` without reading `__class__`, which would make a lazy proxy build its target."""
    return issubclass(type(value), kinds)


def attributes(value: Any) -> dict[str, Any]:
    """The instance attributes in an object's slots and `__dict__`. No `__getattr__` or property is run."""
    found = _filled_slots(value)
    if type(value).__dictoffset__:
        found.update(object.__getattribute__(value, "__dict__"))
    return found


def slots(kind: type) -> list[MemberDescriptorType]:
    """The descriptors of the attributes that a class and its bases declare in `__slots__`."""
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [member for base in bases for member in vars(base).values() if type(member) is MemberDescriptorType]


def wrapped_parts(value: Any) -> dict[str, Any] | None:
    """What a bound method, `partial`, static method, class method or property wraps; None for anything else."""
    if has_type(value, MethodType):
        return {"self": value.__self__, "function": value.__func__}
    if has_type(value, functools.partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    if has_type(value, (staticmethod, classmethod)):
        return {"function": value.__func__}
    return {"function": value.fget} if has_type(value, property) else None


def closure_variables(function: FunctionType) -> dict[str, Any]:
    """The variables of enclosing functions that `function` uses, without those that are not assigned yet."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def global_variables(function: FunctionType) -> dict[str, Any]:
    """The globals that `function`, or a function nested in it, refers to by name."""
    names = (name for code in code_objects(function.__code__) for name in code.co_names)
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def mentioned_names(code: CodeType) -> list[str]:
    """The globals and attributes that `code` names, and its string constants, which `getattr` may be given."""
    names = (name for each in code_objects(code) for name in (*each.co_names, *each.co_consts))
    return list(dict.fromkeys(name for name in names if isinstance(name, str)))


def code_objects(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions, lambdas and comprehensions nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def is_user_code(code: CodeType) -> bool:
    """Whether it is from outside the standard library, installed packages and xltrain."""
    return not code.co_filename.startswith(_LIBRARY_PATHS)


def is_user_function(value: Any) -> bool:
    """Whether `value` is a Python function, and `is_user_code`."""
    return type(value) is FunctionType and is_user_code(value.__code__)


def has_user_methods(kind: type) -> bool:
    """Whether the user wrote a method of this class or of one of its bases."""
    return any(is_user_function(member) for base in kind.__mro__ for member in vars(base).values())


class Contents:
    """A shallow copy of what a dict, list, deque or set holds now, or else of an object's slots.

    `restore` writes it back in place, so everything that refers to the container sees the earlier state.
    """

    __slots__ = ("_of_slots", "holder", "keys", "values")

    def __init__(self, holder: Any, of_slots: bool = False) -> None:
        self.holder = holder
        self._of_slots = of_slots
        self.keys, self.values = self._read()

    @classmethod
    def of(cls, value: Any) -> list[Contents]:
        """One for each mutable part of `value`: its items, its `__dict__` and its slots."""
        found = [cls(value)] if isinstance(value, _MUTABLE_CONTAINERS) else []
        if type(getattr(value, "__dict__", None)) is dict:
            found.append(cls(vars(value)))
        if hasattr(type(value), "__slots__"):
            found.append(cls(value, of_slots=True))
        return found

    def current(self) -> Contents:
        """What the same holder holds by now."""
        return Contents(self.holder, self._of_slots)

    def has_changed(self) -> bool:
        """Whether an item has been added, removed or replaced by another object."""
        return not self._holds(self.values)

    def restore(self, values: list[Any] | None = None) -> None:
        """Write the saved items back; or `values` in their place, under the saved keys."""
        holder, values = self.holder, self.values if values is None else values
        if self._holds(values):
            return
        if self._of_slots:
            for name in _filled_slots(holder):
                object.__delattr__(holder, name)
            for name, value in zip(self.keys, values, strict=True):
                object.__setattr__(holder, name, value)
            return
        # The base class's methods, as a subclass's may forbid changes or have side effects.
        base: Any = next(kind for kind in _MUTABLE_CONTAINERS if isinstance(holder, kind))
        base.clear(holder)
        if isinstance(holder, dict):
            for key, value in zip(self.keys, values, strict=True):
                base.__setitem__(holder, key, value)
        elif isinstance(holder, set):
            base.update(holder, values)
        else:
            base.extend(holder, values)

    def _holds(self, values: list[Any]) -> bool:
        keys, present = self._read()
        return keys == self.keys and len(present) == len(values) and all(map(operator.is_, present, values))

    def _read(self) -> tuple[list[Any], list[Any]]:
        items = _filled_slots(self.holder) if self._of_slots else self.holder
        return (list(items), list(items.values())) if isinstance(items, dict) else ([], list(items))


def _filled_slots(value: Any) -> dict[str, Any]:
    found = {}
    for slot in slots(type(value)):
        with contextlib.suppress(AttributeError):
            found[slot.__name__] = object.__getattribute__(value, slot.__name__)
    return found
