"""From the value of `resume`, `init` or `checkpoint` to a loaded checkpoint.

The value is a keyword (`auto`, `best`, `last`, `average`, `ema`), a path or a URL, of a run or of one checkpoint. A run
means its newest intact checkpoint, on disk or in its remote copy. `xltrain.storage.checkpoint_paths` has the rules that
go by file names alone, which the command line applies before it imports torch. A run's *records* are its files other
than checkpoints, such as its metrics and its log.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from xltrain._utils import serialization
from xltrain._utils.console import Console
from xltrain._utils.shards import to_full_tensors
from xltrain._utils.urls import checked_url, is_url
from xltrain.checkpoint.formats import link_checkpoint, remove_checkpoint, write_checkpoint
from xltrain.checkpoint.shard_transfer import CheckpointFetcher
from xltrain.checkpoint.state import SHARDED_FORMAT, LoadedCheckpoint, UnreadableCheckpoint, with_evaluation_weights
from xltrain.checkpoint.weights import average_checkpoints
from xltrain.distributed.comm import Communicator
from xltrain.errors import ConfigError
from xltrain.storage.checkpoint_paths import (
    CHECKPOINT_KEYWORDS,
    candidate_checkpoints,
    last_behind_ema,
    refuse_foreign_folder,
    split_checkpoint_url,
)
from xltrain.storage.mirror import SCRATCH_PREFIX, Mirror
from xltrain.storage.remote import Remote, open_remote
from xltrain.storage.run_folder import LAYOUT, MANIFEST, CheckpointFolder, RunFolder, stored_path
from xltrain.storage.shard_store import store_of_run, store_url

_KEYWORDS = {"resume": ("auto",), "checkpoint": CHECKPOINT_KEYWORDS}

_Reader = Callable[[Path], dict[str, Any]]


@dataclass(frozen=True)
class _SearchResult:
    checkpoint: LoadedCheckpoint | None
    damaged: list[str]
    """The newer checkpoints that could not be read, each with the reason."""

    def required(self, setting: str, if_absent: str | None) -> _SearchResult:
        """Refuse a search that found only damaged files, or no files. `if_absent` is the error's reason for the latter.

        With None for `if_absent`, finding no files is accepted.
        """
        if self.checkpoint is None and self.damaged:
            files = "; ".join(self.damaged)
            raise ConfigError(f"{setting} finds no intact checkpoint: {files}. Name another run or file.")
        if self.checkpoint is None and if_absent is not None:
            raise ConfigError(f"{setting} needs a run folder or a checkpoint file, but {if_absent}. Check the path.")
        return self


class CheckpointResolver:
    """Finds and reads checkpoints. Rank 0 searches, so the others don't need its disk.

    They need access to a URL only for their shards of a checkpoint that is there.

    Args:
        run_dir: The engine's run folder.
        remote: The URL of that folder's remote copy.
        mirror: The two together, on the rank that keeps the copy up to date.
        console: Takes the warnings.
        is_sharded: Whether the model is. If so, each rank opens the checkpoint lazily, to read only its own shards.
            If not, rank 0 reads all of it and broadcasts the state.
    """

    def __init__(
        self,
        run_dir: Path | None,
        remote: str | None,
        mirror: Mirror | None,
        comm: Communicator,
        console: Console,
        is_sharded: bool = False,
    ) -> None:
        self._run_dir = run_dir
        self._remote = remote
        self._mirror = mirror
        self._comm = comm
        self._console = console
        self._is_sharded = is_sharded
        self._fetcher: CheckpointFetcher
        """That of the present search."""
        self._downloads = contextlib.ExitStack()

    def resolve(self, name: str, value: str | os.PathLike[str], folder: RunFolder | None) -> LoadedCheckpoint | None:
        """A collective: the checkpoint that the setting `name=value` means; None if `resume="auto"` finds none.

        Args:
            folder: The run folder, if this process may write there. A resume from a URL downloads into it.
        """
        if not isinstance(value, (str, os.PathLike)):
            raise ConfigError(
                f"{name}={value!r} must be the path of a run folder or a checkpoint. Pass a string or a Path."
            )
        last = self._comm.on_rank_zero(lambda: last_behind_ema(value)) if name == "checkpoint" else None
        scratch = self._download_folder() if self._is_sharded else None
        self._fetcher = fetcher = CheckpointFetcher(name, self._comm, self._run_dir, self._remote, scratch)
        found = fetcher.search(lambda: self._for_broadcast(self._find(name, last or value, folder)))
        checkpoint, damaged = found.checkpoint, "; ".join(found.damaged)
        if checkpoint is None:
            return None
        if damaged and name != "resume":  # Only a resumed run trains the lost steps again.
            raise ConfigError(
                f"{name}={os.fspath(value)} means the newest weights, but these cannot be read: "
                f"{damaged}. For the newest that can, give {name}={checkpoint.origin}."
            )
        if damaged:
            self._console.warn(
                f"Could not read {damaged}. Using the newest intact checkpoint: {checkpoint.origin}.", cause="damaged"
            )
        state = checkpoint.state or fetcher.open(checkpoint.path)  # See `_for_broadcast`.
        if len(state.get("averaged", ())) == 1:
            self._console.warn(
                "checkpoint=average finds only the best checkpoint. To keep more, train with keep_best=3.",
                cause="average",
            )
        checkpoint = replace(checkpoint, state=serialization.unpack(state))
        return checkpoint if last is None else _with_ema(checkpoint)

    def discard_downloads(self) -> None:
        """Delete the temporary files of the checkpoints resolved so far."""
        self._downloads.close()

    def _download_folder(self, for_resume: bool = False) -> Path:
        """A new temporary folder, which lasts until `discard_downloads`.

        For a sharded resume it lies in the run folder, where other hosts may be able to add their files.
        """
        inside = self._run_dir if for_resume and self._is_sharded else None
        prefix = "xltrain-" if inside is None else SCRATCH_PREFIX
        return Path(self._downloads.enter_context(tempfile.TemporaryDirectory(prefix=prefix, dir=inside)))

    def _for_broadcast(self, found: _SearchResult) -> _SearchResult:
        """Leave the state out if each rank opens the file itself."""
        checkpoint = found.checkpoint
        if checkpoint is not None and "averaged" in checkpoint.state:
            return replace(found, checkpoint=self._average_for_broadcast(checkpoint))
        if checkpoint is None or not self._is_sharded:
            return found
        return replace(found, checkpoint=replace(checkpoint, state={}))

    def _average_for_broadcast(self, average: LoadedCheckpoint) -> LoadedCheckpoint:
        """An average is lazy, and in no file. For several ranks with shards, it is written to one, tensor by tensor."""
        if not self._is_sharded:
            return replace(average, state=to_full_tensors(average.state))
        if self._comm.world_size == 1:
            return average
        path = self._download_folder() / "average.pt"
        try:
            write_checkpoint({**average.state, "format": SHARDED_FORMAT}, path)
        except OSError as error:
            raise ConfigError(f"checkpoint=average cannot write {path}: {error}. Give TMPDIR more room.") from None
        return replace(average, path=stored_path(path), state={})

    def _find(self, name: str, value: str | os.PathLike[str], folder: RunFolder | None) -> _SearchResult:
        setting = f"{name}={os.fspath(value)}"
        if is_url(value):
            url = checked_url(name, value)
            found = self._download_run(url, folder) if name == "resume" else self._download_weights(name, url)
            return found.required(setting, f"{url} holds no checkpoint")
        if value not in _KEYWORDS.get(name, ()) or (value == "average" and os.path.exists(value)):
            path = Path(value).expanduser()
        elif self._run_dir is None:
            raise ConfigError(
                f"{setting} looks in the run folder, but the engine has none. Give it a run_dir, or name a path."
            )
        elif value == "auto":
            found = self._find_in_own_run(self._run_dir)
            if found.checkpoint is None and found.damaged and self._was_never_uploaded():
                self._console.warn(
                    f"Could not read {'; '.join(found.damaged)}. A host was lost before any checkpoint was uploaded, "
                    "so the run starts again. The earlier results move to previous/.",
                    cause="lost shards",
                )
                return _SearchResult(None, [])
            return found.required(setting, if_absent=None)
        else:
            path = RunFolder(self._run_dir).checkpoints.named(str(value))
            if self._remote is not None and not stored_path(path).exists() and value != "average":
                return self._find(name, f"{self._remote}/{LAYOUT.checkpoints.named(str(value))}", folder)
        if name == "resume" and self._mirror is not None and path.resolve() == self._mirror.folder.path.resolve():
            return self._find_in_own_run(path).required(setting, f"{path} holds no checkpoint")
        refuse_foreign_folder(path)
        if_absent = f"{path} holds no checkpoint" if path.is_dir() else f"{path} does not exist"
        return _find_on_disk(path, self._fetcher).required(setting, if_absent)

    def _find_in_own_run(self, path: Path) -> _SearchResult:
        """The newest checkpoint in this run's folder, after updating that from the remote copy if it is behind."""
        local, mirror = _find_on_disk(path, self._fetcher), self._mirror
        if mirror is None:
            return local
        with mirror.remote.as_config_error("remote"):
            files = mirror.list_remote()
            has_checkpoint = bool(LAYOUT.checkpoints.newest_among(files))
            if has_checkpoint and not mirror.is_same_run():
                if mirror.folder.has_checkpoint():
                    raise ConfigError(
                        f"{path} and remote={mirror.remote.url} hold checkpoints of different runs, so it is not "
                        "clear which to resume. For the remote's, choose an empty run folder. For the folder's, "
                        "choose another remote."
                    )
                mirror.folder.archive_results()
            found = _update_from_remote(mirror, files, local, self._fetcher) if has_checkpoint else local
            if found.checkpoint is not None:
                self._archive_lost_checkpoints(mirror, files)
            return found

    def _was_never_uploaded(self) -> bool:
        """Whether the run's checkpoints are all partial, and its remote copy, though still there, has none."""
        mirror = self._mirror
        if mirror is None:
            return False
        if set(map(store_url, mirror.folder.checkpoints.newest_first())) != {store_of_run(mirror.remote.url)}:
            return False
        with mirror.remote.as_config_error("remote"):
            files = mirror.list_remote()
            return LAYOUT.run_id in files and mirror.is_same_run() and not LAYOUT.checkpoints.newest_among(files)

    def _archive_lost_checkpoints(self, mirror: Mirror, files: dict[Path, int]) -> None:
        """The best and the kept ones whose shards were on a host that is gone. The copy may have the best before."""
        checkpoints = mirror.folder.checkpoints
        kept = map(checkpoints.kept_at, checkpoints.numbered("kept"))
        unsent = [path for path in (*checkpoints.top(), *kept) if path.relative_to(mirror.folder.path) not in files]
        for path in (checkpoints.best, *unsent):
            try:
                self._fetcher.require_files(stored_path(path))
            except UnreadableCheckpoint as reason:
                archive, name = mirror.folder.next_archive(), path.relative_to(mirror.folder.path)
                link_checkpoint(path, archive / path.name)
                remove_checkpoint(path)
                self._console.warn(f"Could not read {path} ({reason}). It is now in {archive}.", cause="lost shards")
                if name in files:
                    _download_into_folder(mirror, name, files[name], self._fetcher)

    def _download_weights(self, name: str, url: str) -> _SearchResult:
        """For `init=URL` and `checkpoint=URL`: one checkpoint, and nothing else of its run."""
        run_url, checkpoint = split_checkpoint_url(url)
        if checkpoint == LAYOUT.checkpoints.last:
            url = run_url
        with open_remote(name, url) as remote, contextlib.ExitStack() as stack:
            # A sharded model reads from the file later.
            scratch = self._download_folder() if self._is_sharded else stack.enter_context(_temporary_folder())
            return _download_newest(remote, scratch / "checkpoint", self._fetcher)

    def _download_run(self, url: str, folder: RunFolder | None) -> _SearchResult:
        """For `resume=URL`: the run's newest checkpoint, with its best checkpoints and its records."""
        run_url, checkpoint = split_checkpoint_url(url)
        is_own_run = self._mirror is not None and run_url == self._remote
        if checkpoint is not None and checkpoint != LAYOUT.checkpoints.last:
            return self._download_named_checkpoint(run_url, checkpoint, is_own_run)
        if is_own_run and folder is not None:
            return self._find_in_own_run(folder.path)
        # An empty run folder takes the other run's records. A used one must not change until the run is accepted.
        if folder is None or folder.has_results():
            folder = RunFolder(self._download_folder(for_resume=True))
        with open_remote("resume", run_url) as remote:
            mirror = Mirror(folder, remote)
            files = mirror.list_remote()
            if not LAYOUT.checkpoints.newest_among(files):  # The URL is a file, or a bare folder of checkpoints.
                return _download_newest(remote, self._download_folder(for_resume=True) / "checkpoint", self._fetcher)
            found = _update_from_remote(mirror, files, _SearchResult(None, []), self._fetcher)
            if found.checkpoint is not None:
                mirror.assign_new_run_id()  # From here on, this is a separate run.
            return found

    def _download_named_checkpoint(self, run_url: str, name: Path, is_own_run: bool) -> _SearchResult:
        """For `resume=URL` of one checkpoint other than `last`: download that and `best`, where they are missing."""
        if is_own_run and self._run_dir is not None:
            self._find_in_own_run(self._run_dir)  # A run that goes back to its own checkpoint keeps its records.
            folder = RunFolder(self._run_dir)
        else:
            folder = RunFolder(self._download_folder(for_resume=True))
        with open_remote("resume", run_url) as remote:
            mirror = Mirror(folder, remote)
            files = mirror.list_remote()
            for each in {name, LAYOUT.checkpoints.best} & set(files):
                if not stored_path(folder.path / each).exists():
                    _download_into_folder(mirror, each, files[each], self._fetcher)
        found = _find_on_disk(folder.path / name, self._fetcher)
        if found.checkpoint is None:
            return found
        return replace(found, checkpoint=replace(found.checkpoint, origin=f"{run_url}/{name}"))


