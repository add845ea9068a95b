"""What users' datasets, samplers and functions are made of, read without running any of their code.

Random generators and open handles are left out. Large parts are sampled evenly, so the cost is bounded.
This file uses private names of `torch.utils.data`.
"""

from __future__ import annotations

import functools
import itertools
import logging
import random
import threading
import zlib
from collections import deque
from collections.abc import Iterator
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Sampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from xltrain._utils.batches import ARRAYS, ATOMS
from xltrain._utils.digests import hashed, some_values
from xltrain._utils.user_code import GENERATORS, globals_named_by, is_users
from xltrain.hooks import Run

_MOST_OBJECTS = 20_000
_MOST_MEMBERS = 64
_DEEPEST = 8
_SAMPLED_OBJECTS = 256
_SAMPLED_VALUES = 65_536
_SAMPLED_FROM_DISK = 1024
_MOST_CHARACTERS = 8 << 20
_LISTED_ITEMS = 32_768

_SEQUENCES = (list, tuple, deque)
_ITERATORS: tuple[type, ...] = (map, filter, zip, enumerate, type(iter([0])), type(iter((0,))), type(iter(range(0))))
_REFLECTION = {"getattr", "vars", "__dict__", "asdict", "astuple", "replace"}
_LEFT_OUT = (*GENERATORS, ModuleType, logging.Logger, threading.Thread, Run)


class Makeup:
    """The plain values and collections that `root` holds, by their path from it.

    With `code`, that includes the class attributes and the globals that the user's own functions name. With
    `named`, the user's own objects have only those of their attributes.
    """

    def __init__(self, root: Any, code: bool = True, named: set[str] | None = None) -> None:
        self.functions: list[FunctionType] = []
        """The user's own, with the constructors of the classes that they name."""
        self.parts: dict[str, Any] = {}
        self.generators: list[Any] = []
        self.datasets: dict[str, Any] = {}
        self.samplers: list[Any] = []
        waiting, seen = deque([("", root)]), set()
        for _ in range(_MOST_OBJECTS):
            if not waiting:
                break
            path, value = waiting.popleft()
            if _is(value, GENERATORS):
                self.generators.append(value)
            if _is(value, _LEFT_OUT) or id(value) in seen:
                continue
            try:
                members = _members(value, code)
            except Exception:  # Such as a dict that a thread is changing. The samples are compared all the same.
                continue
            if members is None:
                self.parts[path] = value
            else:
                seen.add(id(value))
                if _is(value, Dataset):
                    self.datasets[path] = value
                if _is(value, Sampler):
                    self.samplers.append(value)
                constructs = _is(value, type) and not path.endswith(".class")
                function = value.__init__ if constructs else value
                if _is(function, FunctionType) and is_users(function):
                    self.functions.append(function)
                if named is not None and _is_users_object(value):
                    for registry in ("_modules", "_parameters", "_buffers"):  # Where a Module keeps attributes.
                        members |= members.get(registry, {})
                    members = {name: each for name, each in members.items() if name in named or name[:2] == "__"}
                waiting.extend((f"{path}.{name}", member) for name, member in members.items())

    def fingerprints(self) -> dict[str, int]:
        return {path: fingerprint(part) for path, part in self.parts.items()}

    def generator_states(self) -> int:
        """A fingerprint of the random generators that `root` holds. The global ones are no part of it."""
        shared = {id(torch.default_generator), id(random.random.__self__), id(np.random.random.__self__)}  # type: ignore[attr-defined]
        return fingerprint([_state_of(each) for each in self.generators if id(each) not in shared])

    def names(self) -> set[str]:
        """The attributes, globals and strings that the user's functions in it mention."""
        return {name for function in self.functions for name in _mentions(function.__code__)}


def _state_of(generator: Any) -> Any:
    if _is(generator, random.SystemRandom):
        return None
    if _is(generator, random.Random):
        return hash(generator.getstate()[1])
    return generator.bit_generator.state if _is(generator, np.random.Generator) else generator.get_state()


def names_used_by(root: Any) -> set[str] | None:
    """The attributes of the user's own objects that running `root` can reach; None if it may reach any."""
    named = {"class", "forward"}
    while more := Makeup(root, named=named).names() - named:
        named |= more
    return None if named & _REFLECTION else named


