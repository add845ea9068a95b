"""Reads lists of ready batches."""

from __future__ import annotations

import sys
from typing import Any

from xltrain._utils.digests import sample_digests
from xltrain.data._makeup import fingerprint
from xltrain.data.division._overlap import RankOverlap
from xltrain.data.division._verdict import BUILD_ALIKE, DEALT, PARTS, Verdict, doubtful
from xltrain.data.readers._base import Reader


class ListReader(Reader):
    """A list or tuple of ready batches."""

    map_style = True
    _compared: list[int] | None = None
    """The identities of the batches that `_verdict` is about."""

    def foresee_division(self, mark: dict[str, Any] | None) -> bool:
        self.by_engine = self._divide().by_engine
        return True

    def begin(self, index: int, mark: dict[str, Any] | None) -> None:
        super().begin(index, mark)
        self._adopt(self._divide())

    def start(self, skip: int, stop: int | None, expected: int | None) -> None:
        self._at, self._stride = self._place_in_turns(skip)
        self._stop = sys.maxsize if stop is None else stop

    def take(self, count: int) -> list[Any]:
        at = self._at
        self._at = at + count * self._stride
        self.upcoming = batches = self.source[at : min(self._at, self._stop) : self._stride]
        return batches  # type: ignore[no-any-return]

    def _divide(self) -> Verdict:
        comm = self.context.comm
        if comm.world_size == 1 or self.shard != "auto":
            return Verdict(by_engine=comm.world_size == 1 or self.shard == "split")
        identities = list(map(id, self.source))
        if any(comm.all_gather(identities != self._compared)):
            contents = comm.all_gather(hash(tuple(map(fingerprint, self.source))))
            self._verdict = DEALT if len(set(contents)) == 1 else self._compare_samples()
            self._compared = identities
        return self._verdict

    def _compare_samples(self) -> Verdict:
        overlap = RankOverlap(self.context.comm, sample_digests)
        overlap.note(self.source)
        if overlap.shows_copies():
            return doubtful(
                "its list has the same samples on several of them, in another order or among others", BUILD_ALIKE
            )
        return PARTS
