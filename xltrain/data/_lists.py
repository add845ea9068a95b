"""Reads lists of ready batches."""

from __future__ import annotations

from typing import Any

from xltrain._batches import digest
from xltrain.data._reader import Reader

_COMPARED_BATCHES = 256
DIFFERENT = "differs between processes, so each reads all of its own"


def spread(length: int, count: int) -> list[int]:
    return sorted({index * (length - 1) // (count - 1) for index in range(count)}) if length else []


class ListReader(Reader):
    """A list or tuple of ready batches."""

    map_style = True

    def begin(self, index: int, mark: dict[str, Any] | None) -> None:
        super().begin(index, mark)
        peers = self.context.peers
        self.by_engine = peers.world_size == 1 or self.shard == "split"
        if not self.by_engine and self.shard == "auto":
            sample = [digest(self.source[at]) for at in spread(len(self.source), _COMPARED_BATCHES)]
            views = peers.gather((len(self.source), sample))
            self.by_engine = all(view == views[0] for view in views)
            self._say("the engine deals the batches to the processes" if self.by_engine else DIFFERENT)

    def start(self, skip: int, stop: int | None, expected: int | None) -> None:
        peers = self.context.peers
        first, stride = (skip + peers.rank, peers.world_size) if self.by_engine else (skip, 1)
        self._batches, self._at = self.source[first:stop:stride], 0

    def take(self, count: int) -> list[Any]:
        at = self._at
        self._at = at + count
        self.upcoming = batches = self._batches[at : at + count]
        return batches
