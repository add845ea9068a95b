"""Undoes what reading its first batches has changed in a user's stream, so that the pass can begin again.

Which RNGs to seed by rank is known only after those batches, so they are then read a second time. A stream that counts
its passes, shuffles a list in place or has an RNG of its own would begin otherwise. The caller first tries `restore` in
a fork, and uses it only if it `is_complete` there, and the same batches then come again.
"""

from __future__ import annotations

import random
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from xltrain._compat.data_loader import frames_of_other_threads
from xltrain._utils.object_graph import RNG_TYPES, Contents, attributes, has_type, has_user_methods, is_user_code, walk
from xltrain.data.object_fingerprint import ObjectParts

_MAX_DEPTH = 4
_MAX_REFERENCES = 20_000
_MAX_SAVED_ITEMS = 1 << 20
_MAX_FOLLOWED_ITEMS = 64
_LOADER_THREADS = ("QueueFeederThread", "_pin_memory_loop")
"""What the names of a DataLoader's own threads contain. They end with its iterator."""


class StreamRewind:
    """A snapshot of an unread stream: the attributes, containers, arrays and RNG states of the user's own objects."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._fingerprints = ObjectParts(source).fingerprints()
        self._undo: list[Callable[[], object]] = []
        self._items_left = _MAX_SAVED_ITEMS
        self._threads = set(threading.enumerate())
        self._had_user_thread = _has_user_thread()
        walk([(None, source)], self._save, max_depth=_MAX_DEPTH, max_references=_MAX_REFERENCES)

    def is_possible(self) -> bool:
        """Not beside a thread of the stream's: it would go on with the first reading, or its writes would be undone."""
        if self._had_user_thread:
            return False
        started = set(threading.enumerate()) - self._threads
        return all(any(name in thread.name for name in _LOADER_THREADS) for thread in started)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def is_complete(self) -> bool:
        """After `restore`: whether no change is left. A flag that is reset alone could have an index filled twice."""
        return ObjectParts(self._source).fingerprints() == self._fingerprints

    def _save(self, _: None, value: Any) -> Iterable[tuple[None, Any]]:
        held: list[Any] = []
        if has_type(value, RNG_TYPES):
            self._save_rng(value)
        elif type(value) is np.ndarray and value.flags.owndata and value.flags.writeable:
            if value.size <= self._items_left:
                self._items_left -= value.size
                self._undo.append(partial(np.copyto, value, value.copy()))
        elif type(value) in (list, dict, set, deque) and len(value) <= self._items_left:
            self._items_left -= len(value)
            self._undo.append((contents := Contents(value)).restore)
            held = contents.values
        elif type(value) is tuple:
            held = list(value[: _MAX_FOLLOWED_ITEMS + 1])
        elif has_type(value, DataLoader):
            held = list(attributes(value).values())
        elif has_user_methods(type(value)) and not has_type(value, (torch.nn.Module, type)):
            self._undo.append(Contents(value, of_slots=True).restore)
            if type(value).__dictoffset__:  # Not by `vars`, which a lazy proxy may answer by building its target.
                self._undo.append(Contents(object.__getattribute__(value, "__dict__")).restore)
            held = list(attributes(value).values())
        elif has_type(value, (Dataset, Sampler)):  # A library's, which may hold the user's.
            held = [each for each in attributes(value).values() if has_type(each, (Dataset, Sampler, *RNG_TYPES))]
        return [(None, each) for each in held] if len(held) <= _MAX_FOLLOWED_ITEMS else ()

    def _save_rng(self, rng: Any) -> None:
        if isinstance(rng, np.random.Generator):
            self._undo.append(partial(setattr, rng.bit_generator, "state", rng.bit_generator.state))
        elif not isinstance(rng, random.Random):
            if rng is not torch.default_generator and rng is not np.random.random.__self__:  # type: ignore[attr-defined]
                self._undo.append(partial(rng.set_state, rng.get_state()))
        elif not isinstance(rng, random.SystemRandom) and rng is not random.random.__self__:  # type: ignore[attr-defined]
            self._undo.append(partial(rng.setstate, rng.getstate()))


def _has_user_thread() -> bool:
    """Whether another thread may be inside the user's code."""
    others = frames_of_other_threads()
    return others is None or any(is_user_code(frame.f_code) for top in others for frame, _ in traceback.walk_stack(top))
