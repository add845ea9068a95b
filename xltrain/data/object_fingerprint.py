"""Fingerprints of users' datasets, samplers and functions, made without running any of their code.

They show whether an object differs between ranks, or has changed since an earlier time, and in which attribute. RNGs
and open handles are left out. Large parts are sampled evenly, so the cost is bounded. Checkpoints hold values of
`fingerprint`, and of lists found with `follow_code=False`, so those must not change.
"""

from __future__ import annotations

import itertools
import logging
import random
import threading
import zlib
from collections import deque
from collections.abc import Iterable
from types import BuiltinMethodType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Sampler

from xltrain._compat.data_loader import ITERATOR_TYPES, iterator_parts
from xltrain._utils.batches import ARRAYS, ATOMS
from xltrain._utils.digests import hashed, sample_values
from xltrain._utils.object_graph import (
    RNG_TYPES,
    attributes,
    closure_variables,
    global_variables,
    has_type,
    is_user_function,
    mentioned_names,
    walk,
    wrapped_parts,
)
from xltrain.errors import ConfigError
from xltrain.hooks import Run

_MAX_OBJECTS = 20_000
_MAX_MEMBERS = 64
"""A container with more items is fingerprinted as one value."""
_MAX_DEPTH = 8
_SAMPLED_OBJECTS = 256
_SAMPLED_VALUES = 65_536
_SAMPLED_FROM_DISK = 1024
_MAX_CHARACTERS = 8 << 20
_LISTED_ITEMS = 32_768

_SEQUENCES = (list, tuple, deque)
_ITERATORS: tuple[type, ...] = (map, filter, zip, enumerate, type(iter([0])), type(iter((0,))), type(iter(range(0))))
_REFLECTION = {"getattr", "vars", "__dict__", "asdict", "astuple", "replace"}
_IGNORED = (*RNG_TYPES, ModuleType, logging.Logger, threading.Thread, Run)


class ObjectParts:
    """All that `root` holds, directly or not, sorted by kind. Paths such as `.dataset.files` lead from it to a part.

    Args:
        follow_code: Whether to include class attributes, running generators, and the globals of the user's functions.
        only_names: If given, the only attributes of the user's own objects that are followed.
    """

    def __init__(self, root: Any, follow_code: bool = True, only_names: set[str] | None = None) -> None:
        self.values: dict[str, Any] = {}
        """Plain values, and collections of them, by path."""
        self.datasets: dict[str, Any] = {}
        self.samplers: list[Any] = []
        self.rngs: list[Any] = []
        self._functions: list[FunctionType] = []
        """The user's own, with the constructors of the classes that they name."""
        self._follow_code = follow_code
        self._only_names = only_names
        walk([("", root)], self._visit, max_references=_MAX_OBJECTS)

    def fingerprints(self) -> dict[str, int]:
        """One for each of the `values`, by path."""
        return {path: fingerprint(value) for path, value in self.values.items()}

    def rng_fingerprint(self) -> int:
        """A fingerprint of the states of the `rngs`, other than the global ones."""
        shared = {id(torch.default_generator), id(random.random.__self__), id(np.random.random.__self__)}  # type: ignore[attr-defined]
        return fingerprint([_rng_state(rng) for rng in self.rngs if id(rng) not in shared])

    def mentioned_names(self) -> set[str]:
        """The attributes, globals and strings that the user's functions in it mention."""
        return {name for function in self._functions for name in mentioned_names(function.__code__)}

    def _visit(self, path: str, value: Any) -> Iterable[tuple[str, Any]] | None:
        if has_type(value, RNG_TYPES):
            self.rngs.append(value)
        if has_type(value, _IGNORED):
            return None
        try:
            members = _members(value, self._follow_code)
        except ConfigError:
            raise
        except Exception:  # Such as a dict that a thread is changing. The samples are compared all the same.
            return None
        if members is None:
            self.values[path] = value
            return None
        if has_type(value, Dataset):
            self.datasets[path] = value
        if has_type(value, Sampler):
            self.samplers.append(value)
        function = value.__init__ if has_type(value, type) and not path.endswith(".class") else value
        if is_user_function(function):
            self._functions.append(function)
        if self._only_names is not None and _is_user_object(value):
            if has_type(value, torch.nn.Module):  # It keeps its layers and tensors in dicts, by attribute name.
                for table in [each for name, each in members.items() if name[:1] == "_" and type(each) is dict]:
                    members = {name: each for name, each in table.items() if type(name) is str} | members
            members = {name: each for name, each in members.items() if name in self._only_names or name[:2] == "__"}
        return [(f"{path}.{name}", member) for name, member in members.items()]


