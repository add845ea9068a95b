"""Every attribute of another library that xltrain replaces, and the one way to do so, which also undoes it."""

from __future__ import annotations

import contextlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

from xltrain._compat.private import required

PATCHES: dict[str, str] = {
    # Data loading. These are made only in workers and other forks, and end with them.
    # A worker's dataset is a proxy, and a WorkerInfo is read-only, but users' code must find its own dataset in it.
    "torch.utils.data._utils.worker:_worker_info": "A DataLoader with num_workers > 0",
    # A DataLoader inside a generator cannot be given a worker_init_fn or a collate_fn.
    "torch.utils.data._utils.worker:WorkerInfo.__getattribute__": "Checking the workers of a wrapped DataLoader",
    "torch.utils.data._utils.fetch:_BaseDatasetFetcher.__init__": "Checking the workers of a wrapped DataLoader",
    "torch.utils.data._utils.signal_handling:_set_worker_signal_handlers": "Saving on a signal, with wrapped workers",
    # An RNG that a dataset creates without a seed can be made repeatable in no other way.
    "random:Random.seed": "Comparing the samples of a dataset between processes",
    "numpy.random.bit_generator:randbits": "Comparing the samples of a dataset between processes",
    # Devices
    # None. For the length of a run, `accel/xla/operators.py` overrides XLA's `batch_norm` through `torch.library`.
    # It also gives `torch.nn.GRU` back its own class, which importing torch_xla replaces.
    # Distributed training
    # On a DTensor, these read one rank's part of a sum or a norm, and assigning to `data` does nothing. They are fixed
    # for xltrain's own meshes, and are the only patches that outlast the run, as the task's DTensors do (fsdp2.py).
    "torch.distributed.tensor:DTensor.item": "parallel=fsdp",
    "torch.distributed.tensor:DTensor.tolist": "parallel=fsdp",
    "torch.distributed.tensor:DTensor.__float__": "parallel=fsdp",
    "torch.distributed.tensor:DTensor.__int__": "parallel=fsdp",
    "torch.distributed.tensor:DTensor.__bool__": "parallel=fsdp",
    "torch.distributed.tensor:DTensor.data": "parallel=fsdp",
    # Configs
    # OmegaConf has no limit on interpolation and no hook. Every `${...}` passes through this method, also those that
    # Hydra resolves while it composes, and those with computed keys, which no look at the text could count.
    "omegaconf:Container.resolve_parse_tree": "The limit on interpolations",
    # The command line
    # After the last trial it stops the study, which raises if that trial failed. Hydra's sweeper takes no subclass.
    "optuna.samplers:GridSampler.after_trial": "A search with Optuna's grid sampler",
    # The engine and trackers
}
"""By the patched name: the feature that needs it. The comment above each says why no public API serves."""


@contextlib.contextmanager
def patched(name: str, replace: Callable[[Any], Any]) -> Iterator[None]:
    """Put `replace(original)` in the place of a name from `PATCHES`, until the block ends."""
    original = required(name, PATCHES[name])
    module, _, path = name.partition(":")
    holder, _, attribute = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{holder}")
    # A class may inherit the attribute, or hold it as a descriptor.
    is_own, stored = attribute in vars(owner), inspect.getattr_static(owner, attribute, original)
    setattr(owner, attribute, replace(original))
    try:
        yield
    finally:
        if is_own:
            setattr(owner, attribute, stored)
        else:
            delattr(owner, attribute)
