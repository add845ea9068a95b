"""Gives a folder to one run at a time."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from xltrain.errors import ConfigError
from xltrain.run_folder._names import RunFolder

# A POSIX lock belongs to the process, so forked workers never keep it alive, but it takes
# these two sets to know what this process holds.
_locked: set[Path] = set()
_running: set[Path] = set()
os.register_at_fork(after_in_child=_locked.clear)
os.register_at_fork(after_in_child=_running.clear)


def _in_use(folder: Path, holder: str) -> ConfigError:
    return ConfigError(
        f"The run folder {folder} is in use by process {holder}, and a folder holds one run at a time. "
        "Wait for that run, stop it, or choose another folder."
    )


@contextlib.contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Make `folder` and keep other processes out of it. This process may nest the call."""
    folder = folder.resolve()
    if folder in _locked:
        yield
        return
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(open(RunFolder(folder).lock_file, "ab+", buffering=0))
        except OSError as error:
            raise ConfigError(
                f"The run folder {folder} must be writable, but: {error.strerror}. Choose another folder."
            ) from None
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Any other error comes from a file system without locks, which must still be usable.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                file.seek(0)
                raise _in_use(folder, file.read().decode() or "?") from None
        with contextlib.suppress(OSError):
            file.truncate(0)
            file.write(str(os.getpid()).encode())
        _locked.add(folder)
        stack.callback(_locked.discard, folder)
        yield


def make_unused(folder: Path) -> Path:
    """Make a folder of this name, or of the next free one: runs may start within the same second."""
    numbered = (folder.with_name(f"{folder.name}_{number}") for number in itertools.count(2))
    for candidate in itertools.chain([folder], numbered):
        try:
            candidate.mkdir(parents=True)
            break
        except OSError as error:
            if not candidate.exists():
                raise ConfigError(
                    f"The run folder {candidate} cannot be made: {error.strerror}. Choose another with hydra.run.dir."
                ) from None
    return candidate


def held(folder: Path) -> bool:
    """Whether this process holds the lock of `folder`."""
    return folder.resolve() in _locked


def adopt(folder: Path) -> None:
    """Treat `folder` as locked by this process, because the launcher that started it holds the lock."""
    _locked.add(folder.resolve())


@contextlib.contextmanager
def occupy(folder: Path) -> Iterator[None]:
    """As `lock`, and refuse a second run from this process too."""
    folder = folder.resolve()
    if folder in _running:
        raise _in_use(folder, str(os.getpid()))
    with lock(folder):
        _running.add(folder)
        try:
            yield
        finally:
            _running.discard(folder)
