"""One step, from a window of batches to new weights: the host's bookkeeping around each phase's `Update`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from xltrain.accel import Accelerator, OptimizerStep, Scalar
from xltrain.data._window import MicroBatches
from xltrain.distributed.strategy import Batches, LossScaler, Strategy
from xltrain.engine.capture.capture import Capture
from xltrain.engine.metrics import MOST_PENDING, MetricAccumulator, Names, StepMetrics, on_host, weighted_by_labels
from xltrain.engine.optim import Modes, Schedules, needs_closure, params_of
from xltrain.errors import ConfigError, NonFiniteError
from xltrain.settings import Settings
from xltrain.task import Phase, Task


def _rate_names(update: Update) -> list[str]:
    others = range(1, len(update.phase.optimizer.param_groups))
    return [f"{update.prefix}lr", *(f"{update.prefix}lr/{group}" for group in others)]


class TrainStep:
    """Makes steps, and keeps the running training metrics."""

    def __init__(
        self,
        updates: list[Update],
        *,
        figures: StepMetrics,
        names: Names,
        schedules: Schedules,
        modes: Modes,
        finite: FiniteGuard,
        after_update: Callable[[], None] | None,
        strategy: Strategy,
        accel: Accelerator,
        capture: Capture | None,
    ) -> None:
        self.tally = MetricAccumulator(accel, finite_only=finite.skipping)
        self.has_trained = False
        """Whether all processes know of a batch with a weight above 0 and a finite loss."""
        self.loss_names = [f"{update.prefix}loss" for update in updates]
        self._updates = updates
        self._figures = figures
        self._names = names
        self._each_step = schedules.at("step")
        self._modes = modes
        self._finite = finite
        self._after_update = after_update
        self._strategy = strategy
        self._accel = accel
        self._capture = capture
        self._rates: dict[Update, list[Any]] = {}
        for update in updates:
            names.taken.update([f"{update.prefix}loss", f"{update.prefix}grad_norm", *_rate_names(update)])
        if finite.skipping:
            names.taken.add("train/skipped_steps")

    def step(self, window: MicroBatches, number: int) -> None:
        """Make the run's step `number`, counted from 1."""
        self._strategy.batches_trained += len(window.batches)
        if self._modes.switched:
            self._modes.train()
        if self._capture is not None:
            self._step_through(self._capture, window, number)
            return
        batches = self._strategy.batches_to_device(window.batches, window.sizes, window.same_shapes)
        for update in self._updates:
            if number % update.phase.every == 0:
                self._note(update, update.apply(batches), number)
        for scheduled in self._each_step:
            scheduled.advance()
        if self._after_update is not None:
            self._after_update()
        self._accel.finish_step(True)

    def begin_epoch(self) -> None:
        if self._capture is not None:
            self._capture.begin_round()

    def _step_through(self, capture: Capture, window: MicroBatches, number: int) -> None:
        """The same step with all of its tensor work first, as that may be replayed."""
        due = tuple([update for update in self._updates if number % update.phase.every == 0])

        def work(batches: Batches) -> list[Any]:
            outcomes = [update.apply(batches) or (None, None) for update in due]
            if self._after_update is not None:
                self._after_update()
            return [part for outcome in outcomes for part in outcome]

        parts = capture.step(window, due, work, self._figures)
        for update, losses, norm in zip(due, parts[::2], parts[1::2], strict=True):
            self._note(update, None if norm is None else (losses, norm), number)
        for scheduled in self._each_step:
            scheduled.advance()

    def _note(self, update: Update, outcome: Outcome | None, number: int) -> None:
        self.tally.take(self._figures)
        if outcome is not None:
            losses, norm = outcome
            self._finite.judge(number, update.phase.name, losses, norm)
            self.tally.add(update.prefix + "grad_norm", norm, 1, True)
            self._rates[update] = [group["lr"] for group in update.phase.optimizer.param_groups]

    def check_trained(self, steps: int) -> bool:
        """Bring `has_trained` up to date, on all processes together. False if a phase has run, and to no effect."""
        if not self.has_trained:
            self._finite.check()
            self.has_trained = any(self._strategy.step_comm.all_gather(self.tally.has_weight(self.loss_names)))
        return self.has_trained or steps < min(update.phase.every for update in self._updates)

    def collect(self) -> dict[str, Any]:
        """The training metrics since they were last collected, over all processes."""
        self._finite.check()
        metrics = self.tally.collect(self._strategy.step_comm)
        self.has_trained = self.has_trained or any(name in metrics for name in self.loss_names)
        for update in self._updates:
            for name, rate in zip(_rate_names(update), self._rates.pop(update, ()), strict=False):
                if name in metrics:  # A group that was added in mid-run has taken the name.
                    metrics[self._names.apart(name)] = metrics[name]
                self._names.taken.add(name)
                metrics[name] = float(rate)
        if self._finite.skipping and metrics:
            metrics["train/skipped_steps"] = self._finite.skipped
        return metrics

    def close(self) -> None:
        for update in self._updates:
            update.close()


