"""Builds a split's `xt.Data` from the `dataset` and `loader` nodes, and refuses `loader` keys that have no effect."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

import xltrain as xt
from xltrain.app.config.imports import locate
from xltrain.app.config.job import Job
from xltrain.app.config.schema import FINDERS, READING_KEYS, SPLITS, TRAINING_ONLY, Node
from xltrain.app.config.unused import is_referred_to, no_effect
from xltrain.app.run.instantiate import build_node, check_targets, missing_arguments, node_factory
from xltrain.errors import ConfigError

_FUNCTION_KEYS = ("collate_fn", "worker_init_fn")
_WORKER_KEYS = ("persistent_workers", "prefetch_factor", "multiprocessing_context", "timeout")


def build_split(job: Job, split: str, loader: str | None = None) -> xt.Data | dict[str, xt.Data] | None:
    """A split's data, or None if it is absent. Nothing is read until the engine asks.

    `loader` names the split whose `loader` keys apply, if that is another.
    """
    node, keys = job.config.dataset.get(split), job.config.loader[loader or split]
    user_keys = _UserLoaderKeys(job, loader or split)
    if node is None:
        return None
    if "_target_" in node:
        return _build_data(node, f"dataset.{split}", keys, user_keys)
    return {name: _build_data(each, f"dataset.{split}.{name}", keys, user_keys) for name, each in node.items()}


def _build_data(node: Node, path: str, keys: Node, user_keys: _UserLoaderKeys) -> xt.Data:
    # A mistake in the test data's node must not wait for the end of training to show.
    check_targets(node, path)
    keys = {"_target_": "torch.utils.data.DataLoader", **keys}
    for_engine = {name: keys.pop(name) for name in READING_KEYS if name in keys}
    functions = {name: _build_function(keys.pop(name), f"loader.{name}") for name in _FUNCTION_KEYS if name in keys}
    samplers: Node = {name: keys.pop(name) for name in ("sampler", "batch_sampler") if name in keys}
    check_targets({name: {**each, "_partial_": True} for name, each in samplers.items() if each}, "loader")
    check_targets({**keys, "_partial_": True}, "loader")
    # The dataset is built inside the function, so that an exhausted generator can be built again.
    return xt.Data(functools.partial(_build_loader, node, path, keys, functions, samplers, user_keys), **for_engine)


def _build_function(spec: str | Node | None, path: str) -> Any:
    """For `collate_fn` and the like: from a dotted name, a function's node, or a class's node."""
    if spec is None:
        return None
    if isinstance(spec, str):
        node: Node = {"_target_": spec}
    else:
        node = spec
    if "_target_" not in node:
        raise ConfigError(f"{path} needs a _target_. Give the function's dotted name: {path}=module.function.")
    is_class = isinstance(locate(node["_target_"], path), type)
    if node.get("_partial_") or (not is_class and (isinstance(spec, str) or missing_arguments(node, path))):
        function = node_factory(node, path)
        if function.args or function.keywords:
            return function
        return function.func
    return build_node(node, path)


def _build_loader(
    node: Node, path: str, keys: Node, functions: Node, samplers: Node, user_keys: _UserLoaderKeys
) -> Iterable[Any]:
    """Build the dataset and its loader. `keys`, `functions` and `samplers` are all the loader's arguments."""
    dataset = build_node(node, path)
    if isinstance(dataset, DataLoader):
        user_keys.check_against_loader(dataset, node, path)
        return dataset
    if not isinstance(dataset, IterableDataset) and not _is_map_style(dataset):
        if not isinstance(dataset, Iterable):
            raise ConfigError(
                f"{path} must give a dataset, an iterable or a DataLoader, but {node['_target_']} returned "
                f"{type(dataset).__name__}. Return the data from it."
            )
        dataset = _AsIterableDataset(dataset)
    if isinstance(dataset, xt.data.Stream) and dataset.is_batched:
        user_keys.check_not_batched_again(path)
    samplers = {name: _build_sampler(each, f"loader.{name}", dataset) for name, each in samplers.items() if each}
    unused = _unused_keys(keys, samplers, isinstance(dataset, IterableDataset))
    user_keys.check_unused(unused, path)
    # These only tune workers, and are dropped so that num_workers=0 alone is enough for debugging.
    left_out = {*unused, *(() if keys.get("num_workers") else _WORKER_KEYS)}
    make = node_factory({key: value for key, value in keys.items() if key not in left_out}, "loader")
    try:
        return make(dataset, **{name: each for name, each in functions.items() if each}, **samplers)
    except ValueError as error:
        if make.func is not DataLoader:
            raise
        if _is_map_style(dataset) and not isinstance(dataset, IterableDataset) and len(dataset) == 0:
            raise xt.DataError(f"{path} is empty: {node['_target_']} gave no samples. Check its arguments.") from None
        raise ConfigError(f"The loader's keys do not suit {path}: {error}. Change them under loader.") from None


