"""Turns one `Data` into windows of batches, pass after pass, in step with the other processes.

The feed reads one window ahead. Each process's count for that window is exchanged in the background
during the current step, so all know when a pass ends without waiting for each other.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from time import monotonic
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from xltrain import _randomness
from xltrain._batches import digest, signature, size_of
from xltrain._console import counted
from xltrain._settings import Limit
from xltrain.data import _layout
from xltrain.data._indexed import IndexedReader
from xltrain.data._lists import ListReader
from xltrain.data._reader import Context, Reader
from xltrain.data._scope import Scope
from xltrain.data._share import Share
from xltrain.data._source import Data, check_batches, is_function
from xltrain.data._streams import StreamReader, differs
from xltrain.errors import ConfigError, DataError, Interrupted, PeerError

_ENDLESS_BATCHES = 10_000
_AUDIT_WINDOWS = 256


class Window:
    """One step's batches on this process, with counts over all processes."""

    __slots__ = ("batches", "count", "error", "first_index", "same_shapes", "samples", "sizes")

    def __init__(self, batches: list[Any], error: BaseException | None = None) -> None:
        self.batches = batches
        self.sizes = sizes = list(map(size_of, batches))
        self.count = len(batches)
        self.samples = sum(filter(None, sizes))
        self.same_shapes = True
        """Whether all processes have as many batches, alike but for their tensors' values. Compared only on request."""
        self.first_index = 0
        self.error = error


@dataclass(frozen=True)
class Extent:
    """How long a pass says it is, over all processes."""

    batches: int
    steps: int


