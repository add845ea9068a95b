"""Which keys each batch of a map-style loader has in one pass."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from xltrain._utils.batches import ARRAYS, copy_of_array
from xltrain.data._buffer import Buffer
from xltrain.data._context import Context
from xltrain.data._loaders import Proxy, index_sampler
from xltrain.data._states import is_torchdatas
from xltrain.data.division._samplers import distributed_sampler, with_seed
from xltrain.data.scope import DataRank, Scope, lazily


def has_default_samplers(loader: DataLoader[Any]) -> bool:
    """Whether the batches are the dataset in order, or one shuffle of it."""
    if type(loader.batch_sampler) is not BatchSampler:
        return False
    sampler = loader.batch_sampler.sampler
    if type(sampler) is RandomSampler:
        return not sampler.replacement and len(sampler) == len(sampler.data_source)
    return type(sampler) is SequentialSampler


def default_order(loader: DataLoader[Any], seed: int) -> Any:
    """All indices of a pass, for the default samplers. Skipping is free."""
    sampler = loader.batch_sampler.sampler  # type: ignore[union-attr]
    if type(sampler) is RandomSampler:
        return torch.randperm(len(sampler), generator=torch.Generator().manual_seed(seed))
    return range(len(sampler))


def has_plain_batches(sampler: Any) -> bool:
    """Whether its batches are known to be another sampler's keys, in runs of one size."""
    return type(sampler) is BatchSampler or (isinstance(sampler, BatchSampler) and is_torchdatas(sampler))


def regrouped(order: Iterable[list[Any]], batches: BatchSampler, first: int, offset: int) -> Iterator[list[Any]]:
    """`order`'s keys in the `batches` from number `first` on, each `offset` samples on."""
    size = batches.batch_size
    keys = itertools.islice(itertools.chain.from_iterable(order), first * size + offset, None)
    while (batch := list(itertools.islice(keys, size))) and (len(batch) == size or not batches.drop_last):
        yield batch


class _First(Proxy):
    """A sampler's first indices."""

    _count = 0

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._wrapped, self._count)

    def __len__(self) -> int:
        return self._count


def unpadded(loader: DataLoader[Any]) -> Any:
    """The loader's index sampler, without the samples that a `DistributedSampler` repeats to even out the ranks."""
    outer, sampler = index_sampler(loader), distributed_sampler(loader)
    if sampler is None or type(sampler).__iter__ is not DistributedSampler.__iter__ or sampler.drop_last:
        return outer
    size, first = len(sampler.dataset), _First(sampler)  # type: ignore[arg-type]
    # Whoever drops short batches wants as many whole ones on every rank.
    even = getattr(outer, "drop_last", False)
    first._count = size // sampler.num_replicas if even else len(range(sampler.rank, size, sampler.num_replicas))
    if outer is sampler:
        return first
    outer = copy.copy(outer)
    outer.sampler = first
    return outer


def sampled(sampler: Any, batched: bool, seed: int, share: DataRank, burst: int) -> Iterator[list[Any]]:
    """Each batch's keys, drawn under generators of the sampler's own. A loader that doesn't batch has one each."""
    sampler = with_seed(sampler, seed)
    if batched and has_plain_batches(sampler) and sampler.drop_last:  # That is left to `regrouped`.
        sampler = BatchSampler(sampler.sampler, sampler.batch_size, drop_last=False)
    batches = map(_own, lazily(lambda: sampler))
    batches = map(list if batched else _alone, batches)
    buffer = Buffer(batches, Context(), Scope(seed, share), burst)
    return itertools.chain.from_iterable(iter(lambda: buffer.take(1), []))


def _own(keys: Any) -> Any:
    """A sampler may refill one list or array, and hand it out again."""
    if isinstance(keys, ARRAYS):
        return copy_of_array(keys)
    return keys.copy() if type(keys) is list else keys


def _alone(key: Any) -> list[Any]:
    return [key]
