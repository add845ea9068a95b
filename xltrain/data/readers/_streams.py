"""Reads streams: divides them among processes, and finds a saved place in them again."""

from __future__ import annotations

import itertools
import multiprocessing
import sys
from collections.abc import Callable, Iterable, Iterator
from time import monotonic, thread_time
from types import GeneratorType
from typing import Any

from torch.utils.data import DataLoader

from xltrain._utils import random_state, serialization
from xltrain._utils.digests import Labels, digest, labels_of, same_labels, sample_digests
from xltrain.data._buffer import Buffer
from xltrain.data._context import Context
from xltrain.data._epochs import set_epoch
from xltrain.data._loaders import has_own_iteration
from xltrain.data.division import _rank_seeds, _ranks
from xltrain.data.division._board import ALL, ALONE, ONE, UNKNOWN
from xltrain.data.division._hidden import HiddenWorkers
from xltrain.data.division._probes import Probe, Prober
from xltrain.data.division._rank_seeds import Choice, RankHistory
from xltrain.data.division._verdict import Verdict
from xltrain.data.division._workers import Workers
from xltrain.data.readers._base import Reader
from xltrain.data.readers._passes import Passes
from xltrain.data.readers._replay import REMEDY, replay
from xltrain.data.scope import Scope
from xltrain.data.spec import Data
from xltrain.errors import DataError

_COSTLY_SNAPSHOT_SECONDS = 0.005

Snapshot = dict[str, Any]
"""The source's `state` and the data's `generators`, `at` a batch of a `pass`."""