def _mentions(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _mentions(constant)
        elif isinstance(constant, str):
            yield constant


def _is_users_object(value: Any) -> bool:
    """Whether it is a class, or an instance of one, that has the user's code and inherits no library's but torch's."""
    kinds = (value if _is(value, type) else type(value)).__mro__
    functions = [(kind, each) for kind in kinds for each in vars(kind).values() if _is(each, FunctionType)]
    foreign = {kind.__module__.partition(".")[0] for kind, each in functions if not is_users(each)}
    own = any(is_users(each) for _, each in functions)
    return own and foreign <= {"torch", "xltrain", "typing"} and not issubclass(kinds[0], (dict, *_SEQUENCES))


def differing(views: list[dict[str, int]]) -> set[str]:
    """The paths at which some of these fingerprints differ."""
    return {path for path in set().union(*views) if len({view.get(path) for view in views}) > 1}


def fingerprint(value: Any) -> int:
    """A fingerprint of what any value holds, which is the same in every process."""
    return hashed(_Description().of(value).encode(errors="replace"))


def length_of(part: Any) -> int | None:
    """How many items a part lists, if it is a list, range, array or table."""
    if _is(part, ARRAYS):
        return len(part) if part.ndim and not getattr(part, "is_nested", False) else None
    return len(part) if _is(part, (*_SEQUENCES, range)) or _is_table(part) else None


def items_of(part: Any) -> list[int]:
    """Fingerprints of the items in a part that has a length: all of them, or those at its two ends."""
    count = length_of(part) or 0
    plain = count > 0 and _is(part, (*_SEQUENCES, range)) and _is(part[0], ATOMS)
    half = _LISTED_ITEMS // (2 if plain or getattr(part, "ndim", 0) == 1 else 16)
    places = range(count) if count <= 2 * half else [*range(half), *range(count - half, count)]
    rows = part.iloc if _is_table(part) else part
    return [fingerprint(rows[place]) for place in places]


def _is(value: Any, kinds: type | tuple[type, ...]) -> bool:
    # `isinstance` would ask a lazy proxy for its class, and so open it.
    return issubclass(type(value), kinds)


def _is_table(value: Any) -> bool:
    # Dask's tables have an `iloc` too, but reading one runs a computation.
    return hasattr(type(value), "iloc") and any(kind.__module__.startswith("pandas") for kind in type(value).__mro__)


def _is_plain(value: Any) -> bool:
    return _is(value, (*ATOMS, *ARRAYS, range, set, frozenset, bytearray)) or _is_table(value)


def _members(value: Any, code: bool) -> dict[Any, Any] | None:
    """What an object, or a small container of objects, holds by name; None for a value or a collection of values."""
    if _is_plain(value):
        return None
    if _is(value, (dict, *_SEQUENCES)):
        if len(value) > _MOST_MEMBERS:
            return None
        members = dict(dict.items(value) if _is(value, dict) else enumerate(value))
        return None if all(_is(member, ATOMS) for member in members.values()) else members
    if _is(value, FunctionType):
        return _used_by(value, code)
    if _is(value, GeneratorType):
        return dict(value.gi_frame.f_locals) if code and value.gi_frame else {}
    if _is(value, _BaseDataLoaderIter):  # The rest is torch's own, such as the rank and a seed.
        return {name: vars(value).get(name) for name in ("_dataset", "_index_sampler", "_collate_fn")}
    if type(value) in _ITERATORS:
        return dict(enumerate(value.__reduce__()[1:])) if code else {}
    if type(value) is itertools.count:
        return {"next": repr(value)}
    if _is(value, MethodType):
        return {"self": value.__self__, "function": value.__func__}
    if _is(value, BuiltinMethodType):
        return {"self": value.__self__}
    if _is(value, functools.partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    if _is(value, (staticmethod, classmethod, property)):
        return {"function": value.fget if _is(value, property) else value.__func__}
    if _is(value, type):
        return _class_members(value) if code else {}
    return _attributes(value) | {"class": type(value)}


def _attributes(value: Any) -> dict[str, Any]:
    found = {}
    for kind in type(value).__mro__:
        slots = vars(kind).items() if "__slots__" in vars(kind) else ()
        for name in [name for name, slot in slots if _is(slot, MemberDescriptorType)]:
            try:
                found[name] = object.__getattribute__(value, name)
            except AttributeError:
                continue
    if type(value).__dictoffset__:
        found.update(object.__getattribute__(value, "__dict__"))
    return {name: each for name, each in found.items() if not name.startswith("_xltrain")}  # The engine's own marks.


def _class_members(kind: type) -> dict[str, Any]:
    """The attributes and methods of the user's own classes among `kind` and its bases."""
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        members = dict(vars(base))
        functions = [member for member in members.values() if _is(member, FunctionType)]
        if any(is_users(function) for function in functions) or (not functions and base.__module__ != "builtins"):
            found |= {name: each for name, each in members.items() if name[:2] != "__" or _is(each, FunctionType)}
    found.pop("__init__", None)  # All that it has read is in the attributes by now.
    return found


def _used_by(function: FunctionType, code: bool) -> dict[str, Any]:
    found: dict[str, Any] = {"defaults": function.__defaults__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # The variable is not set yet.
            continue
    if code and is_users(function):
        found |= {name: function.__globals__[name] for name in globals_named_by(function)}
    return found


def _evenly(items: Any, most: int) -> Any:
    return items[:: len(items) // most * 2 + 1] if len(items) > most else items


class _Description:
    """Text that tells values apart, made from a bounded number of them."""

    def __init__(self) -> None:
        self._left = _MOST_OBJECTS

    def of(self, value: Any, depth: int = 0) -> str:
        self._left -= 1
        try:
            return self._of(value, depth)
        except Exception:  # A plain loop reads none of this, so what can't be read is no fault.
            return type(value).__name__

    def _of(self, value: Any, depth: int) -> str:
        if _is(value, (str, bytes)) and len(value) > _SAMPLED_VALUES:
            return f"{len(value)}{_evenly(value, _SAMPLED_VALUES)!r}"
        if _is(value, (*ATOMS, range)):
            return repr(value)
        if self._left < 0 or depth == _DEEPEST or _is(value, (*_LEFT_OUT, type)):
            return ""
        if _is_table(value):
            return self.of(_evenly(value, _SAMPLED_OBJECTS).to_numpy(), depth + 1)
        if _is(value, (*ARRAYS, bytearray)):
            return self._array(value, depth)
        if _is(value, (set, frozenset)):
            return repr(sorted(self.of(item, depth + 1) for item in value)) if len(value) < self._left else "set"
        if _is(value, dict):
            return self._sequence(list(dict.keys(value)), depth) + self._sequence(list(dict.values(value)), depth)
        if _is(value, _SEQUENCES):
            return self._sequence(value if type(value) in (list, tuple) else list(value), depth)
        return type(value).__name__ + self.of(_members(value, code=False), depth + 1)

    def _sequence(self, items: Any, depth: int) -> str:
        sample = _evenly(items, _SAMPLED_OBJECTS if depth else _SAMPLED_VALUES)
        kinds = set(map(type, sample))
        characters = sum(len(item) for item in sample if type(item) in (str, bytes)) if kinds & {str, bytes} else 0
        if characters <= _MOST_CHARACTERS and all(issubclass(kind, ATOMS) for kind in kinds):
            return f"{len(items)}{sample!r}"
        return f"{len(items)}{[self.of(item, depth + 1) for item in _evenly(items, _SAMPLED_OBJECTS)]}"

    def _array(self, array: Any, depth: int) -> str:
        shape = () if getattr(array, "is_nested", False) else tuple(getattr(array, "shape", ()))
        if _is(array, Tensor) and (array.device.type not in ("cpu", "cuda") or torch.nn.parameter.is_lazy(array)):
            return "tensor"  # Reading it would run a graph.
        sample = some_values(array, _SAMPLED_FROM_DISK if _is(array, np.memmap) else _SAMPLED_VALUES)
        if sample.dtype.hasobject:
            return self._sequence(sample.tolist(), depth)
        return f"{shape}{zlib.crc32(sample.tobytes())}.{zlib.adler32(sample.tobytes())}"
