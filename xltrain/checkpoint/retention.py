"""Which checkpoints a run folder keeps, and the order of writes and deletions that a kill cannot corrupt.

The `Checkpoint` callback decides when to save and which state is the best, and hands the states to `Retention`.
"""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from xltrain._utils.shards import ShardedTensor
from xltrain.checkpoint import sharded
from xltrain.checkpoint.formats import (
    copy_checkpoint,
    link_checkpoint,
    peek_checkpoint,
    remove_checkpoint,
    write_checkpoint,
)
from xltrain.checkpoint.state import ranking_criterion
from xltrain.errors import CheckpointError, ConfigError
from xltrain.hooks import Run
from xltrain.storage.files import sync_folder
from xltrain.storage.run_folder import CheckpointFolder, RunFolder, stored_path

State = dict[str, Any]

_BACKGROUND_BYTES = 16 << 20
"""A smaller model is written at once: that is quick, and the file is there when the next hook runs."""
_MAX_FAILING_SECONDS = 3600.0


class Retention:
    """Keeps the last, the best and some recent checkpoints in a run's folder. Make it on rank 0, in `on_start`.

    Args:
        run: A fit that has a folder. If it resumes from another folder, that checkpoint and the best ones are copied
            in. If it resumes from an older checkpoint of its own, the later ones are archived.
        keep: How many recent checkpoints stay.
        keep_best: How many of the best stay. If several, they are the top-k checkpoints, `top-<step>.pt`.
        keep_every: The checkpoint of each multiple of this step is also `kept-<step>.pt`, which is never deleted.
    """

    def __init__(self, run: Run, keep: int, keep_best: int = 1, keep_every: int | None = None) -> None:
        assert run.run_dir is not None
        self._run = run
        self._run_folder = RunFolder(run.run_dir)
        self._folder = self._run_folder.checkpoints
        self._keep = keep
        self._keep_best = keep_best
        self._keep_every = keep_every
        self.revalidated: dict[int, float] = {}
        """By step, new values of the metric, which rank top-k checkpoints in place of the values saved in them."""
        self._thread = ThreadPoolExecutor(1, "xltrain-save")
        self._background_write: Future[None] | None = None
        # The states that wait to be written. After a failure, a best or top-k state waits on, as no later one
        # replaces it. They are attributes, not arguments of the future, so that they are freed once it is done.
        self._pending_last: State | None = None
        self._pending_best: State | None = None
        self._pending_top: State | None = None
        self._must_archive_best = False
        self._last_is_stale = False
        self._failure: str | None = None
        """Why the newest state, or the best, is not on disk."""
        self._failing_since: float | None = None
        if run.resumed_from is not None:
            try:
                if self._folder.holds(run.resumed_from):
                    self._archive_later_checkpoints(run.resumed_from, run.step)
                    self._keep_if_due(run.resumed_from, run.step)  # A kill may have come before the link.
                else:
                    self._copy_from_other_run(run.resumed_from)
                self._add_best_to_top()
            except OSError as error:
                raise ConfigError(
                    f"The checkpoints to resume from could not be put in {self._folder.path}: {error.strerror}. "
                    "Free some space there, or choose another run_dir (hydra.run.dir)."
                ) from error

    def best_record(self) -> dict[str, Any] | None:
        """The entry `"best"` of the best checkpoint, if there is one: the `monitor`, `mode` and `value` that won."""
        return peek_checkpoint(self._folder.best, "best")

    def best_so_far(self) -> dict[str, Any]:
        """The `step` and the `metrics` of the best checkpoint."""
        return {key: peek_checkpoint(self._folder.best, key) for key in ("step", "metrics")}

    def top_records(self) -> dict[int, dict[str, Any]]:
        """The entry `"best"` of each top-k checkpoint, by its step."""
        found = {peek_checkpoint(path, "step"): peek_checkpoint(path, "best") for path in self._folder.top()}
        return {step: record for step, record in found.items() if record is not None}

    def spare_best(self) -> None:
        """Have the next best checkpoint archive the present one, not overwrite it, as another metric chose that."""
        self._must_archive_best = True

    def put(self, last: State | None, best: State | None, top: State | None = None) -> Future[None] | None:
        """Write checkpoints. A failure is a warning, since the next save may work.

        Once saves have failed for an hour, the next failure is a `CheckpointError`.

        Args:
            last: The state to keep as the newest, or None. It must not be changed afterwards.
            best: The state to keep as the best, which may be the same object, or None.
            top: The state to keep among the top k, or None. Its entry `"best"` ranks it.

        Returns:
            The write, if the model is large enough for it to go on in the background. Return it from `on_save`.
        """
        self._wait_and_warn()
        self._pending_last = last
        self._pending_best = best or self._pending_best
        self._pending_top = top or self._pending_top
        state = self._pending_last or self._pending_best or self._pending_top
        if state is None:
            return None
        is_last_try = self._failing_since is not None and monotonic() - self._failing_since >= _MAX_FAILING_SECONDS
        if _model_bytes(state) >= _BACKGROUND_BYTES and not is_last_try:
            self._background_write = self._thread.submit(self._try_to_write)
            return self._background_write
        self._try_to_write()
        if is_last_try and self._failure is not None:
            raise CheckpointError(
                f"{self._failure} Saves have failed for over an hour, so the run stops rather than train on for "
                "nothing. Free some space there, and resume."
            )
        self._wait_and_warn()
        return None

    def close(self, strict: bool) -> None:
        """Finish writing.

        Args:
            strict: Whether to raise `CheckpointError` if the newest state is not on disk.
        """
        try:
            self._wait_and_warn()
        finally:
            self._thread.shutdown()
        if strict and self._failure is not None:
            raise CheckpointError(f"{self._failure} The task holds the final weights. Free some space, and resume.")

    def _copy_from_other_run(self, resumed_from: Path) -> None:
        source = CheckpointFolder(resumed_from.parent)
        self._folder.path.mkdir(parents=True, exist_ok=True)
        copy_checkpoint(resumed_from, self._folder.last)
        for path in (source.best, *source.top()):
            # What the other run reached later is no result of this one.
            if stored_path(path).exists() and (peek_checkpoint(path, "step") or 0) <= self._run.step:
                copy_checkpoint(path, self._folder.path / path.name)
        assert self._run.settings is not None
        if self._run.settings.remote is None:  # Else `Mirror.adopt_checkpoints` copies them.
            for path in (self._folder.last, self._folder.best, *self._folder.top()):
                sharded.complete(stored_path(path))

    def _archive_later_checkpoints(self, resumed_from: Path, step: int) -> None:
        """They are of an abandoned branch, but would count as this one's most recent, or its best."""
        later = [path for kind in ("step", "kept") for at, path in self._folder.numbered(kind).items() if at > step]
        # With nothing later, a newer best was written just before a kill. But a download brings no later `step-N`.
        goes_back = later or resumed_from.name.startswith("kept-")
        ranked = [self._folder.best, *self._folder.top()] if goes_back else []
        abandoned = [path for path in ranked if (peek_checkpoint(path, "step") or 0) > step]
        if later or abandoned:
            archive = self._run_folder.next_archive()
            for path in abandoned:
                link_checkpoint(path, archive / path.name)
                if path != self._folder.best:
                    remove_checkpoint(path)
            if self._folder.best in abandoned:
                link_checkpoint(self._best_of_top(self.best_record()) or resumed_from, self._folder.best)
            for path in later:
                path.rename(archive / path.name)
            link_checkpoint(resumed_from, self._folder.last)
            self._run.say(f"resume: checkpoints after step {step:,} are now in {archive}")

    def _best_of_top(self, record: dict[str, Any] | None) -> Path | None:
        """The top-k checkpoint that wins by the criterion of `record`."""
        ranked = self._ranked_top(record) if record is not None else []
        return next(iter(ranked), None)

    def _add_best_to_top(self) -> None:
        """The run may have had `keep_best=1` so far, or been killed between writing `best` and linking `top-N`."""
        if self._keep_best > 1 and self.best_record() is not None:
            link_checkpoint(self._folder.best, self._folder.top_at(peek_checkpoint(self._folder.best, "step")))

    def _wait_and_warn(self) -> None:
        write, self._background_write = self._background_write, None
        if write is not None:
            write.result()
        if self._failure is not None:
            self._run.warn(f"{self._failure} Earlier checkpoints are untouched. Free some space there.", "checkpoint")

    def _try_to_write(self) -> None:
        """Write the pending states, and record a failure rather than raise it."""
        self._last_is_stale |= self._pending_last is not None
        try:
            self._write_pending()
        except (OSError, RuntimeError) as error:
            cause: BaseException = error
            if not isinstance(error, OSError):  # torch.save wraps the file's own error.
                cause = error.__context__ or error
            reason = cause.strerror if isinstance(cause, OSError) and cause.strerror else cause
            self._failure = f"A checkpoint could not be written to {self._folder.path}: {reason}."
            if self._failing_since is None:
                self._failing_since = monotonic()
        else:
            # Writing only a best checkpoint does not make up for a `last` that failed earlier.
            self._last_is_stale &= self._pending_last is None
            if not self._last_is_stale:
                self._failure = self._failing_since = None
        finally:
            self._pending_last = None

    def _write_pending(self) -> None:
        self._folder.path.mkdir(parents=True, exist_ok=True)
        last_is_best = self._pending_last is self._pending_best
        top_is_best = self._pending_top is self._pending_best
        # The best goes first: a run that resumes from `last` would not come to that step again.
        if self._pending_best is not None:
            if self._must_archive_best:
                self._archive_best()
            write_checkpoint(self._pending_best, self._folder.best)
            self._pending_best = None
        if self._pending_top is not None:
            self._write_or_link(self._pending_top, self._folder.top_at(self._pending_top["step"]), top_is_best)
            self._prune_top(self._pending_top["best"])
            self._pending_top = None
        if self._pending_last is not None:
            self._write_or_link(self._pending_last, self._folder.last, last_is_best)
            link_checkpoint(self._folder.last, self._folder.at_step(self._pending_last["step"]))
            self._keep_if_due(self._folder.last, self._pending_last["step"])
            self._prune_recent()

    def _keep_if_due(self, checkpoint: Path, step: int) -> None:
        """One that exists stays as it is: under `skip_batches`, its step may be saved again with a later position."""
        if self._keep_every and step % self._keep_every == 0 and step not in self._folder.numbered("kept"):
            link_checkpoint(checkpoint, self._folder.kept_at(step))

    def _write_or_link(self, state: State, path: Path, is_best: bool) -> None:
        if is_best:
            link_checkpoint(self._folder.best, path)
        else:
            write_checkpoint(state, path)

    def _archive_best(self) -> None:
        record, archive = self.best_record(), self._run_folder.next_archive()
        link_checkpoint(self._folder.best, archive / self._folder.best.name)
        self._must_archive_best = False
        if record is not None:
            self._run.say(f"checkpoints: the best by {record['monitor']} ({record['mode']}) is now in {archive}")

    def _prune_top(self, newest_record: dict[str, Any]) -> None:
        for path in self._ranked_top(newest_record)[self._keep_best :]:
            remove_checkpoint(path)

    def _ranked_top(self, newest_record: dict[str, Any]) -> list[Path]:
        values = {}
        for path in self._folder.top():
            record = peek_checkpoint(path, "best")
            # Those that another metric chose are not ours to rank, or to delete.
            if record is not None and ranking_criterion(record) == ranking_criterion(newest_record):
                values[path] = self.revalidated.get(peek_checkpoint(path, "step"), record["value"])
        return sorted(values, key=values.__getitem__, reverse=newest_record["mode"] == "max")

    def _prune_recent(self) -> None:
        surplus = list(self._folder.numbered().values())[self._keep :]
        if surplus:
            sync_folder(self._folder.path)  # The new names must be on disk before the old files are deleted.
        for path in surplus:
            remove_checkpoint(path)


def _model_bytes(state: State) -> int:
    tensors = [value for value in state["model"].values() if isinstance(value, (torch.Tensor, ShardedTensor))]
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
