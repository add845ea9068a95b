"""Iterates a user's stream on one rank, with or without a DataLoader and workers, and takes and restores its state."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from torch.utils.data import DataLoader

from xltrain.data.loader_copy import LoaderCopy, dataset_of, has_readable_state, has_state_methods, is_torchdata
from xltrain.data.scope import DataRank, lazily
from xltrain.data.sharding.stream_workers import StreamWorkers

_LOADER_STATE = "__loader__"


class StreamSource:
    """Gives `IterableReader` one interface to a plain iterable, a DataLoader, and a DataLoader with `workers`."""

    def __init__(self, source: Any, workers: StreamWorkers | None, data_rank: DataRank) -> None:
        self.stream: Any = dataset_of(source)
        self._source = source
        self._workers = workers
        self._data_rank = data_rank
        self._loader_copy: LoaderCopy | None = None
        held = [self.stream, *getattr(self.stream, "__dict__", {}).values()]
        self._generator_objects = [each for each in held if isinstance(each, GeneratorType)]
        self._loader_has_state = _loader_has_state(source)
        # Workers read copies of the stream, whose states only the loader can collect.
        self._stream_has_state = workers is None and has_readable_state(self.stream)
        self.is_stateful = self._loader_has_state or self._stream_has_state
        """Whether `state_dict` can tell the position in a pass."""
        self.carries_state = self.is_stateful and not (workers is not None and is_torchdata(source))
        """Whether its state at the end of a pass bears on the next."""
        self.hides_state = has_state_methods(self.stream) and not (self.is_stateful or has_readable_state(self.stream))
        """Whether it has a state that can't be read. Such a stream may count its passes as they begin."""

    def open(self, index: int, seed: int, first_seed: int, state: Any) -> Iterator[Any]:
        """The batches of pass `index`, or those that follow `state`. `first_seed` is for persistent workers."""
        if self._workers is not None:
            return self._workers.batches(index, seed, first_seed, state)
        if isinstance(self._source, DataLoader) and (self._loader_copy is None or self._loader_copy.is_stale()):
            self._loader_copy = LoaderCopy(self._source, self._data_rank)
        if isinstance(state, dict) and _LOADER_STATE in state and self._loader_copy is not None:
            self._loader_copy.loader.load_state_dict(state[_LOADER_STATE])
        elif state is not None:
            self.stream.load_state_dict(state)
        return lazily(lambda: self._source) if self._loader_copy is None else self._loader_copy.iterate(seed)

    def is_spent(self, cut: bool) -> bool:
        """Whether it is known not to start over, after a pass that may have been `cut` short."""
        if self._workers is not None:  # New workers get a fresh copy of a generator.
            return bool(self._generator_objects) and self._source.persistent_workers
        if isinstance(self._source, (zip, map, filter)) or type(self._source).__module__ == "itertools":
            return True
        return any(cut or generator.gi_frame is None for generator in self._generator_objects)

    def state_dict(self) -> Any:
        if self._workers is not None:
            return copy.deepcopy(self._workers.state_dict())
        if self._loader_has_state and self._loader_copy is not None:
            return {_LOADER_STATE: copy.deepcopy(self._loader_copy.loader.state_dict())}
        return self.stream_state()

    def stream_state(self) -> Any:
        """The state of the stream itself, if it is read in this process and has one."""
        return copy.deepcopy(self.stream.state_dict()) if self._stream_has_state else None

    def reset(self, stream_state: Any) -> None:
        """Forget what has been read since `stream_state` was taken."""
        self.close()
        if stream_state is not None:
            self.stream.load_state_dict(stream_state)

    def close(self, abruptly: bool = False) -> None:
        self._loader_copy = None
        if self._workers is not None:
            self._workers.close(abruptly)


def _loader_has_state(source: Any) -> bool:
    """Whether `source` is a DataLoader with a state of its own. torchdata's only collects its stream's."""
    if not isinstance(source, DataLoader) or not has_readable_state(source):
        return False
    return has_state_methods(source.dataset) or not is_torchdata(source)
