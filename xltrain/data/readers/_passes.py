"""Opens a stream's passes on one process, with or without workers, and takes and restores its state."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from xltrain.data._loaders import LoaderCopy
from xltrain.data._states import gives_state, has_state, is_torchdatas, loader_gives_state
from xltrain.data.division._workers import Workers
from xltrain.data.scope import DataRank, lazily

_BY_LOADER = "__loader__"


class Passes:
    """A source that is not map-style. `workers` runs it, if it is a DataLoader that has any."""

    def __init__(self, source: Any, workers: Workers | None, share: DataRank) -> None:
        self.workers = workers
        self.stream: Any = source.dataset if isinstance(source, DataLoader) else source
        self._source = source
        self._share = share
        self._copy: LoaderCopy | None = None
        self._by_loader = loader_gives_state(source)
        # Workers read copies of the stream, whose states only the loader can collect.
        self._by_stream = workers is None and gives_state(self.stream)
        self.is_stateful = self._by_loader or self._by_stream
        self.carries_state = self.is_stateful and not (workers is not None and is_torchdatas(source))
        """Whether its state at the end of a pass bears on the next."""
        self.keeps_state_to_itself = has_state(self.stream) and not (self.is_stateful or gives_state(self.stream))
        """Whether it has a state that can't be had. Such a stream may count its passes as they begin."""

    def open(self, index: int, seed: int, first_seed: int, state: Any) -> Iterator[Any]:
        """The batches of pass `index`, or those that follow `state`."""
        if self.workers is not None:
            return self.workers.batches(index, seed, first_seed, state)
        if isinstance(self._source, DataLoader) and (self._copy is None or self._copy.is_stale()):
            self._copy = LoaderCopy(self._source, self._share)
        if isinstance(state, dict) and _BY_LOADER in state and self._copy is not None:
            self._copy.loader.load_state_dict(state[_BY_LOADER])
        elif state is not None:
            self.stream.load_state_dict(state)
        return lazily(lambda: self._source) if self._copy is None else self._copy.iterate(seed)

    def state_dict(self) -> Any:
        if self.workers is not None:
            return copy.deepcopy(self.workers.state_dict())
        if self._by_loader and self._copy is not None:
            return {_BY_LOADER: copy.deepcopy(self._copy.loader.state_dict())}
        return self.stream_state()

    def stream_state(self) -> Any:
        """The state of the stream itself, if it is read in this process and has one."""
        return copy.deepcopy(self.stream.state_dict()) if self._by_stream else None

    def start_over(self, stream_state: Any) -> None:
        """Forget what has been read since `stream_state` was taken."""
        self.close()
        if stream_state is not None:
            self.stream.load_state_dict(stream_state)

    def close(self, abruptly: bool = False) -> None:
        self._copy = None
        if self.workers is not None:
            self.workers.close(abruptly)