def _first_intact(candidates: Iterable[tuple[Path, str]], read: _Reader) -> _SearchResult:
    """Read the candidates, each a path and what messages call it, until one is intact."""
    damaged: list[str] = []
    for path, origin in candidates:
        try:
            return _SearchResult(LoadedCheckpoint(path, read(path), origin), damaged)
        except UnreadableCheckpoint as reason:
            damaged.append(f"{origin} ({reason})")
    return _SearchResult(None, damaged)


def _find_on_disk(path: Path, fetcher: CheckpointFetcher) -> _SearchResult:
    """`average.pt` is usually no file: it is computed from the best checkpoints in its folder."""
    folder = CheckpointFolder(path.parent)
    if path == folder.named("average") and not path.exists():
        return _average_of_best(folder, fetcher.read_lazily)
    return _read_on_disk(path, fetcher.read)


def _read_on_disk(path: Path, read: _Reader) -> _SearchResult:
    return _first_intact(((each, str(each)) for each in candidate_checkpoints(path)), read)


def _with_ema(last: LoadedCheckpoint) -> LoadedCheckpoint:
    """`checkpoint=ema`: the checkpoint with the averages that it holds in place of its trained weights."""
    # Under `save_frozen=false` the model lacks the weights that never changed, and which equal their averages.
    model = last.state["model"]
    averages = {name: each for name, each in last.state.get("evaluation_weights", {}).items() if name in model}
    if not averages:
        raise ConfigError(
            f"checkpoint=ema needs a run that was trained with EMA, but {last.origin} holds no averages. Use "
            "checkpoint=last or checkpoint=best, or train with callbacks=ema."
        )
    state = with_evaluation_weights({**last.state, "evaluation_weights": averages, "trained_weights": {}})
    return replace(last, state=state, origin=f"{last.origin} (EMA)")


