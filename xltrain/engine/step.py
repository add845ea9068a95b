"""One training step, from its micro-batches to new weights.

`TrainStep` moves the micro-batches to the device and runs a `PhaseUpdate` for each phase (most tasks have one). That
does the tensor work, in this order: forward and backward on each micro-batch, the gradient all-reduce, the weighted
mean, clipping, and the optimizer's step. It never counts, logs or syncs a device, so that it can be captured and
replayed. `TrainStep` does the bookkeeping around it, and `nonfinite.py` checks the results.

A micro-batch's weight is the number of items that its loss is a mean over (`Out.weight`): by default its samples, or
its unmasked labels. To capture a step is to record it, as a CUDA graph or an XLA program, and replay it without Python.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from xltrain._compat.updates import divide_each, multiply_each
from xltrain._utils.parameters import params_of
from xltrain.accel import Scalar, Stepper
from xltrain.data.micro_batches import MicroBatches
from xltrain.distributed.strategy import Batches, LossScaler
from xltrain.engine.capture.capture import Capture
from xltrain.engine.context import RunContext
from xltrain.engine.flops import FlopMeter
from xltrain.engine.gradient_hooks import GradientHooks
from xltrain.engine.metrics import MetricAccumulator, StepMetrics, detached_out
from xltrain.engine.nonfinite import NO_NORM, NonFiniteGuard
from xltrain.engine.optim import OptimizerModes, Optimizers, needs_closure
from xltrain.errors import ConfigError
from xltrain.task import Out, Phase

UpdateResult = tuple[Scalar, Scalar]
"""`loss_check`, a number that only tells whether all losses were finite, and the gradient norm before clipping."""


class TrainStep:
    """Runs training steps, and accumulates their metrics until they are logged."""

    def __init__(
        self, context: RunContext, phases: list[Phase], guard: NonFiniteGuard, scaler: LossScaler | None
    ) -> None:
        self._strategy, self._accel, self._guard = context.strategy, context.accel, guard
        self._names = names = context.logger.names
        self._step_metrics = StepMetrics(context.accel, names)
        self.flops = FlopMeter(context)
        # The device may change an optimizer's settings here, so the schedulers and the saved state must come later.
        self._updates = _build_updates(context, phases, self._step_metrics, guard, scaler)
        for update in self._updates:
            update.gradients = self.flops.counting(update.gradients, update.phase.every)
        self.optimizers = Optimizers(phases, context.schedule, context.run, context.strategy)
        self.modes = OptimizerModes(context.run.optimizers, context.accel)
        self.modes.train()  # Before the saved state is loaded, so that the switch moves no weight.
        self._step_schedules = self.optimizers.scheduled_every("step")
        self._on_update = context.hooks.caller("on_update")
        self._capture = context.captures.for_training([phase.step for phase in phases], context.hooks)
        self.metrics = MetricAccumulator(context.accel, finite_only=guard.skipping)
        self._learning_rates: dict[PhaseUpdate, list[Any]] = {}
        self._loss_names = [f"{update.prefix}loss" for update in self._updates]
        self.has_trained = any(name in context.logger.latest for name in self._loss_names)
        """Whether all processes know of a batch with a weight above 0 and a finite loss."""
        for update in self._updates:
            names.taken.update([update.prefix + name for name in ("loss", "grad_norm", "grad_norm_max")])
            names.taken.update(update.lr_names())
        if guard.skipping:
            names.taken.add("train/skipped_steps")

    def run(self, micro_batches: MicroBatches, number: int) -> None:
        """Train on `micro_batches`. `number` is this step's number in the run, counted from 1."""
        self._strategy.batches_trained += len(micro_batches.batches)
        self._guard.batches = micro_batches.batches
        if self.modes.switchable:
            self.modes.train()
        if self._capture is not None:
            self._run_captured(self._capture, micro_batches, number)
            return
        batches = self._strategy.batches_to_device(
            micro_batches.batches, micro_batches.sizes, micro_batches.same_shapes, micro_batches.counts
        )
        for update in self._updates:
            if number % update.phase.every == 0:
                self._record_update(update, update.apply(batches), number)
        for schedule in self._step_schedules:
            schedule.advance()
        if self._on_update is not None:
            self._on_update()
        self._accel.finish_step(True)

    def take_results(self) -> list[tuple[Any, Out]]:
        """If the run has an `on_batch_end`, each micro-batch of the last step with its result."""
        by_phase = {update.phase.name: update.results.copy() for update in self._updates if update.results}
        for update in self._updates:
            update.results.clear()
        if "" in by_phase:
            return by_phase[""]
        results = []
        for rows in zip(*by_phase.values(), strict=True):
            metrics: dict[str, Any] = {}
            for phase, (_, out) in zip(by_phase, rows, strict=True):
                metrics |= {f"{phase}/{name}": value for name, value in {**out.metrics, "loss": out.loss}.items()}
            batch, first = rows[0]
            results.append((batch, Out(None, first.weight, metrics)))
        return results

    def begin_epoch(self) -> None:
        if self._capture is not None:
            self._capture.begin_round()

    def check_trained(self, steps: int) -> bool:
        """False if a phase has run in `steps` steps, but on no batch with a weight above 0. This is a collective."""
        if not self.has_trained:
            self._guard.check_pending()
            self.has_trained = any(self._strategy.step_comm.all_gather(self.metrics.has_weight(self._loss_names)))
        return self.has_trained or steps < min(update.phase.every for update in self._updates)

    def reduce_metrics(self) -> dict[str, Any]:
        """The training metrics since the last call, over all processes."""
        self._guard.check_pending()
        metrics = self.metrics.reduce(self._strategy.step_comm)
        self.has_trained = self.has_trained or any(name in metrics for name in self._loss_names)
        for update in self._updates:
            for name, lr in zip(update.lr_names(), self._learning_rates.pop(update, ()), strict=False):
                if name in metrics:  # A user's metric had the name before this parameter group was added.
                    metrics[self._names.renamed(name)] = metrics[name]
                self._names.taken.add(name)
                metrics[name] = float(lr)
        if self._guard.skipping and metrics:
            metrics["train/skipped_steps"] = self._guard.skipped
        return metrics

    def close(self) -> None:
        self._guard.batches = []
        for update in self._updates:
            update.close()

    def _run_captured(self, capture: Capture, micro_batches: MicroBatches, number: int) -> None:
        """As `run`, but with all tensor work in one function, which `capture` may replace by a replay."""
        due = tuple([update for update in self._updates if number % update.phase.every == 0])

        def work(batches: Batches) -> list[Any]:
            results = [update.apply(batches) or (None, None) for update in due]
            if self._on_update is not None:
                self._on_update()
            return [part for result in results for part in result]

        parts = capture.step(micro_batches, due, work, self._step_metrics)
        for update, loss_check, norm in zip(due, parts[::2], parts[1::2], strict=True):
            self._record_update(update, None if norm is None else (loss_check, norm), number)
        for schedule in self._step_schedules:
            schedule.advance()

    def _record_update(self, update: PhaseUpdate, result: UpdateResult | None, number: int) -> None:
        """After an update: collect its metrics and learning rates, and have the guard check its loss and norm."""
        if result is not None:
            loss_check, norm = result
            self._guard.check_update(number, update.phase.name, loss_check, norm, self._step_metrics.values)
        self.metrics.take(self._step_metrics)
        if result is not None:
            self.metrics.add(update.prefix + "grad_norm", norm, 1, True)
            self._learning_rates[update] = [group["lr"] for each in update.optimizers for group in each.param_groups]


