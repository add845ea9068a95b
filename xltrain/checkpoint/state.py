"""A run's whole state, as the entries that its parts have registered. It knows none of those parts."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from xltrain import __version__
from xltrain._utils import serialization
from xltrain.checkpoint._finding import LoadedCheckpoint
from xltrain.checkpoint.single_file import FORMAT
from xltrain.distributed.comm import Communicator
from xltrain.errors import ConfigError

ToHost = Callable[[Sequence[Tensor]], list[Any]]


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...


class RunState:
    """In a run that resumes, each entry is loaded as it is registered, so parts come back in the order they are built.

    An entry that the checkpoint lacks, or has as None, is not loaded, which lets a later release add one.
    """

    def __init__(self, comm: Communicator, resumed: LoadedCheckpoint | None) -> None:
        if resumed is not None and "processes" not in resumed.state:
            raise ConfigError(f"{resumed.origin} holds weights, but no run to carry on. Use init in place of resume.")
        self._comm = comm
        self._resumed: dict[str, Any] = {}
        if resumed is not None:
            self._resumed = resumed.state
        self._shared: dict[str, Callable[[], Any]] = {}
        self._per_process: dict[str, Callable[[], Any]] = {}

    def register(self, key: str, part: Stateful) -> None:
        """Keep a part that is the same on all processes."""
        self.register_value(key, part.state_dict, part.load_state_dict)

    def register_value(self, key: str, save: Callable[[], Any], load: Callable[[Any], object] | None = None) -> None:
        """As `register`, for what has no `state_dict` of its own."""
        self._shared[key] = save
        if load is not None and self._resumed.get(key) is not None:
            load(self._resumed[key])

    def register_attribute(self, key: str, owner: object, name: str) -> None:
        """As `register`, for one attribute."""
        self.register_value(key, lambda: getattr(owner, name), lambda value: setattr(owner, name, value))

    def register_per_process(
        self, key: str, save: Callable[[], Any], load: Callable[[list[Any]], object] | None = None
    ) -> None:
        """Keep what each process has of its own. `load` gets the values of all, which may be more or fewer now."""
        self._per_process[key] = save
        processes = self._resumed.get("processes")
        if load is not None and processes and key in processes[0]:
            load([process[key] for process in processes])

    def resumed_value(self, key: str) -> Any:
        """An entry of the checkpoint that is being resumed, or None."""
        return self._resumed.get(key)

    def resumed_rank_value(self, key: str) -> Any:
        """This process's entry in that checkpoint; None unless the run has as many processes as it had."""
        processes = self._resumed.get("processes", ())
        if len(processes) != self._comm.world_size:
            return None
        return processes[self._comm.rank].get(key)

    def finish_loading(self) -> None:
        """Let go of the checkpoint that was resumed, which is as large as the model and its optimizers."""
        self._resumed.clear()

    def collect(self, to_host: ToHost, everywhere: bool, shared_to_host: ToHost | None = None) -> dict[str, Any]:
        """A copy on the host. All processes must call this. It is empty off rank 0, unless asked for `everywhere`.

        `shared_to_host` copies what all processes have in common, if that is done in another way.
        """
        shared = {key: save() for key, save in self._shared.items()}
        own = {key: save() for key, save in self._per_process.items()}
        processes = self._comm.all_gather(serialization.pack(own, to_host))
        if self._comm.rank and not everywhere:
            return {}
        copies = serialization.pack(shared, shared_to_host or to_host)
        return {"format": FORMAT, "xltrain": __version__, **copies, "processes": processes}


def with_evaluation_weights(state: dict[str, Any]) -> dict[str, Any]:
    """The state with the weights that validation uses as its `model`, as `best.pt` has it. It still resumes exactly.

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