def reachable_names(root: Any) -> set[str] | None:
    """The attributes of the user's own objects that running `root` can reach; None if it may reach any."""
    names = {"class", "forward"}
    while more := ObjectParts(root, only_names=names).mentioned_names() - names:
        names |= more
    return None if names & _REFLECTION else names


def differing_paths(fingerprints: list[dict[str, int]]) -> set[str]:
    """The paths at which several results of `ObjectParts.fingerprints` differ."""
    return {path for path in set().union(*fingerprints) if len({each.get(path) for each in fingerprints}) > 1}


def fingerprint(value: Any) -> int:
    """A fingerprint of what any value holds, which is the same in every process."""
    return hashed(_Describer().describe(value).encode(errors="replace"))


def length_of(value: Any) -> int | None:
    """How many items a value has, if it is a list, range, array or table."""
    if has_type(value, ARRAYS):
        return len(value) if value.ndim and not getattr(value, "is_nested", False) else None
    return len(value) if has_type(value, (*_SEQUENCES, range)) or _is_table(value) else None


def item_fingerprints(value: Any) -> list[int]:
    """For a value that has a `length_of`: the fingerprints of all its items, or of those at its two ends."""
    count = length_of(value) or 0
    plain = count > 0 and has_type(value, (*_SEQUENCES, range)) and has_type(value[0], ATOMS)
    half = _LISTED_ITEMS // (2 if plain or getattr(value, "ndim", 0) == 1 else 16)
    indices = range(count) if count <= 2 * half else [*range(half), *range(count - half, count)]
    rows = value.iloc if _is_table(value) else value
    return [fingerprint(rows[index]) for index in indices]


def _members(value: Any, follow_code: bool) -> dict[Any, Any] | None:
    """What an object, or a small container of objects, holds by name; None for a value or a collection of values."""
    if has_type(value, (*ATOMS, *ARRAYS, range, set, frozenset, bytearray)) or _is_table(value):
        return None
    if has_type(value, (dict, *_SEQUENCES)):
        if len(value) > _MAX_MEMBERS:
            return None
        members = dict(dict.items(value) if has_type(value, dict) else enumerate(value))
        return None if all(has_type(member, ATOMS) for member in members.values()) else members
    if has_type(value, FunctionType):
        named = global_variables(value) if follow_code and is_user_function(value) else {}
        return {"defaults": value.__defaults__} | closure_variables(value) | named
    if has_type(value, GeneratorType):
        return dict(value.gi_frame.f_locals) if follow_code and value.gi_frame else {}
    if has_type(value, ITERATOR_TYPES):  # The rest is torch's own, such as the rank and a seed.
        return iterator_parts(value)
    if type(value) in _ITERATORS:
        return dict(enumerate(value.__reduce__()[1:])) if follow_code else {}
    if type(value) is itertools.count:
        return {"next": repr(value)}
    if has_type(value, BuiltinMethodType):
        return {"self": value.__self__}
    if (wrapped := wrapped_parts(value)) is not None:
        return wrapped
    if has_type(value, type):
        return _class_members(value) if follow_code else {}
    # The engine marks some of the user's objects with attributes of its own.
    own = {name: each for name, each in attributes(value).items() if not name.startswith("_xltrain")}
    return own | {"class": type(value)}


def _class_members(kind: type) -> dict[str, Any]:
    """The attributes and methods of the user's own classes among `kind` and its bases."""
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        members = dict(vars(base))
        functions = [member for member in members.values() if type(member) is FunctionType]
        if any(map(is_user_function, functions)) or (not functions and base.__module__ != "builtins"):
            found |= {name: each for name, each in members.items() if name[:2] != "__" or type(each) is FunctionType}
    found.pop("__init__", None)  # All that it has read is in the attributes by now.
    return found


