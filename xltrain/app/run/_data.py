"""Turns the `dataset` and `loader` nodes into the engine's data."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

import xltrain as xt
from xltrain.app.config._locate import locate
from xltrain.app.config._schema import Config, Node
from xltrain.app.run import _targets
from xltrain.errors import ConfigError

_FUNCTIONS = ("collate_fn", "worker_init_fn")
_WORKERS_ONLY = ("persistent_workers", "prefetch_factor", "multiprocessing_context", "timeout")


def of_split(config: Config, split: str, loader: str | None = None) -> xt.Data | dict[str, xt.Data] | None:
    """A split's data, or None if it is absent. Nothing is read until the engine asks."""
    node, keys = config.dataset.get(split), config.loader[loader or split]
    if node is None:
        return None
    if "_target_" in node:
        return _data(node, f"dataset.{split}", keys)
    return {name: _data(each, f"dataset.{split}.{name}", keys) for name, each in node.items()}


def _data(node: Node, path: str, keys: Node) -> xt.Data:
    # A mistake in the test data's node must not wait for the end of training to show.
    _targets.verify(node, path)
    keys = {"_target_": "torch.utils.data.DataLoader", **keys}
    for_engine = {name: keys.pop(name) for name in ("shard", "reload", "read_ahead", "on_change") if name in keys}
    functions = {name: _function(keys.pop(name), f"loader.{name}") for name in _FUNCTIONS if name in keys}
    samplers: Node = {name: keys.pop(name) for name in ("sampler", "batch_sampler") if name in keys}
    _targets.verify({name: {**each, "_partial_": True} for name, each in samplers.items() if each}, "loader")
    _targets.verify({**keys, "_partial_": True}, "loader")
    # The dataset is built inside the function, so that one whose generator is spent can be built again.
    return xt.Data(functools.partial(_loader, node, path, keys, functions, samplers), **for_engine)


def _function(spec: str | Node | None, path: str) -> Any:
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
    if node.get("_partial_") or (not is_class and (isinstance(spec, str) or _targets.unfilled(node, path))):
        function = _targets.factory(node, path)
        if function.args or function.keywords:
            return function
        return function.func
    return _targets.build(node, path)


def _loader(node: Node, path: str, keys: Node, functions: Node, samplers: Node) -> Iterable[Any]:
    dataset = _targets.build(node, path)
    if isinstance(dataset, DataLoader):
        return dataset
    if not isinstance(dataset, IterableDataset) and not _is_indexed(dataset):
        if not isinstance(dataset, Iterable):
            raise ConfigError(
                f"{path} must give a dataset, an iterable or a DataLoader, but {node['_target_']} returned "
                f"{type(dataset).__name__}. Return the data from it."
            )
        dataset = PlainIterable(dataset)
    samplers = {name: _sampler(each, f"loader.{name}", dataset) for name, each in samplers.items() if each}
    unused = _unused_keys(keys, samplers, isinstance(dataset, IterableDataset))
    make = _targets.factory({key: value for key, value in keys.items() if key not in unused}, "loader")
    try:
        return make(dataset, **{name: each for name, each in functions.items() if each}, **samplers)
    except ValueError as error:
        if make.func is not DataLoader:
            raise
        if _is_indexed(dataset) and not isinstance(dataset, IterableDataset) and len(dataset) == 0:
            raise xt.DataError(f"{path} is empty: {node['_target_']} gave no samples. Check its arguments.") from None
        raise ConfigError(f"The loader's keys do not suit {path}: {error}. Change them under loader.") from None


def _is_indexed(dataset: Any) -> bool:
    return hasattr(dataset, "__getitem__") and (hasattr(dataset, "__len__") or not isinstance(dataset, Iterable))


def _unused_keys(keys: Node, samplers: Node, is_stream: bool) -> set[str]:
    """`DataLoader` refuses keys that do not apply, which would make one override call for several others."""
    unused: set[str] = set()
    if not keys.get("num_workers"):
        unused.update(_WORKERS_ONLY)
    if is_stream or samplers:
        unused.add("shuffle")
    if keys.get("batch_size", 1) is None:
        unused.add("drop_last")
    if "batch_sampler" in samplers:
        unused.update(("batch_size", "drop_last"))
    return unused


def _sampler(node: Node, path: str, dataset: Any) -> Any:
    """The first argument that the node leaves open is the dataset."""
    if "_target_" not in node:
        raise ConfigError(f"{path} needs a _target_. Name the sampler's class: {path}._target_=module.Class.")
    make = _targets.factory(node, path)
    if node.get("_partial_") or _targets.unfilled(node, path):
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
