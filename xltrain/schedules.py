"""Learning-rate schedules, as factories for `Engine(scheduler=...)`.

Each scales the optimizer's own rate. The warm-up is linear and reaches that rate on its last step.
The engine fills in `total_steps`: `Engine(scheduler=functools.partial(cosine, warmup_steps=100))`.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from xltrain.errors import ConfigError

__all__ = ["constant", "cosine", "inverse_sqrt", "linear"]


def constant(optimizer: Optimizer, warmup_steps: int = 0) -> LambdaLR:
    """Warm up, then hold the rate.

    Args:
        optimizer: Its own rate is the peak.
        warmup_steps: How many steps the rate takes to rise to the peak.
    """
    return _after_warmup(optimizer, warmup_steps, lambda step: 1.0)


def cosine(optimizer: Optimizer, total_steps: int, warmup_steps: int = 0, final_ratio: float = 0.0) -> LambdaLR:
    """Warm up, then fall along half a cosine to `final_ratio` of the rate at `total_steps`.

    Args:
        optimizer: Its own rate is the peak.
        total_steps: The steps of the whole run, which the engine fills in.
        warmup_steps: How many steps the rate takes to rise to the peak.
        final_ratio: The last rate over the peak, from 0 to 1.
    """
    return _decay(optimizer, total_steps, warmup_steps, final_ratio, lambda done: (1 + math.cos(math.pi * done)) / 2)


def linear(optimizer: Optimizer, total_steps: int, warmup_steps: int = 0, final_ratio: float = 0.0) -> LambdaLR:
    """Warm up, then fall in a straight line to `final_ratio` of the rate at `total_steps`.

    Args:
        optimizer: Its own rate is the peak.
        total_steps: The steps of the whole run, which the engine fills in.
        warmup_steps: How many steps the rate takes to rise to the peak.
        final_ratio: The last rate over the peak, from 0 to 1.
    """
    return _decay(optimizer, total_steps, warmup_steps, final_ratio, lambda done: 1 - done)


def inverse_sqrt(optimizer: Optimizer, warmup_steps: int = 1000) -> LambdaLR:
    """Warm up, then fall with the inverse square root of the step. Needs no total.

    Args:
        optimizer: Its own rate is the peak.
        warmup_steps: How many steps the rate takes to rise to the peak.
    """
    return _after_warmup(optimizer, warmup_steps, lambda step: math.sqrt(max(warmup_steps, 1) / (step + 1)))


def _decay(
    optimizer: Optimizer, total_steps: int, warmup_steps: int, final_ratio: float, shape: Callable[[float], float]
) -> LambdaLR:
    if not 0 <= final_ratio <= 1:
        raise ConfigError(
            f"final_ratio={final_ratio!r} is the last rate over the peak rate. Give a number from 0 to 1."
        )
    span = max(total_steps - warmup_steps, 1)

    def factor(step: int) -> float:
        return final_ratio + (1 - final_ratio) * shape(min((step - warmup_steps) / span, 1.0))

    return _after_warmup(optimizer, warmup_steps, factor)


def _after_warmup(optimizer: Optimizer, warmup_steps: int, factor: Callable[[int], float]) -> LambdaLR:
    if warmup_steps < 0 or warmup_steps != int(warmup_steps):
        raise ConfigError(f"warmup_steps={warmup_steps!r} counts steps. Give a whole number, 0 or more.")
    # LambdaLR saves nothing of a plain function, so a resumed run with a larger budget follows its new total.
    return LambdaLR(optimizer, lambda step: (step + 1) / warmup_steps if step < warmup_steps else factor(step))
