"""Who divides a map-style loader among the processes, from what its sampler and its dataset show."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from xltrain.data._loaders import index_sampler
from xltrain.data.division import _samplers
from xltrain.data.division._datasets import DatasetComparison, size_of_dataset
from xltrain.data.division._loaded import LOADED_SAMPLES
from xltrain.data.division._samplers import DEALT_FROM_RANK_0, SAMPLER_DIVIDES, Draws
from xltrain.data.division._verdict import DEALT, Verdict, doubtful
from xltrain.data.scope import Scope
from xltrain.distributed.comm import Communicator

_ONCE = 'Divide only one of them, or set shard="self" if this is meant.'


class MapStyleDivision:
    """All processes must call `judge` together."""

    def __init__(self, loader: DataLoader[Any], shard: str, comm: Communicator) -> None:
        self.seeded_by_rank = False
        """Whether the sampler has a generator that differs between the processes, as of the latest `judge`."""
        self._loader = loader
        self._shard = shard
        self._comm = comm
        self._datasets = DatasetComparison(loader, comm)

    def judge(self, draws: Draws | None, scope: Callable[[], Scope]) -> Verdict:
        """Compare the samplers, unless they are the defaults and so have no `draws`; and then the datasets.

        `scope` gives the generators under which samples are loaded for that.
        """
        self.seeded_by_rank = _samplers.is_seeded_by_rank(index_sampler(self._loader), self._comm)
        if self._shard == "self":
            return Verdict(by_engine=False)
        size = size_of_dataset(self._loader.dataset)
        order = DEALT
        if draws is not None:
            split = self._shard == "split" and _samplers.distributed_sampler(self._loader) is None
            order = _samplers.judge(draws, self._comm, size, split, self.seeded_by_rank)
        if self._shard == "split":
            return _combined(order, self._datasets.judge_lists())
        if draws is None or all(self._comm.all_gather(size is not None and draws.are_positions)):
            return _combined(order, self._datasets.judge(None, scope))
        if not order.by_engine:
            return order  # Without common keys, there are no samples to compare.
        keys = draws.keys[:LOADED_SAMPLES]
        if order is DEALT_FROM_RANK_0:
            keys = self._comm.broadcast(keys)
        return _combined(order, self._datasets.judge(keys, scope))


def _combined(order: Verdict, dataset: Verdict) -> Verdict:
    """The verdict on a loader, from those on its sampler and its dataset."""
    if dataset.by_engine:
        return order
    if order.finding == SAMPLER_DIVIDES and not dataset.doubt:
        return doubtful("both its sampler and its dataset differ between them, so it may be divided twice", _ONCE)
    return dataset