class PhaseUpdate:
    """The tensor work of one phase.

    Two conditions cancel an update: `empty`, if the batches' total weight is 0, and `nonfinite`. On the CPU both are
    known at once. On a device they are boolean tensors, which the optimizer's step takes, so the host need not wait.
    A callback's veto is passed on as `nonfinite`.

    `sparse` says whether gradients may be sparse. `unoptimized` are parameters with gradients but no optimizer.
    """

    def __init__(
        self,
        context: RunContext,
        phase: Phase,
        optimizer_step: Stepper,
        *,
        step_metrics: StepMetrics,
        guard: NonFiniteGuard,
        scaler: LossScaler | None,
        sparse: bool,
        unoptimized: list[Tensor],
    ) -> None:
        self.phase = phase
        self.optimizers = phase.optimizers
        self.prefix = f"train/{phase.name}/" if phase.name else "train/"
        self._step = context.prepare_step(phase.step)
        self._optimizer_step = optimizer_step
        self._strategy = context.strategy
        self._step_metrics = step_metrics
        self._guard = guard
        self._scaler = scaler
        self._sparse = sparse
        self._unoptimized = unoptimized
        self._clip_val = context.settings.gradient_clip_val
        self._clips_by_value = context.settings.gradient_clip_algorithm == "value"
        self._keeps_results = bool(context.hooks.named("on_batch_end"))
        self.results: list[tuple[Any, Out]] = []
        """For `on_batch_end`: this step's micro-batches, each with its result."""
        self._skipping = context.settings.nonfinite == "skip"
        self._on_before_update = context.hooks.caller("on_before_update")
        self._gradient_hooks = GradientHooks(context, phase.name, self.prefix, step_metrics) or None
        self._restores_buffers = _may_skip(context)
        self._has_weight = False
        """Whether the host knows that a micro-batch of this step has a weight above 0."""
        self.gradients = context.strategy.gradient_accumulator(self._forward, bool(phase.name), scaler)

    def apply(self, batches: Batches) -> UpdateResult | None:
        """Update the weights from `batches`. Returns None if the host knows that there was nothing to learn from."""
        params = params_of(*self.optimizers)
        buffers = []
        if self._restores_buffers:  # A skipped step's forward pass has spoilt BatchNorm's statistics too.
            buffers = [(each.detach(), each.detach().clone()) for each in self._strategy.weights.buffers().values()]
        result, empty, nonfinite = self._compute_gradients(batches, params)
        if result is not None:
            self._step_optimizer(empty, nonfinite, result[1])
            if nonfinite is not False:
                for buffer, before in buffers:
                    buffer.copy_(before if nonfinite is True else torch.where(nonfinite, before, buffer))
        self._zero_grad(params)
        return result

    def lr_names(self) -> list[str]:
        """The metric name of each parameter group's learning rate. Groups are numbered through all optimizers."""
        others = range(1, sum(len(each.param_groups) for each in self.optimizers))
        return [f"{self.prefix}lr", *(f"{self.prefix}lr/{group}" for group in others)]

    def close(self) -> None:
        self.gradients.close()

    def _forward(self, batch: Any, size: int | None) -> tuple[Tensor, Scalar, Scalar]:
        """Run the task's step on one micro-batch. Returns the loss, its detached value and its weight."""
        out = self._step(batch)
        loss, value, weight = self._step_metrics.add_step(self.prefix, out, size)
        if not isinstance(loss, Tensor) and (out is None or isinstance(weight, Tensor) or weight):
            raise ConfigError(
                f"The step's loss is {loss!r}, but training needs a tensor to differentiate. Return the loss "
                "tensor, or Out(None, weight=0) to pass over a batch."
            )
        if isinstance(weight, Tensor):
            # A mean over no items is NaN, and must count as 0. `sqrt` gives that 0 without a device sync, and NaN for a
            # negative weight, which the host would refuse.
            value = torch.where(weight > 0, value, weight.sqrt())
        elif weight:
            self._has_weight = True
        if self._keeps_results:
            self.results.append((batch, detached_out(out, weight)))
        return loss, value, weight

    def _compute_gradients(
        self, batches: Batches, params: list[Tensor]
    ) -> tuple[UpdateResult | None, Tensor | None, bool | Tensor]:
        """Leave the clipped, weighted mean gradient in each `grad`. Returns the result, `empty` and `nonfinite`."""
        self._has_weight = False
        # Gradient accumulation, then the all-reduce. The gradients are now weighted sums.
        total_weight, loss_check = self.gradients.compute(batches, params)
        whole_grads = _dense_gradients(params, self._sparse)
        grads = self._strategy.local_grads(whole_grads)
        if not grads or not (isinstance(total_weight, Tensor) or total_weight):
            return None, None, False
        # `empty` costs an unfused optimizer a device sync, so it is None if this rank knows of a weight above 0.
        # Under fp16 it is always passed, since all ranks must take the same branch in `_step_optimizer`.
        may_be_empty = not self._has_weight or self._scaler is not None
        empty = total_weight == 0 if may_be_empty and isinstance(total_weight, Tensor) else None
        self._average(grads, total_weight, empty, loss_check)
        norm = self._strategy.grad_norm(whole_grads)
        nonfinite = _is_nonfinite(loss_check, norm, self._skipping, self._scaler is not None)
        if empty is not None and isinstance(nonfinite, Tensor):
            nonfinite = nonfinite & ~empty
        if nonfinite is True:
            self._guard.inspect_gradients()
        else:
            if self._gradient_hooks is not None:
                nonfinite = self._gradient_hooks.call(norm, nonfinite)
            if self._clip_val and self._clips_by_value:
                for grad in grads:
                    grad.clamp_(-self._clip_val, self._clip_val)
            elif self._clip_val:
                _clip(grads, self._clip_val / (norm + 1e-6))
            if self._on_before_update is not None:
                self._on_before_update()
        if empty is not None:
            norm = torch.where(empty, NO_NORM, norm)
        return (loss_check, norm), empty, nonfinite

    def _average(self, grads: list[Tensor], total_weight: Scalar, empty: Tensor | None, loss_check: Scalar) -> None:
        """Divide the summed gradients by their total weight, and under fp16 by the loss scale."""
        scaler = self._scaler
        if scaler is not None:
            # The scaler skips a NaN loss only if the gradients are NaN too.
            total_weight = total_weight + 0 * loss_check
        if not isinstance(total_weight, Tensor):
            if total_weight != 1:
                divide_each(grads, total_weight)
        elif total_weight.dtype != torch.bool:
            divide_each(grads, total_weight if empty is None else torch.where(empty, 1.0, total_weight))
        elif empty is not None and self._on_before_update is not None:
            # A boolean total means that the gradients are a mean already. Only a hook would see an empty step's NaN.
            for grad in grads:
                grad.masked_fill_(empty, 0)
        if scaler is not None:
            for optimizer in self.optimizers:
                scaler.scaler.unscale_(optimizer)

    def _step_optimizer(self, empty: Tensor | None, nonfinite: bool | Tensor, norm: Scalar) -> None:
        """Change the weights, unless the update is cancelled. A `Stepper`'s argument is the condition to skip on."""
        scaler = self._scaler
        if scaler is None:
            if isinstance(nonfinite, Tensor):
                self._optimizer_step(nonfinite if empty is None else empty | nonfinite)
            elif not nonfinite:
                self._optimizer_step(empty)
            return
        # The scaler's own step would skip only the optimizer that has an overflow. `NO_NORM` is not finite either.
        if isinstance(norm, Tensor):
            self._optimizer_step(~norm.isfinite() | nonfinite)
        elif math.isfinite(norm) and not nonfinite:
            self._optimizer_step(None)
        scaler.scaler.update()

    def _zero_grad(self, params: list[Tensor]) -> None:
        for param in params:
            param.grad = None
        for param in self._unoptimized:
            param.grad = None


