"""Reads chains of xltrain's own stages, and follows each reader's position so that a resume can go straight there."""

from __future__ import annotations

import copy
import ctypes
import functools
import sys
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from multiprocessing.sharedctypes import RawValue
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert, get_worker_info

from xltrain._utils import random_state
from xltrain._utils.console import counted
from xltrain._utils.digests import hashed
from xltrain.data._buffer import Buffer
from xltrain.data._context import Context
from xltrain.data._epochs import set_epoch
from xltrain.data._loaders import LoaderCopy, StandIn, collate
from xltrain.data._refills import BatchCopier
from xltrain.data.division._rank_seeds import RankHistory
from xltrain.data.readers._base import FOLLOWED, STAGES
from xltrain.data.readers._buffered import BufferedReader
from xltrain.data.readers._replay import REMEDY, replay
from xltrain.data.scope import DataRank, Scope, ShareScope
from xltrain.data.spec import Data
from xltrain.data.stages.buffers import Batch, Sort
from xltrain.data.stages.functions import Filter, FlatMap, is_stateful
from xltrain.data.stages.manifest import NO_MANIFEST, MigrationError, encoded_manifest
from xltrain.data.stages.migration import Migration
from xltrain.data.stages.mixing import Mix
from xltrain.data.stages.packing import Pack
from xltrain.data.stages.position import Cursor, Position, PositionDelta, reshard, signature
from xltrain.data.stages.purity import find_hidden_state
from xltrain.data.stages.replayed import Replayed
from xltrain.data.stages.stage import Stage, copy_state
from xltrain.data.stages.stream import Stream, last_stage
from xltrain.errors import DataError

_TORCHS_COLLATING = (default_collate, default_convert)
_AS_TEXT = 'If its files are CSV, TSV or others that were read as lines, records(format="text") still reads them so'


def suits(source: Any, data: Data) -> bool:
    """Whether `source` is a chain with keys that divides itself, or a plain DataLoader over one."""
    last = last_stage(source)
    if last is None or isinstance(last, Replayed) or data.shard == "split":
        return False
    return last.divides_itself and (type(source) is DataLoader or isinstance(source, Stream))


@dataclass(slots=True)
class _Progress:
    """What travels with each batch. It is no tuple, which a DataLoader's `pin_memory` would take apart."""

    worker: int
    move: PositionDelta
    corpora: dict[str, int] | None
    keys: list[Any]


class _Batches(StandIn, IterableDataset[Any]):
    """The chain as each worker runs it. It does the loader's batching too, to know the position after each batch."""

    _loader: Any = None
    _share = DataRank()
    _starts: Any = None
    _resumed: Any = None
    _first_worker = 0
    _pass_index: Any = None
    _name = ""

    def __init__(self, chain: Stream, loader: DataLoader[Any] | None, share: DataRank, name: str) -> None:
        super().__init__(chain)
        if loader is not None:
            self._loader = loader.batch_size, loader.drop_last, loader.collate_fn
        self._share = share
        self._name = name
        self._pass_index = RawValue(ctypes.c_int64)

    def prepare(self, pass_index: int, starts: list[Position] | None, first_worker: int, last: Stage) -> None:
        """Workers that are running already learn only the pass, and begin at its start."""
        self._pass_index.value, self._starts, self._first_worker = pass_index, starts, first_worker
        self._resumed = last

    def __iter__(self) -> Iterator[tuple[Any, _Progress]]:
        info, pass_index = get_worker_info(), self._pass_index.value
        last = self._resumed if self._starts else self._wrapped._last
        number, workers = (0, 1) if info is None else (info.id, info.num_workers)
        # A DataLoader always asks its worker 0 first, so that one takes the place of whichever was due.
        worker = (number + self._first_worker) % workers
        start = (self._starts or _beginnings(last, self._share, pass_index, workers))[worker]
        self._starts, self._first_worker = None, 0
        if info is not None:
            if self._wrapped._pass_index != pass_index:
                set_epoch(self._wrapped, pass_index)
            random_state.seed(random_state.derive(self._share.seed, self._name, pass_index, start.reader))
        cursor = Cursor(last, start, self._share, restore_rng=False)
        is_mixed = _is_mixed(last)
        for keys, batch in self._collated(last, cursor):
            corpora = _corpora_of(last, keys) if is_mixed else None
            yield batch, _Progress(worker, cursor.take_delta(), corpora, keys)

    def _collated(self, last: Stage, cursor: Cursor) -> Iterator[tuple[list[Any], Any]]:
        entries = cursor.entries()
        if self._loader is None:
            yield from (([key], item) for key, item in entries)
            return
        size, drop_last, collate_fn = self._loader
        may_draw = last.seekable and collate_fn not in _TORCHS_COLLATING
        seed = random_state.derive(cursor.context.shared_seed(last), "collate_fn")
        while group := list(islice(entries, size or 1)):
            if drop_last and len(group) < size:
                return
            keys, samples = [key for key, _ in group], [sample for _, sample in group]
            if may_draw:
                cursor.context.seeder.seed(seed, last.seed_key(keys[0]))
            yield keys, collate(collate_fn, samples if size else samples[0], counts=bool(size))


