"""`mode=find_lr`, the learning rate range test: raises the rate at each step, and suggests one from the loss curve."""

from __future__ import annotations

import functools
import io
import math
import shlex
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

import xltrain as xt
from xltrain._utils.console import counted, logger
from xltrain.accel import Accelerator
from xltrain.app.config.job import Job
from xltrain.app.config.unused import is_referred_to
from xltrain.app.process import FAILED
from xltrain.app.run.build import optimizers_method
from xltrain.app.run.output import display_path, run_logging
from xltrain.app.run.trial import MakeOptimizer, Trial, as_phases, learning_rates
from xltrain.callbacks import TensorBoard

_MIN_POINTS = 10
_RECENT_STEPS = 5
"""Divergence goes by the median of so many losses, so that one hard batch does not end the sweep."""
_DIVERGED_RISE = 3
_SIGNIFICANT_FALL = 5
"""In standard deviations of the smoothed loss's noise."""
_SAFETY_FACTOR = 10
"""The loss is lowest just before it diverges, so the suggestion is that rate over this."""
_WIDTH, _HEIGHT, _MARGIN = 720, 420, 60


def find_lr(job: Job, accel: Accelerator, rank: int) -> int:
    """Sweep, draw and suggest. Returns the exit status, which is 1 if there is no suggestion."""
    sweep = _Sweep(job)
    with run_logging(rank):
        try:
            sweep.fit(accel, job.config.find_lr.steps, validates=False)
        except xt.NonFiniteError as error:
            if error.in_batch and not sweep.ended_by:  # The curve would end for no fault of the rate.
                raise
            sweep.ended_by = sweep.ended_by or "NaN"
        return sweep.report() if rank == 0 else 0


def has_diverged(losses: list[float]) -> bool:
    """Whether the latest losses lie far above the lowest: by several times its size, its fall and the first spread."""
    if len(losses) < _MIN_POINTS:
        return False
    medians = np.median(np.lib.stride_tricks.sliding_window_view(losses, _RECENT_STEPS), axis=1)
    lowest = medians.min()
    scale = max(abs(lowest), medians[0] - lowest, np.ptp(losses[:_RECENT_STEPS]))
    return bool(medians[-1] - lowest > _DIVERGED_RISE * scale)


