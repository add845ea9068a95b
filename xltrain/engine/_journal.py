"""A run folder's record of metrics: `metrics.jsonl` and TensorBoard's writer."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from xltrain import _folder
from xltrain._console import Console

_RESULTS = ("checkpoints", "metrics.jsonl", "summary.json", "tensorboard", "predictions", "run.json")


class _NoWriter:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None


def next_archive(folder: Path) -> Path:
    """A new folder for results that must make way but are not ours to delete."""
    archive = next(path for n in itertools.count(1) if not (path := folder / "previous" / str(n)).exists())
    archive.mkdir(parents=True)
    return archive


def _is_up_to(step: int, line: bytes) -> bool:
    try:
        return bool(json.loads(line)["step"] <= step)
    except (ValueError, KeyError, TypeError):  # It is blank, or a kill cut it short.
        return False


class Journal:
    """Writes into `folder`, or nowhere if that is None. A full disk costs the record, not the run."""

    def __init__(self, folder: Path | None, console: Console) -> None:
        self.folder = folder
        self._console = console
        self._file: IO[bytes] | None = None
        self._writer: Any = None
        self._purge_from: int | None = None

    @property
    def writer(self) -> Any:
        if self.folder is None:
            return _NoWriter()
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(str(self.folder / "tensorboard"), purge_step=self._purge_from, flush_secs=10)
        return self._writer

    def start_afresh(self, expected: bool) -> None:
        """Move an earlier run's results out of the way. Unless that was `expected`, warn."""
        self._purge_from = 0
        folder = self.folder
        if folder is None or not ((folder / "metrics.jsonl").exists() or any(folder.glob("checkpoints/*.pt"))):
            return
        archive = next_archive(folder)
        for name in _RESULTS:
            with contextlib.suppress(FileNotFoundError):
                (folder / name).rename(archive / name)
        if not expected:
            self._console.warn(
                "folder",
                f"{folder} held an earlier run, whose results are now in {archive}. To carry a run on instead, use "
                'resume="auto".',
            )

    def rewind(self, step: int) -> None:
        """Forget what was logged after `step`, which is about to be trained again."""
        self._purge_from = step + 1
        if self.folder is None or not (path := self.folder / "metrics.jsonl").exists():
            return
        with self.surviving(), open(path, "r+b") as file:
            content = file.read()
            kept = len(content)
            # From the end, so that a long run resumes as quickly as a short one.
            while kept and not _is_up_to(step, content[(start := content.rfind(b"\n", 0, kept - 1) + 1) : kept]):
                kept = start
            file.truncate(kept)
            if kept and content[kept - 1 : kept] != b"\n":
                file.write(b"\n")

    def write(self, step: int, epoch: int, metrics: dict[str, float]) -> None:
        if self.folder is not None:
            with self.surviving():
                self._file = self._file or open(self.folder / "metrics.jsonl", "ab", buffering=0)  # noqa: SIM115
                self._file.write((_folder.to_json({"step": step, "epoch": epoch, **metrics}) + "\n").encode())

    def flush(self) -> None:
        if self._writer is not None:
            with self.surviving():
                self._writer.flush()

    def close(self) -> None:
        for opened in (self._file, self._writer):
            if opened is not None:
                with self.surviving():
                    opened.close()
        self.folder = self._file = self._writer = None

    @contextlib.contextmanager
    def surviving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._console.warn(
                "journal",
                f"Metrics could not be written to {self.folder}: {error.strerror or error}. The run goes on, with gaps "
                "in its record. Free some space there.",
            )
