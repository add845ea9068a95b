"""Where a chain that is replayed gets its items: a sequence that it divides, or the user's own iterable."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import get_worker_info

from xltrain.data.scope import DataRank, current_data_rank
from xltrain.data.stages._seeding import permutation
from xltrain.errors import DataError


@dataclass(frozen=True)
class Reading:
    """One reader's pass over a chain. `pass_index` is None where nobody calls `set_epoch`."""

    share: DataRank
    seed: int
    pass_index: int | None
    rounds: int = 0
    """How many rounds of a `repeat` have gone before. With each, the readers move on to the next part."""

    def shared_seed(self) -> int:
        """The same for all readers of this pass."""
        return random.Random(f"{self.share.seed} {self.seed} {self.pass_index}").getrandbits(62)

    def own_seed(self, *place: object) -> int:
        """New in each pass. Without a pass index it comes from torch's generator, as a `RandomSampler`'s does."""
        drawn = int(torch.randint(2**62, (), device="cpu")) if self.pass_index is None else 0
        return random.Random(f"{self.shared_seed()} {drawn} {place}").getrandbits(62)


@dataclass(frozen=True)
class Divided:
    """A sequence of which each worker of each process reads its own part."""

    items: Any
    shuffle: bool
    divides_itself = True

    def set_epoch(self, pass_index: int) -> None:
        forward_epoch(self.items, pass_index)

    def reader(self, reading: Reading) -> tuple[int, int]:
        reader, readers = current_reader(reading.share)
        return (reader + reading.rounds) % readers, readers

    def read(self, reading: Reading) -> Iterator[Any]:
        for position in self._positions(reading):
            yield self.items[position]

    def _positions(self, reading: Reading) -> Iterator[int]:
        reader, readers = self.reader(reading)
        if not self.shuffle:
            yield from range(reader, len(self.items), readers)
            return
        mine = permutation(len(self.items), reading.shared_seed())[reader::readers]
        if reading.pass_index is None:
            # Readers that can't agree on the pass keep their parts, and each reorders its own.
            mine = mine[permutation(len(mine), reading.own_seed(reader))]
        for start in range(0, len(mine), 1024):
            yield from mine[start : start + 1024].tolist()


@dataclass(frozen=True)
class Borrowed:
    """The user's iterable, or a function that makes one. Dividing it is up to the user or the engine."""

    items: Iterable[Any] | Callable[[], Iterable[Any]]

    @property
    def divides_itself(self) -> bool:
        return bool(getattr(self.items, "_divides_itself", False))

    def set_epoch(self, pass_index: int) -> None:
        forward_epoch(self.items, pass_index)

    def reader(self, reading: Reading) -> None:
        """Unknown on purpose: copies that shuffled by worker or rank would pass for parts of a divided stream."""

    def read(self, reading: Reading) -> Iterator[Any]:
        items = self.items
        if not isinstance(items, Iterable) and callable(items):
            items = items()
            if reading.pass_index is not None:
                forward_epoch(items, reading.pass_index)
        # Not `yield from`, which would close the user's generator when a pass is left early.
        for item in items:  # noqa: UP028
            yield item


def current_reader(share: DataRank) -> tuple[int, int]:
    """This reader's number, and how many there are. Ranks alternate first, so that few items spread over them."""
    worker = get_worker_info()
    index, workers = (0, 1) if worker is None else (worker.id, worker.num_workers)
    return share.rank + index * share.world_size, workers * share.world_size


def undivided(outputs: Iterable[Any]) -> Iterable[Any]:
    """What a `flat_map` makes of an item that only this reader has."""
    if getattr(outputs, "_divides_itself", False) and current_reader(current_data_rank())[1] > 1:
        raise DataError(
            "flat_map() was given a function that returns a chain from records() or source(). That would divide each "
            "reader's part among the readers again, and lose the rest. Give records() the list of all the files, or "
            "return a list or a generator of your own."
        )
    return outputs


def forward_epoch(items: object, pass_index: int) -> None:
    set_epoch = getattr(items, "set_epoch", None)
    if callable(set_epoch) and not isinstance(items, type):
        set_epoch(pass_index)
