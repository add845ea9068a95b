"""Writes a run's checkpoints so that, whenever it is killed, the newest whole one is still there."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from xltrain._utils.shards import ShardedTensor
from xltrain.checkpoint._store import Store
from xltrain.checkpoint.formats import AnyFormat
from xltrain.errors import CheckpointError, ConfigError
from xltrain.hooks import Run
from xltrain.storage.files import sync_folder
from xltrain.storage.run_folder import CheckpointFolder, RunFolder, stored_path

State = dict[str, Any]

# A smaller model is written at once: that is quick, and the file is there when the next hook runs.
_BACKGROUND_BYTES = 16 << 20
_LONGEST_FAILURE_SECONDS = 3600.0


def _model_bytes(state: State) -> int:
    tensors = [value for value in state["model"].values() if isinstance(value, (torch.Tensor, ShardedTensor))]
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


class Retention:
    """Keeps the last, the best and some recent checkpoints in a run's folder. Make it on rank 0, in `on_start`.

    Args:
        run: A fit that has a folder. If it resumes, its folder is made that of a run which carries on from there.
        keep: How many recent checkpoints stay.
        keep_best: How many of the best stay.
    """

    def __init__(self, run: Run, keep: int, keep_best: int = 1) -> None:
        assert run.run_dir is not None
        self._run = run
        self._run_folder = RunFolder(run.run_dir)
        self._folder = self._run_folder.checkpoints
        self._keep = keep
        self._keep_best = keep_best
        self.revalidated: dict[int, float] = {}
        """By step, the values that rank some of the several best in place of those saved with them."""
        self._store: Store = AnyFormat()
        self._pool = ThreadPoolExecutor(1, "xltrain-save")
        self._writing: Future[None] | None = None
        self._last: State | None = None
        self._best: State | None = None
        """It stays until it is written: a failed best, unlike a failed last, has no successor."""
        self._top: State | None = None
        self._spares_best = False
        self._failure: str | None = None
        """Why the newest state, or the best, is not on disk."""
        self._failing_since: float | None = None
        self._last_is_stale = False
        if run.resumed_from is not None:
            try:
                self._take_over(run.resumed_from, run.step)
                self._count_best_among_top()
            except OSError as error:
                raise ConfigError(
                    f"The checkpoints to resume from could not be put in {self._folder.path}: {error.strerror}. "
                    "Free some space there, or choose another run_dir (hydra.run.dir)."
                ) from error

    def best_record(self) -> dict[str, Any] | None:
        """The entry `"best"` of the best checkpoint, if there is one."""
        return self._store.peek(self._folder.best, "best")

    def best_so_far(self) -> dict[str, Any]:
        """The `step` and the `metrics` of that checkpoint."""
        return {key: self._store.peek(self._folder.best, key) for key in ("step", "metrics")}

    def top_records(self) -> dict[int, dict[str, Any]]:
        """The entry `"best"` of each of the several best, by its step."""
        found = {self._store.peek(path, "step"): self._store.peek(path, "best") for path in self._folder.top()}
        return {step: record for step, record in found.items() if record is not None}

    def spare_best(self) -> None:
        """Have the best that is there move to the run's archive once another is due, as another metric chose it."""
        self._spares_best = True

    def put(self, last: State | None, best: State | None, top: State | None = None) -> Future[None] | None:
        """Write checkpoints. A failure is a warning, since the next save may work.

        Once saves have failed for an hour, the next failure is a `CheckpointError`.

        Args:
            last: The state to keep as the newest, or None. It must not be changed afterwards.
            best: The state to keep as the best, which may be the same object, or None.
            top: The state to keep among the several best, or None. Its entry `"best"` ranks it.

        Returns:
            The write, if the model is large enough for it to go on in the background. Return it from `on_save`.
        """
        self._wait()
        self._last, self._best = last, best or self._best
        self._top = top or self._top
        state = self._last or self._best or self._top
        if state is None:
            return None
        is_last_try = self._failing_since is not None and monotonic() - self._failing_since >= _LONGEST_FAILURE_SECONDS
        if _model_bytes(state) >= _BACKGROUND_BYTES and not is_last_try:
            self._writing = self._pool.submit(self._try_to_write)
            return self._writing
        self._try_to_write()
        if is_last_try and self._failure is not None:
            raise CheckpointError(
                f"{self._failure} Saves have failed for over an hour, so the run stops rather than train on for "
                "nothing. Free some space there, and resume."
            )
        self._wait()
        return None

    def close(self, strict: bool) -> None:
        """Finish writing.

        Args:
            strict: Whether it is a `CheckpointError` that the newest state is not on disk.
        """
        try:
            self._wait()
        finally:
            self._pool.shutdown()
        if strict and self._failure is not None:
            raise CheckpointError(f"{self._failure} The task holds the final weights. Free some space, and resume.")

    def _take_over(self, resumed_from: Path, step: int) -> None:
        if not self._folder.holds(resumed_from):
            self._folder.path.mkdir(parents=True, exist_ok=True)
            self._store.copy(resumed_from, self._folder.last)
            best = CheckpointFolder(resumed_from.parent).best
            if stored_path(best).exists():
                self._store.copy(best, self._folder.best)
            for path in CheckpointFolder(resumed_from.parent).top():
                self._store.copy(path, self._folder.path / path.name)
            return
        later = [path for at, path in self._folder.numbered().items() if at > step]
        if later:
            # They would outrank, and so push out, the checkpoints that are about to be written.
            archive = self._run_folder.next_archive()
            for path in later:
                path.rename(archive / path.name)
            self._store.link(resumed_from, self._folder.last)
            self._run.say(f"resume: checkpoints after step {step:,} are now in {archive}")

    def _count_best_among_top(self) -> None:
        """The run may have kept only one best so far, or been killed between the two names."""
        if self._keep_best > 1 and self.best_record() is not None:
            self._store.link(self._folder.best, self._folder.top_at(self._store.peek(self._folder.best, "step")))

    def _archive_best(self) -> None:
        record, archive = self.best_record(), self._run_folder.next_archive()
        self._store.link(self._folder.best, archive / self._folder.best.name)
        self._spares_best = False
        if record is not None:
            self._run.say(f"checkpoints: the best by {record['monitor']} ({record['mode']}) is now in {archive}")

    def _write_top(self, state: State, is_best: bool) -> None:
        folder, store, criterion = self._folder, self._store, state["best"]
        if is_best:
            store.link(folder.best, folder.top_at(state["step"]))
        else:
            store.write(state, folder.top_at(state["step"]))
        values = {}
        for path in folder.top():
            record = store.peek(path, "best")
            # Those that another metric chose are not ours to rank, or to delete.
            if record is not None and {**record, "value": criterion["value"]} == criterion:
                values[path] = self.revalidated.get(store.peek(path, "step"), record["value"])
        for path in sorted(values, key=values.__getitem__, reverse=criterion["mode"] == "max")[self._keep_best :]:
            store.remove(path)

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()
        if self._failure is not None:
            self._run.warn(f"{self._failure} Earlier checkpoints are untouched. Free some space there.", "checkpoint")

    def _try_to_write(self) -> None:
        # The states are attributes, not arguments, so that nothing holds them once the future is done.
        self._last_is_stale |= self._last is not None
        try:
            self._write()
        except (OSError, RuntimeError) as error:
            cause: BaseException = error
            if not isinstance(error, OSError):  # torch wraps the file's own error.
                cause = error.__context__ or error
            reason = getattr(cause, "strerror", None) or cause
            self._failure = f"A checkpoint could not be written to {self._folder.path}: {reason}."
            if self._failing_since is None:
                self._failing_since = monotonic()
        else:
            self._last_is_stale &= self._last is None
            if not self._last_is_stale:
                self._failure = self._failing_since = None
        finally:
            self._last = None

    def _write(self) -> None:
        folder, store = self._folder, self._store
        folder.path.mkdir(parents=True, exist_ok=True)
        # The best goes first: a run that resumes from the last would not come by that step again.
        is_best, top_is_best = self._best is self._last, self._top is self._best
        if self._best is not None:
            if self._spares_best:
                self._archive_best()
            store.write(self._best, folder.best)
            self._best = None
        if self._top is not None:
            self._write_top(self._top, top_is_best)
            self._top = None
        if self._last is None:
            return
        if is_best:
            store.link(folder.best, folder.last)
        else:
            store.write(self._last, folder.last)
        store.link(folder.last, folder.at_step(self._last["step"]))
        surplus = list(folder.numbered().values())[self._keep :]
        if surplus:
            sync_folder(folder.path)  # The new names must be on disk before the old files leave it.
        for path in surplus:
            store.remove(path)
