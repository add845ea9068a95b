"""Reads streams: divides them among processes, and finds a saved place in them again."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from time import monotonic, thread_time
from types import GeneratorType
from typing import Any

from torch.utils.data import DataLoader

from xltrain import _portable, _randomness
from xltrain._batches import digest
from xltrain._console import counted
from xltrain.data._beginning import Beginning
from xltrain.data._loaders import LoaderCopy, has_own_iteration
from xltrain.data._overlap import RankOverlap
from xltrain.data._reader import Context, Reader
from xltrain.data._scope import Buffer, Scope, lazily, unshared
from xltrain.data._workers import ALL, ALONE, COMPARED_ITEMS, ONE, UNKNOWN, Workers, has_state
from xltrain.errors import Interrupted

_COSTLY_SNAPSHOT_SECONDS = 0.005


class StreamReader(Reader):
    """Any iterable that is not map-style, with or without a DataLoader around it."""

    def __init__(self, source: Any, name: str, shard: str, context: Context) -> None:
        super().__init__(source, name, shard, context)
        loader = source if isinstance(source, DataLoader) else None
        self._stream: Any = source if loader is None else loader.dataset
        self._own_stages = shard != "split" and getattr(self._stream, "_divides_itself", False)
        held = [self._stream, *getattr(self._stream, "__dict__", {}).values()]
        self._generators = [each for each in held if isinstance(each, GeneratorType)]
        self._decided = False
        self._dealing = shard == "split" and context.peers.world_size > 1
        self._copy: LoaderCopy | None = None
        self._workers: Workers | None = None
        self._buffer: Buffer | None = None
        self._overlap: RankOverlap | None = None
        self._first: int | None = None
        self._snapshot: dict[str, Any] | None = None
        if loader is not None and loader.num_workers:
            plan = ALL if self._own_stages or shard == "self" else ONE if shard == "split" else UNKNOWN
            self._workers = Workers(loader, name, plan, self._share(), context.console)
            self.slack = loader.num_workers - 1 if loader.batch_size else 0
        # Workers read copies of the stream, whose states only a loader like torchdata's collects.
        self._stateful = has_state(self._stream) and (self._workers is None or has_state(source))

    def begin(self, index: int, mark: dict[str, Any] | None) -> None:
        super().begin(index, mark)
        self._saved = mark or {}
        self.check, self._first, self._snapshot, self._next_snapshot = 0, None, None, 0.0
        if self._workers is not None:
            self._workers.plan = self._plan = self._saved.get("workers", self._workers.plan)
        self._open()
        if mark is not None and mark["decided"]:
            self.by_engine, self._decided = mark["by_engine"], True
            self._overlap = RankOverlap(self.context.peers) if mark.get("watching") else None
        if self.context.peers.world_size > 1 and not self._decided:
            self._divide()

    def start(self, skip: int, stop: int | None, expected: int | None) -> None:
        self._stop = sys.maxsize if stop is None else stop
        self._seek: tuple[int, int | None] | None = skip, expected
        peers = self.context.peers
        self._picking = self.by_engine and peers.world_size > 1

    def take(self, count: int) -> list[Any]:
        self.upcoming = []
        if not self._picking:
            batches = self._read(count)
            if self._overlap is not None:
                self._overlap.note(batches)
            return batches
        rank, world = self.context.peers.rank, self.context.peers.world_size
        if self._dealing:
            return self._deal(count)
        batches = self._read(count * world)
        for batch in batches:
            self.check = hash((self.check, digest(batch)))
        return batches[rank::world]

    def mark(self) -> dict[str, Any]:
        # A state that a checkpoint cannot hold leaves the stream to be replayed.
        snapshot = self._snapshot if _portable.is_portable(self._snapshot) else None
        mark = {**super().mark(), "decided": self._decided, "first": self._first, "snapshot": snapshot}
        mark["watching"] = self._overlap is not None
        if self._workers is not None:
            # A replay must look as this pass did, so it gets the plan that this pass began with.
            mark["workers"] = self._plan
            # A loader with a single worker has not shown what it would do with more.
            tried = self.source.num_workers > 1 or self.shard == "split"
            mark["one_worker"] = tried and self._workers.plan in (ALONE, ONE)
        return mark

    def is_spent(self, cut: bool) -> bool:
        if self._workers is not None:
            return bool(self._generators) and self.source.persistent_workers
        return any(cut or generator.gi_frame is None for generator in self._generators)

    def speed_advice(self) -> str:
        if self._workers is None or self._workers.plan == ALL or self.source.num_workers == 1:
            return super().speed_advice()
        return (
            "One worker reads it all, whatever num_workers is, because the stream does not divide itself. "
            "Start it with xltrain.data.source(...), or divide it by get_worker_info()."
        )

    def audit(self) -> None:
        if self._workers is not None:
            self._workers.audit()
        if self._overlap is not None and self._overlap.shows_copies():
            self._overlap = None
            self._doubt("it begins differently on each, yet equal samples reached more than one")

    def end(self) -> None:
        self._overlap = None
        if self._buffer is not None:
            # What comes next is a new pass, which needs only what the source carries from pass to pass.
            carries = self._stateful and self._workers is None and self._buffer.exhausted
            self._snapshot = self._capture() if carries else None
            self._first = None
            self._buffer.close()
            self._buffer = None
        if self._workers is not None:
            self._plan = self._workers.plan
            if self._workers.copy is not None:
                self._workers.copy.end_pass()

    def close(self, abruptly: bool = False) -> None:
        if self._workers is not None:
            self._workers.close(abruptly)
        if self._buffer is not None:
            self._buffer.close()

    def _open(self, snapshot: dict[str, Any] | None = None) -> None:
        """Make the buffer. Nothing is read until it is asked."""
        self._scope = Scope(self._seed("stream"), self._share())
        in_workers = self._workers is not None and not has_own_iteration(self.source)
        batches = lazily(lambda: self._iterate(snapshot and snapshot["state"]))
        # Where the source can tell its place, reading ahead would blur it.
        bursts = self._workers is None and not self._stateful
        if self._workers is None and getattr(self.source, "batch_sampler", None) is None:
            batches = unshared(batches)
        self._buffer = Buffer(batches, None if in_workers else self._scope, self.context.watch, bursts)
        if snapshot is not None and snapshot["pass"] == self._index:
            self._scope.state, self._buffer.read = snapshot["generators"], snapshot["at"]

    def _iterate(self, state: Any) -> Iterator[Any]:
        source, seed = self.source, self._seed("workers")
        if self._workers is not None:
            first_seed = _randomness.derive(self.context.seed, self.name, "workers")
            return self._workers.batches(self._index, seed, first_seed, state)
        if state is not None:
            self._stream.load_state_dict(state)
        if not isinstance(source, DataLoader):
            return iter(source)
        if self._copy is None or self._copy.is_stale():
            self._copy = LoaderCopy(source, self._share())
        return self._copy.iterate(seed)

    def _read(self, count: int) -> list[Any]:
        if self._seek is not None:
            skip, expected = self._seek
            self._seek = None
            self._go_to(skip, expected)
        assert self._buffer is not None
        if self._stateful:
            self._take_snapshot()
        self.upcoming = self._buffer.take(count)
        return self.upcoming

    def _deal(self, count: int) -> list[Any]:
        peers = self.context.peers
        if peers.rank:
            return peers.deal(None)
        batches: list[Any] = []
        try:
            batches = self._read(count * peers.world_size)
        finally:
            # Even if reading failed, the others are waiting for their hands.
            peers.deal([[], *(batches[rank :: peers.world_size] for rank in range(1, peers.world_size))])
        return batches[:: peers.world_size]

    def _divide(self) -> None:
        """Compare how the stream begins on each process, all of which have seeded it alike."""
        if self._own_stages or self._dealing:
            self.by_engine, self._decided = self._dealing, True
            self._say(
                "rank 0 reads it and deals the batches" if self._dealing else "divides itself among the processes"
            )
            return
        assert self._buffer is not None
        beginnings = self.context.peers.gather(
            Beginning.of(self._buffer, 0 if self.shard == "self" else COMPARED_ITEMS)
        )
        self.by_engine = False
        if any(each.failed for each in beginnings):
            self._buffer.fail_now()  # A beginning that was cut short proves nothing, so no step may go by it.
            return
        self._decided = True
        identical = all(each.batches == beginnings[0].batches for each in beginnings)
        if self.shard == "self":
            if identical and beginnings[0].distinct and beginnings[0].batches:
                self._warn(
                    "ranks",
                    f'The {self.name} data has shard="self", but begins with the same samples on every process, whose '
                    'global generators are seeded alike. Divide or seed it by rank, or use shard="auto".',
                )
        elif identical and beginnings[0].distinct:
            self.by_engine = True
            self._say(
                'is the same on all processes, so each reads it all and keeps its turn (shard="split" reads once)'
            )
        elif identical:
            self._doubt("its first items are too much alike to tell")
        elif set.intersection(*(each.labels for each in beginnings)):
            self._doubt("its samples differ between them, but their ids or labels are the same")
        else:
            self._say("differs between processes, so it is taken to divide itself")
            self._overlap = RankOverlap(self.context.peers) if self._index == 0 else None

    def _doubt(self, reason: str) -> None:
        self._warn(
            "ranks",
            f"It is unclear whether the {self.name} data divides itself among the processes: {reason}. Each process "
            'keeps all that it reads, so nothing is lost, but samples may repeat. Set shard="self" if it does divide '
            'itself, and shard="split" if not.',
        )

    def _capture(self) -> dict[str, Any]:
        assert self._buffer is not None
        return {
            "pass": self._index,
            "at": self._buffer.read,
            "state": copy.deepcopy((self._workers or self._stream).state_dict()),
            "generators": self._scope.state,
        }

    def _take_snapshot(self) -> None:
        """Note the source's state, unless it has been read ahead or noting it has proved slow."""
        buffer = self._buffer
        assert buffer is not None
        ahead = buffer.read > buffer.taken or buffer.exhausted or (self._workers is not None and self._workers.holding)
        if buffer.read and not ahead and monotonic() >= self._next_snapshot:
            began = thread_time()
            self._snapshot = self._capture()
            if (cost := thread_time() - began) > _COSTLY_SNAPSHOT_SECONDS:
                self._next_snapshot = monotonic() + 20 * cost

    def _go_to(self, skip: int, expected: int | None) -> None:
        assert self._buffer is not None
        snapshot = self._saved.get("snapshot")
        if snapshot is not None and self._stateful and not self._buffer.read and self._load(snapshot, skip, expected):
            self._first, self._snapshot = self._saved["first"], snapshot
        else:
            self._replay(skip)
        self._buffer.stop = self._stop

    def _load(self, snapshot: dict[str, Any], skip: int, expected: int | None) -> bool:
        """Go by the source's own state, and stay there only if the batch that is due comes next."""
        if skip and expected is None:
            return False
        untouched = copy.deepcopy(self._stream.state_dict())
        self._open(snapshot)
        assert self._buffer is not None
        self._buffer.take(skip - self._buffer.taken)
        following = self._buffer.peek(1)
        if following and (not skip or digest(following[0]) == expected):
            if skip:
                self._say(f"resumed at batch {skip:,} through its state_dict")
            else:
                self._saved["first"] = digest(following[0])
            return True
        self.close()
        if self._workers is not None:
            self._workers.plan = self._plan
        else:
            self._stream.load_state_dict(untouched)
        self._open()
        return False

    def _replay(self, skip: int) -> None:
        buffer = self._buffer
        assert buffer is not None
        buffer.stop = self._stop
        if head := buffer.peek(1):
            self._first = digest(head[0])
        if not skip:
            return
        if self._saved.get("first") not in (None, self._first):
            self._warn("differs", differs(self.name))
        self._say(f"replaying {counted(skip, 'batch')} to find its place")
        shown = monotonic()
        while buffer.taken < skip and buffer.take(1):
            if self.context.requests.signal:
                raise Interrupted(self.context.requests.signal)
            if monotonic() - shown > 5:
                shown = monotonic()
                self._say(f"replayed {buffer.taken:,} of {counted(skip, 'batch')}")


def differs(name: str) -> str:
    return (
        f"The {name} data differs from what the run read before it stopped, so the rest of this pass may repeat or "
        "miss samples. For an exact resume, keep the data as it is, and shuffle it with the global generators or "
        "with a seed made from set_epoch."
    )
