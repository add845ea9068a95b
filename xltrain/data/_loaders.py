"""Private copies of users' DataLoaders. This file uses private names of `torch.utils.data`."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info
from torch.utils.data._utils import worker as torch_worker

from xltrain._utils.batch_size import with_size
from xltrain._utils.batches import copy_of, copy_of_array, is_dense
from xltrain.data import _worker_process
from xltrain.data._makeup import Makeup
from xltrain.data._refills import SMALL_BYTES
from xltrain.data._states import is_torchdatas
from xltrain.data.scope import DataRank, lazily, set_data_rank
from xltrain.errors import DataError


def stray_stop(culprit: str) -> DataError:
    return DataError(
        f"{culprit} raised StopIteration, which a DataLoader would take for the end of the data. "
        "Look for a next() call on a spent iterator in it."
    )


def has_own_iteration(loader: DataLoader[Any]) -> bool:
    """Whether a subclass may run code of its own between the workers and the engine."""
    return type(loader).__iter__ is not DataLoader.__iter__


def makes_new_batches(source: Any) -> bool:
    """Whether each batch is sure to come in memory of its own."""
    if not isinstance(source, DataLoader) or has_own_iteration(source):
        return False
    return source.num_workers > 0 or (source.batch_sampler is not None and source.collate_fn is default_collate)


def index_sampler(loader: DataLoader[Any]) -> Any:
    """The sampler that gives the loader what to load for each batch."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


class Proxy:
    """Takes the place of one of the user's objects in the copy of a loader, and passes for it in a subclass's code.

    Only the attributes that a subclass of this one gives a default are the proxy's own.
    """

    _wrapped: Any = None
    _disguised = False

    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return type(self._wrapped if self._disguised else self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _remade, (type(self), vars(self))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self.__reduce__()

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self), name):
            vars(self)[name] = value
        else:
            setattr(self._wrapped, name, value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._wrapped, name)


def _remade(kind: type[Proxy], attributes: dict[str, Any]) -> Proxy:
    proxy = object.__new__(kind)
    vars(proxy).update(attributes)
    return proxy


class Uncounted(NamedTuple):
    """What `__getitems__` gave, if that is not one sample for each index, but such as a whole batch's fields."""

    items: list[Any]


def collate(function: Callable[[Any], Any], samples: Any, counts: bool) -> Any:
    """What a loader's `collate_fn` makes of `samples`. If the loader `counts` them, their number goes along."""
    if type(samples) is Uncounted:
        samples, counts = samples.items, False
    # The function may empty its list.
    given = samples.copy() if counts and type(samples) is list else None
    try:
        batch = function(samples)
    except StopIteration as error:
        raise stray_stop("collate_fn") from error
    return batch if given is None else with_size(batch, given, stacked=function is default_collate)


class _GuardedCollate(Proxy):
    _counts = False

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader.collate_fn)
        # A subclass's own code must find the batches as they are.
        self._counts = loader.batch_sampler is not None and (not has_own_iteration(loader) or is_torchdatas(loader))

    def __call__(self, samples: Any) -> Any:
        batch = collate(self._wrapped, samples, self._counts)
        # A worker sends a batch in the background, and shares its memory, while it makes the next.
        if self._wrapped is not default_collate and get_worker_info() is not None:
            return copy_of(batch, _copy_to_send)
        return batch


def _copy_to_send(array: Any) -> Any:
    """A copy. A large tensor's is made in shared memory, which saves copying it there."""
    plain = type(array) is torch.Tensor and array.is_cpu and is_dense(array) and not array.requires_grad
    if not plain or array.is_quantized or not array.is_contiguous() or array.nbytes <= SMALL_BYTES:
        return copy_of_array(array)
    shared = torch.UntypedStorage._new_shared(array.nbytes)
    return array.new_empty(0).set_(shared).view(array.shape).copy_(array)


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
    share: DataRank

    def __call__(self, worker_id: int) -> None:
        _worker_process.outlive_signals()
        _worker_process.own_file_offsets()
        set_data_rank(self.share)
        view = WorkerView(torch_worker._worker_info)
        torch_worker._worker_info = view  # type: ignore[assignment]
        view.real.dataset._enter_worker(view, self.init)


def act_as_worker(loader: DataLoader[Any]) -> None:
    """In a process that is about to be thrown away: be the loader's first worker, if it has any."""
    if loader.num_workers:
        place = {"id": 0, "num_workers": loader.num_workers, "seed": 0, "dataset": loader.dataset}
        torch_worker._worker_info = torch_worker.WorkerInfo(**place)  # type: ignore[arg-type]
        if loader.worker_init_fn is not None:
            loader.worker_init_fn(0)


def without_workers(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A copy that loads in this process."""
    alone = copy.copy(loader)
    plain = {"num_workers": 0, "prefetch_factor": None, "persistent_workers": False, "pin_memory": False, "timeout": 0}
    vars(alone).update(plain, generator=torch.Generator(), _iterator=None, **changes)
    return alone


class LoaderCopy:
    """A shallow copy of a DataLoader, of the same class, that the engine is free to change."""

    def __init__(self, original: DataLoader[Any], share: DataRank, **changes: Any) -> None:
        self._original = original
        self._attributes = dict(vars(original))
        self._iterator: Any = None
        self._dataset_at_rest: dict[str, int] | None = None
        self.loader: Any = copy.copy(original)
        for change in changes.values():
            # A library's loader may check the types of its parts.
            if isinstance(change, Proxy):
                change._disguised = type(original) is not DataLoader
        # DataLoader refuses to have these set once it is built.
        vars(self.loader).update(
            collate_fn=_GuardedCollate(original),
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
        return lazily(lambda: self)

    def __iter__(self) -> Iterator[Any]:
        starting = contextlib.nullcontext() if not self.loader.num_workers else _worker_process.starting(self.loader)
        with starting:
            self._iterator = iter(self.loader)
        return self._iterator  # type: ignore[no-any-return]

    def end_pass(self) -> None:
        if self.loader.persistent_workers:
            self._dataset_at_rest = self._what_workers_hold()
        else:
            self.close()

    def refresh_workers(self) -> None:
        """Between two passes: end persistent workers if their copies of the dataset have gone out of date."""
        before, self._dataset_at_rest = self._dataset_at_rest, None
        if before is not None and before != self._what_workers_hold():
            self.close()

    def _what_workers_hold(self) -> dict[str, int]:
        return Makeup((self._original.dataset, self._original.collate_fn), code=False).fingerprints()

    def close(self, abruptly: bool = False) -> None:
        """End the workers; `abruptly`, without waiting for those that are stuck."""
        for iterator in (self._iterator, self.loader._iterator):
            if hasattr(iterator, "_shutdown_workers"):
                _worker_process.end(iterator, abruptly)
        self._iterator = self.loader._iterator = None
