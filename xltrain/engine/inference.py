"""`Engine.evaluate`, `Engine.validate` and `Engine.predict`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator, Iterator
from typing import Any

import torch

from xltrain._utils import parameters, serialization
from xltrain._utils.batches import map_tensors
from xltrain.checkpoint.weights import weights_to_load
from xltrain.data.feed import closing
from xltrain.data.spec import Data
from xltrain.engine.context import Basics, Setup, is_running, opened
from xltrain.engine.evaluate import eval_mode
from xltrain.engine.hooks import check_evaluation_methods
from xltrain.storage.records import read_summary, update_summary
from xltrain.task import Task

Checkpoint = str | os.PathLike[str] | None


@contextlib.contextmanager
def _with_weights(basics: Basics, checkpoint: Checkpoint) -> Iterator[None]:
    """Put the task on the device and lend it the checkpoint's weights."""
    run, weights = basics.run, basics.strategy.weights
    saved = basics.fetch("checkpoint", checkpoint)
    narrow = None
    if saved and basics.settings.precision != "bf16-true" and parameters.would_round(run.task, saved.state["model"]):
        narrow = parameters.to_fp32(run.task)
    basics.strategy.to_device()
    own = None
    if saved is not None:
        run.step, run.epoch = saved.state.get("step", 0), saved.state.get("epoch", 0)
        if not any(map(torch.nn.parameter.is_lazy, run.task.parameters())):
            own = weights.on_host()
        weights.load(weights_to_load(saved, weights.state_dict()).weights, saved.origin)
        del saved
    try:
        yield
    finally:
        if own is not None:
            weights.load(serialization.unpack(own), "The task's own state")
        if narrow is not None and not basics.strategy.is_sharded:
            narrow()


def evaluate(
    setup: Setup, task: Task, loaders: dict[str | None, Data], checkpoint: Checkpoint, stage: str
) -> dict[str, float]:
    check_evaluation_methods(task, setup.callbacks)
    # A callback may evaluate during a fit, whose folder and record stay its own.
    with (
        opened(setup, task, stage, writes=not is_running(task)) as basics,
        basics.ending(),
        _with_weights(basics, checkpoint),
    ):
        run, folder = basics.run, basics.folder
        limit = {"val": setup.settings.limit_val_batches, "test": setup.settings.limit_test_batches}[stage]
        evaluator = basics.evaluator(stage, loaders, limit)
        summary = folder and read_summary(folder.path)
        weights_step = run.step
        if summary:
            if checkpoint is None:
                weights_step = summary.get("steps", run.step)
            # The figures go at the end of the run's curves, whichever weights they are from.
            run.step = summary.get("steps", run.step)
            run.epoch = sum(epoch.get("ended_by") != "stopped" for epoch in summary.get("epochs", ()))
        run.step, run.epoch = basics.comm.broadcast((run.step, run.epoch))
        basics.trackers.start_all(earlier=folder, folder=folder)
        basics.hooks.call("on_start")
        if not evaluator.feeds:
            return {}
        with closing(evaluator), evaluator.evaluating():
            basics.hooks.call("on_eval_start")
            metrics = evaluator.run()
            basics.record.publish("on_eval_end", metrics)
        basics.record.log()
        basics.share_warnings()
        if folder and summary:
            with basics.record.surviving():
                update_summary(
                    folder.path,
                    metrics=summary.get("metrics", {}) | basics.record.latest,
                    metric_steps=summary.get("metric_steps", {}) | {stage: weights_step},
                    warnings=list(dict.fromkeys([*summary.get("warnings", ()), *basics.console.warnings.values()])),
                    compiles=summary.get("compiles", 0) + (basics.accel.report().compiles or 0),
                )
        basics.remote.upload_records()
        return metrics


def predict(
    setup: Setup, task: Task, data: Data, checkpoint: Checkpoint
) -> Generator[tuple[int, Any, int | None], None, None]:
    """Each of this process's batches' place in the pass, its output on the host, and its number of samples."""
    with (
        opened(setup, task, "predict", writes=False) as basics,
        basics.ending(),
        _with_weights(basics, checkpoint),
        eval_mode(task),
    ):
        accel, strategy = basics.accel, basics.strategy
        step = strategy.prepare_step(task.predict_step, setup.settings.compute_precision, setup.settings.compile)
        feed = basics.new_feed(data, "predict")
        basics.hooks.call("on_start")
        basics.activity.doing = "predicting"
        try:
            for window in feed.one_pass():
                # The caller's own code runs between the outputs, and must find gradients as it left them.
                with torch.no_grad():
                    # Joined with other hosts' batches, a batch would have no output of its own.
                    outputs = [
                        step(batch) for batch, _ in strategy.batches_to_device(window.batches, window.sizes, False)
                    ]
                accel.finish_step(False)
                # All of XLA's hosts take part in fetching an output, whoever it belongs to.
                outputs = map_tensors(lambda tensor: accel.to_host([tensor])[0], outputs, torch.device("cpu"))
                for output in strategy.local_outputs(outputs):
                    yield window.first_index, output, next(iter(window.sizes), None)
        finally:
            feed.close()
