"""Which keys each batch of a map-style loader has in one pass."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from xltrain._batches import ARRAYS, copy_of_array
from xltrain.data._buffer import Buffer
from xltrain.data._context import Context
from xltrain.data._loaders import index_sampler
from xltrain.data._scope import Scope, lazily
from xltrain.data._share import Share
from xltrain.data.division._samplers import with_seed


def has_default_samplers(loader: DataLoader[Any]) -> bool:
    """Whether the batches are the dataset in order, or one shuffle of it."""
    if type(loader.batch_sampler) is not BatchSampler:
        return False
    sampler = loader.batch_sampler.sampler
    if type(sampler) is RandomSampler:
        return not sampler.replacement and len(sampler) == len(sampler.data_source)
    return type(sampler) is SequentialSampler


def default_order(loader: DataLoader[Any], seed: int, places: slice) -> Iterable[Any]:
    """The indices of the batches at `places`, for the default samplers. Skipping is free."""
    batches: Any = loader.batch_sampler
    order: Any = range(len(batches.sampler))
    if type(batches.sampler) is RandomSampler:
        order = torch.randperm(len(order), generator=torch.Generator().manual_seed(seed))
    size = batches.batch_size
    return (order[number * size : (number + 1) * size] for number in range(len(batches))[places])


def sampled(loader: DataLoader[Any], seed: int, share: Share, burst: int) -> Iterator[list[Any]]:
    """Each batch's keys, drawn under generators of the sampler's own. A loader that doesn't batch has one each."""
    sampler = with_seed(index_sampler(loader), seed)
    batches = map(_own, lazily(lambda: sampler))
    batches = map(_alone if loader.batch_sampler is None else list, batches)
    buffer = Buffer(batches, Context(), Scope(seed, share), burst)
    return itertools.chain.from_iterable(iter(lambda: buffer.take(1), []))


def _own(keys: Any) -> Any:
    """A sampler may refill one list or array, and hand it out again."""
    if isinstance(keys, ARRAYS):
        return copy_of_array(keys)
    return keys.copy() if type(keys) is list else keys


def _alone(key: Any) -> list[Any]:
    return [key]