class _AbortStep(Exception):
    """Breaks off `optimizer.step(closure)` at a non-finite loss."""


class _ClosureUpdate(PhaseUpdate):
    """For an optimizer that evaluates the loss several times a step, as LBFGS does.

    Each call of the closure runs all micro-batches on all processes. The metrics are those of its first call.
    """

    _loss_sum = _weight_sum = 0.0

    def apply(self, batches: Batches) -> UpdateResult | None:
        params = params_of(*self.optimizers)
        results: list[UpdateResult | None] = []

        def closure() -> Tensor:
            self._zero_grad(params)
            self._loss_sum = self._weight_sum = 0.0
            values_before = len(self._step_metrics.values)
            with torch.enable_grad():
                result, _, _ = self._compute_gradients(batches, params)
            if results:
                del self._step_metrics.values[values_before:], self.results[len(batches) :]
            results.append(result)
            if result is None:
                self._zero_grad(params)
            elif _is_nonfinite(float(result[0]), float(result[1]), skipping=False, scaled=False):
                results[0] = result
                raise _AbortStep
            return self._mean_loss()

        with contextlib.suppress(_AbortStep):
            self.optimizers[0].step(closure)  # type: ignore[arg-type]
        self._zero_grad(params)
        return next(iter(results), None)

    def _forward(self, batch: Any, size: int | None) -> tuple[Tensor, Scalar, Scalar]:
        loss, value, weight = super()._forward(batch, size)
        if weight:
            self._loss_sum += float(value) * float(weight)
            self._weight_sum += float(weight)
        return loss, value, weight

    def _mean_loss(self) -> Tensor:
        losses, weights = zip(*self._strategy.step_comm.all_gather((self._loss_sum, self._weight_sum)), strict=True)
        return torch.tensor(sum(losses) / (sum(weights) or 1), dtype=torch.float64)


