"""Writes a run's checkpoint files so that, whenever it is killed, the newest whole one is still there."""

from __future__ import annotations

import os
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from xltrain import _folder
from xltrain._console import Console
from xltrain.engine._journal import next_archive
from xltrain.engine._store import BEST, LAST, step_file, step_files
from xltrain.errors import CheckpointError

# A smaller model is written at once: that is quick, and the file is there when the next hook runs.
_BACKGROUND_BYTES = 16 << 20


def _copy(source: Path, target: Path) -> None:
    with _folder.replacing(target) as file, open(source, "rb") as original:
        shutil.copyfileobj(original, file)


def _link(source: Path, target: Path) -> None:
    """Give `source` a second name, or where the file system has no hard links, a copy."""
    partial = target.with_name(f".{target.name}.partial")
    partial.unlink(missing_ok=True)
    try:
        os.link(source, partial)
    except OSError:
        _copy(source, target)
    else:
        os.replace(partial, target)


class Shelf:
    """`last.pt`, `best.pt` and the `keep` newest numbered files in `folder`."""

    def __init__(self, folder: Path, keep: int, console: Console) -> None:
        self.folder = folder
        self._keep = keep
        self._console = console
        self._pool = ThreadPoolExecutor(1, "xltrain-save")
        self._writing: Future[None] | None = None
        self._unwritten_best: dict[str, Any] | None = None
        self._failure: str | None = None

    def take_over(self, resumed_from: Path, step: int) -> None:
        """Make the folder that of a run which carries on from `resumed_from`."""
        if resumed_from.resolve().parent != self.folder.resolve():
            self.folder.mkdir(parents=True, exist_ok=True)
            _copy(resumed_from, self.folder / LAST)
            if (best := resumed_from.with_name(BEST)).exists():
                _copy(best, self.folder / BEST)
        elif later := [path for at, path in step_files(self.folder).items() if at > step]:
            # They would outrank, and so push out, the checkpoints that are about to be written.
            archive = next_archive(self.folder.parent)
            for path in later:
                path.rename(archive / path.name)
            _link(resumed_from, self.folder / LAST)
            self._console.say(f"resume: checkpoints after step {step:,} are now in {archive}")

    def put(self, last: dict[str, Any] | None, best: dict[str, Any] | None) -> None:
        """Write these states, which are the shelf's from now on. A failure is a warning: the next save may work."""
        self._wait()
        best, self._unwritten_best = best or self._unwritten_best, None
        if (state := last or best) is None:
            return
        tensors = [value for value in state["model"].values() if isinstance(value, torch.Tensor)]
        if sum(tensor.numel() * tensor.element_size() for tensor in tensors) < _BACKGROUND_BYTES:
            self._write(last, best)
            self._wait()
        else:
            self._writing = self._pool.submit(self._write, last, best)

    def close(self, strict: bool) -> None:
        """Finish writing. If `strict`, a run whose newest state is not on disk fails."""
        try:
            self._wait()
        finally:
            self._pool.shutdown()
        if strict and self._failure is not None:
            raise CheckpointError(f"{self._failure} The task holds the final weights. Free some space, and resume.")

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()
        if self._failure is not None:
            self._console.warn(
                "checkpoint", f"{self._failure} Earlier checkpoints are untouched. Free some space there."
            )

    def _write(self, last: dict[str, Any] | None, best: dict[str, Any] | None) -> None:
        self._failure, self._unwritten_best = None, best
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            # The best goes first: a run that resumes from the last would not come by that step again.
            if best is not None and best is not last:
                self._save(best, BEST)
                self._unwritten_best = None
            if last is not None:
                self._save(last, LAST)
                _link(self.folder / LAST, step_file(self.folder, last["step"]))
                if best is last:
                    _link(self.folder / LAST, self.folder / BEST)
                    self._unwritten_best = None
                self._prune()
        except (OSError, RuntimeError) as error:
            cause = error if isinstance(error, OSError) else error.__context__ or error
            self._failure = (
                f"A checkpoint could not be written to {self.folder}: {getattr(cause, 'strerror', None) or cause}."
            )

    def _save(self, state: dict[str, Any], name: str) -> None:
        with _folder.replacing(self.folder / name) as file:
            torch.save(state, file)

    def _prune(self) -> None:
        if surplus := list(step_files(self.folder).values())[self._keep :]:
            # The new names must be on disk before the old files leave it.
            descriptor = os.open(self.folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError:
                pass  # Some network file systems cannot sync a folder.
            finally:
                os.close(descriptor)
            for path in surplus:
                path.unlink(missing_ok=True)