class SeekingReader(BufferedReader):
    """Each worker of each process is a reader with a position. A chain that can't seek is replayed instead."""

    def __init__(self, source: Any, name: str, data: Data, context: Context, history: RankHistory) -> None:
        super().__init__(source, name, data, context, history)
        self.by_engine = False
        self._loader = source if isinstance(source, DataLoader) else None
        self._chain: Stream = source if self._loader is None else source.dataset
        self._last: Stage = self._chain._last
        self.seeks = self._last.seekable and not is_stateful(self._last)
        self._hidden_state = functools.cache(functools.partial(find_hidden_state, self._last))
        self.is_mixed = _is_mixed(self._last)
        self._reading = self._last
        """The chain of this pass, which after a resume may have the seeds of the chain that began it."""
        self._manifest = functools.cache(encoded_manifest)
        self._migration = functools.cache(functools.partial(Migration, last=self._last))
        self._positions: list[Position] = []
        """Each worker's, at the start of the latest `take`."""
        self._next_worker = 0
        self._progress: deque[_Progress] = deque()
        """Of the batches that have been read since."""
        self._taken = 0

    def layout(self) -> dict[str, Any]:
        return {STAGES: signature(self._last)}

    def changes_since(self, mark: dict[str, Any] | None, changes: dict[str, str]) -> dict[str, str]:
        try:
            migration = self._migration_from(mark or {})
        except MigrationError as error:
            return {**changes, STAGES: f"{STAGES} have changed: {error}"}
        if migration is None:
            if STAGES in changes and self.seeks and "manifest" not in (mark or {}):
                return {**changes, STAGES: f"{changes[STAGES]}. {NO_MANIFEST}. {_AS_TEXT}"}
            return changes
        others = {key: text for key, text in changes.items() if key != STAGES}
        return {**others, FOLLOWED: migration.changes} if migration.changes else others

    def foresee_division(self, mark: dict[str, Any] | None) -> bool:
        return True

    def begin(self, index: int, mark: dict[str, Any] | None) -> None:
        super().begin(index, mark)
        self._saved = mark or {}
        if self.context.comm.world_size > 1:
            self._compare_ranks()
            self._say("divides itself among the processes")

    def start(self, skip: int, stop: int | None, expected: int | None) -> None:
        self._positions, self._next_worker = _beginnings(self._last, self._share(), self._index, self._workers), 0
        self._reading, resumes = self._last, self.seeks and "positions" in self._saved
        if resumes:
            self._restore()
        self._progress.clear()
        self._taken, self._to_replay = 0, 0 if resumes else skip
        batches = self._noting(self._open(resumes))
        first = skip - self._to_replay
        if self._loader is not None and self._loader.num_workers:
            self._buffer = Buffer(batches, self.context, first=first)
        elif self._draws_nothing():
            # With no generators to swap, a burst would gain nothing, and push its batches out of the processor's cache.
            self._buffer = Buffer(batches, self.context, ShareScope(self._share()), 1, self._refills(), first)
        else:
            scope = Scope(random_state.derive(self._seed("stream"), self.context.comm.rank), self._share())
            self._buffer = Buffer(batches, self.context, scope, self._read_ahead, self._refills(), first)
        self._buffer.stop = sys.maxsize if stop is None else max(stop, first)

    def take(self, count: int) -> list[Any]:
        assert self._buffer is not None
        self.upcoming = []
        if self._to_replay:
            skip, self._to_replay = self._to_replay, 0
            for _ in replay(self._buffer, skip, self._replay_remedy(), self._say, self.context.flags):
                self._advance(self._progress.popleft())
        for _ in range(self._taken):
            progress = self._progress.popleft()
            self._advance(progress)
            if progress.corpora:
                self.corpora.update(progress.corpora)
        self._taken = 0
        self.upcoming = self._buffer.take(count)
        self._taken = len(self.upcoming)
        return self.upcoming

    def mark(self) -> dict[str, Any]:
        mark = super().mark()
        if self._last.seekable and self._positions:
            mark.update(positions=[position.to_dict() for position in self._positions], next_worker=self._next_worker)
            if self.seeks:
                mark.update(manifest=self._manifest(self._reading), order=self._order(), due_keys=self._due_keys())
        return mark

    def hidden_state(self) -> str | None:
        return self._hidden_state()

    def way_to_resume(self) -> str:
        if self.seeks:
            return "by position, also on other workers and processes"
        return f"by a replay of the pass so far; {self._replay_remedy()}"

    def has_changed(self, saved: dict[str, Any], expected: int | None) -> bool:
        changed = super().has_changed(saved, expected)
        if not changed or not self.seeks:
            return changed
        if "order" not in self._saved:
            cause = (
                "After a change of weights, buffers or batch sizes that is normal. Otherwise a file or a function has "
                "changed, or a function keeps state (give it stateful=True): records may repeat or be lost."
            )
        elif self._saved["order"] != self._order() or not self.upcoming:
            cause = "Its weights, buffers, batch sizes, filters or limit have changed; each record still comes once."
        elif self._saved["due_keys"] == self._due_keys():
            cause = (
                "The same records have other values, as after an edit of a function, or if it has its own generator."
            )
        elif _only_regroups(self._last):
            cause = "Its samples have other lengths, as if a function has its own generator; each still comes once."
        else:
            return True
        text = f"The {self.name} data resumed by position, but not with the batch that was due. {cause}"
        self.context.console.warn(f"{self.name} differs", text)
        return False

    def start_over(self) -> None:
        self._saved = {}
        self.close()

    def end(self) -> None:
        self._positions = []
        super().end()

    @property
    def _workers(self) -> int:
        return max(getattr(self._loader, "num_workers", 0), 1)

    def _order(self) -> int:
        """A fingerprint of the settings that decide which records come next."""
        settings = [stage.label if isinstance(stage, Filter) else stage.order_settings() for stage in self._last.walk()]
        return hashed(repr((settings, getattr(self._loader, "drop_last", False))).encode())

    def _due_keys(self) -> int | None:
        """A fingerprint of which records the latest `take` began with, whatever was made of them."""
        return hashed(repr(self._progress[0].keys).encode()) if self._taken else None

    def _compare_ranks(self) -> None:
        views = self.context.comm.all_gather((signature(self._last), self._workers))
        for rank, (chain, workers) in enumerate(views):
            if (chain, workers) != views[0]:
                raise DataError(
                    f"The {self.name} data divides itself among the processes, so all must have the same files, stages "
                    f"and num_workers. Rank 0 has {views[0][0]} with {views[0][1]} readers, but rank {rank} has "
                    f"{chain} with {workers}. Give every process all of the files."
                )

    def _migration_from(self, mark: dict[str, Any]) -> Migration | None:
        """None if the chain is the very one that was saved, or if nothing tells what that was."""
        if not self.seeks or "manifest" not in mark or mark["manifest"] == self._manifest(self._last):
            return None
        return self._migration(mark["manifest"])

    def _restore(self) -> None:
        """Take this process's readers from the saved ones or, after a change, deal what they had left."""
        comm, saved = self.context.comm, self._saved["positions"]
        readers = self._workers * comm.world_size
        by_reader = {position["reader"]: position for position in saved}
        own = range(comm.rank, readers, comm.world_size)
        before, migration = saved[0]["readers"], self._migration_from(self._saved)
        if migration is not None:
            self._reading = migration.last
        if migration is not None and migration.changes:
            everyone = [Position.from_dict(by_reader[reader]) for reader in range(before)]
            self._positions = migration.positions(everyone, readers, own, self._share())
            self._say(f"resumed by position; {migration.changes}")
        elif before == readers:
            self._positions = [Position.from_dict(by_reader[reader]) for reader in own]
            self._next_worker = self._saved["next_worker"] % self._workers
            self._say("resumed by position")
        else:
            dealt = reshard(self._reading, [Position.from_dict(by_reader[reader]) for reader in range(before)], readers)
            self._positions = [dealt[reader] for reader in own]
            self._say(f"resumed by position; what {counted(before, 'reader')} had left is dealt to {readers}")

    def _open(self, resumes: bool) -> Iterator[tuple[Any, _Progress]]:
        # Workers that live on can be told the pass, but not a position.
        if resumes or self._copy is None or not self._copy.loader.persistent_workers:
            self.close()
            self._batches = _Batches(self._chain, self._loader, self._share(), self.name)
            if self._loader is not None:
                self._copy = LoaderCopy(_unbatched(self._loader), self._share(), dataset=self._batches)
        starts = [replace(each, stages=copy_state(each.stages)) for each in self._positions] if resumes else None
        self._batches.prepare(self._index, starts, self._next_worker, self._reading)
        if self._copy is None:
            return iter(self._batches)
        return self._copy.iterate(self._seed("workers"))

    def _noting(self, pairs: Iterator[tuple[Any, _Progress]]) -> Iterator[Any]:
        for batch, progress in pairs:
            self._progress.append(progress)
            yield batch

    def _advance(self, progress: _Progress) -> None:
        self._positions[progress.worker].advance(progress.move)
        self._next_worker = (progress.worker + 1) % len(self._positions)

    def _draws_nothing(self) -> bool:
        collates = getattr(self._loader, "collate_fn", default_convert) not in _TORCHS_COLLATING
        return self.seeks and not collates and not any(stage.random for stage in self._last.walk())

    def _refills(self) -> BatchCopier | None:
        if isinstance(self._last, Pack) and getattr(self._loader, "collate_fn", default_convert) is default_convert:
            return None
        return super()._refills()

    def _replay_remedy(self) -> str:
        if self._last.seekable:
            return "one of its stages has stateful=True, without which it would resume at once"
        return REMEDY