def _may_skip(context: RunContext) -> bool:
    return context.settings.nonfinite == "skip" or bool(context.hooks.named("vetoes_update"))


def _build_updates(
    context: RunContext,
    phases: list[Phase],
    step_metrics: StepMetrics,
    guard: NonFiniteGuard,
    scaler: LossScaler | None,
) -> list[PhaseUpdate]:
    task, skipping = context.task, _may_skip(context)
    optimized = {id(param) for phase in phases for param in params_of(*phase.optimizers)}
    unoptimized: list[Tensor] = [each for each in task.parameters() if each.requires_grad and id(each) not in optimized]
    sparse = any(getattr(module, "sparse", None) is True for module in task.modules())
    steps: dict[Optimizer, Stepper] = {}
    updates = []
    for phase in phases:
        kind = PhaseUpdate
        for optimizer in phase.optimizers:
            if needs_closure(optimizer):
                _check_closure_is_possible(context, optimizer)
                kind = _ClosureUpdate
            if optimizer not in steps:
                steps[optimizer] = context.strategy.stepper(optimizer, must_hold=skipping, fuse=not sparse)
        step = _step_all([steps[optimizer] for optimizer in phase.optimizers])
        updates.append(
            kind(
                context,
                phase,
                step,
                step_metrics=step_metrics,
                guard=guard,
                scaler=scaler,
                sparse=sparse,
                unoptimized=unoptimized,
            )
        )
    task.zero_grad()
    return updates


