"""One trial of `mode=find_batch_size`, on one rank. `launch/find_batch_size.py` starts it, and reads what it leaves."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import xltrain as xt
from xltrain._utils.batches import bytes_in
from xltrain.accel import Accelerator
from xltrain.app.config.job import Job
from xltrain.app.run.trial import Trial

# Only CUDA and XPU raise `torch.OutOfMemoryError`, and not from all of their libraries.
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|RESOURCE_EXHAUSTED|_ALLOC_FAILED", re.IGNORECASE)
_FP16_STEPS = 20
"""The loss scaler may skip the first updates, and an optimizer has no state before its first."""
_MAX_STEPS = 100_000
_VALIDATION_BATCHES = 2


def try_batch_size(job: Job, accel: Accelerator, rank: int, folder: Path) -> int:
    """Train and validate briefly. Leaves in `folder` this rank's pid, and `out-of-memory` or `result.json`."""
    (folder / f"{os.getpid()}.pid").touch()
    with contextlib.suppress(
        OSError
    ):  # If memory runs out after all, the kernel is to kill this process, and no other.
        Path("/proc/self/oom_score_adj").write_text("1000")
    trial = _BatchSizeTrial(job, folder)
    limit = 0 if job.config.engine.limit_val_batches == 0 else _VALIDATION_BATCHES
    try:
        result = trial.fit(accel, _MAX_STEPS, validates=True, limit_val_batches=limit)
    except Exception as error:
        trial.record_failure(error)
        raise
    if rank == 0:
        found = {"samples": trial.samples, "bytes": trial.bytes, "data_ranks": trial.data_ranks, **result.accel}
        (folder / "result.json").write_text(json.dumps(found))
    return 0


class _BatchSizeTrial(Trial):
    """Validates before its last step, so that each of the two runs beside what the other has left in memory."""

    def __init__(self, job: Job, folder: Path) -> None:
        super().__init__(job)
        self._folder = folder
        self.samples = self.bytes = 0
        """Of the largest training batch so far."""
        self.data_ranks = 1

    def lr_factor(self, step: int) -> float:
        return 1e-3  # The schedule's warm-up is gone, and the loss must stay finite.

    def on_start(self, run: xt.Run) -> None:
        if run.accel.hosts > 1:
            raise xt.ConfigError("mode=find_batch_size works on one host, and this is a slice. Use a single host.")
        super().on_start(run)
        self.data_ranks = run.data_world_size
        run.wrap_loading(self._measuring)

    def on_step_end(self, run: xt.Run) -> None:
        super().on_step_end(run)
        config = self.job.config
        steps = max(config.find_batch_size.steps, _FP16_STEPS * (config.engine.precision == "fp16"))
        steps *= max(phase.every for phase in self.phases)
        if run.step == steps - 1 and run.validates:
            run.request_validation()
        elif run.step >= steps:
            run.request_stop()

    def on_end(self, run: xt.Run, error: BaseException | None) -> None:
        self.record_failure(error)  # At once: the engine may wait for the other ranks before it raises.

    def record_failure(self, error: BaseException | None) -> None:
        is_allocation = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
        if is_allocation or isinstance(error, (torch.OutOfMemoryError, MemoryError)):
            (self._folder / "out-of-memory").touch()
        elif isinstance(error, xt.DataError):
            (self._folder / "data-error").touch()

    def _measuring(self, read: Callable[[], Any]) -> Callable[[], Any]:
        def measured() -> Any:
            step = read()
            if not isinstance(step, bool):  # Under `read_ahead=0`, one of the calls only tells whether the pass ended.
                self.samples = max([self.samples, *filter(None, step.sizes)])
                self.bytes = max([self.bytes, *map(bytes_in, step.batches)])
            return step

        return measured
