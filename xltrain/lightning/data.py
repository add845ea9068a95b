"""From a DataModule's or a module's data hooks, and Lightning's collections of loaders, to what an `Engine` takes."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from xltrain import ConfigError
from xltrain._compat.lightning import combination_mode
from xltrain.lightning import processes
from xltrain.lightning.hooks import is_a, overrides, package_of

STAGES = {"train": "fit", "val": "fit", "test": "test", "predict": "predict"}

_prepared: weakref.WeakSet[Any] = weakref.WeakSet()
_stages: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()
"""The stages that each module and DataModule has been set up for, until their teardown."""


def prepare_data(owner: Any) -> None:
    """Call `prepare_data` on one process of each host, or of the run. The others wait for it."""
    if owner is None or owner in _prepared:
        return
    if overrides(owner, "prepare_data"):
        if (processes.local_rank() if owner.prepare_data_per_node else processes.rank()) == 0:
            owner.prepare_data()
        processes.barrier()
    _prepared.add(owner)


def is_set_up(owner: Any, stage: str) -> bool:
    return stage in _stages.get(owner, ())


def set_up(owner: Any, stage: str) -> None:
    """Call `setup(stage)`, unless that has been done."""
    if owner is not None and not is_set_up(owner, stage):
        owner.setup(stage=stage)
        _stages.setdefault(owner, []).append(stage)


def tear_down(owner: Any, stage: str) -> None:
    if owner is not None and is_set_up(owner, stage):
        forget(owner, stage)
        owner.teardown(stage=stage)


def forget(owner: Any, stage: str) -> None:
    """Have the next run of `stage` prepare and set up `owner` anew."""
    if owner is not None:
        _prepared.discard(owner)
        _stages[owner] = [each for each in _stages.get(owner, ()) if each != stage]


def dataloaders(source: Any, split: str, stage: str | None = None) -> Any:
    """A DataModule's batches as an `Engine` takes them, after `prepare_data` and `setup`; None if it has none.

    Args:
        source: A `LightningDataModule`, or a `LightningModule` with data hooks.
        split: `train`, `val`, `test` or `predict`. Several loaders of the last three come as a dict by their index.
        stage: What `setup` is given: by default `fit` for the first two, and else the split's name.
    """
    if split not in STAGES:
        raise ConfigError(f"split={split!r} must be one of {', '.join(STAGES)}. Try split='train'.")
    if not overrides(source, f"{split}_dataloader"):
        return None
    prepare_data(source)
    set_up(source, stage or STAGES[split])
    return by_index(as_loaders(getattr(source, f"{split}_dataloader")(), split))


def by_index(loaders: list[Any]) -> Any:
    """As an `Engine` takes them: None, the only one, or a dict by their index."""
    if len(loaders) > 1:
        return {str(index): each for index, each in enumerate(loaders)}
    return next(iter(loaders), None)


def as_loaders(given: Any, split: str) -> list[Any]:
    """The loaders to go through in turn. As in Lightning, a collection of training loaders is read side by side."""
    if given is None or (isinstance(given, (list, tuple)) and not given):
        return []
    if isinstance(given, (list, tuple, Mapping)):
        combined = package_of([]).utilities.CombinedLoader(given, "max_size_cycle")
        return [_SideBySide(combined)] if split == "train" else list(combined.flattened)
    if is_a(given, "CombinedLoader"):
        if split != "train" and combination_mode(given) == "sequential":
            return list(given.flattened)
        return [_SideBySide(given)]
    return [given]


class _SideBySide:
    """The batches of a `CombinedLoader`, without the indices that it yields too."""

    def __init__(self, combined: Any) -> None:
        if combination_mode(combined) == "sequential":
            raise ConfigError('A CombinedLoader of mode "sequential" cannot be trained on. Use "max_size_cycle".')
        self.combined = combined

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _, _ in self.combined)

    def __len__(self) -> int:
        lengths = [len(loader) for loader in self.combined.flattened]
        return min(lengths) if combination_mode(self.combined) == "min_size" else max(lengths)


class Reloader:
    """`reload_dataloaders_every_n_epochs`: calls a data hook again when its loaders are due, as a pass begins."""

    def __init__(self, trainer: Any, owner: Any, split: str, loaders: list[Any]) -> None:
        self._trainer, self._owner, self._split, self._loaders = trainer, owner, split, loaders
        self._round = trainer.current_epoch // trainer.reload_dataloaders_every_n_epochs

    def loader(self, index: int) -> Any:
        trainer = self._trainer
        due = trainer.current_epoch // trainer.reload_dataloaders_every_n_epochs
        if due != self._round:
            given = getattr(self._owner, f"{self._split}_dataloader")()
            setattr(trainer, "train_dataloader" if self._split == "train" else "val_dataloaders", given)
            self._round, self._loaders = due, as_loaders(given, self._split)
        return self._loaders[index]


def is_stream(loader: Any) -> bool:
    """Whether the loader reads an `IterableDataset`, or has no length."""
    source = loader.dataset if isinstance(loader, DataLoader) else loader
    return isinstance(source, IterableDataset) or _length(loader) == math.inf


def count_batches(loader: Iterable[Any], limit: int | float, ranks: int) -> int | float:
    """The most batches that one of `ranks` processes gets in a pass, under a `limit_*_batches`. It may be infinite."""
    count = _length(loader)
    if count == math.inf:
        return limit if isinstance(limit, int) else count
    if not (isinstance(loader, DataLoader) and isinstance(loader.sampler, DistributedSampler)):
        count = math.ceil(count / ranks)
    return min(count, limit) if isinstance(limit, int) else int(count * limit)


def _length(loader: object) -> int | float:
    try:
        return len(loader) if isinstance(loader, Sized) else math.inf
    except (TypeError, NotImplementedError):
        return math.inf
