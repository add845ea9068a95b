"""Private copies of users' DataLoaders."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils import worker as torch_worker

from xltrain.data import _worker_process
from xltrain.data._share import Share, set_share
from xltrain.errors import DataError


def stray_stop(culprit: str) -> DataError:
    return DataError(
        f"{culprit} raised StopIteration, which a DataLoader would take for the end of the data. "
        "Look for a next() call on a spent iterator in it."
    )


class Proxy:
    """Takes the place of one of the user's objects in the copy of a loader, and passes for it in a subclass's code."""

    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            vars(self)[name] = value
        else:
            setattr(self._wrapped, name, value)

    def __getattr__(self, name: str) -> Any:
        if name == "_wrapped" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._wrapped, name)


class _GuardedCollate(Proxy):
    def __call__(self, samples: Any) -> Any:
        try:
            return self._wrapped(samples)
        except StopIteration as error:
            raise stray_stop("collate_fn") from error


class StandIn(Proxy):
    """The dataset of a loader's copy."""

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


@dataclass(frozen=True)
class _EnterWorker:
    init: Callable[[int], None] | None
    share: Share

    def __call__(self, worker_id: int) -> None:
        _worker_process.outlive_signals()
        _worker_process.own_file_offsets()
        set_share(self.share)
        view = WorkerView(torch_worker._worker_info)
        torch_worker._worker_info = view  # type: ignore[assignment]
        view.real.dataset._enter_worker(view, self.init)


class LoaderCopy:
    """A shallow copy of a DataLoader, of the same class, that the engine is free to change."""

    def __init__(self, original: DataLoader[Any], share: Share, **changes: Any) -> None:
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
            _iterator=None,
            _IterableDataset_len_called=None,
            **changes,
        )

    def is_stale(self) -> bool:
        """Whether the user's loader was changed after this copy was made."""
        return any(self._attributes.get(name) is not value for name, value in vars(self._original).items())

    def iterate(self, seed: int) -> Iterator[Any]:
        self.loader.generator.manual_seed(seed)
        with _worker_process.starting() if self.loader.num_workers else contextlib.nullcontext():
            self._iterator = iter(self.loader)
        return self._iterator

    def end_pass(self) -> None:
        if not self.loader.persistent_workers:
            self.close()

    def close(self, abruptly: bool = False) -> None:
        """End the workers; `abruptly`, without waiting for those that are stuck."""
        for iterator in (self._iterator, self.loader._iterator):
            if hasattr(iterator, "_shutdown_workers"):
                _worker_process.end(iterator, abruptly)
        self._iterator = self.loader._iterator = None


def has_own_iteration(loader: DataLoader[Any]) -> bool:
    """Whether a subclass may run code of its own between the workers and the engine."""
    return type(loader).__iter__ is not DataLoader.__iter__
