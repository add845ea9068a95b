"""Lets the processes of a run talk over gloo."""

from __future__ import annotations

import contextlib
import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from xltrain.distributed._forking import spare_groups_in_forks
from xltrain.distributed.comm import Communicator
from xltrain.errors import PeerError, StallError
from xltrain.settings import format_duration

T = TypeVar("T")


_LARGE_ELEMENTS = 1 << 18

spare_groups_in_forks()


def patience(timeout: float) -> timedelta:
    """A little over `timeout`, so that a process whose loader is stuck gets to tell the others."""
    return timedelta(seconds=timeout + min(timeout, 5))


def time_to_meet(timeout: float) -> timedelta:
    """Hosts can be slow to start, which is no reason to raise the timeout of every later wait."""
    return max(patience(timeout), timedelta(minutes=5))


class _Splitter(pickle.Pickler):
    """Leaves large tensors out, and lists them."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.large: dict[int, torch.Tensor] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, torch.Tensor) or value.numel() < _LARGE_ELEMENTS:
            return None
        self.large[id(value)] = value
        return id(value)


class _Joiner(pickle.Unpickler):
    """Puts them back."""

    def __init__(self, content: bytes, large: dict[int, torch.Tensor]) -> None:
        super().__init__(io.BytesIO(content))
        self._large = large

    def persistent_load(self, key: int) -> torch.Tensor:
        return self._large[key]


class GlooCommunicator(Communicator):
    """Its groups last for one run: hanging up tells the others at once, and the next run starts clean."""

    def __init__(
        self, rank: int, world_size: int, local_rank: int, timeout: float, activity: Callable[[], str]
    ) -> None:
        self.rank, self.world_size, self.local_rank = rank, world_size, local_rank
        self._timeout = timeout
        self._activity = activity
        self._groups: list[Any] = []
        self.new_group()

    def new_group(self, backend: str = "gloo") -> Any:
        with self.translate_errors():
            group: Any = dist.new_group(backend=backend, timeout=time_to_meet(self._timeout))
        group.set_timeout(patience(self._timeout))
        self._groups.append(group)
        return group

    @contextlib.contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            text = str(error).lower()
            if "gloo" not in text and not isinstance(error, dist.DistError):
                raise
            if "timed out" in text or "timeout" in text:
                raise StallError(
                    f"Rank {self.rank} waited longer than timeout={format_duration(self._timeout)} for another "
                    f"process while {self._activity()}. Look for a rank that is stuck, or raise the timeout."
                ) from error
            raise PeerError(
                f"Rank {self.rank} lost another process while {self._activity()}. See that process's error."
            ) from error

    def all_gather(self, item: T) -> list[T]:
        items: list[Any] = [None] * self.world_size
        with self.translate_errors():
            dist.all_gather_object(items, item, group=self._groups[0])
        return items

    def broadcast(self, item: T, source: int = 0) -> T:
        # Large tensors go one by one. As one message, a checkpoint would be held three times over.
        if self.rank != source:
            content, keys = self._broadcast_whole(None, source)
            return _Joiner(content, {key: self._broadcast_whole(None, source) for key in keys}).load()
        file = io.BytesIO()
        splitter = _Splitter(file)
        splitter.dump(item)
        for part in ((file.getvalue(), list(splitter.large)), *splitter.large.values()):
            self._broadcast_whole(part, source)
        return item

    def _broadcast_whole(self, item: Any, source: int) -> Any:
        box = [item]
        with self.translate_errors():
            dist.broadcast_object_list(box, src=source, group=self._groups[0])
        return box[0]

    def scatter(self, items: Sequence[T] | None) -> T:
        hand: list[Any] = [None]
        if items is not None:
            items = list(items)
        with self.translate_errors():
            dist.scatter_object_list(hand, items, src=0, group=self._groups[0])
        return hand[0]

    def all_gather_async(self, numbers: list[int]) -> Callable[[], list[list[int]]]:
        rows = [[0] * len(numbers)] * self.world_size
        rows[self.rank] = numbers
        table = torch.tensor(rows, dtype=torch.int64, device="cpu")
        work = self._groups[0].allreduce([table])

        def collect() -> list[list[int]]:
            with self.translate_errors():
                work.wait()
            return table.tolist()

        return collect

    def close(self, abruptly: bool) -> None:
        while self._groups:
            end_group(self._groups.pop(0), abruptly)


def end_group(group: Any, abruptly: bool) -> None:
    if abruptly and dist.get_backend(group) == "nccl":
        group.abort()
    elif abruptly:
        _hang_up(group)
    dist.destroy_process_group(group)


def _hang_up(group: Any) -> None:
    """Gloo's `abort` does nothing, and a kept traceback keeps its sockets open. A timed-out wait closes them."""
    for other in set(range(group.size())) - {group.rank()}:
        with contextlib.suppress(RuntimeError):
            group.recv([torch.empty(1, device="cpu")], other, 0).wait(timedelta(milliseconds=1))