def suggest(rates: list[float], losses: list[float], diverged: bool) -> float | str:
    """A learning rate, or why the curve gives none."""
    if len(losses) < _MIN_POINTS:
        return (
            f"only {counted(len(losses), 'step')} gave a finite loss. Lower find_lr.start, or examine the data with "
            "mode=check."
        )
    window = max(3, len(losses) // 20) | 1
    smoothed = np.convolve(losses, np.ones(window) / window, "valid")
    # The first point that is as good as the lowest, since a loss that has converged goes on falling by next to nothing.
    lowest = int(np.argmax(smoothed <= smoothed.min() + 1e-3 * (smoothed[0] - smoothed.min())))
    # Second differences leave the noise without the trend. For normal noise, their median size is 1.65 deviations.
    noise = np.median(np.abs(np.diff(losses[: max(len(losses) // 2, _MIN_POINTS)], 2))) / 1.65
    start = statistics.fmean(smoothed[: lowest // 4 + 1])
    if start - smoothed[lowest] <= max(_SIGNIFICANT_FALL * noise / math.sqrt(window), 1e-5 * abs(start)):
        remedy = "Lower find_lr.start" if diverged else "Raise find_lr.end"
        return f"the loss never fell by more than its noise. {remedy}, or raise find_lr.steps or the batch size."
    if not diverged and lowest >= len(smoothed) - 2:
        return f"the loss was still falling at {rates[-1]:.2g}. Raise find_lr.end."
    return float(f"{rates[lowest + window // 2] / _SAFETY_FACTOR:.2g}")


class _Sweep(Trial):
    """The rate that it sweeps is `optim.lr`; if the task's groups do not follow that key, the highest of theirs."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.ended_by = ""
        self._rates: list[float] = []
        self._losses: list[float] = []
        self._last_finite_step = 0
        self._follows_config = False
        self._configured_lr = 1.0
        self._run: xt.Run

    def lr_factor(self, step: int) -> float:
        return self._rate(step) / self._configured_lr

    def build_optimizers(self, task: xt.Task, build: Callable[[MakeOptimizer], Any], make: MakeOptimizer) -> Any:
        lr, config = self.job.config.optim.get("lr"), task.run.config
        assert config is not None
        doubled = []
        if isinstance(lr, (int, float)):  # See which groups would follow another `optim.lr`.
            optim, config["optim"] = config["optim"], {**config["optim"], "lr": 2 * lr}
            doubled = learning_rates(as_phases(task, build(functools.partial(make, lr=2 * lr))))
            config["optim"] = optim
        built = super().build_optimizers(task, build, make)
        if len(self.phases) > 1:
            raise xt.ConfigError(
                f"mode=find_lr follows one loss, but {type(task).__name__} has {len(self.phases)} phases, whose losses "
                "need not fall together. Compare whole runs instead: -m optim.lr=1e-4,3e-4,1e-3."
            )
        if self.phases and not any(self.learning_rates):
            raise xt.ConfigError("mode=find_lr scales the optimizer's learning rate, but it has none. Set one above 0.")
        if doubled:
            follows = np.allclose(doubled, np.multiply(self.learning_rates, 2), atol=0)
            # The task may also get the key as an argument: `lr: ${optim.lr}`.
            self._follows_config = follows or (is_referred_to(self.job, "optim.lr") and self.learning_rates == [lr])
        self._configured_lr = lr if lr and self._follows_config else max(self.learning_rates, default=1.0)
        self._run = task.run
        return built

    def on_log(self, run: xt.Run, metrics: dict[str, float]) -> None:
        if self.ended_by or run.step == self._last_finite_step:
            return
        phase = self.phases[0]
        loss = metrics.get(f"train/{phase.name}/loss" if phase.name else "train/loss", math.nan)
        if math.isfinite(loss):
            self._last_finite_step = run.step
            self._rates.append(self._rate(run.step - 1))
            self._losses.append(loss)
            self.ended_by = "divergence" if has_diverged(self._losses) else ""
        elif metrics.get("train/skipped_steps") and run.step - self._last_finite_step >= _RECENT_STEPS * phase.every:
            self.ended_by = "NaN"
        if self.ended_by:
            run.request_stop()

    def report(self) -> int:
        rates, losses = self._rates, self._losses
        found = suggest(rates, losses, diverged=bool(self.ended_by))
        if losses:
            ending = {
                "": "",
                "divergence": ", where the loss diverged",
                "NaN": ", after which the loss or a gradient was NaN (mode=check finds NaN in the data)",
            }[self.ended_by]
            logger.info(f"find_lr: {counted(len(losses), 'step')} from {rates[0]:.2g} to {rates[-1]:.2g}{ending}")
            self._write_curve(found if isinstance(found, float) else None)
            logger.info(f"Curve: tensorboard --logdir {shlex.quote(display_path(self.job, self.job.folder))}")
        if isinstance(found, str):
            logger.info(f"No suggestion: {found}")
            return FAILED
        if self._follows_config:
            logger.info(f"Suggested: optim.lr={found:g}")
        else:
            groups = ", ".join(f"{lr * found / self._configured_lr:.2g}" for lr in self.learning_rates)
            method = optimizers_method(self._run.task)
            logger.info(f"Suggested: {groups}, by parameter group, in {method}, which sets its own rates")
        return 0

    def _rate(self, step: int) -> float:
        sweep = self.job.config.find_lr
        return sweep.start * math.pow(sweep.end / sweep.start, step / (sweep.steps - 1))

    def _write_curve(self, suggestion: float | None) -> None:
        board = TensorBoard()
        board.start(self._run, None)
        for step, (rate, loss) in enumerate(zip(self._rates, self._losses, strict=True), 1):
            board.log_scalars({"find_lr/lr": rate, "find_lr/loss": loss}, step)
        if len(self._losses) > 1:
            board.log_image("find_lr/curve", _plot(self._rates, self._losses, suggestion), len(self._losses))
        board.finish("completed")


def _plot(rates: list[float], losses: list[float], suggestion: float | None) -> bytes:
    """A PNG of the loss over the logarithm of the rate. Diverged losses are cut off, or they would flatten the rest."""
    from PIL import Image, ImageDraw

    left, right, top, bottom = _MARGIN, _WIDTH - _MARGIN // 2, _MARGIN // 2, _HEIGHT - _MARGIN
    first, last, low = math.log10(rates[0]), math.log10(rates[-1]), min(losses)
    high = low + (1.5 * (max(losses[: len(losses) // 2]) - low) or 1)

    def x(rate: float) -> float:
        return float(np.interp(math.log10(rate), (first, last), (left, right)))

    def y(loss: float) -> float:
        return float(np.interp(loss, (low, high), (bottom, top)))

    image = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
    draw = ImageDraw.Draw(image)
    for power in range(math.ceil(first), math.floor(last) + 1):
        draw.line([(x(10**power), top), (x(10**power), bottom)], "lightgray")
        draw.text((x(10**power) - 12, bottom + 6), f"1e{power}", "black")
    for loss in np.linspace(low, high, 5):
        draw.line([(left, y(loss)), (right, y(loss))], "lightgray")
        draw.text((6, y(loss) - 6), f"{loss:.4g}", "black")
    draw.text((6, 6), "loss", "black")
    draw.text((_WIDTH // 2 - 30, bottom + 28), "learning rate", "black")
    draw.line([(x(rate), y(loss)) for rate, loss in zip(rates, losses, strict=True)], "steelblue", 2)
    if suggestion is not None:
        draw.line([(x(suggestion), top), (x(suggestion), bottom)], "firebrick", 2)
        draw.text((x(suggestion) - 40, top - 16), f"suggested: {suggestion:g}", "firebrick")
    png = io.BytesIO()
    image.save(png, "PNG")
    return png.getvalue()
