"""What users subclass and return: the `Task`, a step's `Out`, and the `Phase` and `Schedule` of an optimizer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from xltrain.errors import ConfigError
from xltrain.hooks import Run
from xltrain.settings import checked_int, one_of


@dataclass(slots=True)
class Out:
    """A step's result.

    Args:
        loss: A tensor with one element: the mean over `weight` items. In evaluation it may be None.
        weight: How many items that is, such as samples or tokens; by default, the batch's size, or the
            number of its `labels` other than -100.
        metrics: More metrics, by name: numbers, tensors with one element, `Mean`s, `Sum`s, `Cat`s or torchmetrics'
            metrics.
    """

    loss: Tensor | None
    weight: Tensor | float | None = None
    metrics: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Schedule:
    """A scheduler, and when it advances.

    Args:
        factory: A function of the optimizer that gives its scheduler. If it takes `total_steps`, it is given those.
        interval: After every `"step"`, `"epoch"` or validation (`"eval"`).
        monitor: The metric that a plateau scheduler gets; by default, the first validation loss.
    """

    factory: Callable[..., Any]
    interval: str = "step"
    monitor: str | None = None

    def __post_init__(self) -> None:
        one_of("interval", self.interval, ("step", "epoch", "eval"))
        if not callable(self.factory):
            raise ConfigError(
                f"The scheduler is a {type(self.factory).__name__}, but it must be a function of the optimizer. "
                "Pass, say, functools.partial(StepLR, step_size=100)."
            )
        if self.monitor is not None and self.interval != "eval":
            raise ConfigError(f'monitor={self.monitor!r} is read after validations. Add interval="eval".')


@dataclass(frozen=True)
class Phase:
    """One loss's part of a step.

    Args:
        name: Its metrics are logged under `train/<name>/`.
        optimizer: Only its parameters get gradients. Several, in a list, step together.
        step: Takes the batch, and returns a loss or an `Out`.
        every: It runs on steps `every`, 2 * `every` and so on.
        scheduler: A function of the optimizer, or a `Schedule`; by default, the engine's.
    """

    name: str
    optimizer: Optimizer | Sequence[Optimizer]
    step: Callable[[Any], Tensor | Out]
    every: int = 1
    scheduler: Callable[..., Any] | Schedule | None = None

    def __post_init__(self) -> None:
        checked_int("every", self.every, 1)

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        """`optimizer` as a sequence."""
        return self.optimizer if isinstance(self.optimizer, Sequence) else (self.optimizer,)


class _Device:
    """`Task.device`. Unlike a property, it gives way to an attribute or a submodule that a task calls `device`."""

    def __get__(self, task: Task | None, kind: type | None = None) -> Any:
        if task is None:
            return self
        try:
            return nn.Module.__getattr__(task, "device")
        except AttributeError:
            if task._run_device is not None:
                return task._run_device
        weight = next(itertools.chain(task.parameters(), task.buffers()), None)
        return torch.device("cpu") if weight is None else weight.device


class Task(nn.Module):
    """A model together with what one batch means for it. Subclasses define `step`.

    They may also define any of `Callback`'s hooks, which then run before the callbacks'. And they may define
    `callbacks(self, run)`, to return callbacks of their own for each run, whose state checkpoints keep.
    """

    run: Run
    """Set by the engine before it calls any of the methods below."""
    device: Any = _Device()
    """The run's `torch.device` during a run, and otherwise that of the weights. A task may set its own."""
    isolates_torchmetrics: bool = True
    """Whether each evaluation gets the task's torchmetrics empty, and gives them their earlier state back."""
    _run_device: torch.device | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Another base class keeps its `device`, even if it comes after `Task`.
        others = [vars(base)["device"] for base in cls.__mro__ if base is not Task and "device" in vars(base)]
        if others and isinstance(cls.device, _Device):
            cls.device = others[0]

    def step(self, batch: Any) -> Tensor | Out:
        """The loss on `batch`, which is already on the device."""
        raise ConfigError(
            f"{type(self).__name__} has no step({self.run.stage} batch), which the engine needs. "
            "Define step(self, batch) to return a loss; with phases, define eval_step."
        )

    def eval_step(self, batch: Any) -> Tensor | Out | None:
        """As `step`, in validation and test. The loss may be None."""
        return self.step(batch)

    def predict_step(self, batch: Any) -> Any:
        """What `Engine.predict` yields for `batch`: by default, `self(batch)`."""
        if type(self).forward is nn.Module.forward:
            raise ConfigError(
                f"{type(self).__name__} has neither predict_step nor forward, and predicting needs one. "
                "Define predict_step(self, batch)."
            )
        return self(batch)

    def finalize(self, metrics: dict[str, Any]) -> Mapping[str, Any]:
        """More metrics, from one loader's finished `metrics`. Names have no prefix, as in `metrics["loss"]`.

        They are numbers, but for matrices and the rows of each `Cat`, which are tensors.
        """
        return {}

    def optimizers(self, make: Callable[..., Optimizer]) -> Optimizer | Sequence[Optimizer] | Sequence[Phase]:
        """The optimizer, several that step on one loss, or phases.

        `make(params_or_groups, **changes)` builds the configured optimizer.
        """
        return make(self.parameters())

    def training_flops(self, batch: Any) -> float:
        """The FLOPs of the forward and backward pass on `batch`, as the loader gave it. Define it for `perf/tflops`."""
        return 0.0

    def __getstate__(self) -> dict[str, Any]:
        # A copy or a pickle of the task must not include the run.
        return {key: value for key, value in super().__getstate__().items() if key not in ("run", "_run_device")}