Outcome = tuple[Scalar, Scalar]
"""A number that is finite if the losses were, and the gradient's norm before clipping."""


def _in_place(name: str) -> Callable[[list[Tensor], Scalar], object]:
    """An operator on each of a list of tensors: by torch's private name for that, or one by one if it has gone."""

    def one_by_one(tensors: list[Tensor], other: Scalar) -> None:
        for tensor in tensors:
            getattr(tensor, name)(other)

    return getattr(torch, f"_foreach_{name}", one_by_one)


_divide, _multiply = _in_place("div_"), _in_place("mul_")


def _reason_to_hold(empty: Tensor | None, bad: bool | Tensor) -> Tensor | None:
    """A flag on the device that cancels the update, or None if the host knows that it goes ahead."""
    if not isinstance(bad, Tensor):
        return empty
    return bad if empty is None else empty | bad


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What holds for the updates of all phases."""

    clip: float | None
    skipping: bool
    sparse: bool
    scaling: LossScaler | None
    before_update: Callable[[], None] | None
    untrained: list[Tensor]
    """Parameters that get gradients, but belong to no optimizer."""


class Update:
    """One phase at work. `step` is its function, ready for the device, and `optimizer_step` its optimizer's."""

    def __init__(
        self,
        phase: Phase,
        step: Callable[[Any], Any],
        optimizer_step: OptimizerStep,
        rules: Rules,
        strategy: Strategy,
        figures: StepMetrics,
    ) -> None:
        self.phase = phase
        self.prefix = f"train/{phase.name}/" if phase.name else "train/"
        self._step = step
        self._optimizer_step = optimizer_step
        self._rules = rules
        self._strategy = strategy
        self._figures = figures
        self._has_weight = False
        """Whether the host knows of a batch of this step with a weight above 0."""
        self._gradients = strategy.gradient_accumulator(self._forward, bool(phase.name), rules.scaling)

    def apply(self, batches: Batches) -> Outcome | None:
        """Update the weights from `batches`. None says that the host knows that there was nothing to learn from."""
        rules, params = self._rules, params_of(self.phase.optimizer)
        buffers = []
        if rules.skipping:  # A skipped step's forward pass has spoiled BatchNorm's statistics too.
            buffers = [(each.detach(), each.detach().clone()) for each in self._strategy.weights.buffers().values()]
        outcome, empty, bad = self._final_gradients(batches, params)
        if outcome is not None:
            self._step_optimizer(empty, bad, outcome[1])
            if bad is not False:
                for buffer, before in buffers:
                    buffer.copy_(before if bad is True else torch.where(bad, before, buffer))
        self._clear(params)
        return outcome

    def close(self) -> None:
        self._gradients.close()

    def _forward(self, batch: Any, size: int | None) -> tuple[Tensor, Scalar, Scalar]:
        out = self._step(batch)
        loss, value, weight = self._figures.add_step(self.prefix, out, size)
        if not isinstance(loss, Tensor) and (out is None or isinstance(weight, Tensor) or weight):
            raise ConfigError(
                f"The step's loss is {loss!r}, but training needs a tensor to differentiate. Return the loss "
                "tensor, or Out(None, weight=0) to pass over a batch."
            )
        if isinstance(weight, Tensor):
            # A mean over no items is NaN, and counts as 0. A negative weight, which the host would refuse, becomes NaN.
            value = torch.where(weight > 0, value, weight.sqrt())
        elif weight:
            self._has_weight = True
        return loss, value, weight

    def _final_gradients(
        self, batches: Batches, params: list[Tensor]
    ) -> tuple[Outcome | None, Tensor | None, bool | Tensor]:
        """Leave the clipped, weighted mean in each `grad`.

        Also gives whether the total weight is 0, if only the device knows; and whether the update is spoiled.
        """
        rules, self._has_weight = self._rules, False
        total, losses = self._gradients.compute(batches, params)
        grads = self._strategy.local_grads(_dense_gradients(params, rules.sparse))
        if not grads or not (isinstance(total, Tensor) or total):
            return None, None, False
        # A flag makes the host wait if the optimizer is not fused. Under fp16, all processes must take the same way.
        may_be_empty = not self._has_weight or rules.scaling is not None
        empty = total == 0 if may_be_empty and isinstance(total, Tensor) else None
        self._average(grads, total, empty, losses)
        norm = self._strategy.grad_norm(grads)
        bad = must_leave_out(losses, norm, rules.skipping, rules.scaling is not None)
        if empty is not None and isinstance(bad, Tensor):
            bad = bad & ~empty
        if bad is not True:
            if rules.clip:
                _clip(grads, rules.clip / (norm + 1e-6))
            if rules.before_update is not None:
                rules.before_update()
        if empty is not None:
            norm = torch.where(empty, NO_NORM, norm)
        return (losses, norm), empty, bad

    def _average(self, grads: list[Tensor], total: Scalar, empty: Tensor | None, losses: Scalar) -> None:
        scaling = self._rules.scaling
        if scaling is not None:
            total = total + 0 * losses  # The scaler skips a step only if it sees the gradients spoiled.
        if not isinstance(total, Tensor):
            if total != 1:
                _divide(grads, total)
        elif total.dtype != torch.bool:
            _divide(grads, total if empty is None else torch.where(empty, 1.0, total))
        elif empty is not None and self._rules.before_update is not None:
            for grad in grads:  # Only a hook would see the NaN of a step that is held.
                grad.masked_fill_(empty, 0)
        if scaling is not None:
            scaling.scaler.unscale_(self.phase.optimizer)

    def _step_optimizer(self, empty: Tensor | None, bad: bool | Tensor, norm: Scalar) -> None:
        scaling = self._rules.scaling
        if scaling is None:
            if bad is not True:
                self._optimizer_step(_reason_to_hold(empty, bad))
            return
        if empty is None:
            scaling.scaler.step(self.phase.optimizer)
        else:  # The scaler's own step would be held only by an overflow. `NO_NORM` is not finite either.
            self._optimizer_step(~torch.as_tensor(norm).isfinite())
        scaling.scaler.update()

    def _clear(self, params: list[Tensor]) -> None:
        for param in params:
            param.grad = None
        for param in self._rules.untrained:
            param.grad = None


