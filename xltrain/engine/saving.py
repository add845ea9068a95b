"""Takes snapshots of a run's state, and passes them to the callbacks' `on_save`, which write the checkpoints."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
from typing import Any

from xltrain.checkpoint.disk_space import check_disk_space, checkpoint_size
from xltrain.checkpoint.shard_writer import ShardWriter, sharded_snapshot
from xltrain.checkpoint.state import RunState
from xltrain.distributed.comm import SAVE
from xltrain.engine.context import RunContext
from xltrain.engine.hooks import owner_name
from xltrain.engine.nonfinite import NonFiniteGuard
from xltrain.errors import ConfigError, XltrainError
from xltrain.hooks import Snapshot

State = dict[str, Any]


class Saver:
    """Takes the checkpoints that the loop asks for. All processes must call each method together.

    There is a `shard_writer` under FSDP, where each process writes its own shards.
    """

    def __init__(
        self, context: RunContext, state: RunState, guard: NonFiniteGuard, shard_writer: ShardWriter | None
    ) -> None:
        self._context = context
        self._run, self._hooks = context.run, context.hooks
        self._state = state
        self._guard = guard
        self._shard_writer = shard_writer
        self._is_enabled = False
        self._has_on_eval_start = False
        self._saved_at: int | None = None
        self._writes: list[concurrent.futures.Future[Any]] = []

    def check_disk_space(self, will_train: bool) -> None:
        """Refuse a run whose checkpoints would not fit on the disk."""
        run, run_dir, size = self._run, self._run.run_dir, 0
        if run_dir is not None and self._hooks.saves_whole_checkpoints():
            size = checkpoint_size(run.task, run.optimizers, self._hooks.initial_states())
        files = 1 if self._shard_writer is None else run.world_size + 1
        if self._shard_writer is not None and not self._shard_writer.shares_disk:
            size //= run.world_size

        def check() -> None:
            if run_dir is not None and size and will_train:
                check_disk_space(run_dir, size, files)

        self._context.comm.on_rank_zero(check)

    def begin(self) -> None:
        """Call before the first step. The state at that point is new, or is from a checkpoint, so it is not saved."""
        self._saved_at = self._run.step
        savers = self._hooks.named("on_save")
        has_folder = self._run.run_dir is not None
        anywhere = [each.on_save for each in self._context.callbacks if not each.needs_run_dir]
        in_folder = [hook for hook in savers if hook not in anywhere or self._context.fsdp is not None]
        local = has_folder, bool(savers) and (has_folder or not in_folder), bool(self._hooks.named("on_eval_start"))
        by_rank = self._context.comm.all_gather(local)
        has_folder, self._is_enabled, self._has_on_eval_start = map(any, zip(*by_rank, strict=True))
        if in_folder and not has_folder:
            raise ConfigError(
                f"{owner_name(in_folder[0])} would save nothing, as the engine has no folder. Give it a run_dir."
            )

    def has_unsaved_steps(self) -> bool:
        return self._saved_at != self._run.step

    def save(self, state: State | None = None, resumable: bool = True) -> None:
        """Save `state`, or else the run as it is now."""
        context = self._context
        context.flags.consume(SAVE)
        self._saved_at = self._run.step
        if not self._is_enabled:
            return
        if context.flags.signal:
            context.exit_barrier.announce()
        activity, context.activity = context.activity, "saving a checkpoint"
        if state is None:
            state = self._snapshot()
        context.tracker.flush()
        with context.exit_barrier.saving(self._writes), contextlib.ExitStack() as stack:
            if self._shard_writer is not None:
                stack.enter_context(self._shard_writer.saving(state, self._writes))
            for hook in self._hooks.named("on_save"):
                write = hook(self._run, Snapshot(state, resumable))
                if isinstance(write, concurrent.futures.Future):
                    self._writes.append(write)
        context.activity = activity

    def save_best(self) -> None:
        """If the run's final validation found a new best, save it, but not as a checkpoint to resume from."""
        if self._context.flags.consume(SAVE):
            self.save(resumable=False)

    def snapshot_before_validation(self) -> State | None:
        """The state to save if the validation fails. It is needed only if an `on_eval_start` may change the run."""
        if self._has_on_eval_start and self._is_enabled and self.has_unsaved_steps():
            return self._snapshot()
        return None

    def save_after_failure(self, state: State | None = None) -> None:
        """Save the steps made so far, after an error that has left the state intact. That error is the one to raise."""
        self._context.exit_barrier.announce()
        if self.has_unsaved_steps():
            with contextlib.suppress(XltrainError):
                self.save(state)

    def wait_for_writes(self) -> None:
        """Wait for the checkpoints that are being written in the background. One process may call this alone."""
        concurrent.futures.wait(self._writes)
        self._writes.clear()

    def _snapshot(self) -> State:
        """Copy the run's state to the host, and check that the weights are fit to save."""
        context, accel = self._context, self._context.accel
        # A background write still holds the previous copy, and two would double the memory.
        self.wait_for_writes()
        context.captures.check()
        self._guard.check_pending()
        check_weights = functools.partial(self._guard.check_weights, self._run.step)
        if self._shard_writer is not None:
            state = self._state.collect(
                accel.to_host, everywhere=True, shared_to_host=context.strategy.weights.snapshot
            )
            return sharded_snapshot(state, self._shard_writer, context.comm, check_weights)
        # All of XLA's hosts take part in reading a tensor.
        state = self._state.collect(accel.snapshot, everywhere=accel.one_program)
        context.comm.on_rank_zero(lambda: check_weights(state["model"]))
        return state
