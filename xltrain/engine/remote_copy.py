"""`Engine(remote=...)` in a run: the checks before it, the background uploads during it, and the warnings.

This module decides when to upload and how long to wait. `xltrain.storage.mirror` decides what, and in which order.
A run's *records* are its files other than checkpoints, such as its metrics and its log.
"""

from __future__ import annotations

import contextlib
import math
import threading
from pathlib import Path
from time import monotonic

from xltrain._utils.console import Console
from xltrain.checkpoint.shard_transfer import ShardUploader
from xltrain.errors import CheckpointError, ConfigError
from xltrain.hooks import Tracker
from xltrain.storage.mirror import FileVersion, Mirror
from xltrain.storage.remote import Remote
from xltrain.storage.remote_process import RemoteError
from xltrain.storage.run_folder import RunFolder

_POLL_SECONDS = 0.2
"""How often the uploader looks for a new checkpoint. After each failure this doubles, up to the next constant."""
_MAX_BACKOFF_SECONDS = 30.0
_RECORDS_INTERVAL_SECONDS = 60.0
"""Without a new checkpoint, metrics and logs are still uploaded this often."""
_LAST_UPLOAD_TRIES = 3
# A run that is stopped or has failed gives a failing last upload this long, plus the time for its bytes at this rate.
_LAST_UPLOAD_SECONDS = 45.0
_LAST_UPLOAD_BYTES_PER_SECOND = 5_000_000


class RemoteCopy(Tracker):
    """Keeps a run's remote copy up to date. It does nothing without both a `folder` and a `url`, as off rank 0.

    It is a `Tracker` so that the training thread calls it at each log and save, where it reports upload failures.

    Args:
        keep: How many recent checkpoints the remote copy keeps.
        timeout: The run's timeout, in seconds. No wait for an upload takes more than half of it.
        shards: Uploads the files of sharded checkpoints. A fit with a `url` has one.
    """

    def __init__(
        self,
        folder: RunFolder | None,
        url: str | None,
        keep: int,
        timeout: float,
        console: Console,
        shards: ShardUploader | None,
    ) -> None:
        self.mirror = None
        if folder is not None and url is not None:
            self.mirror = Mirror(folder, Remote(url), shards.upload if shards else None)
        self._shards = shards
        self._keep = keep
        self._max_wait = timeout / 2  # The other ranks may be waiting for this one.
        self._console = console
        self._uploader: _Uploader | None = None
        self._outages = 0
        self._in_outage = False

    def check(self) -> None:
        """Refuse a URL that cannot hold a copy."""
        if self.mirror is not None:
            with self.mirror.remote.as_config_error("remote"):
                self.mirror.remote.check_access()

    def begin(self, resumed_at: int | None, quietly: bool) -> None:
        """Start uploading.

        Args:
            resumed_at: The step at which the run resumes from its own folder, or None for a new run.
            quietly: Whether to archive an earlier run's remote files without a warning.
        """
        mirror = self.mirror
        if mirror is None:
            return
        with mirror.remote.as_config_error("remote"):
            if resumed_at is not None and mirror.is_same_run():
                archive = mirror.resume_run(resumed_at)
                if archive is not None:
                    self._console.say(f"remote: checkpoints after step {resumed_at:,} are now in {archive}")
            else:
                archive = mirror.start_new_run()
                if archive is not None and not quietly:
                    self._console.warn(
                        f"{mirror.remote.url} held an earlier run, whose results are now in {archive}. To carry a "
                        'run on instead, use resume="auto".',
                        cause="remote used",
                    )
            if self._shards is not None:
                self._shards.check(mirror.folder.run_id.read_bytes())
            for name in mirror.adopt_checkpoints():
                raise ConfigError(
                    f"The shards of {name} were in the remote copy of the run that this one resumes, which no longer "
                    "has them. Resume from that copy's URL again, or from a checkpoint that keep_every has kept."
                )
        self._console.say(f"remote: {mirror.remote.url}")
        self._uploader = _Uploader(mirror, self._keep)

    def log_scalars(self, scalars: dict[str, float], step: int) -> None:
        self.flush()

    def flush(self) -> None:
        """Report the start or the end of an outage."""
        if self._uploader is None or self.mirror is None:
            return
        failure, url = self._uploader.failure, self.mirror.remote.url
        if failure is not None and not self._in_outage:
            self._outages += 1
            text = f"The run could not be uploaded to {url}: {failure}. Training goes on, and uploads are tried again."
            # A run warns once for each cause, so later outages are plain log lines.
            if self._outages == 1:
                self._console.warn(text, cause="remote")
            else:
                self._console.say(f"remote: outage {self._outages}. {text}")
        elif failure is None and self._in_outage:
            self._console.say(f"remote: uploads have caught up after outage {self._outages}")
        self._in_outage = failure is not None

    def upload_last(self, completed: bool = False) -> None:
        """Wait, for a bounded time, until the remote copy is complete.

        If it is not, a run that has `completed` raises `CheckpointError`. Any other run only warns, as its own
        error or signal must come through.
        """
        uploader, self._uploader = self._uploader, None
        if uploader is None or self.mirror is None:
            return
        patience = math.inf if completed else _time_to_upload(self.mirror.checkpoint_versions())
        failure = uploader.finish(self._max_wait, patience)
        if failure is None:
            return
        text = (
            f"The last upload to {self.mirror.remote.url} failed: {failure}. Only {self.mirror.folder.path} has the "
            "run's latest state. Resume the run there to upload it."
        )
        if completed:
            raise CheckpointError(text)
        self._console.warn(text, cause="last upload")

    def upload_records(self) -> None:
        """Upload an evaluation's results. A failure only warns, so that the caller still gets its metrics."""
        if self.mirror is not None:
            warning = upload_records(self.mirror.folder.path, self.mirror.remote.url, self._max_wait)
            if warning is not None:
                self._console.warn(warning, cause="last upload")

    def close(self) -> None:
        if self._uploader is not None:
            self._uploader.finish(0)
        if self.mirror is not None:
            self.mirror.remote.close()