class StreamReader(Reader):
    """Any iterable that is not map-style, with or without a DataLoader around it."""

    def __init__(
        self,
        source: Any,
        name: str,
        data: Data,
        context: Context,
        history: RankHistory,
        hidden: HiddenWorkers,
        remake: Callable[[], Any] | None,
    ) -> None:
        """`remake` calls the user's function again, if there is one."""
        super().__init__(source, name, data, context, history)
        stream = source.dataset if isinstance(source, DataLoader) else source
        self._own_stages = self.shard != "split" and getattr(stream, "_divides_itself", False)
        self._dealing = self.shard == "split" and context.comm.world_size > 1
        self._remake = remake
        self._adopt_source(source)
        self._hidden = None if self._workers or self.shard == "self" else hidden
        self._compared: list[int] = []
        """The columns by which processes that keep turns compare their batches, if not by all."""
        self._first_labels: Labels = []
        self._state_as_given: Any = None
        self._decided = False
        self._buffer: Buffer | None = None
        self._first: int | None = None
        """The digest of the pass's first batch."""
        self._snapshot: Snapshot | None = None
        self._carried: Snapshot | None = None
        """The snapshot at the end of the last pass: what the source carries from one to the next."""

    def layout(self) -> dict[str, Any]:
        """Who divides another stream must be found out anew."""
        return {"its class": type(self._passes.stream).__name__}

    def foresee_division(self, mark: dict[str, Any] | None) -> bool:
        if mark is not None and mark.get("decided"):
            self.by_engine = mark["by_engine"]
        elif self._own_stages or self.shard != "auto":
            self.by_engine = self._dealing
        else:
            return self._decided
        return True

    def begin(self, index: int, mark: dict[str, Any] | None) -> None:
        super().begin(index, mark)
        self._saved = mark or {}
        self.check, self._first, self._snapshot, self._next_snapshot = 0, None, None, 0.0
        self._state_as_given = self._passes.stream_state() if self._saved else None
        world_size, history = self.context.comm.world_size, self._history
        if world_size > 1 and self._own_stages and history.generators is None:
            history.generators = [0, 1, 2]  # Our own stages shuffle with generators of their own.
        if self._workers is not None:
            self._workers.role = self._role = self._saved.get("workers", self._workers.role)
        self._open()
        if self._saved.get("decided"):
            self.by_engine, self._decided = self._saved["by_engine"], True
            self._compared = self._saved.get("compared", [])
        if world_size > 1 and not self._decided:
            self._divide()
        if world_size > 1 and self.shard == "auto" and not (self.by_engine or self._own_stages or history.watched):
            self._watch(sample_digests)

    def start(self, skip: int, stop: int | None, expected: int | None) -> None:
        self._stop = sys.maxsize if stop is None else stop
        self._seek: tuple[int, int | None] | None = skip, expected
        self._picking = self.by_engine and self.context.comm.world_size > 1

    def take(self, count: int) -> list[Any]:
        self.upcoming = []
        if self._picking:
            return self._deal(count) if self._dealing else self._pick(count)
        self.upcoming = batches = self._ready_buffer().take(count)
        if self._overlap is not None:
            self._overlap.note(batches)
        return batches

    def mark(self) -> dict[str, Any]:
        mark = {**super().mark(), "decided": self._decided, "compared": self._compared}
        mark.update(first=self._first, first_labels=self._first_labels)
        # A state that a checkpoint cannot hold leaves the stream to be replayed.
        for name, snapshot in (("snapshot", self._snapshot), ("carried", self._carried)):
            mark[name] = snapshot if serialization.is_portable(snapshot) else None
        if self._workers is not None:
            # A replay must look as this pass did, so it gets the role that this pass began with.
            mark["workers"] = self._role
            # A loader with a single worker has not shown what it would do with more.
            tried = self.source.num_workers > 1 or self.shard == "split"
            mark["one_worker"] = tried and self._workers.role in (ALONE, ONE)
        return mark

    def has_changed(self, saved: dict[str, Any], expected: int | None) -> bool:
        mark = saved["reader"]
        before, now = [mark.get("first_labels", [])], [self._first_labels]
        if expected is None:  # Such as after a read that failed. How the pass began is all that is known.
            if None in (mark.get("first"), self._first) or mark["first"] == self._first:
                return False
        elif [expected] == list(map(digest, self.upcoming[:1])):
            return False
        else:
            before, now = [*before, saved["labels"]], [*now, self.due_labels()]
        return not same_labels(before, now)

    def start_over(self) -> None:
        self._saved = {}
        if self._buffer is None:
            self._passes.start_over(self._state_as_given)

    def is_spent(self, cut: bool) -> bool:
        if self._workers is not None:
            return bool(self._generators) and self.source.persistent_workers
        if isinstance(self.source, (zip, map, filter)) or type(self.source).__module__ == "itertools":
            return True
        return any(cut or generator.gi_frame is None for generator in self._generators)

    def way_to_resume(self) -> str:
        if self._passes.is_stateful:
            return "through its state_dict, or by a replay of the pass so far if the wrong batch follows"
        return f"by a replay of the pass so far; {REMEDY}"

    def speed_advice(self) -> str:
        if self._workers is None or self._workers.role == ALL or self.source.num_workers == 1:
            return super().speed_advice()
        return (
            "One worker reads it all, whatever num_workers is, because the stream does not divide itself. "
            "Start it with xltrain.data.source(...), or divide it by get_worker_info()."
        )

    def audit(self) -> str:
        own = self._audit_hidden_workers() if self._workers is None else self._workers.audit()
        return next(filter(None, self.context.comm.all_gather(own)), "") or super().audit()

    def end(self) -> None:
        self._overlap = None
        if self._buffer is not None:
            self._carried = self._capture() if self._passes.carries_state and self._buffer.exhausted else None
            self._hidden = None if self._buffer.exhausted else self._hidden
            self._first = self._snapshot = None
            self._buffer.close()
            self._buffer = None
        if self._workers is not None:
            self._role = self._workers.role
            if self._workers.copy is not None:
                self._workers.copy.end_pass()

    def close(self, abruptly: bool = False) -> None:
        self._passes.close(abruptly)
        if self._buffer is not None:
            self._buffer.close()

    def _adopt_source(self, source: Any) -> None:
        self.source = source
        self._workers = self._make_workers() if isinstance(source, DataLoader) and source.num_workers else None
        self._passes = Passes(source, self._workers, self._share())
        held = [self._passes.stream, *getattr(self._passes.stream, "__dict__", {}).values()]
        self._generators = [each for each in held if isinstance(each, GeneratorType)]

    def _make_workers(self) -> Workers:
        loader = self.source
        if loader.batch_size and loader.num_workers > 1:
            self.workers_drop = loader.drop_last
            self.slack = 0 if loader.drop_last else loader.num_workers - 1
        role = ALL if self._own_stages else {"self": ALL, "split": ONE, "auto": UNKNOWN}[self.shard]
        return Workers(loader, self.name, role, self._share(), self.context.console, self._history)

    def _refresh_workers(self) -> None:
        if self._workers is not None and self._workers.copy is not None:
            self._workers.copy.refresh_workers()

    def _open(self, snapshot: Snapshot | None = None) -> Buffer:
        """Make the buffer. Nothing is read until it is asked."""
        self._scope = Scope(self._seed("stream"), self._share(), self._hidden)
        in_workers = self._workers is not None and not has_own_iteration(self.source)
        # Where the source can tell its place, reading ahead would blur it.
        burst = self._read_ahead if self._workers is None and not self._passes.is_stateful else 1
        at = 0
        if snapshot is not None and snapshot["pass"] == self._index:
            self._scope.state, at = snapshot["generators"], snapshot["at"]
        batches = itertools.chain.from_iterable(self._stretches(snapshot and snapshot["state"], at))
        self._buffer = Buffer(batches, self.context, None if in_workers else self._scope, burst, self._refills(), at)
        return self._buffer

    def _stretches(self, state: Any, at: int) -> Iterator[Iterator[Any]]:
        """The pass from batch `at`, in a few stretches. No code of ours runs between the batches of one."""
        by_rank = self._history.first_batch(self._index) - at if self._workers is None else -1
        if by_rank == 0:
            self._seed_by_rank()
        first_seed = random_state.derive(self.seed, self.name, "workers")
        batches = self._passes.open(self._index, self._seed("workers"), first_seed, state)
        head = list(itertools.islice(batches, 1))
        if self._hidden is not None:
            self._hidden.search(batches)
            if refusal := self._audit_hidden_workers():
                raise DataError(refusal)
        yield (head.pop() for _ in range(len(head)))
        if by_rank > 0:
            yield itertools.islice(batches, by_rank - 1)
            self._seed_by_rank()
        yield batches

    def _seed_by_rank(self) -> None:
        seed = random_state.derive(self._seed("draws"), self.context.comm.rank)
        random_state.seed_some(self._history.generators or (), seed)

    def _audit_hidden_workers(self) -> str:
        reason = "" if self._hidden is None else self._hidden.doubt()
        return reason and (
            f"The {self.name} data wraps a DataLoader whose workers may each read all of its stream: {reason}. "
            "Samples would come once for each worker. Pass that DataLoader itself, give it one worker, or set "
            'shard="self" if the stream does divide itself.'
        )

    def _ready_buffer(self) -> Buffer:
        """The buffer, at the batch that is due."""
        if self._seek is not None:
            (skip, expected), self._seek = self._seek, None
            self._go_to(skip, expected)
        assert self._buffer is not None
        if self._passes.is_stateful:
            self._take_snapshot(self._buffer)
        return self._buffer

    def _pick(self, count: int) -> list[Any]:
        """Read the batches of all processes one by one, and keep this one's."""
        rank, world = self.context.comm.rank, self.context.comm.world_size
        buffer, own = self._ready_buffer(), []
        due: list[Any] = []
        for at in range(count * world):
            for batch in buffer.take(1):
                self.check = hash((self.check, _ranks.fingerprint_of(batch, self._compared)))
                due = due or [batch]
                if at % world == rank:
                    own.append(batch)
        self.upcoming = due
        return own

    def _deal(self, count: int) -> list[Any]:
        comm = self.context.comm
        if comm.rank:
            return comm.scatter(None)  # type: ignore[no-any-return]
        batches: list[Any] = []
        try:
            batches = self._ready_buffer().take(count * comm.world_size)
        finally:
            # Even if reading failed, the others are waiting for their hands.
            comm.scatter([[], *(batches[rank :: comm.world_size] for rank in range(1, comm.world_size))])
        self.upcoming = batches[:1]
        return batches[:: comm.world_size]

    def _divide(self) -> None:
        if self._own_stages or self._dealing:
            finding = "rank 0 reads it and deals the batches" if self._dealing else "divides itself among the processes"
            self._decided = True
            self._adopt(Verdict(self._dealing, finding))
            return
        assert self._buffer is not None
        self.by_engine = False
        comm, looks = self.context.comm, self.shard == "auto"
        holdings = _ranks.Holdings.of(self.source, comm) if looks else None
        prober = Prober(self._anew, lambda: Scope(self._seed("stream"), self._share()))
        choice = Choice()
        if self._history.generators is None and any(comm.all_gather(self._is_one_shot() and self._remake is None)):
            choice = self._choose_unread(prober)
        children = set(multiprocessing.active_children())
        self._buffer.peek(1)
        hides_workers = self._workers is None and not children.issuperset(multiprocessing.active_children())
        padded = looks and _ranks.hides_padding(self.source, comm)
        drawn = self._drawn_generators(self._buffer) if self._history.generators is None else []
        beginnings = comm.all_gather(_ranks.Beginning.of(self._buffer, _ranks.COMPARED_SAMPLES if looks else 0))
        if any(each.failed for each in beginnings):
            self._buffer.fail_now()  # A beginning that was cut short proves nothing, so no step may go by it.
            return
        if holdings is not None:
            verdict = _ranks.judge(beginnings, holdings, prober, comm)
            if verdict is _ranks.DIVIDES and padded:
                verdict = _ranks.PADDED
            self._adopt(verdict)
            self._compared = list(verdict.compared)
        elif _ranks.are_identical(beginnings) and beginnings[0].distinct and beginnings[0].batches:
            self.context.console.warn(
                f"{self.name} ranks",
                f'The {self.name} data has shard="self", but begins with the same samples on every process, whose '
                'global generators are seeded alike. Divide or seed it by rank, or use shard="auto".',
            )
        self._decided = True
        if not self.by_engine and self._history.generators is None:
            self._history.generators, drawn = [], sorted(set().union(*comm.all_gather(drawn)))
            if drawn or any(comm.all_gather(hides_workers)):
                base = prober.read()
                choice = self._choose(prober, drawn, base)
                if base is not None and choice.generators:
                    self._apply_rank_seeds(base.batches[:1] == beginnings[comm.rank].batches[:1])
        if choice.shared and not self.by_engine and self.name == "train":
            self.refused, self._history.generators, self._decided = True, None, False
            raise DataError(choice.refusal(self.name))

    def _is_one_shot(self) -> bool:
        return self._workers is None and self.is_spent(cut=True)

    def _anew(self) -> Iterable[Any]:
        """The source, to be read from the start of the pass. A generator that nothing can make again carries on."""
        if self._remake is None or not self._is_one_shot():
            return self.source  # type: ignore[no-any-return]
        source = self._remake()
        set_epoch(source, self._index)
        return source  # type: ignore[no-any-return]

    def _drawn_generators(self, buffer: Buffer) -> list[int]:
        """The global generators that the stream goes on drawing from after its first batch, which is read."""
        if self._workers is not None:
            return self._workers.drawn() if buffer.peek(self.source.num_workers + 1) else []
        before = self._scope.state
        buffer.peek(2)
        return random_state.drawn_between(before, self._scope.state) if before and self._scope.state else []

    def _choose_unread(self, prober: Prober) -> Choice:
        """Choose the seeds of a stream that cannot begin again, before it has given anything."""
        comm, self._history.generators = self.context.comm, []
        glances = [each for each in comm.all_gather(prober.read(most=2)) if each is not None]
        if len(glances) < comm.world_size:
            return Choice()
        drawn = sorted({at for each in glances for at in each.drawn})
        base = prober.read() if drawn or any(each.has_workers for each in glances) else None
        views = comm.all_gather(base and base.batches)
        return Choice() if views.count(views[0]) == len(views) else self._choose(prober, drawn, base)

    def _choose(self, prober: Prober, drawn: list[int], base: Probe | None) -> Choice:
        comm = self.context.comm
        if not all(comm.all_gather(base is not None)) or base is None:
            return Choice()
        choice = _rank_seeds.choose(prober, base, drawn, comm, self._workers is None or not self._passes.is_stateful)
        self._history.generators, self._history.from_batch = choice.generators, choice.from_batch
        return choice

    def _apply_rank_seeds(self, begins_alike: bool) -> None:
        """From the start of this pass, if a second reading `begins_alike`. Otherwise that might lose samples."""
        assert self._buffer is not None
        if self._workers is None and not all(self.context.comm.all_gather(begins_alike)):
            self._history.late = [self._index, self._buffer.read]
            with self._scope:
                self._seed_by_rank()
            return
        self.close()
        if self._workers is not None:
            self._workers.role = self._role
        elif self._is_one_shot():
            self._adopt_source(self._anew())
        self._open()

    def _capture(self) -> Snapshot:
        assert self._buffer is not None
        state = self._passes.state_dict()
        return {"pass": self._index, "at": self._buffer.read, "state": state, "generators": self._scope.state}

    def _take_snapshot(self, buffer: Buffer) -> None:
        """Note the source's state, unless it has been read ahead. If that is slow, a resume replays a little more."""
        ahead = buffer.read > buffer.taken or buffer.exhausted or (self._workers is not None and self._workers.holding)
        if buffer.read and not ahead and monotonic() >= self._next_snapshot:
            began = thread_time()
            self._snapshot = self._capture()
            cost = thread_time() - began
            if cost > _COSTLY_SNAPSHOT_SECONDS:
                self._next_snapshot = monotonic() + 20 * cost

    def _go_to(self, skip: int, expected: int | None) -> None:
        assert self._buffer is not None
        snapshot, carried = self._saved.get("snapshot"), self._saved.get("carried")
        if snapshot is not None and snapshot["pass"] != self._index:  # As the first release saved it.
            snapshot, carried = None, snapshot
        untouched = not self._buffer.read
        if self._passes.is_stateful and untouched and self._saved:
            self._carried = carried
            if snapshot is not None and expected is not None and self._load(snapshot, skip, expected):
                self._first, self._snapshot, self._buffer.stop = self._saved["first"], snapshot, self._stop
                self._first_labels = self._saved.get("first_labels", [])
                return
            if carried is not None and not self._open(carried).peek(1):
                self._open()  # That was the empty rest of the pass before.
        elif self._passes.keeps_state_to_itself and untouched and self._saved:
            for _ in range(self._index):
                self._buffer.peek(1)
                self.close()
                self._open()
        self._replay(self._buffer, skip)

    def _load(self, snapshot: Snapshot, skip: int, expected: int) -> bool:
        """Go by the source's own state, and stay there only if the batch that is due comes next."""
        before = self._passes.stream_state()
        buffer = self._open(snapshot)
        while buffer.taken < skip and buffer.take(1):
            pass
        if list(map(digest, buffer.peek(1))) == [expected]:
            self._say(f"resumed at batch {skip:,} through its state_dict")
            return True
        buffer.close()
        self._passes.start_over(before)
        if self._workers is not None:
            self._workers.role = self._role
        self._open()
        return False

    def _replay(self, buffer: Buffer, skip: int) -> None:
        buffer.stop = self._stop
        for first in buffer.peek(1):
            self._first, self._first_labels = digest(first), labels_of(first)
            del first
        if not skip:
            return
        for _ in replay(buffer, skip, REMEDY, self._say, self.context.flags):
            pass
