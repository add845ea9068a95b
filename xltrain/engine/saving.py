"""Takes snapshots of a run, and hands them to the callbacks that save."""

from __future__ import annotations

import concurrent.futures
import contextlib
from collections.abc import Callable
from typing import Any

from xltrain.checkpoint.shard_writer import ShardWriter
from xltrain.distributed.comm import SAVE, Communicator, SyncedFlags
from xltrain.engine._activity import Activity
from xltrain.engine.hooks import HookRunner, owner_name
from xltrain.errors import ConfigError, XltrainError
from xltrain.hooks import Run, Snapshot

State = dict[str, Any]


class Saver:
    """All processes must call each method together. `collect` copies the run's state, and `flush` sends its record."""

    def __init__(
        self,
        collect: Callable[[], State],
        flush: Callable[[], None],
        *,
        run: Run,
        hooks: HookRunner,
        comm: Communicator,
        flags: SyncedFlags,
        activity: Activity,
        shard_writer: ShardWriter | None,
    ) -> None:
        self._collect = collect
        self._flush = flush
        self._run = run
        self._hooks = hooks
        self._comm = comm
        self._flags = flags
        self._activity = activity
        self._shard_writer = shard_writer
        self._wanted = self._evaluation_alters = False
        self._saved_at: int | None = None
        self._writes: list[concurrent.futures.Future[Any]] = []

    def begin(self) -> None:
        """The present step needs no saving: it is the first, or the one that the run resumes from."""
        self._saved_at = self._run.step
        savers = self._hooks.named("on_save")
        has_folder = self._run.run_dir is not None
        views = self._comm.all_gather(
            (has_folder, has_folder and bool(savers), bool(self._hooks.named("on_eval_start")))
        )
        has_folder, self._wanted, self._evaluation_alters = map(any, zip(*views, strict=True))
        if savers and not has_folder:
            name = owner_name(savers[0])
            raise ConfigError(f"{name} would save nothing, as the engine has no folder. Give it a run_dir.")

    def is_behind(self) -> bool:
        return self._saved_at != self._run.step

    def save(self, state: State | None = None, resumable: bool = True) -> None:
        self._flags.consume(SAVE)
        self._saved_at = self._run.step
        if not self._wanted:
            return
        doing, self._activity.doing = self._activity.doing, "saving a checkpoint"
        if state is None:
            state = self._copy_state()
        self._flush()
        with contextlib.ExitStack() as stack:
            if self._shard_writer is not None:
                stack.enter_context(self._shard_writer.saving(state, self._writes))
            for hook in self._hooks.named("on_save"):
                write = hook(self._run, Snapshot(state, resumable))
                if isinstance(write, concurrent.futures.Future):
                    self._writes.append(write)
        self._activity.doing = doing

    def save_best(self) -> None:
        """Keep the weights if the run's closing validation found them the best, but not as a place to resume from."""
        if self._flags.consume(SAVE):
            self.save(resumable=False)

    def before_validation(self) -> State | None:
        """The state to `rescue` from a broken-off validation, if an `on_eval_start` may have changed it by then."""
        if self._evaluation_alters and self._wanted and self.is_behind():
            return self._copy_state()
        return None

    def rescue(self, state: State | None = None) -> None:
        """Save the steps made so far, on the way out of a failure that left the state whole."""
        if self.is_behind():
            with contextlib.suppress(XltrainError):
                self.save(state)

    def _copy_state(self) -> State:
        # A write in the background holds the copy before this one.
        concurrent.futures.wait(self._writes)
        self._writes.clear()
        return self._collect()
