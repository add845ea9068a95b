"""Reads map-style data, by dividing and skipping indices rather than batches."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler

from xltrain._utils import random_state
from xltrain._utils.digests import digest, sample_digests
from xltrain.data._buffer import Buffer
from xltrain.data._context import Context
from xltrain.data._loaders import LoaderCopy, has_own_iteration, index_sampler
from xltrain.data._makeup import Makeup, fingerprint, length_of
from xltrain.data._states import is_torchdatas
from xltrain.data.division._datasets import size_of_dataset
from xltrain.data.division._loaded import LOADED_SAMPLES, is_noisy
from xltrain.data.division._map_style import MapStyleDivision
from xltrain.data.division._overlap import RankOverlap
from xltrain.data.division._rank_seeds import RankHistory
from xltrain.data.division._samplers import DEALT_FROM_RANK_0, SAMPLER_DIVIDES, Draws, RunningCheck, are_plain, keys_of
from xltrain.data.division._verdict import Verdict
from xltrain.data.fork import run_in_fork
from xltrain.data.readers import _order
from xltrain.data.readers._buffered import BufferedReader
from xltrain.data.readers._fetching import BatchSupply, SeededBatch, SeededDataset, whole_batches
from xltrain.data.scope import Scope
from xltrain.data.spec import Data

_NOTED_KEYS = 64


class IndexedReader(BufferedReader):
    """A DataLoader over a map-style dataset."""

    map_style = True

    def __init__(self, source: Any, name: str, data: Data, context: Context, history: RankHistory) -> None:
        super().__init__(source, name, data, context, history)
        self._division = MapStyleDivision(source, self.shard, context.comm)
        self._begun_order: Iterator[list[Any]] | None = None
        """The pass's keys, if comparing the processes has drawn some of them."""
        self._running_check: RunningCheck | None = None
        self._watches_samples = False
        self._order_seed = 0
        self._offset = 0
        """By how many samples this pass's batches are moved on, since it was resumed with another batch size."""
        self._first_keys: list[Any] = []
        """Those that the pass began with."""
        self._saved_keys = 0
        """How many of them a resumed pass must draw at once, to compare them."""
        self._listing = _listing(source.dataset) if name == "train" else 0

    def length(self) -> int | None:
        length = super().length()
        if length is None or self._sampler() is index_sampler(self.source):
            return length
        return length - len(index_sampler(self.source)) + len(self._sampler())

    def layout(self) -> dict[str, Any]:
        batches = self._plain_batches(index_sampler(self.source))
        return {
            "batch_size": self.source.batch_size if batches is None else batches.batch_size,
            "its length in batches": super().length(),
            "its length in samples": size_of_dataset(self.source.dataset if batches is None else batches.sampler),
        }

    def mark(self) -> dict[str, Any]:
        order = [len(self._first_keys), fingerprint(keys_of(self._first_keys))]
        return {**super().mark(), "offset": self._offset, "order": order, "listing": self._listing}

    def rebatched(self, saved: dict[str, Any]) -> dict[str, Any]:
        mark, before, now = saved["reader"], saved["layout"], self.layout()
        batches, old_size = self._plain_batches(self._sampler()), before["batch_size"]
        count = None if batches is None else size_of_dataset(batches.sampler)
        if old_size is None and now["batch_size"] is not None and "its length in samples" not in before:
            # Earlier releases kept no size for a BatchSampler that was passed as such.
            return {**saved, "layout": {**before, "batch_size": now["batch_size"]}}
        heeds_sampler = not has_own_iteration(self.source) or is_torchdatas(self.source)
        usable = bool(heeds_sampler and batches is not None and old_size and old_size != batches.batch_size)
        if usable and batches is not None and count is not None:
            samples = now["its length in samples"]
            usable = before["its length in batches"] in (samples // old_size, -(-samples // old_size))
        if not all(self.context.comm.all_gather(usable)) or batches is None:
            return saved
        used = saved["batches" if mark["by_engine"] else "own_batches"] * old_size + mark.get("offset", 0)
        first = used // batches.batch_size
        if count is not None:  # The pass is to end at its stated length.
            used = min(used, count)
            first = len(batches) - len(BatchSampler(range(count - used), batches.batch_size, batches.drop_last))
        total = first if mark["by_engine"] else sum(self.context.comm.all_gather(first))
        layout = {**before, **{key: now[key] for key in ("batch_size", "its length in batches")}}
        mark = {**mark, "offset": used - first * batches.batch_size}
        return {**saved, "batches": total, "own_batches": first, "next": None, "layout": layout, "reader": mark}

    def has_changed(self, saved: dict[str, Any], expected: int | None) -> bool:
        mark = saved["reader"]
        if "order" in mark:
            count, order = mark["order"]
            if order != fingerprint(keys_of(self._first_keys[:count])):
                return True
        if expected is not None and not super().has_changed(saved, expected):
            return False
        if mark.get("listing", self._listing) != self._listing:
            return True
        if expected is None:
            return False
        # The same indices of the same items differ harmlessly under an unseeded augmentation.
        keys = self._first_keys[:LOADED_SAMPLES]
        return not run_in_fork(lambda: is_noisy(self.source, keys, lambda: Scope(self._seed("look"), self._share())))

    def start_over(self) -> None:
        self._offset = 0

    def end(self) -> None:
        self._offset, self._first_keys = 0, []
        super().end()

    def foresee_division(self, mark: dict[str, Any] | None) -> bool:
        draws = None
        if self.shard != "self" and not _order.has_default_samplers(self.source):
            self._order_seed = self._seed("order")
            draws = run_in_fork(lambda: Draws.of(self._sampled(), self.length()))
            if any(self.context.comm.all_gather(draws is None)):
                return False
        self.by_engine = self._judge(draws).by_engine
        return True

    def begin(self, index: int, mark: dict[str, Any] | None) -> None:
        super().begin(index, mark)
        self._order_seed, self._begun_order, self._running_check = self._seed("order"), None, None
        self._watches_samples, self._offset = False, (mark or {}).get("offset", 0)
        self._saved_keys = (mark or {}).get("order", [0])[0]
        if self.context.comm.world_size > 1:
            self._divide()

    def start(self, skip: int, stop: int | None, expected: int | None) -> None:
        first, stride = self._place_in_turns(skip)
        fetch = whole_batches(self.source)
        if fetch is not None:
            self._buffer = Buffer(map(fetch, self._keys(first, stop, stride)), self.context)
            return
        self._buffer = self._open(first, stop, stride)
        if expected is None or not has_own_iteration(self.source):
            return
        if list(map(digest, self._buffer.peek(1))) != [expected]:
            # The subclass drops, regroups or changes batches, so only a replay finds the place.
            super().end()
            self._buffer = self._open(first % stride, stop, stride)
            for _ in range(first // stride):
                self._buffer.take(1)

    def take(self, count: int) -> list[Any]:
        assert self._buffer is not None
        self.upcoming = []
        self.upcoming = self._buffer.take(count)
        if self._watches_samples and self._overlap is not None:
            self._overlap.note(self.upcoming)
        return self.upcoming

    def audit(self) -> str:
        if self._running_check is not None and self._running_check.shows_difference():
            return (
                f"The {self.name} loader's sampler began alike on all processes, so each kept its turn of the batches, "
                'but later it differs between them, and samples are missed. Set shard="self" if it divides itself '
                "among the processes, and seed it alike on all if not."
            )
        return super().audit()

    def _sampler(self) -> Any:
        return _order.unpadded(self.source) if self.context.comm.world_size > 1 else index_sampler(self.source)

    def _plain_batches(self, sampler: Any) -> Any:
        """`sampler` if it is a plain `BatchSampler`, and else None."""
        return sampler if self.source.batch_sampler is not None and _order.has_plain_batches(sampler) else None

    def _open(self, first: int, stop: int | None, stride: int) -> Buffer:
        workers = self.source.num_workers
        runs_here = has_own_iteration(self.source) or not workers
        scope = Scope(self._seed("loader"), self._share()) if runs_here else None
        burst = 1 if workers else self._read_ahead
        return Buffer(self._load(first, stop, stride), self.context, scope, burst, self._refills(), first // stride)

    def _load(self, first: int, stop: int | None, stride: int) -> Iterator[Any]:
        loader = self.source
        if self._copy is None or self._copy.is_stale():
            if self._copy is not None:
                self._copy.close()
            self._supply = BatchSupply(index_sampler(loader))
            role = "sampler" if loader.batch_sampler is None else "batch_sampler"
            self._copy = LoaderCopy(
                loader, self._share(), dataset=SeededDataset(loader.dataset), **{role: self._supply}
            )
        seed = self._seed("samples") + (0 if self.by_engine else self.context.comm.rank << 32)

        def seeded(number: int, keys: Any) -> SeededBatch:
            batch = SeededBatch(keys.tolist() if isinstance(keys, torch.Tensor) else keys)
            batch.pass_index, batch.seed = self._index, random_state.derive(seed, number)
            return batch

        self._supply._coming = map(seeded, itertools.count(first, stride), self._keys(first, stop, stride))
        self._supply._was_read = False
        batches = self._copy.iterate(self._seed("workers"))
        batches = itertools.chain(_handed_over(list(itertools.islice(batches, 1))), batches)
        # A subclass that pays no heed to its sampler gives all of the batches to every process.
        yield from batches if self._supply._was_read else itertools.islice(batches, first, stop, stride)

    def _keys(self, first: int, stop: int | None, stride: int) -> Iterable[Any]:
        """The keys of every `stride`-th batch from `first`."""
        if _order.has_default_samplers(self.source):
            order = _order.default_order(self.source, self._order_seed)
            self._first_keys = torch.as_tensor(order[:_NOTED_KEYS]).tolist()
            size, count = self.source.batch_sampler.batch_size, len(self.source.batch_sampler)
            starts = range(self._offset, self._offset + count * size, size)[first:stop:stride]
            return (order[start : start + size] for start in starts)
        order, self._begun_order = self._begun_order or self._sampled(), None
        order, batches = self._noting_first(order), self._plain_batches(self._sampler())
        if batches is None or not (batches.drop_last or self._offset):
            return itertools.islice(order, first, stop, stride)
        rest = _order.regrouped(order, batches, first, self._offset)
        return itertools.islice(rest, 0, None if stop is None else max(stop - first, 0), stride)

    def _noting_first(self, order: Iterator[list[Any]]) -> Iterator[list[Any]]:
        noted: list[Any] = []
        held: list[list[Any]] = []
        self._first_keys = noted
        for batch in order:
            noted += batch[: _NOTED_KEYS - len(noted)]
            held.append(batch)
            if len(noted) >= self._saved_keys:
                yield from _handed_over(held)
                if len(noted) == _NOTED_KEYS or not are_plain(batch):  # Keys that are objects may be large.
                    break
        yield from held
        yield from order

    def _sampled(self) -> Iterator[list[Any]]:
        batched = self.source.batch_sampler is not None
        return _order.sampled(self._sampler(), batched, self._order_seed, self._share(), self._read_ahead)

    def _divide(self) -> None:
        """Settle who divides the pass, and go on from the keys that were drawn to find that out."""
        if _order.has_default_samplers(self.source):
            self._settle(self._judge(None))
            return
        rest = self._sampled()
        draws = None if self.shard == "self" else Draws.of(rest, self.length())
        verdict = self._judge(draws)
        self._settle(verdict)
        if self._division.seeded_by_rank and self.shard == "self":
            # The sampler is to draw differently on each process, as it would under the user's own generator.
            self._order_seed = random_state.derive(self._order_seed, self.context.comm.rank)
        elif draws is not None:
            self._begun_order = self._followed(itertools.chain(draws.batches, rest), verdict, draws.complete)

    def _judge(self, draws: Draws | None) -> Verdict:
        return self._division.judge(draws, lambda: Scope(self._seed("look"), self._share()))

    def _settle(self, verdict: Verdict) -> None:
        self._adopt(verdict)
        if verdict.watch and verdict.finding == SAMPLER_DIVIDES:
            self._watch(keys_of)
        elif verdict.watch:
            self._watches_samples = True
            self._watch(sample_digests)

    def _followed(self, order: Iterator[list[Any]], verdict: Verdict, compared_in_full: bool) -> Iterator[list[Any]]:
        """The keys that this process goes by, under whatever watch the verdict still needs."""
        comm = self.context.comm
        if verdict is DEALT_FROM_RANK_0:
            return iter(comm.broadcast([] if comm.rank else list(order)))
        if verdict.by_engine and not compared_in_full:
            self._running_check = RunningCheck(comm)
            return self._running_check.noting(order)
        if self._overlap is not None and not self._watches_samples:
            return _noting(order, self._overlap)
        return order


def _listing(dataset: Any) -> int:
    """A fingerprint of the lists and arrays that say which samples a dataset has, such as its files or indices."""
    makeup = Makeup(dataset, code=False)
    sizes = {size_of_dataset(each) for each in (dataset, *makeup.datasets.values())} - {None, 0}
    return fingerprint([fingerprint(part) for part in makeup.parts.values() if length_of(part) in sizes])


def _handed_over(items: list[Any]) -> Iterator[Any]:
    """The items, of which the list keeps none alive."""
    while items:
        yield items.pop(0)


def _noting(order: Iterator[list[Any]], overlap: RankOverlap) -> Iterator[list[Any]]:
    for batch in order:
        overlap.note([batch])
        yield batch
