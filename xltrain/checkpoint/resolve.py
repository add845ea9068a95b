"""From the value of `resume`, `init` or `checkpoint` to a checkpoint: on disk, in the run's copy, or under a URL."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from xltrain._utils import serialization
from xltrain._utils.urls import checked_url, is_url
from xltrain.checkpoint._downloading import catch_up, read_only, scratch_folder
from xltrain.checkpoint._finding import LoadedCheckpoint, SearchResult, find
from xltrain.checkpoint._transfer import within_reach
from xltrain.checkpoint.formats import AnyFormat, open_lazily
from xltrain.distributed.comm import Communicator
from xltrain.errors import ConfigError
from xltrain.storage.mirror import Mirror
from xltrain.storage.remote import LAYOUT, Remote, split_checkpoint_url
from xltrain.storage.run_folder import RunFolder, stored_path

_KEYWORDS = {"resume": ("auto",), "checkpoint": ("best", "last", "average")}


class CheckpointResolver:
    """Rank 0 reads for all, so the others need neither its disk nor a right to the storage.

    Args:
        run_dir: The engine's folder.
        remote: The URL of that folder's copy.
        mirror: The two together, on the process that keeps the copy up to date.
        is_split: Whether each process is to read for itself, as it needs only its share of the large tensors.
    """

    def __init__(
        self,
        run_dir: Path | None,
        remote: str | None,
        mirror: Mirror | None,
        comm: Communicator,
        warn: Callable[[str, str], None],
        is_split: bool = False,
    ) -> None:
        self._is_split = is_split
        self._store = AnyFormat(lazily=is_split)
        self._run_dir = run_dir
        self._remote = remote
        self._mirror = mirror
        self._comm = comm
        self._warn = warn
        self._downloads = contextlib.ExitStack()

    def resolve(self, name: str, value: str | os.PathLike[str], folder: RunFolder | None) -> LoadedCheckpoint | None:
        """The checkpoint that the argument `name` asks for. `folder` is the run's, if this process may write there."""
        if not isinstance(value, (str, os.PathLike)):
            raise ConfigError(
                f"{name}={value!r} must be the path of a run folder or a checkpoint. Pass a string or a Path."
            )
        found = self._comm.on_rank_zero(lambda: self._to_send(self._find(name, value, folder)))
        if found.saved is None:
            return None
        if found.damaged and name != "resume":  # Only a resumed run makes the lost steps again.
            raise ConfigError(
                f"{name}={os.fspath(value)} means the newest weights, but these cannot be read: "
                f"{'; '.join(found.damaged)}. For the newest that can, give {name}={found.saved.origin}."
            )
        if found.damaged:
            self._warn(
                "damaged",
                f"Could not read {'; '.join(found.damaged)}. The newest whole checkpoint serves: {found.saved.origin}.",
            )
        if len(found.saved.state.get("averaged", ())) == 1:
            self._warn(
                "average", "checkpoint=average finds only the best checkpoint. To keep more, train with keep_best=3."
            )
        state = found.saved.state
        if not state:
            scratch = self._downloads.enter_context(scratch_folder())
            state = open_lazily(within_reach(found.saved.path, self._comm, scratch))
        return replace(found.saved, state=serialization.unpack(state))

    def _to_send(self, found: SearchResult) -> SearchResult:
        if found.saved is None or not self._is_split or "averaged" in found.saved.state:  # An average is in no file.
            return found
        return replace(found, saved=replace(found.saved, state={}))

    def discard_downloads(self) -> None:
        self._downloads.close()

    def _find(self, name: str, value: str | os.PathLike[str], folder: RunFolder | None) -> SearchResult:
        setting = f"{name}={os.fspath(value)}"
        if is_url(value):
            url = checked_url(name, value)
            if name == "resume":
                return self._run_under(url, folder).or_refuse(setting, f"{url} holds no checkpoint")
            return self._weights_under(name, url).or_refuse(setting, f"{url} holds no checkpoint")
        if value not in _KEYWORDS.get(name, ()) or (value == "average" and os.path.exists(value)):
            path = Path(value).expanduser()
        elif self._run_dir is None:
            raise ConfigError(
                f"{setting} looks in the run folder, but the engine has none. Give it a run_dir, or name a path."
            )
        elif value == "auto":
            return self._in_own_run(self._run_dir).or_refuse(setting, None)
        else:
            path = RunFolder(self._run_dir).checkpoints.named(str(value))
            if self._remote is not None and not stored_path(path).exists() and value != "average":
                return self._find(name, f"{self._remote}/{LAYOUT.checkpoints.named(str(value))}", folder)
        if name == "resume" and self._mirror is not None and path.resolve() == self._mirror.folder.path.resolve():
            return self._in_own_run(path).or_refuse(setting, f"{path} holds no checkpoint")
        if path.is_dir():
            return find(path, self._store).or_refuse(setting, f"{path} holds no checkpoint")
        return find(path, self._store).or_refuse(setting, f"{path} does not exist")

    def _in_own_run(self, path: Path) -> SearchResult:
        """The newer of what the run's folder and its copy hold."""
        own, mirror = find(path, self._store), self._mirror
        if mirror is None:
            return own
        with mirror.remote.as_config_error("remote"):
            sizes = mirror.look()
            if not LAYOUT.checkpoints.newest_among(sizes):
                return own
            if not mirror.is_same_run():
                if mirror.folder.has_checkpoint():
                    raise ConfigError(
                        f"{path} and remote={mirror.remote.url} hold checkpoints of different runs, so it is not "
                        "clear which to carry on. For the remote's, choose an empty run folder. For the folder's, "
                        "choose another remote."
                    )
                mirror.folder.archive_results()
            return catch_up(mirror, sizes, own, self._store)

    def _weights_under(self, name: str, url: str) -> SearchResult:
        run_url, file = split_checkpoint_url(url)
        if file == LAYOUT.checkpoints.last:
            url = run_url
        with contextlib.closing(Remote(url)) as remote, remote.as_config_error(name), contextlib.ExitStack() as stack:
            scratch = (self._downloads if self._is_split else stack).enter_context(scratch_folder())
            return read_only(remote, scratch / "checkpoint", self._store)

    def _run_under(self, url: str, folder: RunFolder | None) -> SearchResult:
        run_url, file = split_checkpoint_url(url)
        is_own = self._mirror is not None and run_url == self._remote
        if file not in (None, LAYOUT.checkpoints.last):
            return self._one_checkpoint(url, is_own)
        if is_own and folder is not None:
            return self._in_own_run(folder.path)
        # An unused run folder takes the other run's record too. A used one is left alone until the run is accepted.
        if folder is None or folder.has_results():
            folder = RunFolder(self._downloads.enter_context(scratch_folder()))
        with contextlib.closing(Remote(run_url)) as remote, remote.as_config_error("resume"):
            mirror = Mirror(folder, remote)
            sizes = mirror.look()
            if not LAYOUT.checkpoints.newest_among(sizes):
                return read_only(remote, self._downloads.enter_context(scratch_folder()) / "checkpoint", self._store)
            found = catch_up(mirror, sizes, SearchResult(None, []), self._store)
            if found.saved is not None:
                mirror.take_new_id()  # From here on, the two go their own ways.
            return found

    def _one_checkpoint(self, url: str, is_own: bool) -> SearchResult:
        """As on disk: a run that goes back to a checkpoint of its own keeps its record, and another gets the best."""
        run_url, name = split_checkpoint_url(url)
        assert name is not None
        folder = RunFolder(self._downloads.enter_context(scratch_folder()))
        if is_own and self._run_dir is not None:
            self._in_own_run(self._run_dir)
            folder = RunFolder(self._run_dir)
        with contextlib.closing(Remote(run_url)) as remote, remote.as_config_error("resume"):
            mirror = Mirror(folder, remote)
            sizes = mirror.look()
            for each in {name, LAYOUT.checkpoints.best} & set(sizes):
                if not stored_path(folder.path / each).exists():
                    with mirror.scratch() as scratch:
                        remote.get(each, scratch / "file", sizes[each])
                        mirror.install(scratch / "file", each)
        found = find(folder.path / name, self._store)
        if found.saved is None:
            return found
        return SearchResult(replace(found.saved, origin=url), found.damaged)
