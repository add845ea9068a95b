"""`Feed` turns one `Data` into each step's micro-batches, pass after pass, in step with the other ranks.

It is the engine's only way to data. A reader (`readers/`) gets this rank's batches from the user's source; the feed
counts them, ends and begins passes, and saves and restores the position (`resuming.py`).

The feed reads one step ahead. Each rank's counts for that step are all-gathered along with the current one's
gradients, so all know when a pass ends. Under `read_ahead=0`, `read_next` does that reading between the two steps
instead.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from time import monotonic
from typing import Any, Protocol

from torch.utils.data import DistributedSampler

from xltrain._utils.console import Console, counted
from xltrain._utils.digests import digest
from xltrain.data import resuming
from xltrain.data.global_batch import BatchAssignment, GlobalBatch
from xltrain.data.length import LengthTracker, PassLength
from xltrain.data.loader_copy import epoch_listeners
from xltrain.data.micro_batches import MicroBatches
from xltrain.data.object_fingerprint import ObjectParts, differing_paths, reachable_names
from xltrain.data.readers.factory import open_reader
from xltrain.data.readers.reader import DeviceRng, Reader, ReaderContext
from xltrain.data.spec import Data, is_function
from xltrain.distributed.comm import Communicator, LoaderWait, SyncedFlags
from xltrain.errors import DataError, Interrupted, PeerError
from xltrain.settings import Limit

_CHECK_SHARDING_EVERY = 256
"""In steps. It is also checked at the end of each pass."""

FeedFactory = Callable[..., "Feed"]
"""`Feed`, with the arguments that all feeds of a run share already bound."""


class Feed:
    """Call `next` for a step's micro-batches, use them, then call `mark_used`. All processes must do so together.

    Args:
        name: What messages call the data, such as "train". It also goes into its seeds.
        data_group: The data-parallel group, among whose ranks the data is sharded, seeded, compared and counted.
        world: All processes, if they are more than that. Neighbours in it then have the same data-parallel rank, and
            are refused unless they read the same batches. Each host's first process builds the source first.
        flags: Stop and save requests, which are synchronised along with each step's counts.
        loader_wait: Tells the watchdog when the feed is waiting for a batch.
        compare_shapes: Whether to fill in `MicroBatches.same_shapes`.
        on_demand: For `read_ahead=0`: each `mark_used` must be followed by `read_next`.
        device_rng: For that, a context in which the device's RNG has a given seed.
        limit: Ends each pass after so many batches on each rank, or such a fraction. Errors call it `limit_name`.
    """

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
        limit: Limit = None,
        limit_name: str = "limit",
        on_demand: bool = False,
        device_rng: DeviceRng = contextlib.nullcontext,
    ) -> None:
        self.on_demand = on_demand
        self.data = data
        self.name = name
        self.data_group = data_group or Communicator()
        world, console = world or self.data_group, console or Console()
        self._context = ReaderContext(
            data, name, seed, self.data_group, world, flags or SyncedFlags(world), console, loader_wait or LoaderWait()
        )
        self._context.on_demand, self._context.device_rng = on_demand, device_rng
        self._single_process = world.world_size == 1
        self._compare_shapes = compare_shapes

        # What the engine may set.
        self.count_tokens: Callable[[list[Any]], int] | None = None
        """Gives `MicroBatches.tokens`, which is 0 without it."""
        self.global_batch: GlobalBatch | None = None
        """Decides how many batches a step has. Without it, that is one on each rank."""
        self.repeats_first_pass = False
        """Whether every pass is the first one again."""
        self.held_out: Iterable[Feed] = ()
        """The feeds whose samples must not turn up in this one."""

        # Progress.
        self.length = LengthTracker(name, console, limit, limit_name)
        ranks = self.data_group.world_size
        self.assignment = BatchAssignment(ranks, ranks, ranks)
        """That of the present pass, once it has been measured or begun."""
        self.pass_index = 0
        self.batches = 0
        """Batches that the whole group has used in this pass; likewise `samples`."""
        self.samples = 0
        self.total_samples = 0
        self.total_tokens = 0
        self.waited = 0.0
        """Seconds spent waiting for batches, other than each pass's first."""
        self.failed_together = False
        """Whether the data failed between two steps, with every process aware of it, so that the run can be saved."""
        self._pass_has_begun = False
        self._own_batches = 0
        """Batches that this rank has used in this pass."""
        self._steps = 0
        self._prefetched: MicroBatches | None = None
        self._shares = self.assignment.shares()
        """How many batches each rank has been asked for, for that step."""
        self._shares_vary = False
        self._ended_ranks: dict[int, int] = {}
        """Those that are known to have run out in this pass, each with its limit of 0 batches."""
        self._dropped = 0
        """The batches of a last step that `drop_last` has left out."""
        self._sharding_error: DataError | None = None

        # The source, which the user's function may have to build again.
        self._reader: Reader | None = None
        self._built_for_pass = 0
        self._reader_was_used = False
        """Whether the reader has served a pass before."""
        self._must_rebuild = False
        """Whether the function must be called again for the next pass."""
        self._split: list[int] | None = None
        """`resuming.split_fingerprint` of the source, by which a resume notices another train/validation split."""

        # Resuming.
        self.steps_ahead = 0
        """By how many steps a resume under other settings has moved the pass on, or back, in the present epoch."""
        self._loaded_state: dict[str, Any] | None = None
        """What `load_state_dict` was given, until the pass has got there."""
        self._resumed_from: dict[str, Any] | None = None
        """That state in batches of the present size, if this pass has gone on from it."""
        self._expected_digest: int | None = None
        """Of the batch that is due there."""

        # Planning touches the data before `on_epoch_start`, which may change it.
        self._as_measured: dict[str, int] | None = None
        """The data's fingerprints when the run was planned, until the first pass opens."""
        self._relevant_names: set[str] | None = None
        """The attributes that those cover."""
        self._counted: tuple[int, bool] | None = None
        """If counting used up the function's result: its first step's digest, and whether the function changed."""

    # The training loop's calls.

    def next(self) -> MicroBatches:
        """The next step's micro-batches, from a new pass if the last one is over.

        It also reads the following step's, on this thread. They are empty only if a resumed pass turns out to have
        nothing left, and then need no `mark_used`.
        """
        try:
            micro_batches = self._prefetched or self._open_pass()
            if micro_batches.error is not None:
                self.failed_together = True
                raise micro_batches.error
        except BaseException:
            self.failed_together |= self._single_process or (self._reader is not None and self._reader.refused)
            raise
        if not micro_batches.count:
            return micro_batches
        if self.on_demand:
            self._prefetched = None
            return micro_batches
        self._context.loader_wait.loader_name = self.name
        began = monotonic()
        self._prefetch(micro_batches.count)
        self.waited += monotonic() - began
        return micro_batches

    def mark_used(self, micro_batches: MicroBatches) -> bool:
        """Count a step's micro-batches as used, and tell whether they were the last of their pass."""
        self.batches += micro_batches.count
        self.samples += micro_batches.samples
        self.total_samples += micro_batches.samples
        self.total_tokens += micro_batches.tokens
        self._own_batches += len(micro_batches.batches)
        self._steps += 1
        return self._prefetched is not None and self._settle(self._prefetched)  # Or else `read_next` will tell.

    def _settle(self, following: MicroBatches) -> bool:
        """Agree on the step that has been read, and tell whether the pass has ended before it."""
        if not self._single_process:
            following.finish_sync(self.reader, self.batches)
        if following.count < self.assignment.batches:
            following = self._complete(following)
        if following.error is None and (not following.count or self._steps % _CHECK_SHARDING_EVERY == 0):
            following.error = self._find_sharding_error()  # The step that has been made still counts.
        if not following.count and following.error is None:
            self._finish_pass()
            return True
        if self.batches >= self.length.endless_after:
            self.length.warn_endless(self.batches)
        return False

    def read_next(self) -> bool:
        """If `on_demand`: read the step after the one that has been used, and tell whether the pass has ended."""
        self._context.loader_wait.loader_name = self.name
        began = monotonic()
        following = self._prefetch()
        self.waited += monotonic() - began
        return self._settle(following)

    def pass_over(self, micro_batches: MicroBatches) -> bool:
        """As `mark_used`, for micro-batches that no step has trained on, and that the totals leave out."""
        self.total_samples -= micro_batches.samples
        self.total_tokens -= micro_batches.tokens
        return self.mark_used(micro_batches) or (self.on_demand and self.read_next())

    def one_pass(self) -> Iterator[MicroBatches]:
        """Each step's micro-batches, up to the end of the pass."""
        while True:
            micro_batches = self.next()
            micro_batches.first_index = (
                self.batches + self.data_group.rank if self.reader.engine_shards else self._own_batches
            )
            yield micro_batches
            if self.mark_used(micro_batches) or (self.on_demand and self.read_next()):
                return

    def has_short_batches_left(self) -> bool:
        """Whether a correct length has been reached in batches, but not in samples, as workers end on short ones."""
        stated = self.stated_length
        if stated is None or not 0 <= self.batches - stated.batches < self.length.extra_batches:
            return False
        return self.samples < stated.batches * self.reader.source.batch_size

    def restore_epoch(self, others: Iterable[Feed]) -> None:
        """Undo the `set_epoch` calls of feeds that share a dataset with this one."""
        if self._pass_has_begun:
            self.reader.restore_epoch([other.reader for other in others])

    def check_sharding(self) -> None:
        """Raise, on all ranks together, if the pass so far has shown that samples repeat or are lost."""
        if self._pass_has_begun and (error := self._sharding_error or self._find_sharding_error()):
            self.failed_together = True
            raise error

    def rewind(self, pass_index: int) -> None:
        """Drop the pass in progress, so that pass `pass_index` comes next."""
        if self._pass_has_begun:
            self.reader.end()
            self._reader_was_used = True
            # Knowing now what the next pass would find lets a run that resumes here build the same source.
            if is_function(self.data.source):
                self._must_rebuild = self._on_any_rank(self._is_built_per_pass(cut=self.length.stop is not None))
        self.pass_index, self._as_measured = pass_index, None
        self._reset_pass()

    def close(self, abruptly: bool = False) -> None:
        """End the workers; `abruptly`, without waiting for those that are stuck."""
        self._prefetched = None
        if self._reader is not None:
            self._reader.upcoming = []  # A worker's batch holds shared memory and a file descriptor.
            self._reader.close(abruptly)

    # What the engine asks to plan a run.

    @property
    def reader(self) -> Reader:
        """The reader of the source, for which the user's function is called if it hasn't been."""
        return self._reader or self._build_reader(self._built_for_pass)

    @property
    def stated_length(self) -> PassLength | None:
        """What `len()` says of the present pass, once it has been measured or begun."""
        return self.length.stated

    def measure(self, exactly: bool = True) -> PassLength | None:
        """The length of the coming pass, if all ranks have one.

        Whether a `len()` is the whole or one rank's shard depends on who shards, and only reading tells that of some
        streams. Unless the length is needed `exactly`, it is then taken for the whole, and nothing is read.
        """
        reader = self.reader
        if self._pass_has_begun:
            return self.stated_length
        reader.set_epoch(self.pass_index)
        self._update_assignment(reader)
        sharding_known = self.data_group.world_size == 1
        if not sharding_known and None not in self.data_group.all_gather(reader.length()):
            sharding_known = reader.predict_sharding(self._loaded_state and self._loaded_state["reader"]) or not exactly
            if not sharding_known:
                self._begin_pass()
        if sharding_known:
            self.length.measure(reader, self.assignment)
        # Otherwise, measuring has done nothing that would have to be done again.
        if self._pass_has_begun or is_function(self.data.source) or epoch_listeners(self.data.source):
            self._relevant_names = reachable_names((self.data.source, reader.source))
            self._as_measured = self._data_fingerprints()
        return self.stated_length

    @contextlib.contextmanager
    def ignoring_changes(self) -> Iterator[None]:
        """For code other than hooks between `measure` and the first pass: what it changes causes no rebuild."""
        measured = self._as_measured
        before = {} if measured is None else self._data_fingerprints()
        yield
        if measured is not None:
            by_hooks, after = differing_paths([measured, before]), self._data_fingerprints()
            self._as_measured = {path: value for path, value in after.items() if path not in by_hooks}
            self._as_measured |= {path: measured[path] for path in by_hooks & measured.keys()}

    def count_steps(self) -> int:
        """Read the first pass beforehand. If it can be read again, the user's function is not called for that."""
        reader, before, steps = self.reader, self._function_fingerprints(), self.one_pass()
        first, count = digest(next(steps).batches), 1 + sum(1 for _ in steps)
        self.rewind(0)
        self._must_rebuild, self.waited = self._on_any_rank(self._must_rebuild and reader.is_spent(cut=True)), 0.0
        self._counted = (first, before != self._function_fingerprints()) if self._must_rebuild else None
        return count

    def is_one_shot(self) -> bool:
        """Whether one pass is known to use the data up for good."""
        return not is_function(self.data.source) and self.reader.is_spent(cut=True)

    def varies_by_pass(self) -> bool:
        """Whether the data may have another length in each pass, by `set_epoch` or by being built again."""
        listeners = [each for each in epoch_listeners(self.reader.source) if type(each) is not DistributedSampler]
        return bool(listeners) or self.data.reload or not self.reader.map_style

    def has_other_batch_size(self) -> bool:
        """Whether the batch size has changed since the run was saved."""
        before = self._loaded_state and self._loaded_state["layout"]["batch_size"]
        return before is not None and before != resuming.layout_of(self.reader)["batch_size"]

    @property
    def growth(self) -> Fraction:
        """By what factor a resume has changed the global batch."""
        return Fraction(1) if self.global_batch is None else self.global_batch.growth

    def steps_to_skip(self) -> int:
        """What `steps_ahead` will be, as far as that can be told before the pass begins. It is a collective."""
        saved = self._mid_pass_state()
        if self._pass_has_begun or saved is None:
            return self.steps_ahead
        if resuming.obstacles(self.reader, saved, resuming.layout_changes(self.reader, saved)):
            return self.steps_ahead - int(saved["windows"])
        return self.steps_ahead + self._steps_before(saved) - int(saved["windows"])

    # Checkpoints.

    def passes_state(self) -> dict[str, Any]:
        """The part of `state_dict` that serves data which is always read from the start of a pass."""
        return {"pass": self.pass_index, "built_for": self.pass_index if self._must_rebuild else self._built_for_pass}

    def state_dict(self) -> dict[str, Any]:
        """This rank's position after the last step that was used. What has only been prefetched doesn't count."""
        if self._loaded_state is not None:
            return self._loaded_state
        reader, last_pass = self.reader, self.length.last_pass
        reader_has_state = self._pass_has_begun or (self._reader_was_used and not self._must_rebuild)
        return {
            **self.passes_state(),
            "batches": self.batches,
            "own_batches": self._own_batches,
            "samples": self.samples,
            "windows": self._steps,  # The steps made in this pass.
            "last_pass": last_pass and [last_pass.batches, last_pass.steps],
            "layout": resuming.layout_of(reader),
            "reader": reader.state_dict() if reader_has_state else None,
            "next": digest(reader.upcoming[0]) if self.batches and reader.upcoming else None,
            "labels": reader.upcoming_labels() if self.batches else [],
            "seed": reader.seed,
            **self._context.rank_seeding.state_dict(),
            "split": self._split,
            "steps_ahead": self.steps_ahead,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go back to a `state_dict` or `passes_state`. The data is not touched until it is needed."""
        self.pass_index, self._built_for_pass = state["pass"], state["built_for"]
        if "batches" in state:
            self._context.rank_seeding.load_state_dict(state)
            self._loaded_state, self.steps_ahead = state, state.get("steps_ahead", 0)
            self.length.last_pass = state["last_pass"] and PassLength(*state["last_pass"])

    def load_rank_states(self, states: list[dict[str, Any]]) -> None:
        """As `load_state_dict`, given what each data-parallel rank saved. There may be more or fewer of them now."""
        group = self.data_group
        if len(states) == group.world_size:
            self.load_state_dict(states[group.rank])
        else:
            self.load_state_dict(resuming.merge_rank_states(states, group.rank, group.world_size))

    # Reading a step.

    def _prefetch(self, in_use: int = 0, more: int | None = None) -> MicroBatches:
        """Read one step's micro-batches into `_prefetched`, and start the all-gather of their counts.

        Args:
            in_use: The batches of the step before, if `mark_used` has yet to count them.
            more: If given, so many batches are added to the step that has been read.
        """
        reader = self._reader
        assert reader is not None
        if self._shares_vary and more is None:
            # The ranks take turns at the extra batches, or those with fewer would have a surplus left at the end.
            self._shares = self.assignment.shares(self.batches + in_use, self._ended_ranks)
        try:
            batches = reader.take(self._shares[reader.group.rank]) if more is None else reader.take_more(more)
            micro_batches = MicroBatches(batches)
            if self.count_tokens is not None:
                micro_batches.tokens = self.count_tokens(micro_batches.batches)
        except PeerError:
            raise
        except (Exception, Interrupted) as error:
            micro_batches = MicroBatches([], error)  # The steps before it still count.
        self._prefetched = micro_batches
        if not self._single_process:
            micro_batches.start_sync(reader, self._compare_shapes)
        return micro_batches

    def _complete(self, step: MicroBatches) -> MicroBatches:
        """For a step with too few batches: refill it or drop it, as the assignment says. A collective."""
        assignment, reader = self.assignment, self.reader
        if assignment.refills and not reader.engine_shards:
            step = self._refill(step, held=())
            if step.error is None and step.count < assignment.batches and reader.release_short_batches():
                self._shares, self._ended_ranks = self.data_group.all_gather(len(step.batches)), {}
                step = self._refill(step, held=self._shares)
        if assignment.drop_last and step.error is None and step.count < assignment.batches:
            self._dropped = step.count
            step = self._prefetched = MicroBatches([])
        return step

    def _refill(self, step: MicroBatches, held: Sequence[int]) -> MicroBatches:
        """Let other ranks read what those that have run out could not, until the step is full or all have run out."""
        assignment, group, limits = self.assignment, self.data_group, dict(self._ended_ranks)
        while step.error is None and step.count < assignment.batches:
            counts = group.all_gather(len(step.batches))
            limits |= {rank: count for rank, count in enumerate(counts) if count < self._shares[rank]}
            self._ended_ranks, self._shares_vary = dict.fromkeys(limits, 0), True
            if len(limits) == assignment.ranks:
                break
            self._shares = assignment.shares(self.batches, limits, held)
            step = self._prefetch(more=self._shares[group.rank] - counts[group.rank])
            if not self._single_process:
                step.finish_sync(self.reader, self.batches)
        return step

    # Beginning and ending a pass.

    def _update_assignment(self, reader: Reader) -> None:
        if self.global_batch is not None:
            self.assignment = self.global_batch.assignment(reader)
        reader.step_batches, reader.elastic = self.assignment.batches, self.assignment.elastic
        reader.defers_short_batches = self.assignment.refills and not self.assignment.drop_last

    def _open_pass(self) -> MicroBatches:
        """Begin a pass, unless `measure` has, and read its first step."""
        if self._counted is not None:
            return self._open_counted_pass(*self._counted)
        self._follow_changes_since_measuring()
        if not self._pass_has_begun:
            self._begin_pass()
        micro_batches = self._prefetch()
        if not self._single_process:
            micro_batches.finish_sync(self.reader, self.batches)
        if micro_batches.count < self.assignment.batches:
            micro_batches = self._complete(micro_batches)
        if micro_batches.error is not None:
            return micro_batches
        saved = self._resumed_from
        expected = self._expected_digest if self._shares[self.data_group.rank] else None
        if saved is not None and (reason := resuming.find_mismatch(self.reader, saved, expected)):
            self._restart_pass(reason)
            return self._open_pass()
        self._loaded_state = None
        if micro_batches.count:
            return micro_batches
        if self.batches:  # The run was saved at the very end of this pass.
            micro_batches.error = self._find_sharding_error()
            if micro_batches.error is None:
                self._finish_pass()
            return micro_batches
        if self._dropped:
            self.reader.refused = True
            raise DataError(
                f"The {self.name} data gave {counted(self._dropped, 'batch')} in a pass, but a step takes "
                f"{self.assignment.batches}, and drop_last=True drops one that is not full. Use drop_last=False, a "
                "smaller global batch, or more data."
            )
        if not (is_function(self.data.source) and self._reader_was_used):
            spent = self.length.last_pass is not None and not is_function(self.data.source)
            raise self.reader.empty_pass_error(self.pass_index, spent)
        self.rewind(self.pass_index)  # The function's result has turned out to be spent.
        self._build_reader(self.pass_index)
        return self._open_pass()

    def _begin_pass(self) -> None:
        """Settle who shards the pass, and point the reader at its first batch or at the saved position."""
        reader = self._build_reader(self.pass_index) if self._must_rebuild else self.reader
        self._context.loader_wait.loader_name = self.name
        reader.set_epoch(self.pass_index)
        self._update_assignment(reader)
        if self._loaded_state is not None:
            resuming.refuse_changed_split(reader, self._loaded_state.get("split"), self._split)
        if self._built_for_pass and self.held_out:
            resuming.refuse_leaking_split(reader, (other.reader for other in self.held_out))
        mid_pass = self._mid_pass_state()
        saved = mid_pass or self._loaded_state
        reader.seed = self._context.seed if mid_pass is None else mid_pass.get("seed", self._context.seed)
        changes = {} if saved is None else resuming.layout_changes(reader, saved)
        reader.begin(self.pass_index, saved and resuming.usable_reader_state(reader, saved, changes))
        self._pass_has_begun = True
        self.length.measure(reader, self.assignment)
        self._shares, self._ended_ranks, self._dropped = self.assignment.shares(), {}, 0
        self._shares_vary = not reader.engine_shards and self.assignment.batches % self.assignment.ranks > 0
        self._resumed_from, self._expected_digest = None, None
        if mid_pass is not None:
            self._resume_pass(mid_pass, changes)
        reader.seek(
            self.batches if reader.engine_shards else self._own_batches, self.length.stop, self._expected_digest
        )

    def _finish_pass(self) -> None:
        self._context.checked_whole_pass |= self._resumed_from is None
        self.length.finish(PassLength(self.batches + self._dropped, self._steps))
        self.rewind(0 if self.repeats_first_pass else self.pass_index + 1)

    def _reset_pass(self) -> None:
        self._pass_has_begun, self._prefetched, self._resumed_from = False, None, None
        self.batches = self.samples = self._own_batches = self._steps = 0

    def _find_sharding_error(self) -> DataError | None:
        text = self.reader.sharding_error()
        self._sharding_error = DataError(text) if text else None
        return self._sharding_error

    def _on_any_rank(self, condition: bool) -> bool:
        return any(self.data_group.all_gather(condition))

    # Building the source, and building it again.

    def _build_reader(self, pass_index: int) -> Reader:
        if self._reader is not None:
            self._reader.close()
        self._reader = open_reader(self._context, pass_index)
        self._split = resuming.split_fingerprint(self._reader.source) if pass_index == 0 else None
        self._built_for_pass, self._reader_was_used, self._must_rebuild = pass_index, False, False
        return self._reader

    def _is_built_per_pass(self, cut: bool) -> bool:
        """Whether the user's function is called for each pass."""
        return self.data.reload or self._built_for_pass > 0 or self.reader.is_spent(cut)

    def _data_fingerprints(self) -> dict[str, int]:
        return ObjectParts((self.data.source, self.reader.source), only_names=self._relevant_names).fingerprints()

    def _function_fingerprints(self) -> dict[str, int]:
        source = self.data.source
        return ObjectParts(source, only_names=self._relevant_names).fingerprints() if is_function(source) else {}

    def _follow_changes_since_measuring(self) -> None:
        """Measuring came before `on_epoch_start`. If the data has changed since, undo what it did to the pass."""
        measured, self._as_measured = self._as_measured, None
        if measured is None:
            return
        paths = differing_paths([measured, self._data_fingerprints()])
        if is_function(self.data.source):
            function_changed = any(path.startswith(".0") for path in paths)
            rebuild = self._pass_has_begun or (function_changed and self._is_built_per_pass(cut=True))
        else:
            rebuild = self._pass_has_begun and not self.is_one_shot()
        by_rank = self.data_group.all_gather((bool(paths), rebuild))
        if not any(changed for changed, _ in by_rank):
            return
        if any(rebuild for _, rebuild in by_rank):
            self._reset_pass()
            self._build_reader(self._built_for_pass)
        elif not self._pass_has_begun:
            self.reader.set_epoch(self.pass_index, again=True)

    def _open_counted_pass(self, first: int, changed: bool) -> MicroBatches:
        """After `count_steps`: refuse a function that has moved on, and no longer gives the pass that was counted."""
        self._counted, before = None, self._function_fingerprints()
        micro_batches = self._open_pass()
        moved_on = digest(micro_batches.batches) != first and (changed or before != self._function_fingerprints())
        if micro_batches.error is None and self._on_any_rank(moved_on):
            micro_batches.error = DataError(
                f"epoch.count=true has used up what the {self.name} data's function gave first. The function keeps "
                "state, and its second call gives other batches, so a part would never be trained on. Let it return "
                "something that can be read twice, such as a DataLoader, or set max_steps instead of counting."
            )
        return micro_batches

    # Resuming in mid-pass.

    def _mid_pass_state(self) -> dict[str, Any] | None:
        """The loaded state in batches of the present size, if it was saved in mid-pass."""
        saved = self._loaded_state
        return self.reader.adapt_to_batch_size(saved) if saved is not None and saved["windows"] else None

    def _resume_pass(self, saved: dict[str, Any], changes: dict[str, str]) -> None:
        """Take over the saved counts; or, if the `changes` rule that out, let the pass start again or refuse."""
        assert self._loaded_state is not None
        reasons, steps = resuming.obstacles(self.reader, saved, changes), 0
        if reasons:
            resuming.require_restart_allowed(self.reader, self._loaded_state, "; ".join(reasons))
            self.reader.discard_saved_state()
        else:
            steps = self._steps_before(saved)
            self.batches, self.samples, self._own_batches = saved["batches"], saved["samples"], saved["own_batches"]
            self._resumed_from, self._steps = saved, steps
            self._expected_digest = resuming.expected_digest(self.reader, saved, changes)
        self.steps_ahead = self._loaded_state.get("steps_ahead", 0) + steps - saved["windows"]

    def _steps_before(self, saved: dict[str, Any]) -> int:
        """How many of the pass's stated steps lie before the saved position, at the present size of a step."""
        group, reader, stated = self.data_group, self.reader, self.stated_length
        if stated is None:
            return int(saved["windows"] / self.growth)
        if saved["batches"] > stated.batches:
            return int(saved["windows"])
        if reader.engine_shards or self.assignment.refills:
            used, left = saved["batches"], [stated.batches - saved["batches"]]
        else:
            own_left = min(reader.length() or 0, self.length.stop or math.inf) - saved["own_batches"]
            by_rank = group.all_gather((saved["own_batches"], own_left))
            used, left = max(by_rank)[0] * group.world_size, [count for _, count in by_rank]
        if used == saved["windows"] * self.assignment.batches:
            return int(saved["windows"])
        return stated.steps - self.assignment.steps(left, reader.engine_shards)

    def _restart_pass(self, reason: str) -> None:
        """Go back to the start of a resumed pass that has delivered other samples than were due, or refuse."""
        assert self._loaded_state is not None
        resuming.require_restart_allowed(self.reader, self._loaded_state, reason)
        if self._on_any_rank(self.is_one_shot()):
            raise DataError(
                f"The {self.name} data cannot start its pass again, as the search for its position has used part of "
                "its generator up. Pass a function that builds it."
            )
        self.steps_ahead -= self._steps
        spent = is_function(self.data.source) and self.reader.is_spent(cut=True)
        self.reader.end()
        self.reader.discard_saved_state()
        self._loaded_state = None
        self._reset_pass()
        if self._on_any_rank(spent):
            self._build_reader(self._built_for_pass)


class _HoldsFeeds(Protocol):
    def close(self, abruptly: bool) -> None: ...


@contextlib.contextmanager
def closing(holder: _HoldsFeeds) -> Iterator[None]:
    """Close a feed, or what holds feeds. After an error, that does not wait for workers that are stuck."""
    try:
        yield
    except BaseException:
        holder.close(abruptly=True)
        raise
    holder.close(abruptly=False)
