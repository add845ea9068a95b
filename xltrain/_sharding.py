"""`Fsdp`: how a model is to be split over devices. Needs no torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xltrain._console import counted
from xltrain._settings import one_of, whole
from xltrain.errors import ConfigError


@dataclass(frozen=True)
class Fsdp:
    """Splits weights, gradients and optimizer state over devices. Pass it as `Engine(parallel=...)`.

    Args:
        shards: Over how many devices one model is split; by default, all. It must divide their number, and further
            devices hold copies.
        blocks: The modules whose weights are gathered one at a time: a class, a class's name, a pattern of module
            names such as `"model.layers.*"`, or a list of those. `"auto"` is a Hugging Face model's own list, else
            the items of `ModuleList`s. Weights outside the blocks are gathered for the whole step.
    """

    shards: int | None = None
    blocks: str | type | Sequence[str | type] = "auto"

    def __post_init__(self) -> None:
        if self.shards is not None:
            vars(self)["shards"] = whole("parallel.shards", self.shards, 1)
        if self.blocks == "auto":
            return
        listed = self.blocks
        if isinstance(listed, str) or not isinstance(listed, Sequence):
            listed = [listed]
        if not all(isinstance(each, (str, type)) for each in listed):
            raise ConfigError(
                f"parallel.blocks={self.blocks!r} must be auto, or names of classes or patterns of module names. Try "
                "parallel.blocks=auto."
            )
        vars(self)["blocks"] = tuple(listed)

    def shards_among(self, devices: int) -> int:
        """Over how many of a run's devices one model is split.

        Args:
            devices: How many the run has.
        """
        shards = self.shards or devices
        if devices % shards:
            raise ConfigError(
                f"parallel.shards={shards} must divide the number of devices, and this run has "
                f"{counted(devices, 'device')}. Try parallel.shards={devices}."
            )
        return shards

    @staticmethod
    def gather(task: Any) -> None:
        """Make a task that a run has split whole again, on the CPU of each process. All processes must call it.

        Args:
            task: The task. If it is not split over processes, nothing happens.
        """
        units = vars(task).get(UNITS)
        if units is not None:
            units.dissolve()


UNITS = "_xltrain_units"
"""The attribute under which a task that is split over processes keeps its parts, from one run to the next."""


def as_fsdp(parallel: object) -> Fsdp | None:
    """The value of `Engine(parallel=...)`, with None for `replicate`."""
    if isinstance(parallel, Fsdp):
        return parallel
    one_of("parallel", parallel, ("replicate", "fsdp"))
    if parallel == "fsdp":
        return Fsdp()
    return None
