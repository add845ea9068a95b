"""Turns one `Data` into windows of batches, pass after pass, in step with the other processes.

The feed reads one window ahead. Each process's count for that window is exchanged in the background
during the current step, so all know when a pass ends without waiting for each other.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import Any

from torch.utils.data import DistributedSampler

from xltrain._utils.console import Console
from xltrain._utils.digests import digest
from xltrain.data import _layout
from xltrain.data._context import Context
from xltrain.data._epochs import listeners
from xltrain.data._length import LengthTracker, PassLength
from xltrain.data._makeup import Makeup, differing, names_used_by
from xltrain.data._opening import open_reader
from xltrain.data._window import MicroBatches
from xltrain.data.division._rank_seeds import RankHistory
from xltrain.data.readers._base import Reader
from xltrain.data.spec import Data, is_function
from xltrain.distributed.comm import Communicator, LoaderWait, SyncedFlags
from xltrain.errors import DataError, Interrupted, PeerError
from xltrain.settings import Limit

_AUDIT_WINDOWS = 256

FeedFactory = Callable[..., "Feed"]
"""`Feed`, with the arguments that all feeds of a run share already bound."""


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
        self,
        data: Data,
        name: str,
        *,
        seed: int = 0,
        data_group: Communicator | None = None,
        world: Communicator | None = None,
        flags: SyncedFlags | None = None,
        console: Console | None = None,
        loader_wait: LoaderWait | None = None,
        compare_shapes: bool = False,
        micro_batches: int = 1,
        limit: Limit = None,
        limit_name: str = "limit",
    ) -> None:
        group, window = data_group or Communicator(), micro_batches
        flags = flags or SyncedFlags(world or group)
        context = Context(seed, group, flags, console or Console(), loader_wait or LoaderWait(), compare_shapes)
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
        self.length = LengthTracker(name, context, window, limit, limit_name)
        self.waited = 0.0
        """Seconds spent waiting for batches, other than each pass's first."""
        self.repeats_first_pass = False
        """Whether every pass is the first one again."""
        self.failed_together = False
        """Whether the data failed between two steps, with every process aware of it."""
        self.steps_ahead = 0
        """By how many steps a resume under other settings has moved the pass on, or back, in the present epoch."""
        self.held_out: Iterable[Feed] = ()
        """The feeds whose samples must not turn up in this one."""
        self._context = context
        self._history = RankHistory()
        self._repeats: DataError | None = None
        """What an audit has found."""
        self._split: list[int] | None = None
        self._alone = context.comm.world_size == 1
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
        self._ahead: MicroBatches | None = None
        self._bookmark: dict[str, Any] | None = None
        """The saved place, until the pass has found it."""
        self._place: dict[str, Any] | None = None
        """The saved place that this pass has carried on from, in its own batches."""
        self._expected: int | None = None
        """The digest of the batch that is due at that place."""
        self._as_measured: dict[str, int] | None = None
        """What the data was made of when the run was planned, until the first pass opens."""
        self._used: set[str] | None = None
        """The attributes that count for that."""
        self._counted: tuple[int, bool] | None = None
        """If counting used up the function's result: its first window's digest, and whether the function changed."""

    @property
    def reader(self) -> Reader:
        """The reader of the source, for which the user's function is called if it hasn't been."""
        return self._reader or self._build(self._built_for)

    @property
    def stated_length(self) -> PassLength | None:
        """The stated length of the pass."""
        return self.length.stated

    def measure(self, exactly: bool = True) -> PassLength | None:
        """The length of the coming pass, if all processes have one.

        Whether a length is the whole or one process's part depends on who divides, and only reading tells that of
        some streams. Unless the length is needed `exactly`, it is then taken for the whole, and nothing is read.
        """
        reader = self.reader
        if self._begun:
            return self.stated_length
        reader.announce(self.pass_index)
        known = self._alone
        if not known and None not in self._context.comm.all_gather(reader.length()):
            known = reader.foresee_division(self._bookmark and self._bookmark["reader"]) or not exactly
            if not known:
                self._begin()
        if known:
            self.length.measure(reader)
        # Otherwise, measuring has done nothing that would have to be done again.
        if self._begun or is_function(self.data.source) or listeners(self.data.source):
            self._used = names_used_by((self.data.source, reader.source))
            self._as_measured = self._makeup()
        return self.stated_length

    @contextlib.contextmanager
    def ignoring_changes(self) -> Iterator[None]:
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
        reader, before, windows = self.reader, self._function_state(), self.one_pass()
        first, steps = digest(next(windows).batches), 1 + sum(1 for _ in windows)
        self.rewind(0)
        self._stale, self.waited = any(self._context.comm.all_gather(self._stale and reader.is_spent(cut=True))), 0.0
        self._counted = (first, before != self._function_state()) if self._stale else None
        return steps

    def next(self) -> MicroBatches:
        """The next window, from a new pass if the last one is over.

        It is empty only if a resumed pass turns out to have nothing left, and then needs no `settle`.
        """
        try:
            window = self._ahead or self._open()
            if window.error is not None:
                self.failed_together = True
                raise window.error
        except BaseException:
            self.failed_together |= self._alone or (self._reader is not None and self._reader.refused)
            raise
        if not window.count:
            return window
        self._context.loader_wait.loader_name = self.name
        began = monotonic()
        self._fetch()
        self.waited += monotonic() - began
        return window

    def mark_used(self, window: MicroBatches) -> bool:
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
        if ahead.error is None and (not ahead.count or self._windows % _AUDIT_WINDOWS == 0):
            ahead.error = self._audit()  # The step that has been made still counts.
        if not ahead.count and ahead.error is None:
            self._finish()
            return True
        if self.batches >= self.length.alarm:
            self.length.warn_endless(self.batches)
        return False

    def one_pass(self) -> Iterator[MicroBatches]:
        """The windows up to the end of the pass."""
        while True:
            window = self.next()
            window.first_index = self.batches + self._context.comm.rank if self.reader.by_engine else self._own_batches
            yield window
            if self.mark_used(window):
                return

    def restore_epoch(self, others: Iterable[Feed]) -> None:
        """Undo the `set_epoch` calls of feeds that share a dataset with this one."""
        if self._begun:
            self.reader.repeat_announcement([other.reader for other in others])

    def is_one_shot(self) -> bool:
        """Whether one pass is known to use the data up for good."""
        return not is_function(self.data.source) and self.reader.is_spent(cut=True)

    def varies_by_pass(self) -> bool:
        """Whether the data may have another length in each pass, by `set_epoch` or by being built again."""
        parts = [each for each in listeners(self.reader.source) if type(each) is not DistributedSampler]
        return bool(parts) or self.data.reload or not self.reader.map_style

    def has_other_batch_size(self) -> bool:
        """Whether that has changed since the run was saved."""
        before = self._bookmark and self._bookmark["layout"]["batch_size"]
        return before is not None and before != _layout.of(self.reader)["batch_size"]

    def has_short_batches_left(self) -> bool:
        """Whether a true length has been reached in batches only because the workers end on short ones."""
        if self.stated_length is None or not 0 <= self.batches - self.stated_length.batches < self.length.slack:
            return False
        return self.samples < self.stated_length.batches * self.reader.source.batch_size

    def check_sharding(self) -> None:
        """Raise, on all processes together, if the pass so far has shown that samples repeat or are lost."""
        if self._begun and (error := self._repeats or self._audit()):
            self.failed_together = True
            raise error

    def steps_to_skip(self) -> int:
        """What `steps_ahead` will be, as far as that can be told before the pass begins. All processes ask together."""
        saved = self._saved_place()
        if self._begun or saved is None:
            return self.steps_ahead
        if _layout.obstacles(self.reader, saved, _layout.changes(self.reader, saved)):
            return self.steps_ahead - int(saved["windows"])
        return self.steps_ahead + self._steps_at(saved) - int(saved["windows"])

    def rewind(self, pass_index: int) -> None:
        """Drop the pass in progress, so that pass `pass_index` comes next."""
        if self._begun:
            self.reader.end()
            self._reused = True
            # Knowing now what the next pass would find lets a run that resumes here build the same source.
            if is_function(self.data.source):
                self._stale = any(
                    self._context.comm.all_gather(self._serves_one_pass(cut=self.length.stop is not None))
                )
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
        reader, last_pass, history = self.reader, self.length.last_pass, self._history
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
            "labels": reader.due_labels() if self.batches else [],
            "seed": reader.seed,
            "rank_seeds": [history.generators, history.from_batch, history.late],
            "split": self._split,
            "steps_ahead": self.steps_ahead,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go back to a saved place. The data is not touched until it is needed."""
        self.pass_index, self._built_for = state["pass"], state["built_for"]
        if "batches" in state:
            # Runs of earlier releases seeded all ranks alike, and go on so.
            history = self._history
            history.generators, history.from_batch, history.late = state.get("rank_seeds", ([], 0, []))
            self._bookmark, self.steps_ahead = state, state.get("steps_ahead", 0)
            self.length.last_pass = state["last_pass"] and PassLength(*state["last_pass"])

    def load_rank_states(self, places: list[dict[str, Any]]) -> None:
        """As `load_state_dict`, given what each process saved. There may be more or fewer of them now."""
        comm = self._context.comm
        if len(places) == comm.world_size:
            self.load_state_dict(places[comm.rank])
        else:
            self.load_state_dict(_layout.place_for_other_processes(places))

    def _forget_pass(self) -> None:
        self._begun, self._ahead, self._place = False, None, None
        self.batches = self.samples = self._own_batches = self._windows = 0

    def _serves_one_pass(self, cut: bool) -> bool:
        """Whether the user's function is called for each pass."""
        return self.data.reload or self._built_for > 0 or self.reader.is_spent(cut)

    def _makeup(self) -> dict[str, int]:
        return Makeup((self.data.source, self.reader.source), named=self._used).fingerprints()

    def _function_state(self) -> dict[str, int]:
        return Makeup(self.data.source, named=self._used).fingerprints() if is_function(self.data.source) else {}

    def _open_after_counting(self, first: int, changed: bool) -> MicroBatches:
        """Refuse a function that has moved on, and no longer gives the pass that was counted."""
        self._counted, before = None, self._function_state()
        window = self._open()
        moved_on = digest(window.batches) != first and (changed or before != self._function_state())
        if window.error is None and any(self._context.comm.all_gather(moved_on)):
            window.error = DataError(
                f"epoch.count=true has used up what the {self.name} data's function gave first. The function keeps "
                "state, and its second call gives other batches, so a part would never be trained on. Let it return "
                "something that can be read twice, such as a DataLoader, or set max_steps instead of counting."
            )
        return window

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
        views = self._context.comm.all_gather((bool(paths), rebuild))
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
        self._reader = open_reader(self.data, self.name, self._context, pass_index, self._history)
        self._split = _layout.split_of(self._reader.source) if pass_index == 0 else None
        self._built_for, self._reused, self._stale = pass_index, False, False
        return self._reader

    def _saved_place(self) -> dict[str, Any] | None:
        """The bookmark in batches of the present size, if it is in mid-pass."""
        saved = self._bookmark
        return self.reader.rebatched(saved) if saved is not None and saved["windows"] else None

    def _begin(self) -> None:
        reader = self._build(self.pass_index) if self._stale else self.reader
        self._context.loader_wait.loader_name = self.name
        reader.announce(self.pass_index)
        if self._bookmark is not None:
            _layout.refuse_other_split(reader, self._bookmark.get("split"), self._split)
        if self._built_for and self.held_out:
            _layout.refuse_redrawn_split(reader, (other.reader for other in self.held_out))
        place = self._saved_place()
        saved = place or self._bookmark
        reader.seed = self._context.seed if place is None else place.get("seed", self._context.seed)
        changes = {} if saved is None else _layout.changes(reader, saved)
        reader.begin(self.pass_index, saved and _layout.usable_mark(reader, saved["reader"], changes))
        self._begun = True
        self.length.measure(reader)
        self._place, self._expected = None, None
        if place is not None:
            self._go_to(place, changes)
        reader.start(self.batches if reader.by_engine else self._own_batches, self.length.stop, self._expected)

    def _go_to(self, place: dict[str, Any], changes: dict[str, str]) -> None:
        assert self._bookmark is not None
        reasons, steps = _layout.obstacles(self.reader, place, changes), 0
        if reasons:
            _layout.allow_restart(self.reader, self._bookmark, "; ".join(reasons))
            self.reader.start_over()
        else:
            steps = self._steps_at(place)
            self.batches, self.samples, self._own_batches = place["batches"], place["samples"], place["own_batches"]
            self._place, self._windows = place, steps
            self._expected = place["next"] if _layout.is_same_batch_due(self.reader, changes) else None
        self.steps_ahead = self._bookmark.get("steps_ahead", 0) + steps - place["windows"]

    def _steps_at(self, place: dict[str, Any]) -> int:
        """How many of the pass's stated steps lie before `place`, at the present size of a step."""
        comm, reader, extent = self._context.comm, self.reader, self.stated_length
        if extent is None or place["batches"] > extent.batches:
            return int(place["windows"])
        if reader.by_engine:
            used, left, step = place["batches"], extent.batches - place["batches"], self._window * comm.world_size
        else:
            own = min(reader.length() or 0, self.length.stop or math.inf) - place["own_batches"]
            used, left = map(max, zip(*comm.all_gather((place["own_batches"], own)), strict=True))
            step = self._window
        if used == place["windows"] * step:
            return int(place["windows"])
        return extent.steps - math.ceil(left / step)

    def _restart(self) -> None:
        assert self._bookmark is not None
        _layout.allow_restart(
            self.reader, self._bookmark, _layout.OTHER_RECORDS if self.reader.seeks else _layout.DIFFERS
        )
        if any(self._context.comm.all_gather(self.is_one_shot())):
            raise DataError(
                f"The {self.name} data cannot start its pass again, as the search for its place has used part of its "
                "generator up. Pass a function that builds it."
            )
        self.steps_ahead -= self._windows
        spent = is_function(self.data.source) and self.reader.is_spent(cut=True)
        self.reader.end()
        self.reader.start_over()
        self._bookmark = None
        self._forget_pass()
        if any(self._context.comm.all_gather(spent)):
            self._build(self._built_for)

    def _audit(self) -> DataError | None:
        text = self.reader.audit()
        self._repeats = DataError(text) if text else None
        return self._repeats

    def _open(self) -> MicroBatches:
        """Start a pass and agree on its first window."""
        if self._counted is not None:
            return self._open_after_counting(*self._counted)
        self._follow_changes()
        if not self._begun:
            self._begin()
        window = self._fetch()
        if not self._alone:
            window.agree(self.reader, self.batches)
        if window.error is not None:
            return window
        if self._place is not None and _layout.has_changed(self.reader, self._place, self._expected):
            self._restart()
            return self._open()
        self._bookmark = None
        if window.count:
            return window
        if self.batches:
            window.error = self._audit()
            if window.error is None:
                self._finish()
            return window
        if not (is_function(self.data.source) and self._reused):
            spent = self.length.last_pass is not None and not is_function(self.data.source)
            raise self.reader.empty_pass(self.pass_index, spent)
        self.rewind(self.pass_index)
        self._build(self.pass_index)
        return self._open()

    def _fetch(self) -> MicroBatches:
        reader = self._reader
        assert reader is not None
        try:
            window = MicroBatches(reader.take(self._window))
            if self.count_tokens is not None:
                window.tokens = self.count_tokens(window.batches)
        except PeerError:
            raise
        except (Exception, Interrupted) as error:
            window = MicroBatches([], error)  # The steps before it still count.
        self._ahead = window
        if not self._alone:
            window.post(reader)
        return window

    def _finish(self) -> None:
        self._history.watched |= self._place is None
        self.length.finish(PassLength(self.batches, self._windows))
        self.rewind(0 if self.repeats_first_pass else self.pass_index + 1)
