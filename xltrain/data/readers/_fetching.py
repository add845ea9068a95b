"""Loads a map-style batch from its indices: under a seed of its own, or with one gather a tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import (
    DataLoader,
    Subset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

from xltrain._utils import random_state
from xltrain.data._epochs import set_epoch
from xltrain.data._loaders import Proxy, StandIn, Uncounted, stray_stop


class SeededBatch(list[Any]):
    """The indices of one batch, with its pass and the seed that its samples are loaded under."""

    pass_index: int
    seed: int


class SeededDataset(StandIn):
    """Makes a batch's random transforms depend on its place in the pass, not on who loads it."""

    _pass_in_worker: int | None = None

    def _load(self, indices: Any) -> Any:
        dataset = self._wrapped
        if isinstance(indices, SeededBatch):
            if indices.pass_index != self._pass_in_worker and get_worker_info() is not None:
                if self._pass_in_worker is not None:
                    set_epoch(dataset, indices.pass_index)
                self._pass_in_worker = indices.pass_index
            random_state.seed(indices.seed)
        return dataset

    def __getitem__(self, index: Any) -> Any:
        try:
            return self._load(index)[index[0] if isinstance(index, SeededBatch) else index]
        except StopIteration as error:
            raise stray_stop(f"{type(self._wrapped).__name__}.__getitem__") from error

    def __getitems__(self, indices: Any) -> Any:
        dataset = self._load(indices)
        try:
            if many := getattr(dataset, "__getitems__", None):
                items = many(list(indices))
                return Uncounted(items) if type(items) is list and len(items) != len(indices) else items
            return [dataset[index] for index in indices]
        except StopIteration as error:
            raise stray_stop(f"{type(dataset).__name__}.__getitem__") from error


class BatchSupply(Proxy):
    """The sampler of the loader's copy. It outlives passes, as persistent workers hold on to it."""

    _coming: Iterator[SeededBatch] = iter(())
    _was_read = False

    def __iter__(self) -> Iterator[SeededBatch]:
        self._was_read = True
        return self._coming

    def __len__(self) -> int:
        return len(self._wrapped)


def whole_batches(loader: DataLoader[Any]) -> Callable[[Any], list[torch.Tensor]] | None:
    """A function that gives what the loader would, with one gather a tensor, if the data allows it."""
    plain = type(loader) is DataLoader and loader.collate_fn is default_collate and loader.worker_init_fn is None
    dataset, subsets = loader.dataset, []
    while type(dataset) is Subset:
        subsets.append(dataset)
        dataset = dataset.dataset
    if not plain or loader.batch_sampler is None or not isinstance(dataset, TensorDataset):
        return None
    if type(dataset).__getitem__ is not TensorDataset.__getitem__ or hasattr(dataset, "__getitems__"):
        return None
    if not all(type(tensor) is torch.Tensor and tensor.layout == torch.strided for tensor in dataset.tensors):
        return None
    maps = [torch.as_tensor(subset.indices, dtype=torch.int64) for subset in subsets]

    def fetch(indices: Any) -> list[torch.Tensor]:
        rows = torch.as_tensor(indices, dtype=torch.int64)
        for inner in maps:
            rows = inner[rows]
        try:
            return [tensor.index_select(0, rows.to(tensor.device)) for tensor in dataset.tensors]
        except IndexError:  # Negative indices take the slower way.
            return [tensor[rows] for tensor in dataset.tensors]

    return fetch