class Feed:
    """Call `next` for a window, use it, then call `settle`. All processes must do so together."""

    def __init__(
        self, data: Data, name: str, context: Context, window: int = 1, limit: Limit = None, limit_name: str = "limit"
    ) -> None:
        self.data = data
        self.name = name
        self.pass_index = 0
        self.batches = 0
        """Batches that all processes have used in this pass; likewise `samples`."""
        self.samples = 0
        self.total_samples = 0
        self.extent: Extent | None = None
        self.last_pass: Extent | None = None
        self.waited = 0.0
        """Seconds spent waiting for batches, other than each pass's first."""
        self.endless_advice: str | None = None
        """What to advise if a pass seems to have no end; None if that would be no problem."""
        self.frozen = False
        """Whether every pass is the first one again."""
        self.failed_together = False
        """Whether the data failed between two steps, with every process aware of it."""
        self._context = context
        self._alone = context.peers.world_size == 1
        self._window = window
        self._limit = limit
        self._limit_name = limit_name
        self._reader: Reader | None = None
        self._built_for = 0
        self._reused = False
        self._stale = False
        self._begun = False
        self._alarm = sys.maxsize
        self._own_batches = 0
        self._windows = 0
        self._stop: int | None = None
        self._ahead: Window | None = None
        self._collect: Callable[[], list[list[int]]] | None = None
        self._bookmark: dict[str, Any] | None = None
        self._expected: int | None = None

    @property
    def reader(self) -> Reader:
        """The reader of the source, for which the user's function is called if it hasn't been."""
        return self._reader or self._build(self._built_for)

    def measure(self) -> Extent | None:
        """The length of the coming pass, if all processes have one."""
        reader = self.reader
        if not self._begun:
            reader.announce(self.pass_index)
            if self._alone:
                self._measure()
            elif None not in self._context.peers.gather(reader.length()):
                self._begin()  # Whether a length is the whole or one process's part depends on who divides.
        return self.extent

    def next(self) -> Window:
        """The next window, from a new pass if the last one is over.

        It is empty only if a resumed pass turns out to have nothing left, and then needs no `settle`.
        """
        try:
            window = self._ahead or self._open()
            if window.error is not None:
                self.failed_together = True
                raise window.error
        except BaseException:
            self.failed_together |= self._alone
            raise
        if not window.count:
            return window
        self._context.watch.waiting_for = self.name
        began = monotonic()
        self._fetch()
        self.waited += monotonic() - began
        return window

    def settle(self, window: Window) -> bool:
        """Count `window` as used, and tell whether it was the last of its pass."""
        self.batches += window.count
        self.samples += window.samples
        self.total_samples += window.samples
        self._own_batches += len(window.batches)
        self._windows += 1
        ahead = self._ahead
        assert ahead is not None
        if not self._alone:
            self._agree(ahead)
            if self._windows == _AUDIT_WINDOWS:
                self.audit()
        if not ahead.count and ahead.error is None:
            self._finish()
            return True
        if self.batches >= self._alarm:
            self._warn_endless()
        return False

    def one_pass(self) -> Iterator[Window]:
        """The windows up to the end of the pass."""
        while True:
            window = self.next()
            window.first_index = self.batches + self._context.peers.rank if self.reader.by_engine else self._own_batches
            yield window
            if self.settle(window):
                return

    def reclaim(self, others: Iterable[Feed]) -> None:
        """Undo the `set_epoch` calls of feeds that share a dataset with this one."""
        if self._begun:
            self.reader.repeat_announcement([other.reader for other in others])

    def is_one_shot(self) -> bool:
        """Whether one pass is known to use the data up for good."""
        return not is_function(self.data.source) and self.reader.is_spent(cut=True)

    def owes_samples(self) -> bool:
        """Whether a true length has been reached in batches only because the workers end on short ones."""
        if self.extent is None or not self.extent.batches <= self.batches < self.extent.batches + self._slack():
            return False
        return self.samples < self.extent.batches * self.reader.source.batch_size

    def audit(self) -> None:
        """Warn, on all processes together, of what the pass has shown so far."""
        if self._reader is not None:
            self._reader.audit()

    def warn_if_longer(self) -> None:
        """For a run that ends in mid-pass: warn if the pass has outgrown its length."""
        if self.extent is not None and self.batches >= self.extent.batches + self._slack():
            self._warn_false_length(f"more than {self.batches:,}")

    def rewind(self, pass_index: int) -> None:
        """Drop the pass in progress, so that pass `pass_index` comes next."""
        if self._begun:
            self.reader.end()
            self._reused = True
            # Knowing now what the next pass would find lets a run that resumes here build the same source.
            if is_function(self.data.source):
                spent = self.data.reload or self._built_for > 0 or self.reader.is_spent(cut=self._stop is not None)
                self._stale = any(self._context.peers.gather(spent))
        self._begun, self._ahead, self.pass_index = False, None, pass_index
        self.batches = self.samples = self._own_batches = self._windows = 0

    def close(self, abruptly: bool = False) -> None:
        self._ahead = None
        if self._reader is not None:
            self._reader.close(abruptly)

    def passes_state(self) -> dict[str, Any]:
        """The part of `state_dict` that serves data which is always read from the start of a pass."""
        return {"pass": self.pass_index, "built_for": self.pass_index if self._stale else self._built_for}

    def state_dict(self) -> dict[str, Any]:
        """The place after the last settled window, as this process sees it."""
        if self._bookmark is not None:
            return self._bookmark
        reader = self.reader
        return {
            **self.passes_state(),
            "batches": self.batches,
            "own_batches": self._own_batches,
            "samples": self.samples,
            "windows": self._windows,
            "last_pass": self.last_pass and [self.last_pass.batches, self.last_pass.steps],
            "layout": _layout.of(reader),
            "reader": reader.mark() if self._begun or (self._reused and not self._stale) else None,
            "next": digest(reader.upcoming[0]) if self.batches and reader.upcoming else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go back to a saved place. The data is not touched until it is needed."""
        self.pass_index, self._built_for = state["pass"], state["built_for"]
        if "batches" in state:
            self._bookmark = state
            self.last_pass = state["last_pass"] and Extent(*state["last_pass"])

    def _build(self, pass_index: int) -> Reader:
        source: Any = self.data.source
        peers, seed = self._context.peers, self._context.seed
        if self._reader is not None:
            self._reader.close()
        if is_function(source):
            # Datasets write caches, so each host's first process goes ahead of the others.
            if peers.local_rank:
                peers.gather(None)
            # The seed is the same for every loader, so that functions which split one dataset agree.
            with Scope(_randomness.derive(seed, "build", pass_index), Share(peers.rank, peers.world_size, seed)):
                source = source()
            if not peers.local_rank:
                peers.gather(None)
            check_batches(self.name, source)
        kind: type[Reader] = StreamReader
        if isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset):
            kind = IndexedReader
        elif type(source) in (list, tuple):
            kind = ListReader
        self._reader = kind(source, self.name, self.data.shard, self._context)
        self._built_for, self._reused, self._stale = pass_index, False, False
        return self._reader

    def _measure(self) -> None:
        reader, limit, world = self.reader, self._limit, self._context.peers.world_size
        length, takers = reader.length(), world if reader.by_engine else 1
        if isinstance(limit, float):
            if length is None:
                raise ConfigError(
                    f"{self._limit_name}={limit} is a fraction of the {self.name} data's length, but "
                    f"{reader.no_length}. Give a whole number of batches, such as {self._limit_name}=100."
                )
            self._stop = math.floor(round(length * limit, 9))
        else:
            self._stop = None if limit is None else min(limit * takers, sys.maxsize)
        own = length if length is None or self._stop is None else min(length, self._stop)
        views = self._context.peers.gather((own, length))[: 1 if reader.by_engine else None]
        counts = [count for count, _ in views if count is not None]
        if len(counts) < len(views):
            self.extent = None
            return
        if isinstance(limit, float) and not any(counts) and (longest := max(stated or 0 for _, stated in views)):
            raise ConfigError(
                f"{self._limit_name}={limit} of {counted(longest, 'batch')} rounds down to none. "
                f"Give a larger fraction, {self._limit_name}=1 for one batch, or 0 to turn the stage off."
            )
        self.extent = Extent(sum(counts), math.ceil(max(counts) / (takers * self._window)))

    def _begin(self) -> None:
        reader, saved = self._build(self.pass_index) if self._stale else self.reader, self._bookmark
        self._context.watch.waiting_for = self.name
        reader.announce(self.pass_index)
        changes = {} if saved is None else _layout.changes(reader, saved["layout"])
        reader.begin(self.pass_index, saved["reader"] if saved and not changes else None)
        self._begun = True
        self._measure()
        known = max((each.batches for each in (self.extent, self.last_pass) if each is not None), default=0)
        watched = self.endless_advice is not None and self._stop is None
        self._alarm = (2 * known or _ENDLESS_BATCHES) if watched else sys.maxsize
        self._expected = None
        if saved is not None and saved["batches"] and _layout.can_continue(reader, saved, changes):
            self.batches, self.samples, self._windows = saved["batches"], saved["samples"], saved["windows"]
            self._own_batches = saved["own_batches"]
            # With another number of processes, only rank 0 still reads the batch that it read before.
            if _layout.PROCESSES not in changes or not self._context.peers.rank:
                self._expected = saved["next"]
        reader.start(self.batches if reader.by_engine else self._own_batches, self._stop, self._expected)

    def _open(self) -> Window:
        """Start a pass and agree on its first window."""
        if not self._begun:
            self._begin()
        window = self._fetch()
        if not self._alone:
            self._agree(window)
        if window.error is not None:
            return window
        if self._expected is not None and [self._expected] != [digest(batch) for batch in self.reader.upcoming[:1]]:
            self._context.console.warn(f"{self.name} differs", differs(self.name))
        self._bookmark = None
        if window.count:
            return window
        if self.batches:
            self._finish()
            return window
        if not (is_function(self.data.source) and self._reused):
            raise self.reader.empty_pass(
                self.pass_index, spent=self.last_pass is not None and not is_function(self.data.source)
            )
        self.rewind(self.pass_index)
        self._build(self.pass_index)
        return self._open()

    def _fetch(self) -> Window:
        reader = self._reader
        assert reader is not None
        try:
            window = Window(reader.take(self._window))
        except PeerError:
            raise
        except (Exception, Interrupted) as error:
            window = Window([], error)  # The steps before it still count.
        self._ahead = window
        if not self._alone:
            context = self._context
            shapes = hash(tuple(map(signature, window.batches))) if context.compare_shapes else 0
            counts = [window.count, window.samples, window.error is not None, reader.check, shapes]
            self._collect = context.peers.post(context.requests.outgoing() + counts)
        return window

    def _agree(self, window: Window) -> None:
        assert self._collect is not None
        rows, requests = self._collect(), self._context.requests
        requests.incoming(rows)
        counts, samples, failed, checks, shapes = list(zip(*rows, strict=True))[2:]
        window.count, window.samples, window.same_shapes = sum(counts), sum(samples), len(set(shapes)) == 1
        if window.error is not None:
            return
        if any(failed):
            window.error = PeerError(
                f"Rank {failed.index(1)} failed while reading the {self.name} data, so rank "
                f"{self._context.peers.rank} stops too. See that rank's error."
            )
        elif len(set(checks)) > 1:
            window.error = DataError(
                f"The {self.name} data began alike on all processes, so each kept its turn of the batches, but after "
                f'{counted(self.batches, "batch")} it differs between them. Set shard="self" if it divides itself '
                'among the processes, and shard="split" if not.'
            )

    def _slack(self) -> int:
        reader = self.reader
        return reader.slack * (1 if reader.by_engine else self._context.peers.world_size)

    def _finish(self) -> None:
        self.audit()
        if self.extent is not None and abs(self.batches - self.extent.batches) > self._slack():
            cut = self._stop is not None and self.batches > self.extent.batches
            self._warn_false_length(f"{'at least ' if cut else ''}{self.batches:,}")
        self.last_pass = Extent(self.batches, self._windows)
        self.rewind(0 if self.frozen else self.pass_index + 1)

    def _warn_false_length(self, actual: str) -> None:
        assert self.extent is not None
        self._context.console.warn(
            f"{self.name} length",
            f"The {self.name} data says that it has {counted(self.extent.batches, 'batch')}, but it has {actual}. "
            "Nothing is dropped. Correct its __len__ or remove it.",
        )

    def _warn_endless(self) -> None:
        self._alarm = sys.maxsize
        known = self.last_pass or self.extent
        expected = f", where {known.batches:,} were expected" if known else ""
        self._context.console.warn(
            f"{self.name} endless",
            f"The {self.name} data has given {counted(self.batches, 'batch')} in this pass{expected}, and may be "
            f"endless. {self.endless_advice}",
        )