def _average_of_best(folder: CheckpointFolder, read: _Reader) -> _SearchResult:
    def read_top() -> Iterator[dict[str, Any]]:
        for path in folder.top():
            top = _read_on_disk(path, read).required("checkpoint=average", f"{path} is gone")
            assert top.checkpoint is not None
            yield top.checkpoint.state

    best = _read_on_disk(folder.best, read)
    if best.checkpoint is None:
        return best
    state = average_checkpoints(best.checkpoint.state, read_top())
    origin = f"the average of {len(state['averaged'])} in {folder.path}"
    return _SearchResult(LoadedCheckpoint(folder.named("average"), state, origin), [])


def _download_newest(remote: Remote, target: Path, fetcher: CheckpointFetcher) -> _SearchResult:
    """Download to `target` the newest intact checkpoint at the URL of a file, a run or a folder of checkpoints."""
    if remote.is_file():
        fetcher.download(remote, None, target, None)
        return _first_intact([(target, remote.url)], fetcher.read)
    files = remote.list_files()
    _refuse_newer_folders(remote, files, -1)
    names = LAYOUT.checkpoints.newest_among(files) or CheckpointFolder(Path()).newest_among(files)
    return _first_intact(_downloaded(remote, files, names, target, fetcher), fetcher.read)


def _refuse_newer_folders(remote: Remote, files: dict[Path, int], known_step: int) -> None:
    """A sharded run that trains in a copy saves folders there, and a URL would give the older indexes beside them."""
    folders = LAYOUT.checkpoints.numbered_among([Path(f"{name.parent}.pt") for name in files if name.name == MANIFEST])
    if folders and max(folders) > max([known_step, *LAYOUT.checkpoints.numbered_among(files)]):
        raise ConfigError(
            f"{remote.url} has been used as a run folder: its newest checkpoint, of step {max(folders):,}, is a folder "
            "of shards, which a URL cannot give. Give its path on a disk, after a download if need be."
        )