def check_remote(url: str | None, run_dir: Path | None) -> None:
    """Refuse a `remote` that does not go with `run_dir`, without touching the network."""
    if url is None:
        return
    if run_dir is None:
        raise ConfigError(f"remote={url} keeps a copy of the run folder, but the engine has none. Give it a run_dir.")
    if url.startswith("file://"):
        copy, folder = Path(url.removeprefix("file://")).resolve(), run_dir.resolve()
        if copy == folder:
            raise ConfigError(
                f"remote={url} overlaps the run folder {run_dir}. To carry on from that copy in another folder, give "
                f"resume={url}. Otherwise, choose another remote."
            )
        if copy.is_relative_to(folder) or folder.is_relative_to(copy):
            raise ConfigError(f"remote={url} overlaps the run folder {run_dir}. Choose another remote.")


def upload_records(folder: Path, url: str, max_wait: float = math.inf, strict: bool = False) -> str | None:
    """Add what a test or a prediction has written to the run's remote copy. Returns a warning if that fails.

    If `strict`, a failure of the storage is a `CheckpointError`. A copy of another run is still only a warning.
    """
    mirror = Mirror(RunFolder(folder), Remote(url))
    seconds = min(max_wait, _time_to_upload(mirror.record_versions()))
    other_run = "it holds another run, or another step of this one"
    outcome: str | None = f"it was not done after {seconds:.0f} seconds"

    def upload() -> None:
        nonlocal outcome
        try:
            outcome = None if mirror.upload_records() else other_run
        except (RemoteError, OSError) as error:
            outcome = str(error)

    thread = threading.Thread(target=upload, name="xltrain-upload", daemon=True)
    with contextlib.closing(mirror.remote):
        thread.start()
        thread.join(seconds)
        failure = outcome  # Closing aborts an unfinished upload, whose error would hide the timeout.
    if failure is None:
        return None
    text = f"The latest results were not added to {url}: {failure}. They are in {folder}."
    if strict and failure != other_run:
        raise CheckpointError(f"{text} Resume the run there to upload them.")
    return text


class _Uploader:
    """A thread that uploads after each checkpoint, once a minute and at the end, so that training never waits."""

    def __init__(self, mirror: Mirror, keep: int) -> None:
        self.failure: str | None = None
        """Why the latest upload failed, or None if it worked."""
        self._mirror = mirror
        self._keep = keep
        self._uploaded: dict[Path, FileVersion] | None = None
        self._stopping = threading.Event()
        self._is_complete = False
        self._thread = threading.Thread(target=self._run, name="xltrain-upload", daemon=True)
        self._thread.start()

    def finish(self, seconds: float, patience: float = math.inf) -> str | None:
        """Start the last upload, and wait up to `seconds` for it. Returns why it failed, if it did.

        After `patience` seconds it waits only for an upload that is slow, not for one that has had to start again.
        """
        self._stopping.set()
        began = monotonic()
        try:
            while self._thread.is_alive():
                left = began + (seconds if self.failure is None else min(seconds, patience)) - monotonic()
                if left <= 0:
                    break
                self._thread.join(min(left, _POLL_SECONDS))
            if self._is_complete:
                return None
            return self.failure or f"it was not done after {seconds:.0f} seconds"
        finally:
            self._mirror.remote.close()

    def _run(self) -> None:
        pause, records_due = _POLL_SECONDS, 0.0
        while not self._stopping.wait(pause):
            if self.failure or self._has_new_checkpoint() or monotonic() >= records_due:
                self._upload(is_last=False)
                records_due = monotonic() + _RECORDS_INTERVAL_SECONDS
            pause = _POLL_SECONDS if self.failure is None else min(2 * pause, _MAX_BACKOFF_SECONDS)
        for _ in range(_LAST_UPLOAD_TRIES):
            self._upload(is_last=True)
            if self._is_complete:
                return

    def _has_new_checkpoint(self) -> bool:
        with contextlib.suppress(OSError):
            return self._mirror.checkpoint_versions() != self._uploaded
        return True

    def _upload(self, is_last: bool) -> None:
        try:
            versions = self._mirror.checkpoint_versions()
            self._mirror.upload(self._keep)
            self._uploaded, self._is_complete, self.failure = versions, is_last, None
            self._mirror.upload_older(self._keep, should_stop=self._has_new_checkpoint)
        except (RemoteError, OSError) as error:
            self.failure = str(error)


def _time_to_upload(files: dict[Path, FileVersion]) -> float:
    size = sum(version.size for version in set(files.values()))  # Hard links count once.
    return _LAST_UPLOAD_SECONDS + size / _LAST_UPLOAD_BYTES_PER_SECOND
