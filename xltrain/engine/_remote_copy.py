"""`Engine(remote=...)` in a run: the checks before it, the uploads during it, and the warnings."""

from __future__ import annotations

from pathlib import Path

from xltrain._utils.console import Console
from xltrain.errors import CheckpointError, ConfigError
from xltrain.hooks import Tracker
from xltrain.storage.mirror import Mirror
from xltrain.storage.remote import Remote
from xltrain.storage.run_folder import RunFolder
from xltrain.storage.uploader import Uploader, upload_records


def check_remote(url: str | None, run_dir: Path | None) -> None:
    if url is None:
        return
    if run_dir is None:
        raise ConfigError(f"remote={url} keeps a copy of the run folder, but the engine has none. Give it a run_dir.")
    if url.startswith("file://"):
        copy, folder = Path(url.removeprefix("file://")).resolve(), run_dir.resolve()
        if copy.is_relative_to(folder) or folder.is_relative_to(copy):
            raise ConfigError(f"remote={url} and the run folder {run_dir} lie one in the other. Choose another remote.")


class RemoteCopy(Tracker):
    """Does nothing unless it has both a `folder` and a `url`, as only rank 0 has.

    It is a tracker so as to get a turn on the training thread at each log and save, where it passes failures on.
    """

    def __init__(self, folder: RunFolder | None, url: str | None, keep: int, timeout: float, console: Console) -> None:
        self.mirror = None
        if folder is not None and url is not None:
            self.mirror = Mirror(folder, Remote(url))
        self._keep = keep
        self._longest = timeout / 2  # The other processes may be waiting for this one.
        self._console = console
        self._uploader: Uploader | None = None
        self._outages = 0
        self._is_out = False

    def check(self) -> None:
        """Refuse a URL that cannot keep a copy."""
        if self.mirror is not None:
            with self.mirror.remote.as_config_error("remote"):
                self.mirror.remote.check_access()

    def begin(self, resumed_at: int | None, quietly: bool) -> None:
        """Start uploading. `resumed_at` is the step of a run that carries its folder on, and None for a new one."""
        mirror = self.mirror
        if mirror is None:
            return
        with mirror.remote.as_config_error("remote"):
            if resumed_at is not None and mirror.is_same_run():
                archive = mirror.carry_on(resumed_at)
                if archive is not None:
                    self._console.say(f"remote: checkpoints after step {resumed_at:,} are now in {archive}")
            else:
                archive = mirror.begin_anew()
                if archive is not None and not quietly:
                    self._console.warn(
                        "remote used",
                        f"{mirror.remote.url} held an earlier run, whose results are now in {archive}. To carry a "
                        'run on instead, use resume="auto".',
                    )
        self._console.say(f"remote: {mirror.remote.url}")
        self._uploader = Uploader(mirror, self._keep)

    def log_scalars(self, scalars: dict[str, float], step: int) -> None:
        self.flush()

    def flush(self) -> None:
        if self._uploader is None or self.mirror is None:
            return
        failure, url = self._uploader.failure, self.mirror.remote.url
        if failure is not None and not self._is_out:
            self._outages += 1
            text = f"The run could not be uploaded to {url}: {failure}. Training goes on, and uploads are tried again."
            # A run keeps one warning for each cause, and later outages are lines of its log.
            if self._outages == 1:
                self._console.warn("remote", text)
            else:
                self._console.say(f"remote: outage {self._outages}. {text}")
        elif failure is None and self._is_out:
            self._console.say(f"remote: uploads have caught up after outage {self._outages}")
        self._is_out = failure is not None

    def upload_last(self, completed: bool = False) -> bool:
        """Wait, for a bounded time, until the copy is complete.

        If it is not, a run that has `completed` raises `CheckpointError`. Another, whose own error or signal must
        come through, warns and returns False.
        """
        uploader, self._uploader = self._uploader, None
        if uploader is None or self.mirror is None:
            return True
        failure = uploader.finish(self._longest, hurry=not completed)
        if failure is None:
            return True
        text = (
            f"The last upload to {self.mirror.remote.url} failed: {failure}. Only {self.mirror.folder.path} has the "
            "run's latest state. Resume the run there to upload it."
        )
        if completed:
            raise CheckpointError(text)
        self._console.warn("last upload", text)
        return False

    def upload_records(self) -> None:
        """After a test. Its figures are worth more than their copy, so nothing is refused."""
        if self.mirror is not None:
            warning = upload_records(self.mirror.folder.path, self.mirror.remote.url, self._longest)
            if warning is not None:
                self._console.warn("last upload", warning)

    def close(self) -> None:
        if self._uploader is not None:
            self._uploader.finish(0)
        if self.mirror is not None:
            self.mirror.remote.close()