def _downloaded(
    remote: Remote, files: dict[Path, int], names: list[Path], target: Path, fetcher: CheckpointFetcher
) -> Iterator[tuple[Path, str]]:
    """Candidates for `_first_intact`. Each of `names` is downloaded to `target` only once it is asked for."""
    for name in names:
        fetcher.download(remote, name, target, files[name])
        yield target, f"{remote.url}/{name}"


def _update_from_remote(
    mirror: Mirror, files: dict[Path, int], local: _SearchResult, fetcher: CheckpointFetcher
) -> _SearchResult:
    """If the remote copy, which has these `files`, has a later step than `local`, bring the run folder up to it."""
    local_step = -1 if local.checkpoint is None else local.checkpoint.state.get("step", 0)
    _refuse_newer_folders(mirror.remote, files, local_step)
    numbered = LAYOUT.checkpoints.numbered_among(files)
    if numbered and max(numbered) <= local_step:
        return local
    with mirror.scratch() as scratch:
        names = LAYOUT.checkpoints.newest_among(files)
        found = _first_intact(_downloaded(mirror.remote, files, names, scratch / "newest", fetcher), fetcher.read)
        newest, damaged = found.checkpoint, local.damaged + found.damaged
        if newest is None or newest.state.get("step", 0) <= local_step:
            return _SearchResult(local.checkpoint, damaged)
        name = names[len(found.damaged)]
        # The newest checkpoint is installed last, so that it never lacks its records and the best checkpoints.
        mirror.download_records()
        for other in sorted({LAYOUT.checkpoints.best, *LAYOUT.checkpoints.top_among(files)} & set(files) - {name}):
            candidate = _downloaded(mirror.remote, files, [other], scratch / other.stem, fetcher)
            best = _first_intact(candidate, fetcher.read_spare)
            damaged += best.damaged
            if best.checkpoint is not None:
                _install(mirror, best.checkpoint.path, other)
        _install(mirror, newest.path, name)
    installed, checkpoints = mirror.folder.path / name, mirror.folder.checkpoints
    for link in (checkpoints.last, checkpoints.at_step(newest.state.get("step", 0))):
        if link != installed:
            link_checkpoint(installed, link)
    return _SearchResult(replace(newest, path=stored_path(checkpoints.last)), damaged)


def _download_into_folder(mirror: Mirror, name: Path, size: int, fetcher: CheckpointFetcher) -> None:
    with mirror.scratch() as scratch:
        fetcher.download(mirror.remote, name, scratch / "file", size)
        _install(mirror, scratch / "file", name)


def _install(mirror: Mirror, download: Path, name: Path) -> None:
    """Make a download the run folder's checkpoint `name`, which then needs no upload."""
    mirror.folder.checkpoints.path.mkdir(exist_ok=True)
    link_checkpoint(download, mirror.folder.path / name)
    mirror.mark_synced(name)


@contextlib.contextmanager
def _temporary_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="xltrain-") as path:
        yield Path(path)
