"""Private copies of users' DataLoaders, and the life and death of their workers."""

from __future__ import annotations

import contextlib
import copy
import fcntl
import os
import signal
import stat
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils import signal_handling
from torch.utils.data._utils import worker as torch_worker

from xltrain.data._share import Share, is_reading, set_share
from xltrain.errors import DataError

_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}
_LISTENER = "xltrain-signals"


def stray_stop(culprit: str) -> DataError:
    return DataError(
        f"{culprit} raised StopIteration, which a DataLoader would take for the end of the data. "
        "Look for a next() call on a spent iterator in it."
    )


@dataclass(frozen=True)
class _GuardedCollate:
    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> Any:
        try:
            return self.collate(samples)
        except StopIteration as error:
            raise stray_stop("collate_fn") from error


class StandIn:
    """Takes the place of the user's dataset in the copy of a loader, and passes for it."""

    def __init__(self, dataset: Any) -> None:
        self._wrapped = dataset

    def __getattr__(self, name: str) -> Any:
        if name == "_wrapped" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._wrapped, name)

    def __len__(self) -> int:
        return len(self._wrapped)

    def _enter_worker(self, info: WorkerView, init: Callable[[int], None] | None) -> None:
        if init is not None:
            init(info.real.id)


class WorkerView:
    """What `get_worker_info()` returns in a worker: torch's answer, with the user's own dataset."""

    def __init__(self, real: Any) -> None:
        self.real = real
        self.answers: dict[str, Any] = {"dataset": real.dataset._wrapped}
        self.on_read: Callable[[str], None] | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if self.on_read is not None:
            self.on_read(name)
        return self.answers[name] if name in self.answers else getattr(self.real, name)

    def __repr__(self) -> str:
        return repr(self.real)


def _outlive_signals() -> None:
    """Leave a signal to the whole group to the trainer, which must save first; and end with the trainer."""
    parent = os.getppid()
    if any(thread.name == _LISTENER for thread in threading.enumerate()):
        return

    def listen() -> None:
        while os.getppid() == parent:
            received = signal.sigtimedwait(_STOP_SIGNALS, 1)
            if received is not None and received.si_pid == parent:
                break
        os._exit(0)

    if hasattr(signal, "sigtimedwait"):
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        threading.Thread(target=listen, name=_LISTENER, daemon=True).start()
    else:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)


# This reaches the workers of a DataLoader that is hidden inside another iterable.
os.register_at_fork(after_in_child=lambda: _outlive_signals() if is_reading() else None)


def _own_file_offsets() -> None:
    """Reopen the files that came with the fork, as parent and siblings would share one position in each."""
    with contextlib.suppress(FileNotFoundError):
        for number in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                read_only = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
                if number > 2 and read_only and stat.S_ISREG(os.fstat(number).st_mode):
                    with open(f"/proc/self/fd/{number}", "rb", buffering=0) as own:
                        own.seek(os.lseek(number, 0, os.SEEK_CUR))
                        os.dup2(own.fileno(), number, os.get_inheritable(number))


@dataclass(frozen=True)
class _EnterWorker:
    init: Callable[[int], None] | None
    share: Share

    def __call__(self, worker_id: int) -> None:
        _outlive_signals()
        _own_file_offsets()
        set_share(self.share)
        view = WorkerView(torch_worker._worker_info)
        torch_worker._worker_info = view  # type: ignore[assignment]
        view.real.dataset._enter_worker(view, self.init)


class LoaderCopy:
    """A shallow copy of a DataLoader, of the same class, that the engine is free to change."""

    def __init__(self, original: DataLoader[Any], share: Share, pin_memory: bool, **changes: Any) -> None:
        self._original = original
        self._attributes = dict(vars(original))
        self._iterator: Any = None
        self.loader: Any = copy.copy(original)
        # DataLoader refuses to have these set once it is built.
        vars(self.loader).update(
            collate_fn=_GuardedCollate(original.collate_fn),
            worker_init_fn=_EnterWorker(original.worker_init_fn, share),
            generator=torch.Generator(),
            in_order=True,
            pin_memory=original.pin_memory or (pin_memory and original.num_workers > 0),
            _iterator=None,
            _IterableDataset_len_called=None,
            **changes,
        )

    def is_stale(self) -> bool:
        """Whether the user's loader was changed after this copy was made."""
        return any(self._attributes.get(name) is not value for name, value in vars(self._original).items())

    def iterate(self, seed: int) -> Iterator[Any]:
        self.loader.generator.manual_seed(seed)
        # New workers inherit the mask, which protects them until they have set themselves up.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS if self.loader.num_workers else ())
        try:
            self._iterator = iter(self.loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return self._iterator

    def end_pass(self) -> None:
        if not self.loader.persistent_workers:
            self.close()

    def close(self, abruptly: bool = False) -> None:
        """End the workers; `abruptly`, without waiting for those that are stuck."""
        for iterator in (self._iterator, self.loader._iterator):
            if abruptly and getattr(iterator, "_worker_pids_set", False):
                signal_handling._remove_worker_pids(id(iterator))
                iterator._worker_pids_set = False
                for worker in iterator._workers:
                    worker.kill()
            if hasattr(iterator, "_shutdown_workers"):
                iterator._shutdown_workers()
        self._iterator = self.loader._iterator = None


def has_own_iteration(loader: DataLoader[Any]) -> bool:
    """Whether a subclass may run code of its own between the workers and the engine."""
    return type(loader).__iter__ is not DataLoader.__iter__
