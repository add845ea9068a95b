"""The contents of a checkpoint: one dictionary, in which each part of a run registers its own entries.

Entries that are equal on all ranks, such as `"model"` and `"step"`, are at the top level. Those that differ, such as
the RNG state, are under `"processes"`, in a list by rank.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from xltrain import __version__
from xltrain._utils import serialization
from xltrain.distributed.comm import Communicator
from xltrain.errors import ConfigError

# The values of a checkpoint's entry "format".
SINGLE_FILE_FORMAT = 1
SHARDED_FORMAT = 2

ToHost = Callable[[Sequence[Tensor]], list[Any]]
"""Copies tensors to the CPU. For a sharded tensor it may give a `ShardedTensor`."""


@dataclass(frozen=True)
class LoadedCheckpoint:
    """A checkpoint that has been read."""

    path: Path
    state: dict[str, Any]
    origin: str
    """What messages call it: its path, or the URL that it was downloaded from."""


class UnreadableCheckpoint(Exception):
    """A file is damaged, or is no checkpoint. The message is a clause, such as "it fails its checksum"."""


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...


class RunState:
    """The registry of all that a run saves and restores.

    When a run resumes, each entry is loaded as it is registered, so parts are restored in the order they are built.
    An entry that the checkpoint lacks, or has as None, is not loaded, which lets a later release add entries.

    `tensor` is the size of a tensor-parallel group, whose ranks have the same batches, metrics and RNG state.
    """

    def __init__(self, comm: Communicator, resumed: LoadedCheckpoint | None, tensor: int = 1) -> None:
        if resumed is not None and "processes" not in resumed.state:
            raise ConfigError(f"{resumed.origin} holds weights, but no run to resume. Use init in place of resume.")
        self._comm = comm
        self._resumed = {} if resumed is None else resumed.state
        self._shared: dict[str, Callable[[], Any]] = {}
        self._per_process: dict[str, Callable[[], Any]] = {}
        self._tensor, self._resumed_tensor = tensor, self._resumed.get("tensor_parallel", 1)
        if tensor > 1:
            self.register_value("tensor_parallel", lambda: tensor)

    def register(self, key: str, part: Stateful) -> None:
        """Save and restore an object whose state is the same on all ranks."""
        self.register_value(key, part.state_dict, part.load_state_dict)

    def register_value(self, key: str, save: Callable[[], Any], load: Callable[[Any], object] | None = None) -> None:
        """As `register`, with functions in place of `state_dict` and `load_state_dict`."""
        self._shared[key] = save
        if load is not None and self._resumed.get(key) is not None:
            load(self._resumed[key])

    def register_attribute(self, key: str, owner: object, name: str) -> None:
        """As `register`, for one attribute of `owner`."""
        self.register_value(key, lambda: getattr(owner, name), lambda value: setattr(owner, name, value))

    def register_per_process(
        self, key: str, save: Callable[[], Any], load: Callable[[list[Any]], object] | None = None
    ) -> None:
        """Save a value for each rank. `load` gets that of each data-parallel rank, as their number may have changed."""
        self._per_process[key] = save
        processes = self._resumed.get("processes", [])[:: self._resumed_tensor]
        if load is not None and processes and key in processes[0]:
            load([process[key] for process in processes])

    def resumed_value(self, key: str) -> Any:
        """An entry of the checkpoint that the run resumes from, or None."""
        return self._resumed.get(key)

    def resumed_rank_value(self, key: str) -> Any:
        """This rank's entry in that checkpoint; None if it has none, or if the data-parallel size has changed."""
        processes, rank = self._resumed.get("processes", ()), self._comm.rank
        if len(processes) // self._resumed_tensor != self._comm.world_size // self._tensor:
            return None
        if self._resumed_tensor != self._tensor:
            rank = rank // self._tensor * self._resumed_tensor
        return processes[rank].get(key)

    def finish_loading(self) -> None:
        """Free the checkpoint that the run resumed from, which is as large as the model and its optimizers."""
        self._resumed.clear()

    def collect(self, to_host: ToHost, everywhere: bool, shared_to_host: ToHost | None = None) -> dict[str, Any]:
        """Copy the whole state to the CPU. This is a collective.

        Args:
            to_host: Copies the tensors.
            everywhere: Whether all ranks get the state. If not, the result is empty off rank 0.
            shared_to_host: Takes the place of `to_host` for the top-level entries, which may be sharded.
        """
        shared = {key: save() for key, save in self._shared.items()}
        own = {key: save() for key, save in self._per_process.items()}
        processes = self._comm.all_gather(serialization.pack(own, to_host))
        if self._comm.rank and not everywhere:
            return {}
        copies = serialization.pack(shared, shared_to_host or to_host)
        return {"format": SINGLE_FILE_FORMAT, "xltrain": __version__, **copies, "processes": processes}


def with_evaluation_weights(state: dict[str, Any]) -> dict[str, Any]:
    """The state as `best.pt` has it: `"model"` holds the weights that validation uses, such as an EMA's.

    The weights that they replace move to `"trained_weights"`, so the result still resumes exactly.

    Args:
        state: A `Snapshot`'s state, which is left as it is.
    """
    weights = state["evaluation_weights"]
    if not weights:
        return state
    model = copy.copy(state["model"])
    model.update({name: value.to(model[name].dtype) for name, value in weights.items()})
    trained = {name: state["model"][name] for name in weights} | state["trained_weights"]
    return {**state, "model": model, "trained_weights": trained}


def ranking_criterion(best_record: dict[str, Any] | None) -> dict[str, Any]:
    """What a checkpoint's entry `"best"` was ranked by: metric, mode and data. Values compare only if this is equal."""
    return {**(best_record or {}), "value": None}