def _is_map_style(dataset: Any) -> bool:
    return hasattr(dataset, "__getitem__") and (hasattr(dataset, "__len__") or not isinstance(dataset, Iterable))


def _unused_keys(keys: Node, samplers: Node, is_stream: bool) -> dict[str, str]:
    """The loader keys that do not apply, and why. `DataLoader` would refuse them, even if they are only defaults."""
    unused = {}
    if samplers:
        unused["shuffle"] = "whose order is its sampler's. Leave it out."
    if is_stream:
        unused["shuffle"] = (
            "which is a stream, and is read in its own order. Leave it out, and shuffle in the stream: "
            "xltrain.data.stream(source).shuffle(10_000)."
        )
    if keys.get("batch_size", 1) is None:
        unused["drop_last"] = "which makes its own batches. Drop the last one there, or set loader.batch_size."
    if "batch_sampler" in samplers:
        unused |= dict.fromkeys(("batch_size", "drop_last"), "whose batches are its batch_sampler's. Set it there.")
    return unused


def _build_sampler(node: Node, path: str, dataset: Any) -> Any:
    """The dataset is passed as the first argument, if the node leaves one open."""
    if "_target_" not in node:
        raise ConfigError(f"{path} needs a _target_. Name the sampler's class: {path}._target_=module.Class.")
    make = node_factory(node, path)
    if node.get("_partial_") or missing_arguments(node, path):
        return make(dataset)
    return make()


class _UserLoaderKeys:
    """The `loader` keys that the user has set for one split. Refuses those that the built dataset makes meaningless."""

    def __init__(self, job: Job, stage: str) -> None:
        self._job = job
        self._values = job.config.loader[stage]
        self._keys: dict[str, str] = {}
        main = {"fit": "train", "check": "train", "validate": "val", **dict.fromkeys(FINDERS, "train")}.get(
            job.config.mode, job.config.mode
        )
        for key in job.origins.under("loader"):
            parts = key.split(".")[1:]
            if is_referred_to(job, key) or not parts:
                continue
            if parts[0] == stage and len(parts) > 1:
                self._keys[parts[1]] = key
            elif stage == main and parts[0] not in SPLITS and parts[0] in self._values:
                self._keys.setdefault(parts[0], key)

    def refuse(self, name: str, reason: str, other_splits_may_use_it: bool) -> None:
        """Refuse the key if the user has set it. A file's key for all splits may stay if another can use it."""
        key = self._keys.get(name)
        if key is None:
            return
        is_shared = key.split(".")[1] == name and name not in TRAINING_ONLY
        if self._job.origins.is_typed(key) or not (is_shared and other_splits_may_use_it):
            raise no_effect(self._job, key, reason)

    def check_against_loader(self, loader: DataLoader[Any], node: Node, path: str) -> None:
        """A `DataLoader` that the dataset's target returns is used as it is, so refuse keys that disagree with it."""
        others_differ = any(each.get("_target_") != node["_target_"] for each in self._job.config.dataset.values())
        actual = vars(loader) | {"shuffle": not isinstance(loader.sampler, SequentialSampler)}
        if isinstance(loader.dataset, IterableDataset):
            actual["shuffle"] = False
        for name in self._keys.keys() - {*READING_KEYS}:
            if self._values[name] is not None and self._values[name] != actual.get(name):
                reason = f"on {path}, as {node['_target_']} returns a DataLoader. Set it there, or return the dataset."
                self.refuse(name, reason, others_differ)

    def check_not_batched_again(self, path: str) -> None:
        """Refuse the default batch size over data that makes its own batches. A resumed run keeps what it had."""
        origins, size = self._job.origins.by_key, self._values.get("batch_size")
        is_new = any(key.startswith("dataset") for key in origins)
        if size is not None and is_new and not any(re.fullmatch(r"loader\.(\w+\.)?batch_size", key) for key in origins):
            raise ConfigError(
                f"{path} is a chain that makes its own batches, and the default loader.batch_size={size} would batch "
                "those again. Add loader=prebatched (in a file: `- override /loader: prebatched`), or if batches of "
                "batches are meant, set loader.batch_size."
            )

    def check_unused(self, unused: dict[str, str], path: str) -> None:
        for name, reason in unused.items():
            if self._values.get(name):
                self.refuse(name, f"on {path}, {reason}", len(self._job.config.dataset) > 1)


class _AsIterableDataset(IterableDataset[Any]):
    """Lets a `DataLoader` read any iterable, such as a generator."""

    def __init__(self, source: Iterable[Any]) -> None:
        self.source = source

    def __iter__(self) -> Iterator[Any]:
        return iter(self.source)

    def __len__(self) -> int:
        return len(self.source)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name in ("set_epoch", "state_dict", "load_state_dict"):
            return getattr(self.source, name)
        raise AttributeError(name)
