"""When a run's copy is brought up to date: after each checkpoint, once a minute, and at the end."""

from __future__ import annotations

import contextlib
import math
import threading
from pathlib import Path
from time import monotonic

from xltrain.errors import CheckpointError
from xltrain.storage.mirror import Mirror, Version
from xltrain.storage.remote import Remote, RemoteError
from xltrain.storage.run_folder import RunFolder

_LOOK_SECONDS = 0.2
_RECORD_SECONDS = 60.0
_LONGEST_PAUSE_SECONDS = 30.0
_LAST_TRIES = 3
_LAST_SECONDS = 45.0
_LAST_BYTES_A_SECOND = 5_000_000


def _patience(files: dict[Path, Version], longest: float) -> float:
    size = sum(size for size, *_ in set(files.values()))
    return min(longest, _LAST_SECONDS + size / _LAST_BYTES_A_SECOND)


class Uploader:
    """A thread that watches the folder, so that training never waits for it. It sends the newest checkpoint first."""

    def __init__(self, mirror: Mirror, keep: int) -> None:
        self.failure: str | None = None
        """Why the latest upload failed, or None if it worked."""
        self._mirror = mirror
        self._keep = keep
        self._uploaded: dict[Path, Version] | None = None
        self._stopping = threading.Event()
        self._is_complete = False
        self._thread = threading.Thread(target=self._work, name="xltrain-upload", daemon=True)
        self._thread.start()

    def finish(self, longest: float, hurry: bool = True) -> str | None:
        """Wait for the last upload: in a `hurry`, for a time that fits its size. Returns why it failed, if it did."""
        seconds = longest
        if hurry:
            seconds = _patience(self._mirror.checkpoint_versions(), longest)
        self._stopping.set()
        try:
            self._thread.join(seconds)
            if self._is_complete:
                return None
            return self.failure or f"it was not done after {seconds:.0f} seconds"
        finally:
            self._mirror.remote.close()

    def _work(self) -> None:
        pause, due = _LOOK_SECONDS, 0.0
        while not self._stopping.wait(pause):
            if self.failure or self._has_news() or monotonic() >= due:
                self._upload(is_last=False)
                due = monotonic() + _RECORD_SECONDS
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            if self.failure is None:
                pause = _LOOK_SECONDS
        for _ in range(_LAST_TRIES):
            self._upload(is_last=True)
            if self._is_complete:
                return

    def _has_news(self) -> bool:
        with contextlib.suppress(OSError):
            return self._mirror.checkpoint_versions() != self._uploaded
        return True

    def _upload(self, is_last: bool) -> None:
        try:
            versions = self._mirror.checkpoint_versions()
            self._mirror.upload(self._keep)
            self._uploaded, self._is_complete, self.failure = versions, is_last, None
            self._mirror.upload_older(self._keep, self._has_news)
        except (RemoteError, OSError) as error:
            self.failure = str(error)


def upload_records(folder: Path, url: str, longest: float = math.inf, strict: bool = False) -> str | None:
    """Add what a test or a prediction has written to the run's copy. Returns a warning if that fails.

    If `strict`, a failure of the storage is a `CheckpointError`. A copy of another run is still only a warning.
    """
    mirror = Mirror(RunFolder(folder), Remote(url))
    seconds = _patience(mirror.record_versions(), longest)
    failures = [f"it was not done after {seconds:.0f} seconds"]
    other_run = "it holds another run, or another step of this one"

    def work() -> None:
        try:
            failures[:] = [] if mirror.upload_records() else [other_run]
        except (RemoteError, OSError) as error:
            failures[0] = str(error)

    thread = threading.Thread(target=work, name="xltrain-upload", daemon=True)
    with contextlib.closing(mirror.remote):
        thread.start()
        thread.join(seconds)
        for failure in list(failures):
            text = f"The latest results were not added to {url}: {failure}. They are in {folder}."
            if strict and failure != other_run:
                raise CheckpointError(f"{text} Resume the run there to upload them.")
            return text
    return None
