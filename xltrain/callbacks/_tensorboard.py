"""Curves for TensorBoard, all on the axis of steps."""

from __future__ import annotations

import json
from time import monotonic

from xltrain.engine._session import Builtin, session_of
from xltrain.hooks import Run

_PERFORMANCE_SECONDS = 1.0


class TensorBoard(Builtin):
    """Writes every metric, each epoch's length under `epoch/`, and speed, memory and compiles under `perf/`."""

    def __init__(self) -> None:
        self._start_measuring()

    def _start_measuring(self) -> None:
        self._measured_at = -_PERFORMANCE_SECONDS
        self._measured_step = -1
        self._before = 0.0, 0.0, 0

    def on_start(self, run: Run) -> None:
        if run.stage == "train":
            self._start_measuring()

    def on_log(self, run: Run, metrics: dict[str, float]) -> None:
        # Timings over less than a second are noise, and writing them would slow a fast run.
        due = run.stage == "train" and monotonic() - self._measured_at >= _PERFORMANCE_SECONDS
        self._write(run, metrics | self._performance(run) if due else metrics)

    def on_eval_end(self, run: Run, metrics: dict[str, float]) -> None:
        self._write(run, metrics)

    def on_epoch_end(self, run: Run, ended_by: str) -> None:
        epoch = session_of(run).training.controller.latest
        lengths = {"epoch/steps": epoch.steps, "epoch/samples": epoch.samples, "epoch/number": run.epoch}
        self._write(run, self._performance(run) | ({} if ended_by == "stopped" else lengths))

    def on_end(self, run: Run, error: BaseException | None) -> None:
        session = session_of(run)
        report = session.accel._report()
        if run.stage == "train" and "compile_report" in report and error is None:
            with session.journal.surviving():
                run.writer.add_text("compile_report", f"```\n{json.dumps(report, indent=1)}\n```", run.step)

    def _performance(self, run: Run) -> dict[str, float]:
        session = session_of(run)
        training = session.training
        now = training.pace.elapsed(), training.feed.waited, training.feed.total_samples
        seconds, waited, samples = (new - old for new, old in zip(now, self._before, strict=True))
        if run.step == self._measured_step or seconds <= 0:
            return {}
        self._before, self._measured_at, self._measured_step = now, monotonic(), run.step
        figures = {
            "perf/samples_per_second": samples / seconds,
            "perf/data_wait_share": min(waited / seconds, 1.0),
            "perf/peak_memory_mb": session.accel._peak_memory() / 2**20,
        }
        compiles = session.accel._compiles()
        return figures if compiles is None else {**figures, "perf/compiles": compiles}

    def _write(self, run: Run, scalars: dict[str, float]) -> None:
        journal = session_of(run).journal
        if journal.folder is None or not scalars:
            return
        from tensorboard.compat.proto.summary_pb2 import Summary

        # One event for all, as each event costs far more than each value in it.
        summary = Summary(value=[Summary.Value(tag=name, simple_value=value) for name, value in scalars.items()])
        with journal.surviving():
            run.writer._get_file_writer().add_summary(summary, run.step)
