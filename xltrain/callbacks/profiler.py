"""The `Profiler` callback, which runs `torch.profiler` over a few steps."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from time import monotonic

import torch

from xltrain._utils.console import counted
from xltrain.errors import ConfigError
from xltrain.hooks import Callback, Run
from xltrain.settings import checked_int
from xltrain.storage.run_folder import RunFolder


class Profiler(Callback):
    """Runs `torch.profiler` over a few training steps.

    Each process writes a Chrome trace to the run folder's `tensorboard/profile/`. Rank 0 also puts the operators
    with the most CPU time under TensorBoard's Text tab. The waits for training batches are `loader` in both. As
    batches may be read ahead, their time over all of rank 0's steps is reported too.

    Args:
        wait: How many steps go by first.
        warmup: How many steps the profiler then runs for without recording.
        active: How many steps it then traces.
    """

    def __init__(self, wait: int = 5, warmup: int = 2, active: int = 5) -> None:
        self.wait = checked_int("wait", wait, 0)
        self.warmup = checked_int("warmup", warmup, 1)
        self.active = checked_int("active", active, 1)
        self._profile: torch.profiler.profile | None = None
        self._traced = False
        self._steps = 0
        self._step_start = self._step_seconds = self._loader_seconds = self._first_loader_seconds = 0.0

    def on_start(self, run: Run) -> None:
        if run.stage != "train":
            return
        if run.run_dir is None:
            raise ConfigError(
                "Profiler writes its traces into the run folder, but the engine has none. Give it a run_dir."
            )
        folder = RunFolder(run.run_dir).profile

        def write(profile: torch.profiler.profile) -> None:
            self._traced = True
            torch.profiler.tensorboard_trace_handler(str(folder), f"rank{run.rank}")(profile)
            table = profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=20)
            run.writer.add_text("profile", f"```\n{table}\n```", run.step)
            run.say(f"profile: the trace is in {folder}; Perfetto and chrome://tracing open it")

        self._traced = False
        self._profile = torch.profiler.profile(
            activities=run.accel.profiler_activities,
            schedule=torch.profiler.schedule(wait=self.wait, warmup=self.warmup, active=self.active, repeat=1),
            on_trace_ready=write,
            record_shapes=True,
        )
        self._profile.start()
        self._steps, self._step_seconds, self._loader_seconds, self._step_start = 0, 0.0, 0.0, monotonic()
        run.wrap_loading(self._loading())

    def on_epoch_start(self, run: Run) -> None:
        self._step_start = monotonic()

    def on_eval_end(self, run: Run, metrics: dict[str, float]) -> None:
        self._step_start = monotonic()

    def on_step_end(self, run: Run) -> None:
        self._steps += 1
        self._step_seconds += monotonic() - self._step_start
        if self._steps == 1:
            self._first_loader_seconds = self._loader_seconds
        if self._profile is not None and not self._traced:
            self._profile.step()
        self._step_start = monotonic()  # Writing the trace is no part of a step.

    def on_end(self, run: Run, error: BaseException | None) -> None:
        if run.stage == "train" and self._profile is not None:
            profile, self._profile = self._profile, None
            profile.stop()
            if self._steps:
                line = self._describe_loader()
                run.writer.add_text("profile/loader", line, run.step)
                run.say(f"profile: {line}")
            if not self._traced and error is None:
                run.warn(
                    f"The run ended before step {self.wait + self.warmup + 1}, where Profiler starts its trace. "
                    "Train for longer, or lower its wait.",
                    "profiler",
                )

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        began = monotonic()
        with torch.profiler.record_function("loader"):
            yield
        self._loader_seconds += monotonic() - began

    def _describe_loader(self) -> str:
        seconds = self._loader_seconds
        return (
            f"the loader took {min(seconds / self._step_seconds, 1):.0%} of {counted(self._steps, 'step')}: "
            f"{seconds:.3f} s, or {seconds / self._steps * 1000:.1f} ms a step; {self._first_loader_seconds:.3f} s "
            "of it in the first"
        )