def _step_all(steps: list[Stepper]) -> Stepper:
    def step_all(skip: Tensor | None) -> None:
        for step in steps:
            step(skip)

    return steps[0] if len(steps) == 1 else step_all


def _check_closure_is_possible(context: RunContext, optimizer: Optimizer) -> None:
    settings, accel = context.settings, context.accel
    obstacles = {
        "precision=fp16 may have to drop any of those gradients. Use precision=bf16": settings.precision == "fp16",
        "nonfinite=skip could not undo half of a step. Use nonfinite=stop": settings.nonfinite == "skip",
        "a callback's vetoes_update could not undo half of a step. Use no such callback": _may_skip(context),
        f"{accel.kind} would compile each of them anew. Use accel=cpu or accel=gpu": accel.one_program,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise ConfigError(
                f"{type(optimizer).__name__} needs a closure, and so several backward passes in a step, but "
                f"{obstacle}, or another optimizer."
            )


def _dense_gradients(params: list[Tensor], sparse: bool) -> list[Tensor]:
    """The gradients as dense tensors, to measure and scale in place. Of a sparse one, those are its values."""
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
        multiply_each(grads, factor.clamp(max=1.0))
    elif factor < 1:
        multiply_each(grads, factor)


def _is_nonfinite(loss: Scalar, norm: Scalar, skipping: bool, scaled: bool) -> bool | Tensor:
    """Whether to cancel an update for a NaN or infinite loss or gradient norm.

    For values on a device, the answer is a boolean tensor if `skipping`. Otherwise it is False, to avoid a device sync:
    `NonFiniteGuard` stops the run before those weights are saved.

    Under fp16 (`scaled`), gradients that overflow are left to the loss scaler.
    """
    if not (isinstance(loss, Tensor) or isinstance(norm, Tensor)):
        return not (math.isfinite(loss) and (scaled or math.isfinite(norm)))
    if not skipping:
        return False
    if scaled:
        return ~torch.as_tensor(loss).isfinite()
    return ~torch.as_tensor(loss * 0 + norm).isfinite()