def _beginnings(last: Stage, share: DataRank, pass_index: int, workers: int) -> list[Position]:
    """Where each of this process's workers begins a pass."""
    readers, chain = workers * share.world_size, signature(last)
    own = range(share.rank, readers, share.world_size)
    return [Position(chain, reader, readers, share.seed, pass_index) for reader in own]


def _is_mixed(last: Stage) -> bool:
    return any(isinstance(stage, Mix) and len(stage.inputs) > 1 for stage in last.walk())


def _only_regroups(last: Stage) -> bool:
    """Whether its functions may decide which samples share a batch, but can't drop or cut any."""
    stages = list(last.walk())
    measures = any(isinstance(stage, Sort) or (isinstance(stage, Batch) and stage.uses_lengths) for stage in stages)
    return measures and not any(isinstance(stage, (Filter, FlatMap, Pack)) for stage in stages)


def _corpora_of(last: Stage, keys: list[Any]) -> dict[str, int]:
    corpora: Counter[str] = Counter()
    for key in keys:
        last.count_corpora(key, "", 1, corpora)
    return dict(corpora)


def _unbatched(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A copy that passes items on as they are. A DataLoader refuses to have these attributes set."""
    unbatched = copy.copy(loader)
    vars(unbatched).update(batch_size=None, batch_sampler=None, drop_last=False, collate_fn=_as_it_is)
    return unbatched


def _as_it_is(item: Any) -> Any:
    return item
