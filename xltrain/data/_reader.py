"""What the readers of map-style data and of streams have in common."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler

from xltrain import _randomness
from xltrain._peers import Peers
from xltrain.data._context import Context
from xltrain.data._share import Share
from xltrain.errors import DataError


class Reader:
    """Reads one source, a pass at a time: `begin`, `start`, `take` until it gives nothing, `end`."""

    map_style = False
    slack = 0
    """By how many batches a true length can be off, because each worker ends on a short batch."""
    check = 0
    """A fingerprint of all that was read, if it must be the same on every process."""

    def __init__(self, source: Any, name: str, shard: str, context: Context) -> None:
        self.source = source
        self.name = name
        self.shard = shard
        self.context = context
        self.by_engine = True
        """Whether all processes share one sequence of batches, of which each gets every n-th."""
        self.no_length = ""
        """Why `length` gave None."""
        self.upcoming: list[Any] = []
        """The batch at which the latest `take` began, if there was one."""
        self._index = 0
        self._announced = False

    def announce(self, index: int) -> None:
        """Tell the source which pass comes next, as its length may depend on that."""
        if not self._announced or index != self._index:
            self._index, self._announced = index, True
            set_epoch(self.source, index)

    def repeat_announcement(self, others: list[Reader]) -> None:
        """Tell the pass again to the parts of the source that `others` have since told theirs."""
        shared = {id(member) for other in others for member in _listeners(other.source)}
        for member in _listeners(self.source):
            if id(member) in shared:
                member.set_epoch(self._index)

    def length(self) -> int | None:
        """What `len` says of the source on this process."""
        # A DataLoader notes that it was asked, and later warns by itself.
        asked = copy.copy(self.source) if isinstance(self.source, DataLoader) else self.source
        try:
            return len(asked)
        except (TypeError, NotImplementedError) as error:
            inner = self.source
            if isinstance(inner, DataLoader):
                inner = (
                    inner.dataset
                    if not self.map_style
                    else getattr(inner._index_sampler, "sampler", inner._index_sampler)
                )
            kind = type(inner).__name__
            if hasattr(inner, "__len__"):
                self.no_length = f"{kind}.__len__ raised {type(error).__name__}" + (f": {error}" if str(error) else "")
            else:
                self.no_length = f"{kind} has no __len__"
            return None

    def begin(self, index: int, mark: dict[str, Any] | None) -> None:
        """Prepare pass `index` and settle `by_engine`, on all processes together.

        `mark` is what `mark()` gave in a run with as many processes and workers.
        """
        self.announce(index)
        self._announced = False
        self.upcoming = []

    def start(self, skip: int, stop: int | None, expected: int | None) -> None:
        """Read from batch `skip` up to batch `stop`. `expected` is the first one's digest, if known."""
        raise NotImplementedError

    def take(self, count: int) -> list[Any]:
        """This process's next `count` batches, or fewer at the end."""
        raise NotImplementedError

    def mark(self) -> dict[str, Any]:
        """What, besides the counts, it takes to come back to the start of the latest `take`."""
        return {"by_engine": self.by_engine}

    def is_spent(self, cut: bool) -> bool:
        """Whether the source is known not to start over, after a pass that may have been `cut` short."""
        return False

    def empty_pass(self, index: int, spent: bool) -> DataError:
        """The error for a pass without batches."""
        source = self.source
        lead = f"The {self.name} data ({type(source.dataset if isinstance(source, DataLoader) else source).__name__})"
        if spent:
            return DataError(
                f"{lead} gave no batches in pass {index + 1}: it is spent, as a generator is after one reading. Pass a "
                "function that builds it, such as lambda: make_loader(), or create the generator in __iter__."
            )
        if getattr(source, "drop_last", False):
            return DataError(
                f"{lead} gave no batches: drop_last=True drops the only one if there are fewer than "
                f"batch_size={source.batch_size} samples. Use drop_last=False or a smaller batch_size."
            )
        return DataError(
            f"{lead} gave no batches, and a pass needs at least one. It is empty, or a generator that has been read "
            "already. Check its paths and filters."
        )

    def speed_advice(self) -> str:
        """What would make the batches come faster."""
        if not isinstance(self.source, DataLoader):
            return "Do less work a sample, or make the batches in more DataLoader workers (num_workers)."
        return f"Raise num_workers (now {self.source.num_workers}), or do less work a sample."

    def audit(self) -> None:
        """Look, on all processes together, for signs that the division is wrong."""

    def end(self) -> None:
        """Let go of the pass."""

    def close(self, abruptly: bool = False) -> None:
        """Let go of everything, persistent workers too."""

    def _seed(self, purpose: str) -> int:
        return _randomness.derive(self.context.seed, self.name, self._index, purpose)

    def _share(self) -> Share:
        peers = self.context.peers if self.shard != "split" else Peers()
        return Share(peers.rank, peers.world_size, self.context.seed)

    def _say(self, text: str) -> None:
        self.context.console.say(f"data: {self.name}: {text}")

    def _warn(self, cause: str, text: str) -> None:
        self.context.console.warn(f"{self.name} {cause}", text)


def _is_part(value: object) -> bool:
    return isinstance(value, (Dataset, Sampler, DataLoader)) or hasattr(type(value), "set_epoch")


def _family(source: Any, seen: set[int]) -> Iterator[Any]:
    """`source` and the datasets, samplers and loaders inside it, innermost first."""
    seen.add(id(source))
    for name, value in list(getattr(source, "__dict__", {}).items()):
        # A list is looked through only if it begins like a list of datasets, for it may hold millions of samples.
        several = isinstance(value, (list, tuple)) and bool(value) and (name == "pipeline" or _is_part(value[0]))
        for member in value if several else [value]:
            if id(member) not in seen and (_is_part(member) or name in ("dataset", "sampler", "batch_sampler")):
                yield from _family(member, seen)
    yield source


def _listeners(source: Any) -> list[Any]:
    found = []
    for member in _family(source, set()):
        with contextlib.suppress(KeyError):  # Some datasets look attributes up in a dict.
            if callable(getattr(member, "set_epoch", None)):
                found.append(member)
    return found


def set_epoch(source: Any, index: int) -> None:
    """Tell the pass to everything in `source` that listens. A wrapper has the last word."""
    for member in _listeners(source):
        member.set_epoch(index)