def _dense_gradients(params: list[Tensor], sparse: bool) -> list[Tensor]:
    """Dense tensors through which the gradients, which may be `sparse`, can be measured and scaled."""
    grads = []
    for param in params:
        grad = param.grad
        if grad is None:
            continue
        if sparse and grad.is_sparse:
            param.grad = grad = grad.coalesce()
            grad = grad.values()
        grads.append(grad)
    return grads


def _clip(grads: list[Tensor], factor: Scalar) -> None:
    if isinstance(factor, Tensor):
        _multiply(grads, factor.clamp(max=1.0))
    elif factor < 1:
        _multiply(grads, factor)


class _Spoiled(Exception):
    """Breaks off the optimizer's step."""


def check_possible(optimizer: Optimizer, settings: Settings, accel: Accelerator) -> None:
    obstacles = {
        "precision=fp16 may have to drop any of those gradients. Use precision=bf16": settings.precision == "fp16",
        "nonfinite=skip could not undo half of a step. Use nonfinite=stop": settings.nonfinite == "skip",
        f"{accel.kind} would compile each of them anew. Use accel=cpu or accel=gpu": accel.one_program,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise ConfigError(
                f"{type(optimizer).__name__} needs a closure, and so several backward passes in a step, but "
                f"{obstacle}, or another optimizer."
            )


class ClosureUpdate(Update):
    """The closure runs all of the step's batches on all processes. The metrics are those of its first call."""

    _loss_sum = _weight_sum = 0.0

    def apply(self, batches: Batches) -> Outcome | None:
        params = params_of(self.phase.optimizer)
        outcomes: list[Outcome | None] = []

        def closure() -> Tensor:
            self._clear(params)
            self._loss_sum = self._weight_sum = 0.0
            figures_before = len(self._figures.values)
            with torch.enable_grad():
                outcome, _, _ = self._final_gradients(batches, params)
            if outcomes:
                del self._figures.values[figures_before:]
            outcomes.append(outcome)
            if outcome is None:
                self._clear(params)
            elif must_leave_out(float(outcome[0]), float(outcome[1]), skipping=False, scaled=False):
                outcomes[0] = outcome
                raise _Spoiled
            return self._mean_loss()

        with contextlib.suppress(_Spoiled):
            self.phase.optimizer.step(closure)  # type: ignore[arg-type]
        self._clear(params)
        return next(iter(outcomes), None)

    def _forward(self, batch: Any, size: int | None) -> tuple[Tensor, Scalar, Scalar]:
        loss, value, weight = super()._forward(batch, size)
        if weight:
            self._loss_sum += float(value) * float(weight)
            self._weight_sum += float(weight)
        return loss, value, weight

    def _mean_loss(self) -> Tensor:
        losses, weights = zip(*self._strategy.step_comm.all_gather((self._loss_sum, self._weight_sum)), strict=True)
        return torch.tensor(sum(losses) / (sum(weights) or 1), dtype=torch.float64)


def build_updates(
    task: Task,
    phases: list[Phase],
    *,
    settings: Settings,
    accel: Accelerator,
    strategy: Strategy,
    figures: StepMetrics,
    scaling: LossScaler | None,
    before_update: Callable[[], None] | None,
) -> list[Update]:
    """One for each phase. The device may change an optimizer's settings here, so its state is loaded afterwards."""
    trained = {id(param) for phase in phases for param in params_of(phase.optimizer)}
    rules = Rules(
        clip=settings.gradient_clip_val,
        skipping=settings.nonfinite == "skip",
        sparse=any(getattr(module, "sparse", None) is True for module in task.modules()),
        scaling=scaling,
        before_update=before_update,
        untrained=[param for param in task.parameters() if param.requires_grad and id(param) not in trained],
    )
    steppers: dict[Optimizer, OptimizerStep] = {}
    updates = []
    for phase in phases:
        optimizer, kind = phase.optimizer, Update
        if needs_closure(optimizer):
            check_possible(optimizer, settings, accel)
            kind = ClosureUpdate
        if optimizer not in steppers:
            steppers[optimizer] = strategy.stepper(optimizer, must_hold=rules.skipping, fuse=not rules.sparse)
        step = strategy.prepare_step(phase.step, settings.compute_precision, settings.compile)
        step = weighted_by_labels(step, task, task.run.say)
        updates.append(kind(phase, step, steppers[optimizer], rules, strategy, figures))
    task.zero_grad()
    return updates


_REMEDY = 'Lower the learning rate, set gradient_clip_val, or check the data; nonfinite="skip" leaves such steps out.'

NO_NORM = -math.inf
"""Stands for the gradient norm of a step whose whole weight was 0 on a device. It is neither logged nor an error."""


def _non_finite(weights: Mapping[str, Any]) -> set[str]:
    floats = {name: value for name, value in weights.items() if isinstance(value, Tensor) and value.is_floating_point()}
    # A finite sum clears a tensor at a fraction of the cost of looking at each element.
    return {name for name, value in floats.items() if not value.sum().isfinite() and not torch.isfinite(value).all()}


def must_leave_out(loss: Scalar, norm: Scalar, skipping: bool, scaled: bool) -> bool | Tensor:
    """Whether an update is spoiled. On a device that is a flag, or unless `skipping`, False until the next check.

    Under fp16 (`scaled`), gradients that overflow are the loss scaler's business.
    """
    if not (isinstance(loss, Tensor) or isinstance(norm, Tensor)):
        return not (math.isfinite(loss) and (scaled or math.isfinite(norm)))
    if not skipping:
        return False
    if scaled:
        return ~torch.as_tensor(loss).isfinite()
    return ~torch.as_tensor(loss * 0 + norm).isfinite()


class FiniteGuard:
    """Stops the run at a spoiled update, or counts it: at once on the host, by the next log on a device."""

    def __init__(self, skipping: bool, scaled: bool, accel: Accelerator, warn: Callable[[str, str], None]) -> None:
        self.skipping = skipping
        self.skipped = 0
        self._scaled = scaled
        self._accel = accel
        self._warn = warn
        self._last_skipped = 0
        self._pending: list[tuple[int, str, Scalar, Scalar]] = []
        self._exempt: set[str] = set()

    def exempt(self, weights: Mapping[str, Any]) -> None:
        """Accept the infinities that the task starts with, such as masks."""
        for name, value in weights.items():
            if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value):
                continue
            if not value.is_cpu:
                (value,) = self._accel.to_host([value])
            if _non_finite({name: value.detach()}) and not value.isnan().any():
                self._exempt.add(name)

    def judge(self, step: int, phase: str, loss: Scalar, norm: Scalar) -> None:
        if isinstance(loss, Tensor) or isinstance(norm, Tensor):
            self._pending.append((step, phase, loss, norm))
            if len(self._pending) >= MOST_PENDING:
                self.check()
        elif not math.isfinite(loss):
            self._spoiled(step, phase, "the loss")
        elif not (self._scaled or math.isfinite(norm) or norm == NO_NORM):
            self._spoiled(step, phase, "a gradient")

    def check(self) -> None:
        """Judge the updates whose figures were still on the device."""
        pending, self._pending = self._pending, []
        if pending:
            values = iter(on_host(self._accel, [value for entry in pending for value in entry[2:]]))
            for step, phase, _, _ in pending:
                self.judge(step, phase, next(values), next(values))

    def check_weights(self, step: int, weights: Mapping[str, Any]) -> None:
        spoiled = _non_finite(weights) - self._exempt
        if spoiled:
            raise NonFiniteError(
                f"After step {step}, {min(spoiled)} holds NaN or infinite values, so the weights were not saved. "
                "Lower the learning rate, or check the data."
            )

    def _spoiled(self, step: int, phase: str, what: str) -> None:
        if phase:
            what = f"{what} of phase {phase}"
        if not self.skipping:
            raise NonFiniteError(f"At step {step}, {what} is NaN or infinite. No such weights were saved. {_REMEDY}")
        self.skipped += step != self._last_skipped
        self._last_skipped = step
        self._warn(
            "skipped",
            f"At step {step}, {what} is NaN or infinite. Such steps are skipped, and counted in train/skipped_steps.",
        )
