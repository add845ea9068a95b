"""`Engine.evaluate`, `Engine.validate` and `Engine.predict`: runs without training, optionally from a checkpoint."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import torch

from xltrain._utils import parameters, serialization
from xltrain._utils.batches import map_tensors
from xltrain.checkpoint.weights import weights_to_load
from xltrain.data.feed import closing
from xltrain.data.spec import Data
from xltrain.engine.context import CheckpointSource, RunContext, is_running
from xltrain.engine.evaluate import Evaluator, eval_mode
from xltrain.engine.hooks import check_evaluation_methods
from xltrain.storage.records import read_summary, update_summary


def evaluate(
    context: RunContext, loaders: dict[str | None, Data], checkpoint: CheckpointSource, stage: str
) -> dict[str, float]:
    """The metrics of the stage `val` or `test`. They are also added to the run folder's logs and summary."""
    check_evaluation_methods(context.task, context.callbacks)
    # A callback may evaluate during a fit, which then remains the only writer of its folder.
    with context.open(stage, writes=not is_running(context.task)), context.ending(), _weights_of(context, checkpoint):
        run, folder, logger = context.run, context.folder, context.logger
        evaluator = Evaluator(context, stage, loaders)
        summary = folder and read_summary(folder.path)
        weights_step = run.step
        if summary:
            if checkpoint is None:
                weights_step = summary.get("steps", run.step)
            # The metrics go at the end of the run's curves, whichever step the weights are from.
            run.step = summary.get("steps", run.step)
            run.epoch = sum(epoch.get("ended_by") != "stopped" for epoch in summary.get("epochs", ()))
        run.step, run.epoch = context.comm.broadcast((run.step, run.epoch))
        context.tracker.start_all(earlier=folder, folder=folder)
        context.hooks.call("on_start")
        if not evaluator.feeds:
            return {}
        with closing(evaluator), evaluator.evaluating():
            context.hooks.call("on_eval_start")
            metrics = evaluator.run()
            logger.publish("on_eval_end", metrics)
        logger.log()
        context.share_warnings()
        if folder and summary:
            with logger.warning_of_disk_errors():
                update_summary(
                    folder.path,
                    metrics=summary.get("metrics", {}) | logger.latest,
                    metric_steps=summary.get("metric_steps", {}) | {stage: weights_step},
                    warnings=list(dict.fromkeys([*summary.get("warnings", ()), *context.console.warnings.values()])),
                    compiles=summary.get("compiles", 0) + (context.accel.report().compiles or 0),
                )
        context.remote.upload_records()
        return metrics


def predict(
    context: RunContext, data: Data, checkpoint: CheckpointSource
) -> Generator[tuple[int, Any, int | None], None, None]:
    """For each of this process's batches: its index in the pass, its output on the CPU, and its number of samples."""
    task, settings = context.task, context.settings
    with context.open("predict", writes=False), context.ending(), _weights_of(context, checkpoint), eval_mode(task):
        accel, strategy, group = context.accel, context.strategy, context.mesh.tensor_parallel
        step = strategy.prepare_step(task.predict_step, settings.compute_precision, settings.compile)
        feed = context.new_feed(data, "predict")
        context.hooks.call("on_start")
        context.activity = "predicting"
        try:
            for micro_batches in feed.one_pass():
                # The caller's code runs between the outputs, so the grad mode must not stay changed across `yield`.
                with torch.no_grad():
                    # `False` keeps XLA from concatenating the hosts' batches, each of which needs its own output.
                    batches = strategy.batches_to_device(
                        micro_batches.batches, micro_batches.sizes, False, micro_batches.counts
                    )
                    outputs = strategy.run_forward_passes(lambda batch, _: step(batch), batches)
                    del batches
                accel.finish_step(False)
                # All of XLA's hosts take part in reading an output, whichever one it belongs to.
                outputs = map_tensors(lambda tensor: accel.to_host([tensor])[0], outputs, torch.device("cpu"))
                # Of a tensor-parallel group only the first yields, and tells the others whether its caller goes on.
                try:
                    for output in () if group.rank else strategy.local_outputs(outputs):
                        yield micro_batches.first_index, output, next(iter(micro_batches.sizes), None)
                except GeneratorExit:
                    group.broadcast(False)
                    raise
                if not group.broadcast(True):
                    return
        finally:
            feed.close()


@contextlib.contextmanager
def _weights_of(context: RunContext, checkpoint: CheckpointSource) -> Iterator[None]:
    """Move the task to the device, and load the checkpoint's weights for the block. It gets its own back afterwards."""
    task, run, weights = context.task, context.run, context.strategy.weights
    saved = context.read_checkpoint("checkpoint", checkpoint)
    if saved is not None:
        context.hooks.load_evaluation_states(saved.state.get("callbacks") or {})
    restore_dtypes = None
    if saved and context.settings.precision != "bf16-true" and parameters.would_round(task, saved.state["model"]):
        restore_dtypes = parameters.to_fp32(task)
    context.strategy.to_device()
    own = None
    if saved is not None:
        run.step, run.epoch = saved.state.get("step", 0), saved.state.get("epoch", 0)
        if not any(map(torch.nn.parameter.is_lazy, task.parameters())):
            own = weights.on_host()
        weights.load(weights_to_load(saved, weights.state_dict()).weights, saved.origin)
        del saved
    try:
        yield
    finally:
        if own is not None:
            weights.load(serialization.unpack(own), "The task's own state")
        if restore_dtypes is not None and not context.strategy.is_sharded:
            restore_dtypes()
