"""One step: from a window of batches to new weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from xltrain.accel._adam import Kernel
from xltrain.accel._base import Loaded, Scalar
from xltrain.data._window import Window
from xltrain.engine import _weights
from xltrain.engine._finite import FiniteGuard
from xltrain.engine._gradients import Distributed, Forward, Local, Scaling
from xltrain.engine._schedules import Scheduled
from xltrain.engine._session import Session
from xltrain.engine._shortcuts import shortcut
from xltrain.engine._tally import Tally
from xltrain.errors import ConfigError
from xltrain.task import Phase, Schedule


@dataclass(slots=True)
class _Part:
    """A phase at work. A task with one optimizer has one part, without a name."""

    name: str
    prefix: str
    every: int
    optimizer: Optimizer
    gradients: Local
    shortcut: Kernel
    rates: list[Any] = field(default_factory=list)


def as_schedule(scheduler: Callable[..., Any] | Schedule | None) -> Schedule | None:
    return scheduler if scheduler is None or isinstance(scheduler, Schedule) else Schedule(scheduler)


def _phases(session: Session, factory: Callable[..., Optimizer]) -> list[Phase]:
    def make(params: Any, **changes: Any) -> Optimizer:
        listed = list(params.parameters() if isinstance(params, nn.Module) else params)
        if not listed:
            raise ConfigError(
                f"{type(session.task).__name__} gives its optimizer no parameters. Assign the model to an attribute of "
                "the task, after super().__init__()."
            )
        return factory(listed, **changes)

    made: Any = session.task.optimizers(make)
    if isinstance(made, Optimizer):
        return [Phase("", made, session.task.step)]
    phases = list(made) if isinstance(made, Sequence) else [made]
    names = [phase.name for phase in phases if isinstance(phase, Phase) and phase.name]
    if not phases or len(set(names)) < len(phases):
        raise ConfigError(
            f"optimizers() returned {', '.join(type(each).__name__ for each in phases) or 'nothing'}, but it must give "
            'one optimizer, or phases with different names. Return [Phase("name", optimizer, step), ...].'
        )
    return phases


class Updater:
    """Owns the optimizers, their schedules and the running training metrics."""

    def __init__(
        self, session: Session, finite: FiniteGuard, factory: Callable[..., Optimizer], schedule: Schedule | None
    ) -> None:
        self._session, self._accel, self._run = session, session.accel, session.run
        self._finite = finite
        self.tally = Tally(session.accel, finite_only=self._finite.skipping)
        self.batches_trained = 0
        self._clip = session.settings.gradient_clip_val
        self._scaling = Scaling(session) if session.settings.precision == "fp16" else None
        self._before_update = session.hooks("on_before_update")
        self._after_update = session.hooks("_on_update")
        self._sparse = any(getattr(module, "sparse", None) is True for module in session.task.modules())
        self._group = None
        if session.metric_peers.world_size > 1:
            if self._sparse:
                raise ConfigError(
                    "The task has an embedding with sparse=True, which works on one process only. Use sparse=False."
                )
            self._group = self._accel._gradient_group(session.peers)
        phases = _phases(session, factory)
        self._scheduled: list[Scheduled] = []
        kernels: dict[Optimizer, Kernel | None] = {}
        for phase in phases:
            if phase.optimizer not in self._run.optimizers:
                kernels[phase.optimizer] = (
                    None if self._sparse else self._accel._tune(phase.optimizer, self._finite.skipping)
                )
                self._run.optimizers.append(phase.optimizer)
                self._scheduled.append(Scheduled(session, phase.optimizer, as_schedule(phase.scheduler) or schedule))
        self._parts = [self._part(phase, kernels[phase.optimizer]) for phase in phases]
        self._each_step = self.scheduled("step")
        trained = {
            id(param) for each in self._run.optimizers for group in each.param_groups for param in group["params"]
        }
        self._untrained = [
            param for param in session.task.parameters() if param.requires_grad and id(param) not in trained
        ]
        session.task.zero_grad()

    def _part(self, phase: Phase, kernel: Kernel | None) -> _Part:
        prefix = f"train/{phase.name}/" if phase.name else "train/"
        forward, only_own = self._forward(self._session.prepared(phase.step), prefix), bool(phase.name)
        if self._group is None:
            gradients = Local(forward, only_own, self._scaling)
        else:
            gradients = Distributed(forward, only_own, self._scaling, self._session, self._group)
        return _Part(phase.name, prefix, phase.every, phase.optimizer, gradients, shortcut(phase.optimizer, kernel))

    def _forward(self, step: Callable[[Any], Any], prefix: str) -> Forward:
        add_step = self.tally.add_step

        def forward(batch: Any, size: int | None) -> tuple[Tensor, Scalar, Scalar]:
            out = step(batch)
            loss, _, weight = result = add_step(prefix, out, size)
            if not isinstance(loss, Tensor) and (out is None or isinstance(weight, Tensor) or weight):
                raise ConfigError(
                    f"The step's loss is {loss!r}, but training needs a tensor to differentiate. Return the loss "
                    "tensor, or Out(None, weight=0) to pass over a batch."
                )
            return result

        return forward

    def scheduled(self, interval: str) -> list[Scheduled]:
        return [each for each in self._scheduled if each.interval == interval]

    def apply(self, window: Window) -> None:
        batches = self._accel._load(window.batches, window.sizes, window.same_shapes)
        self.batches_trained += len(window.batches)
        step = self._run.step + 1
        for part in self._parts:
            if step % part.every == 0:
                self._update(part, batches, step)
        for scheduled in self._each_step:
            scheduled.advance()
        for hook in self._after_update:
            hook(self._run)
        self._accel._finish_step(True)

    def _update(self, part: _Part, batches: Loaded, step: int) -> None:
        groups = part.optimizer.param_groups
        params = groups[0]["params"] if len(groups) == 1 else [param for group in groups for param in group["params"]]
        # A skipped step's forward pass has spoiled BatchNorm's statistics too.
        buffers = self._copy_buffers() if self._finite.skipping else ()
        total, losses = part.gradients.backward(batches, params)
        grads = self._gradients(params)
        if grads and (isinstance(total, Tensor) or total):
            norm = self._normalise(part.optimizer, grads, total, losses)
            bad = self._finite.is_bad(step, part.name, losses, norm)
            self.tally.add(part.prefix + "grad_norm", norm, 1, True)
            if bad is not True:
                self._clip_gradients(grads, norm)
                for hook in self._before_update:
                    hook(self._run)
            part.rates = [group["lr"] for group in groups]
            self._step(part, bad, total)
            if bad is not False:
                for buffer, before in buffers:
                    buffer.copy_(before if bad is True else torch.where(bad, before, buffer))
        for param in params:
            param.grad = None
        for param in self._untrained:
            param.grad = None

    def _copy_buffers(self) -> list[tuple[Tensor, Tensor]]:
        return [(buffer.detach(), buffer.detach().clone()) for buffer in _weights.buffers(self._session.task).values()]

    def _gradients(self, params: list[Tensor]) -> list[Tensor]:
        """Dense tensors through which the gradients can be measured and scaled."""
        grads = [grad for param in params if (grad := param.grad) is not None]
        if self._sparse:
            for param in params:
                if param.grad is not None and param.grad.is_sparse:
                    param.grad = param.grad.coalesce()
            grads = [grad._values() if grad.is_sparse else grad for param in params if (grad := param.grad) is not None]
        return grads

    def _normalise(self, optimizer: Optimizer, grads: list[Tensor], total: Scalar, losses: Scalar) -> Scalar:
        """Turn summed gradients into their weighted mean, and give its norm."""
        if self._scaling is not None:
            total = total + 0 * losses  # The scaler skips a step only if it sees the gradients spoiled.
        if isinstance(total, Tensor):
            torch._foreach_div_(grads, torch.where(total == 0, 1.0, total))
        elif total != 1:
            torch._foreach_div_(grads, total)
        if self._scaling is not None:
            self._scaling.scaler.unscale_(optimizer)
        return self._accel._norm(grads)

    def _clip_gradients(self, grads: list[Tensor], norm: Scalar) -> None:
        if self._clip:
            factor = self._clip / (norm + 1e-6)
            if isinstance(factor, Tensor):
                torch._foreach_mul_(grads, factor.clamp(max=1.0))
            elif factor < 1:
                torch._foreach_mul_(grads, factor)

    def _step(self, part: _Part, bad: bool | Tensor, total: Scalar) -> None:
        if self._scaling is not None:
            self._scaling.scaler.step(part.optimizer)
            self._scaling.scaler.update()
        elif bad is not True:
            hold: Any = (total == 0) | bad if isinstance(total, Tensor) else None if bad is False else bad
            if part.shortcut(hold):
                return
            if hold is None:
                part.optimizer.step()
            else:
                self._accel._step_unless(part.optimizer, hold, must=self._finite.skipping)

    def collect(self) -> dict[str, float]:
        """The training metrics since they were last collected, over all processes."""
        self._finite.check()
        metrics = self.tally.collect(self._session.metric_peers)
        for part in self._parts:
            for at, rate in enumerate(part.rates):
                metrics[f"{part.prefix}lr/{at}" if at else f"{part.prefix}lr"] = float(rate)
            part.rates = []
        if self._finite.skipping and metrics:
            metrics["train/skipped_steps"] = self._finite.skipped
        return metrics

    def state_dict(self) -> dict[str, Any]:
        scaling = self._scaling and {"scaler": self._scaling.scaler.state_dict(), "unit": self._scaling.unit}
        optimizers = [each.state_dict() for each in self._scheduled]
        return {"optimizers": optimizers, "scaling": scaling, "skipped_steps": self._finite.skipped}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["optimizers"]) != len(self._scheduled):
            raise ConfigError(
                f"The checkpoint has {len(state['optimizers'])} optimizers, but the task makes {len(self._scheduled)}. "
                "Use init in place of resume to take the weights alone."
            )
        for scheduled, saved in zip(self._scheduled, state["optimizers"], strict=True):
            scheduled.load_state_dict(saved)
        if self._scaling is not None and state["scaling"] is not None:
            self._scaling.scaler.load_state_dict(state["scaling"]["scaler"])
            self._scaling.unit = state["scaling"]["unit"]
        self._finite.skipped = state["skipped_steps"]

    def close(self) -> None:
        for part in self._parts:
            part.gradients.close()
        self._group = None
