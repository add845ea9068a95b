"""The `Communicator` for several processes, and the life cycle of torch.distributed's process groups."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import pickle
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from xltrain.distributed.comm import Communicator
from xltrain.errors import PeerError, StallError
from xltrain.settings import format_duration

T = TypeVar("T")

RankGroups = Sequence[Sequence[int]]
"""A partition of the world's ranks into groups, such as `[[0, 1], [2, 3]]`."""

engine_groups: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
"""The process groups that the engine has made, as opposed to the user."""

_LARGE_TENSOR_ELEMENTS = 1 << 18


class GlooCommunicator(Communicator):
    """Collectives over a gloo group of its own, whatever the device. All of the world's ranks create it together.

    Its process groups last for one run: closing them tells the other ranks at once, and the next run starts clean.

    Args:
        rank_groups: This process communicates within the group that it is in.
        local_rank: This process's rank on its host.
        timeout: How many seconds a collective may wait.
        activity: Says what this process is doing, for error messages.

    Attributes:
        defer_to_step: What serves `all_gather_with_step`, if the run's steps have a `StepExchange`.
    """

    defer_to_step: Callable[[list[int]], Callable[[], list[list[int]]]] | None = None

    def __init__(self, rank_groups: RankGroups, local_rank: int, timeout: float, activity: Callable[[], str]) -> None:
        self._rank_groups = rank_groups
        self._world_rank = dist.get_rank()
        self._timeout = timeout
        self._activity = activity
        self._groups: list[dist.ProcessGroup] = []
        group = self.new_group("gloo")
        self.rank, self.world_size, self.local_rank = group.rank(), group.size(), local_rank

    @property
    def group(self) -> dist.ProcessGroup:
        """The gloo group."""
        return self._groups[0]

    def new_group(self, backend: str) -> dist.ProcessGroup:
        """Another process group of the same ranks, which is closed with this communicator."""
        with self.translate_errors():
            group = new_process_group(self._rank_groups, backend, self._timeout)
        set_group_timeout(group, self._timeout)
        self._groups.append(group)
        return group

    def all_gather(self, item: T) -> list[T]:
        items: list[Any] = [None] * self.world_size
        with self.translate_errors():
            dist.all_gather_object(items, item, group=self._groups[0])
        return items

    def all_gather_async(
        self, numbers: list[int], group: dist.ProcessGroup | None = None
    ) -> Callable[[], list[list[int]]]:
        # Sending each rank a copy takes one hop. Gloo's all-gather and all-reduce go round a ring, which is slower.
        copies = torch.tensor([numbers] * self.world_size, dtype=torch.int64, device="cpu")
        table = torch.empty_like(copies)
        work = dist.all_to_all_single(table, copies, group=group or self._groups[0], async_op=True)
        assert work is not None

        def wait() -> list[list[int]]:
            with self.translate_errors():
                work.wait()
            return table.tolist()

        return wait

    def all_gather_with_step(self, numbers: list[int]) -> Callable[[], list[list[int]]]:
        return (self.defer_to_step or self.all_gather_async)(numbers)

    def broadcast(self, item: T, source: int = 0) -> T:
        # Large tensors go one by one. As one message, a checkpoint would be in memory three times over.
        if self.rank != source:
            pickled, keys = self._broadcast_object(None, source)
            return _Unpickler(pickled, {key: self._broadcast_object(None, source) for key in keys}).load()
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(item)
        for message in ((file.getvalue(), list(pickler.large_tensors)), *pickler.large_tensors.values()):
            self._broadcast_object(message, source)
        return item

    def scatter(self, items: Sequence[T] | None) -> T:
        received: list[Any] = [None]
        if items is not None:
            items = list(items)
        with self.translate_errors():
            dist.scatter_object_list(received, items, group=self._groups[0], group_src=0)
        return received[0]

    @contextlib.contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            text = str(error).lower()
            if "gloo" not in text and not isinstance(error, dist.DistError):
                raise
            # The cause may be on every rank alike, and then only the backend's own text tells it.
            said = f"\ntorch.distributed says: {error}"
            if "timed out" in text or "timeout" in text:
                raise StallError(
                    f"Rank {self._world_rank} waited longer than timeout={format_duration(self._timeout)} for another "
                    f"process while {self._activity()}. Look for a rank that is stuck, or raise the timeout.{said}"
                ) from error
            raise PeerError(
                f"Rank {self._world_rank} lost another process, or its connection to the others, while "
                f"{self._activity()}. If another has failed, see its error.{said}"
            ) from error

    def close(self, abruptly: bool) -> None:
        while self._groups:
            destroy_group(self._groups.pop(0), abruptly)

    def _broadcast_object(self, item: Any, source: int) -> Any:
        objects = [item]
        with self.translate_errors():
            dist.broadcast_object_list(objects, group=self._groups[0], group_src=source)
        return objects[0]


