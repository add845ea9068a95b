"""Reads map-style data, by dividing and skipping indices rather than batches."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from xltrain import _randomness
from xltrain._digests import digest, sample_digests
from xltrain.data._buffer import Buffer
from xltrain.data._context import Context
from xltrain.data._loaders import LoaderCopy, has_own_iteration, index_sampler
from xltrain.data._scope import Scope
from xltrain.data._source import Data
from xltrain.data.division._aside import aside
from xltrain.data.division._map_style import MapStyleDivision
from xltrain.data.division._overlap import RankOverlap
from xltrain.data.division._samplers import DEALT_FROM_RANK_0, SAMPLER_DIVIDES, Draws, RunningCheck, keys_of
from xltrain.data.division._verdict import Verdict
from xltrain.data.readers import _order
from xltrain.data.readers._buffered import BufferedReader
from xltrain.data.readers._fetching import BatchSupply, SeededBatch, SeededDataset, whole_batches


class IndexedReader(BufferedReader):
    """A DataLoader over a map-style dataset."""

    map_style = True

    def __init__(self, source: Any, name: str, data: Data, context: Context) -> None:
        super().__init__(source, name, data, context)
        self._division = MapStyleDivision(source, self.shard, context.peers)
        self._begun_order: Iterator[list[Any]] | None = None
        """The pass's keys, if comparing the processes has drawn some of them."""
        self._running_check: RunningCheck | None = None
        self._watches_samples = False
        self._order_seed = 0

    def foresee_division(self, mark: dict[str, Any] | None) -> bool:
        draws = None
        if self.shard != "self" and not _order.has_default_samplers(self.source):
            self._order_seed = self._seed("order")
            draws = aside(lambda: Draws.of(self._sampled(), self.length()))
            if any(self.context.peers.gather(draws is None)):
                return False
        self.by_engine = self._judge(draws).by_engine
        return True

    def begin(self, index: int, mark: dict[str, Any] | None) -> None:
        super().begin(index, mark)
        self._order_seed, self._begun_order, self._running_check = self._seed("order"), None, None
        self._watches_samples = False
        if self.context.peers.world_size > 1:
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
            self.end()
            self._buffer = self._open(first % stride, stop, stride)
            for _ in range(first // stride):
                self._buffer.take(1)

    def take(self, count: int) -> list[Any]:
        assert self._buffer is not None
        self.upcoming = []
        self.upcoming = self._buffer.take(count, kept=True)
        if self._watches_samples and self._overlap is not None:
            self._overlap.note(self.upcoming)
        return self.upcoming

    def audit(self) -> None:
        super().audit()
        if self._running_check is not None and self._running_check.shows_difference():
            self._running_check = None
            self._warn(
                "ranks",
                f"The {self.name} loader's sampler began alike on all processes, so each kept its turn of the batches, "
                'but later it differs between them, and samples are missed. Set shard="self" if it divides itself '
                "among the processes, and seed it alike on all if not.",
            )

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
        seed = self._seed("samples") + (0 if self.by_engine else self.context.peers.rank << 32)

        def seeded(number: int, keys: Any) -> SeededBatch:
            batch = SeededBatch(keys.tolist() if isinstance(keys, torch.Tensor) else keys)
            batch.pass_index, batch.seed = self._index, _randomness.derive(seed, number)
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
            return _order.default_order(self.source, self._order_seed, slice(first, stop, stride))
        order, self._begun_order = self._begun_order or self._sampled(), None
        return itertools.islice(order, first, stop, stride)

    def _sampled(self) -> Iterator[list[Any]]:
        return _order.sampled(self.source, self._order_seed, self._share(), self._read_ahead)

    def _divide(self) -> None:
        """Settle who divides the pass, and go on from the keys that were drawn to find that out."""
        if _order.has_default_samplers(self.source):
            self._settle(self._judge(None))
            return
        rest = self._sampled()
        draws = None if self.shard == "self" else Draws.of(rest, self.length())
        verdict = self._judge(draws)
        self._settle(verdict)
        if self._division.seeded_by_rank and (verdict.doubt or self.shard == "self"):
            # The sampler is to draw differently on each process, as it would under the user's own generator.
            self._order_seed = _randomness.derive(self._order_seed, self.context.peers.rank)
        elif draws is not None:
            self._begun_order = self._followed(itertools.chain(draws.batches, rest), verdict, draws.complete)

    def _judge(self, draws: Draws | None) -> Verdict:
        return self._division.judge(draws, lambda: Scope(self._seed("look"), self._share()))

    def _settle(self, verdict: Verdict) -> None:
        padding = self._division.padding()
        if padding:
            self._warn(
                "padding",
                f"The {self.name} loader's DistributedSampler repeats {padding} of the samples to even out the "
                'processes. Leave the sampler out, and the engine divides the data without repeats (shard="auto").',
            )
        self._adopt(verdict)
        if verdict.watch and verdict.finding == SAMPLER_DIVIDES:
            self._watch(keys_of)
        elif verdict.watch:
            self._watches_samples = True
            self._watch(sample_digests)

    def _followed(self, order: Iterator[list[Any]], verdict: Verdict, compared_in_full: bool) -> Iterator[list[Any]]:
        """The keys that this process goes by, under whatever watch the verdict still needs."""
        peers = self.context.peers
        if verdict is DEALT_FROM_RANK_0:
            return iter(peers.broadcast([] if peers.rank else list(order)))
        if verdict.by_engine and not compared_in_full:
            self._running_check = RunningCheck(peers)
            return self._running_check.noting(order)
        if self._overlap is not None and not self._watches_samples:
            return _noting(order, self._overlap)
        return order


def _handed_over(items: list[Any]) -> Iterator[Any]:
    """The items, of which the list keeps none alive."""
    while items:
        yield items.pop(0)


def _noting(order: Iterator[list[Any]], overlap: RankOverlap) -> Iterator[list[Any]]:
    for batch in order:
        overlap.note([batch])
        yield batch
