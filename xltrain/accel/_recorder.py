"""What a device offers `engine.capture`: to trace a step as it runs, and to replay it without its Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

Work = Callable[[list[Any]], list[Tensor]]
"""A step's tensor work, from its batches on the device to the tensors that it leaves."""

GroupSettings = list[dict[str, Any]]
"""The settings of each parameter group of each optimizer, without the parameters."""


@dataclass(frozen=True)
class StepInputs:
    """What a step works on.

    Args:
        batches: Its batches, on the host if the recorder `takes_host_batches`.
        tensors: The tensors in those, in order.
        held: All other device tensors that it may read or change, but for the optimizers' state.
        optimizers: The optimizers that it may step.
        settings: Their settings.
        training: Whether it trains.
    """

    batches: list[Any]
    tensors: list[Tensor]
    held: list[Tensor]
    optimizers: Sequence[Optimizer]
    settings: GroupSettings
    training: bool


class Trace(Protocol):
    """What one step has asked of the device."""

    obstacle: str
    """Why it cannot be recorded, as in "reads a tensor on the host at a.py:7"; or nothing."""


class Recording(Protocol):
    """A step that can be run again on other batches of the same shapes."""

    def accepts(self, inputs: StepInputs) -> bool:
        """Whether a replay would follow these optimizer settings, and find the tensors where they were."""

    def agrees_with(self, trace: Trace) -> bool:
        """Whether a replay would have done what the step of `trace` did."""

    def replay(self, inputs: StepInputs, work: Work) -> list[Tensor] | None:
        """Make the step, and give what `work` would; or None, with nothing changed, if the device fails to."""


class StepRecorder(Protocol):
    """Serves one run. A step that it traces or replays needs no `finish_step`."""

    takes_host_batches: bool
    """Whether it moves batches to the device itself."""
    refusal: str
    """Why it can record nothing in this run, or nothing."""

    def trace(self, inputs: StepInputs, work: Work, locate: bool) -> tuple[list[Tensor], Trace]:
        """Make the step by running `work`. With `locate`, an obstacle's file and line are worth some time."""

    def dry_run(self, inputs: StepInputs, work: Work) -> Trace:
        """Trace `work`, and leave the tensors, the optimizers' state and the device's generator as they were."""

    def record(self, earlier: Trace, later: Trace) -> Recording | None:
        """A recording of `later`, if the two differ in nothing but their tensors and their optimizers' settings."""


def settings_of(optimizers: Sequence[Optimizer]) -> GroupSettings:
    """A copy that can be compared. A tensor on a device stands for itself, and one on the host for its value."""
    settings = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            own: dict[str, Any] = dict(group, params=None)
            rate = own.get("lr")
            if isinstance(rate, Tensor):
                own["lr"] = rate.item() if rate.is_cpu else ("tensor", id(rate))
            settings.append(own)
    return settings


def state_slots(optimizers: Sequence[Optimizer]) -> list[tuple[dict[str, Any], str]]:
    """Where the optimizers keep tensors on the device: each one's dict and its name there."""
    states = [state for optimizer in optimizers for state in optimizer.state.values()]
    return [
        (state, name)
        for state in states
        for name, value in state.items()
        if isinstance(value, Tensor) and not value.is_cpu
    ]
