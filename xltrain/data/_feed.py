"""Turns one `Data` into windows of batches, pass after pass, in step with the other processes.

The feed reads one window ahead. Each process's count for that window is exchanged in the background
during the current step, so all know when a pass ends without waiting for each other.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import Any

from xltrain._digests import digest
from xltrain._settings import Limit
from xltrain.data import _layout
from xltrain.data._context import Context
from xltrain.data._epochs import listeners
from xltrain.data._length import Extent, PassLength
from xltrain.data._makeup import Makeup, differing, names_used_by
from xltrain.data._opening import open_reader
from xltrain.data._source import Data, is_function
from xltrain.data._window import Window
from xltrain.data.readers._base import Reader
from xltrain.errors import Interrupted, PeerError

_AUDIT_WINDOWS = 256


@contextlib.contextmanager
def closing(holder: Any) -> Iterator[None]:
    """Close a feed, or what holds feeds. After an error, that does not wait for workers that are stuck."""
    try:
        yield
    except BaseException:
        holder.close(abruptly=True)
        raise
    holder.close(abruptly=False)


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
        self.total_tokens = 0
        self.count_tokens: Callable[[list[Any]], int] | None = None
        """Gives a window's `tokens`, which are 0 without it."""
        self.length = PassLength(name, context, window, limit, limit_name)
        self.waited = 0.0
        """Seconds spent waiting for batches, other than each pass's first."""
        self.frozen = False
        """Whether every pass is the first one again."""
        self.failed_together = False
        """Whether the data failed between two steps, with every process aware of it."""
        self._context = context
        self._alone = context.peers.world_size == 1
        self._window = window
        self._reader: Reader | None = None
        self._built_for = 0
        """The pass for which the user's function was called."""
        self._reused = False
        """Whether the reader has served a pass before."""
        self._stale = False
        """Whether the function must be called again for the next pass."""
        self._begun = False
        self._own_batches = 0
        self._windows = 0
        self._ahead: Window | None = None
        self._bookmark: dict[str, Any] | None = None
        """The saved place, until the pass has found it."""
        self._expected: int | None = None
        """The digest of the batch that is due at that place."""
        self._as_measured: dict[str, int] | None = None
        """What the data was made of when the run was planned, until the first pass opens."""
        self._used: set[str] | None = None
        """The attributes that count for that."""

    @property
    def reader(self) -> Reader:
        """The reader of the source, for which the user's function is called if it hasn't been."""
        return self._reader or self._build(self._built_for)

    @property
    def extent(self) -> Extent | None:
        """The stated length of the pass."""
        return self.length.stated

    def measure(self, exactly: bool = True) -> Extent | None:
        """The length of the coming pass, if all processes have one.

        Whether a length is the whole or one process's part depends on who divides, and only reading tells that of
        some streams. Unless the length is needed `exactly`, it is then taken for the whole, and nothing is read.
        """
        reader = self.reader
        if self._begun:
            return self.extent
        reader.announce(self.pass_index)
        known = self._alone
        if not known and None not in self._context.peers.gather(reader.length()):
            known = reader.foresee_division(self._bookmark and self._bookmark["reader"]) or not exactly
            if not known:
                self._begin()
        if known:
            self.length.measure(reader)
        # Otherwise, measuring has done nothing that would have to be done again.
        if self._begun or is_function(self.data.source) or listeners(self.data.source):
            self._used = names_used_by((self.data.source, reader.source))
            self._as_measured = self._makeup()
        return self.extent

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """For code that runs between `measure` and the first pass, and is no hook: its changes undo nothing."""
        measured = self._as_measured
        before = {} if measured is None else self._makeup()
        yield
        if measured is not None:
            by_hooks, after = differing([measured, before]), self._makeup()
            self._as_measured = {path: value for path, value in after.items() if path not in by_hooks}
            self._as_measured |= {path: measured[path] for path in by_hooks & measured.keys()}

    def count_steps(self) -> int:
        """Read the first pass beforehand. If it can be read again, the user's function is not called for that."""
        reader, steps = self.reader, sum(1 for _ in self.one_pass())
        self.rewind(0)
        self._stale, self.waited = any(self._context.peers.gather(self._stale and reader.is_spent(cut=True))), 0.0
        return steps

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
        self.total_tokens += window.tokens
        self._own_batches += len(window.batches)
        self._windows += 1
        ahead = self._ahead
        assert ahead is not None
        if not self._alone:
            ahead.agree(self.reader, self.batches)
        if self._windows % _AUDIT_WINDOWS == 0:
            self.audit()
        if not ahead.count and ahead.error is None:
            self._finish()
            return True
        if self.batches >= self.length.alarm:
            self.length.warn_endless(self.batches)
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
        if self.extent is None or not 0 <= self.batches - self.extent.batches < self.length.slack:
            return False
        return self.samples < self.extent.batches * self.reader.source.batch_size

    def audit(self) -> None:
        """Warn, on all processes together, of what the pass has shown so far."""
        if self._reader is not None:
            self._reader.audit()

    def rewind(self, pass_index: int) -> None:
        """Drop the pass in progress, so that pass `pass_index` comes next."""
        if self._begun:
            self.reader.end()
            self._reused = True
            # Knowing now what the next pass would find lets a run that resumes here build the same source.
            if is_function(self.data.source):
                self._stale = any(self._context.peers.gather(self._serves_one_pass(cut=self.length.stop is not None)))
        self.pass_index, self._as_measured = pass_index, None
        self._forget_pass()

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
        reader, last_pass = self.reader, self.length.last_pass
        return {
            **self.passes_state(),
            "batches": self.batches,
            "own_batches": self._own_batches,
            "samples": self.samples,
            "windows": self._windows,
            "last_pass": last_pass and [last_pass.batches, last_pass.steps],
            "layout": _layout.of(reader),
            "reader": reader.mark() if self._begun or (self._reused and not self._stale) else None,
            "next": digest(reader.upcoming[0]) if self.batches and reader.upcoming else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go back to a saved place. The data is not touched until it is needed."""
        self.pass_index, self._built_for = state["pass"], state["built_for"]
        if "batches" in state:
            self._bookmark = state
            self.length.last_pass = state["last_pass"] and Extent(*state["last_pass"])

    def load_places(self, places: list[dict[str, Any]]) -> None:
        """As `load_state_dict`, given what each process saved. There may be more or fewer of them now."""
        peers = self._context.peers
        if len(places) == peers.world_size:
            self.load_state_dict(places[peers.rank])
        else:
            self.load_state_dict(_layout.place_for_other_processes(places))

    def _forget_pass(self) -> None:
        self._begun, self._ahead = False, None
        self.batches = self.samples = self._own_batches = self._windows = 0

    def _serves_one_pass(self, cut: bool) -> bool:
        """Whether the user's function is called for each pass."""
        return self.data.reload or self._built_for > 0 or self.reader.is_spent(cut)

    def _makeup(self) -> dict[str, int]:
        return Makeup((self.data.source, self.reader.source), named=self._used).fingerprints()

    def _follow_changes(self) -> None:
        """Measuring came before `on_epoch_start`. If the data has changed since, undo what it did to the pass."""
        measured, self._as_measured = self._as_measured, None
        if measured is None:
            return
        paths = differing([measured, self._makeup()])
        if is_function(self.data.source):
            in_function = any(path.startswith(".0") for path in paths)
            rebuild = self._begun or (in_function and self._serves_one_pass(cut=True))
        else:
            rebuild = self._begun and not self.is_one_shot()
        views = self._context.peers.gather((bool(paths), rebuild))
        if not any(changed for changed, _ in views):
            return
        if any(rebuild for _, rebuild in views):
            self._forget_pass()
            self._build(self._built_for)
        elif not self._begun:
            self.reader.announce(self.pass_index, again=True)

    def _build(self, pass_index: int) -> Reader:
        if self._reader is not None:
            self._reader.close()
        self._reader = open_reader(self.data, self.name, self._context, pass_index)
        self._built_for, self._reused, self._stale = pass_index, False, False
        return self._reader

    def _begin(self) -> None:
        reader, saved = self._build(self.pass_index) if self._stale else self.reader, self._bookmark
        self._context.watch.waiting_for = self.name
        reader.announce(self.pass_index)
        changes = {} if saved is None else _layout.changes(reader, saved["layout"])
        reader.begin(self.pass_index, saved and _layout.usable_mark(reader, saved["reader"], changes))
        self._begun = True
        self.length.measure(reader)
        self._expected = None
        if saved is not None and saved["batches"] and _layout.can_continue(reader, saved, changes):
            self.batches, self.samples, self._windows = saved["batches"], saved["samples"], saved["windows"]
            self._own_batches = saved["own_batches"]
            if _layout.is_same_batch_due(reader, changes):
                self._expected = saved["next"]
        reader.start(self.batches if reader.by_engine else self._own_batches, self.length.stop, self._expected)

    def _open(self) -> Window:
        """Start a pass and agree on its first window."""
        self._follow_changes()
        if not self._begun:
            self._begin()
        window = self._fetch()
        if not self._alone:
            window.agree(self.reader, self.batches)
        if window.error is not None:
            return window
        if self._expected is not None and [self._expected] != [digest(batch) for batch in self.reader.upcoming[:1]]:
            self._context.console.warn(f"{self.name} differs", self.reader.differs())
        self._bookmark = None
        if window.count:
            return window
        if self.batches:
            self._finish()
            return window
        if not (is_function(self.data.source) and self._reused):
            spent = self.length.last_pass is not None and not is_function(self.data.source)
            raise self.reader.empty_pass(self.pass_index, spent)
        self.rewind(self.pass_index)
        self._build(self.pass_index)
        return self._open()

    def _fetch(self) -> Window:
        reader = self._reader
        assert reader is not None
        try:
            window = Window(reader.take(self._window))
            if self.count_tokens is not None:
                window.tokens = self.count_tokens(window.batches)
        except PeerError:
            raise
        except (Exception, Interrupted) as error:
            window = Window([], error)  # The steps before it still count.
        self._ahead = window
        if not self._alone:
            window.post(reader)
        return window

    def _finish(self) -> None:
        self.audit()
        self.length.finish(Extent(self.batches, self._windows))
        self.rewind(0 if self.frozen else self.pass_index + 1)