class _Pickler(pickle.Pickler):
    """Leaves large tensors out of the pickle, and collects them in `large_tensors`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.large_tensors: dict[int, torch.Tensor] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, torch.Tensor) or value.numel() < _LARGE_TENSOR_ELEMENTS:
            return None
        self.large_tensors[id(value)] = value
        return id(value)


class _Unpickler(pickle.Unpickler):
    """Puts back the tensors that `_Pickler` has left out."""

    def __init__(self, pickled: bytes, large_tensors: dict[int, torch.Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._large_tensors = large_tensors

    def persistent_load(self, key: int) -> torch.Tensor:
        return self._large_tensors[key]


def new_process_group(rank_groups: RankGroups, backend: str, timeout: float) -> dist.ProcessGroup:
    """Create a process group for each list of ranks, as torch requires of every process, and return this rank's."""
    groups = [(ranks, dist.new_group(list(ranks), rendezvous_timeout(timeout), backend)) for ranks in rank_groups]
    own = next(group for ranks, group in groups if dist.get_rank() in ranks)
    engine_groups.add(own)
    return own


def destroy_group(group: dist.ProcessGroup, abruptly: bool) -> None:
    """Destroy a process group. `abruptly` also makes the other ranks' pending collectives fail."""
    if abruptly:
        abort_group(group)
    dist.destroy_process_group(group)


def abort_group(group: dist.ProcessGroup) -> None:
    """Make the group's pending and later collectives fail, on this rank and the others. Any thread may call it."""
    if "nccl" in dist.get_backend(group):
        group.abort()
    if "gloo" in dist.get_backend(group):
        # Gloo's `abort` does nothing, and a stored traceback keeps its sockets open. A wait that times out closes them.
        for other in set(range(group.size())) - {group.rank()}:
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], other, 0).wait(timedelta(milliseconds=1))


def set_group_timeout(group: dist.ProcessGroup, timeout: float) -> None:
    """Give the group the run's `timeout`. Other backends, such as `tpu_dist`, raise if they are asked to change it."""
    if dist.get_backend(group) in ("gloo", "nccl"):
        group.set_timeout(collective_timeout(timeout))


def collective_timeout(timeout: float) -> timedelta:
    """A little over the run's `timeout`, so that a rank whose loader is stuck reports that before the others fail."""
    return timedelta(seconds=timeout + min(timeout, 5))


def rendezvous_timeout(timeout: float) -> timedelta:
    """The timeout for creating a group. Hosts can be slow to start, which should not lengthen every later wait."""
    return max(collective_timeout(timeout), timedelta(minutes=5))


# A forked child, such as a DataLoader worker, must not garbage-collect what it inherits. That may hold an ended run's
# process group, whose destructor would wait for ever for threads that only the parent has.

_forking_thread = threading.local()


def _before_fork() -> None:
    # Other modules' handlers run before ours in the child, and could trigger a collection.
    _forking_thread.gc_was_enabled = gc.isenabled()
    gc.disable()
    # Gloo's thread enters Python to free a collective's tensors just after it ends. Before Python 3.12, a child that
    # is forked in that moment waits for ever for the interpreter's lock on its list of threads.
    time.sleep(0.002)


def _restore_gc() -> None:
    if _forking_thread.gc_was_enabled:
        gc.enable()


def _freeze_inherited_objects() -> None:
    gc.freeze()
    _restore_gc()


os.register_at_fork(before=_before_fork, after_in_parent=_restore_gc, after_in_child=_freeze_inherited_objects)