def _is_user_object(value: Any) -> bool:
    """Whether it is a class, or an instance of one, that has the user's code and inherits no library's but torch's."""
    kinds = (value if has_type(value, type) else type(value)).__mro__
    functions = [(kind, each) for kind in kinds for each in vars(kind).values() if type(each) is FunctionType]
    libraries = {kind.__module__.partition(".")[0] for kind, each in functions if not is_user_function(each)}
    own = any(is_user_function(each) for _, each in functions)
    return own and libraries <= {"torch", "xltrain", "typing"} and not issubclass(kinds[0], (dict, *_SEQUENCES))


def _is_table(value: Any) -> bool:
    # Dask's tables have an `iloc` too, but reading one runs a computation.
    return hasattr(type(value), "iloc") and any(kind.__module__.startswith("pandas") for kind in type(value).__mro__)


def _rng_state(rng: Any) -> Any:
    if has_type(rng, random.SystemRandom):
        return None
    if has_type(rng, random.Random):
        return hash(rng.getstate()[1])
    return rng.bit_generator.state if has_type(rng, np.random.Generator) else rng.get_state()


def _sample_evenly(items: Any, limit: int) -> Any:
    return items[:: len(items) // limit * 2 + 1] if len(items) > limit else items


class _Describer:
    """Makes the text that `fingerprint` hashes, from a bounded number of objects."""

    def __init__(self) -> None:
        self._objects_left = _MAX_OBJECTS

    def describe(self, value: Any, depth: int = 0) -> str:
        self._objects_left -= 1
        try:
            return self._any(value, depth)
        except Exception:  # A plain loop reads none of this, so what can't be read is no fault.
            return type(value).__name__

    def _any(self, value: Any, depth: int) -> str:
        if has_type(value, (str, bytes)) and len(value) > _SAMPLED_VALUES:
            return f"{len(value)}{_sample_evenly(value, _SAMPLED_VALUES)!r}"
        if has_type(value, (*ATOMS, range)):
            return repr(value)
        if self._objects_left < 0 or depth == _MAX_DEPTH or has_type(value, (*_IGNORED, type)):
            return ""
        if _is_table(value):
            return self.describe(_sample_evenly(value, _SAMPLED_OBJECTS).to_numpy(), depth + 1)
        if has_type(value, (*ARRAYS, bytearray)):
            return self._array(value, depth)
        if has_type(value, (set, frozenset)):
            if len(value) >= self._objects_left:
                return "set"
            return repr(sorted(self.describe(item, depth + 1) for item in value))
        if has_type(value, dict):
            return self._sequence(list(dict.keys(value)), depth) + self._sequence(list(dict.values(value)), depth)
        if has_type(value, _SEQUENCES):
            return self._sequence(value if type(value) in (list, tuple) else list(value), depth)
        return type(value).__name__ + self.describe(_members(value, follow_code=False), depth + 1)

    def _sequence(self, items: Any, depth: int) -> str:
        sample = _sample_evenly(items, _SAMPLED_OBJECTS if depth else _SAMPLED_VALUES)
        kinds = set(map(type, sample))
        characters = sum(len(item) for item in sample if type(item) in (str, bytes)) if kinds & {str, bytes} else 0
        if characters <= _MAX_CHARACTERS and all(issubclass(kind, ATOMS) for kind in kinds):
            return f"{len(items)}{sample!r}"
        return f"{len(items)}{[self.describe(item, depth + 1) for item in _sample_evenly(items, _SAMPLED_OBJECTS)]}"

    def _array(self, array: Any, depth: int) -> str:
        shape = () if getattr(array, "is_nested", False) else tuple(getattr(array, "shape", ()))
        if has_type(array, Tensor) and (array.device.type not in ("cpu", "cuda") or torch.nn.parameter.is_lazy(array)):
            return "tensor"  # Reading it would run a graph.
        sample = sample_values(array, _SAMPLED_FROM_DISK if has_type(array, np.memmap) else _SAMPLED_VALUES)
        if sample.dtype.hasobject:
            return self._sequence(sample.tolist(), depth)
        return f"{shape}{zlib.crc32(sample.tobytes())}.{zlib.adler32(sample.tobytes())}"
