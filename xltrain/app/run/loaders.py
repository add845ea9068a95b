"""Turns the `dataset` and `loader` nodes into the engine's data."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

import xltrain as xt
from xltrain.app.config._job import Job
from xltrain.app.config._locate import locate
from xltrain.app.config._schema import SPLITS, TRAINING_ONLY, Node
from xltrain.app.config._unused import is_referred_to, no_effect
from xltrain.app.run.instantiate import build_node, check_targets, missing_arguments, node_factory
from xltrain.errors import ConfigError

_FUNCTION_KEYS = ("collate_fn", "worker_init_fn")
_WORKER_KEYS = ("persistent_workers", "prefetch_factor", "multiprocessing_context", "timeout")
_ENGINE_KEYS = ("shard", "reload", "read_ahead", "on_change")


class _UserLoaderKeys:
    """The `loader` keys that the user has set for one split. What the dataset turns out to be must not void them."""

    def __init__(self, job: Job, stage: str) -> None:
        self._job = job
        self._values = job.config.loader[stage]
        self._keys: dict[str, str] = {}
        main = {"fit": "train", "check": "train", "validate": "val"}.get(job.config.mode, job.config.mode)
        for key in job.origins.under("loader"):
            parts = key.split(".")[1:]
            if is_referred_to(job, key) or not parts:
                continue
            if parts[0] == stage and len(parts) > 1:
                self._keys[parts[1]] = key
            elif stage == main and parts[0] not in SPLITS and parts[0] in self._values:
                self._keys.setdefault(parts[0], key)

    def refuse(self, name: str, reason: str, others_may_use_it: bool) -> None:
        """A file's key for all splits is in use as long as one of them may take it."""
        key = self._keys.get(name)
        if key is None:
            return
        is_shared = key.split(".")[1] == name and name not in TRAINING_ONLY
        if self._job.origins.is_typed(key) or not (is_shared and others_may_use_it):
            raise no_effect(self._job, key, reason)

    def check_ready(self, loader: DataLoader[Any], node: Node, path: str) -> None:
        """A `DataLoader` that the dataset's target returns is used as it is."""
        others_differ = any(each.get("_target_") != node["_target_"] for each in self._job.config.dataset.values())
        has = vars(loader) | {"shuffle": not isinstance(loader.sampler, SequentialSampler)}
        if isinstance(loader.dataset, IterableDataset):
            has["shuffle"] = False
        for name in self._keys.keys() - {*_ENGINE_KEYS}:
            if self._values[name] is not None and self._values[name] != has.get(name):
                reason = f"on {path}, as {node['_target_']} returns a DataLoader. Set it there, or return the dataset."
                self.refuse(name, reason, others_differ)

    def check_unused(self, unused: dict[str, str], path: str) -> None:
        for name, reason in unused.items():
            if self._values.get(name):
                self.refuse(name, f"on {path}, {reason}", len(self._job.config.dataset) > 1)


def build_split(job: Job, split: str, loader: str | None = None) -> xt.Data | dict[str, xt.Data] | None:
    """A split's data, or None if it is absent. Nothing is read until the engine asks."""
    node, keys = job.config.dataset.get(split), job.config.loader[loader or split]
    asked = _UserLoaderKeys(job, loader or split)
    if node is None:
        return None
    if "_target_" in node:
        return _build_data(node, f"dataset.{split}", keys, asked)
    return {name: _build_data(each, f"dataset.{split}.{name}", keys, asked) for name, each in node.items()}


def _build_data(node: Node, path: str, keys: Node, asked: _UserLoaderKeys) -> xt.Data:
    # A mistake in the test data's node must not wait for the end of training to show.
    check_targets(node, path)
    keys = {"_target_": "torch.utils.data.DataLoader", **keys}
    for_engine = {name: keys.pop(name) for name in _ENGINE_KEYS if name in keys}
    functions = {name: _build_function(keys.pop(name), f"loader.{name}") for name in _FUNCTION_KEYS if name in keys}
    samplers: Node = {name: keys.pop(name) for name in ("sampler", "batch_sampler") if name in keys}
    check_targets({name: {**each, "_partial_": True} for name, each in samplers.items() if each}, "loader")
    check_targets({**keys, "_partial_": True}, "loader")
    # The dataset is built inside the function, so that one whose generator is spent can be built again.
    return xt.Data(functools.partial(_build_loader, node, path, keys, functions, samplers, asked), **for_engine)


def _build_function(spec: str | Node | None, path: str) -> Any:
    """A dotted name, a function with some arguments bound, or a callable object built from its node."""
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
    node: Node, path: str, keys: Node, functions: Node, samplers: Node, asked: _UserLoaderKeys
) -> Iterable[Any]:
    dataset = build_node(node, path)
    if isinstance(dataset, DataLoader):
        asked.check_ready(dataset, node, path)
        return dataset
    if not isinstance(dataset, IterableDataset) and not _is_map_style(dataset):
        if not isinstance(dataset, Iterable):
            raise ConfigError(
                f"{path} must give a dataset, an iterable or a DataLoader, but {node['_target_']} returned "
                f"{type(dataset).__name__}. Return the data from it."
            )
        dataset = PlainIterable(dataset)
    samplers = {name: _build_sampler(each, f"loader.{name}", dataset) for name, each in samplers.items() if each}
    unused = _unused_keys(keys, samplers, isinstance(dataset, IterableDataset))
    asked.check_unused(unused, path)
    # These only tune the workers, so that num_workers=0 alone serves for debugging.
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
    """Those that do not apply, and why. `DataLoader` would refuse them, also where they are only defaults."""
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
    """The first argument that the node leaves open is the dataset."""
    if "_target_" not in node:
        raise ConfigError(f"{path} needs a _target_. Name the sampler's class: {path}._target_=module.Class.")
    make = node_factory(node, path)
    if node.get("_partial_") or missing_arguments(node, path):
        return make(dataset)
    return make()


class PlainIterable(IterableDataset[Any]):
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
