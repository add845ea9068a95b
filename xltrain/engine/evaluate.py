"""Runs a task over validation or test loaders, without any effect on the training.

The loop uses it for validation and for the sanity run, and `inference.py` for `Engine.evaluate`.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from xltrain._utils.batches import copy_of
from xltrain._utils.weight_names import match_names
from xltrain.checkpoint.formats import peek_checkpoint
from xltrain.checkpoint.weights import weights_to_load
from xltrain.data.feed import Feed, closing
from xltrain.data.micro_batches import MicroBatches
from xltrain.data.spec import Data
from xltrain.engine.context import RunContext
from xltrain.engine.hooks import Hook
from xltrain.engine.metrics import MetricAccumulator, StepMetrics, check_metric_name, detached_out
from xltrain.engine.sanity import TaskState
from xltrain.engine.throughput import Throughput
from xltrain.engine.torchmetrics import fresh_torchmetrics
from xltrain.engine.validation_data import MetricsByStep, ValidationData
from xltrain.errors import ConfigError, DataError, Interrupted
from xltrain.storage.run_folder import CheckpointFolder, RunFolder
from xltrain.task import Out, Task

_LOSS_COUNT = ""
"""The name under which an accumulator counts the steps that returned a loss. No metric has it: all have a prefix."""


class Evaluator:
    """Computes the metrics of the stage `val` or `test`. `loaders` are keyed by name, and a single one by None."""

    def __init__(self, context: RunContext, stage: str, loaders: dict[str | None, Data]) -> None:
        self._context = context
        self._run, self._logger, self._strategy = context.run, context.logger, context.strategy
        self._stage = stage
        self._loaders = loaders
        self._step = context.prepare_step(context.task.eval_step)
        self._capture = context.captures.make("evaluation", {"eval_step": context.task.eval_step})
        self.feeds = feeds = self._new_feeds()
        self.data = ValidationData(self._new_feeds, context.data_group, context.console)
        self.fingerprints_data = False
        """Whether to fingerprint the batches. Only a run that is resumed, or can be, needs that."""
        self._open_passes: dict[str | None, tuple[Iterable[MicroBatches], dict[str, Any]]] = {}
        """The passes that the sanity run has begun, each with its feed's state from before."""
        self._throughputs = {name: Throughput(feed, context.console) for name, feed in feeds.items()}
        self._steps = dict.fromkeys(feeds, 0)
        self._logger.names.taken.update(f"{feed.name}/loss" for feed in feeds.values())

    @contextlib.contextmanager
    def evaluating(self, training_metrics: Iterable[nn.Module] = ()) -> Iterator[None]:
        """Enter the stage. Afterwards, modules' modes, the RNG state and torchmetrics' states are as they were."""
        context, run, task = self._context, self._run, self._context.task
        stage_before, activity_before = run.stage, context.activity
        run.stage, context.activity = self._stage, f"evaluating the {self._stage} data"
        isolated = [task, *training_metrics] if task.isolates_torchmetrics else list(training_metrics)
        try:
            with context.rng.fork(), eval_mode(task), fresh_torchmetrics(isolated):
                context.rng.seed(self._stage)
                yield
        finally:
            run.stage = stage_before
        context.activity = activity_before  # Not after an error, whose message names the activity.

    def run(self) -> dict[str, float]:
        """The metrics of one pass over each loader. Call it within `evaluating`."""
        metrics: dict[str, Any] = {}
        on_batch_end = self._context.hooks.named("on_batch_end")
        if on_batch_end and self._capture is not None:
            self._context.captures.turn_off(self._capture, "on_batch_end")
        for name, feed in self.feeds.items():
            with self._on_loader(name):
                steps, feed_state = self._open_passes.pop(name, (feed.one_pass(), feed.passes_state()))
                if self.fingerprints_data:
                    steps = self.data.fingerprinting(feed.name, steps, feed_state)
                metrics |= self._evaluate_loader(name, steps, on_batch_end)
            self._throughputs[name].warn_if_loader_is_slow(self._steps[name])
        return self._logger.take_matrices(metrics)

    def sanity_run(self, batches: int) -> None:
        """Run the first few batches of each loader, or all if `batches` is -1, and undo their effects."""
        task = self._context.task
        has_finalize = type(task).finalize is not Task.finalize
        for name, feed in self.feeds.items():
            with self._on_loader(name):
                feed_state, rest = feed.passes_state(), feed.one_pass()
                # Copies, since a loader may reuse a batch's memory, and a step may change its batch in place.
                head = list(map(_copied, itertools.islice(rest, None if batches < 0 else batches)))
                if feed.reader.map_style or feed.data.reload:
                    feed.rewind(0)
                else:
                    # A stream may not be able to start over, so the first validation continues this pass.
                    self._open_passes[name] = itertools.chain(head, rest), feed_state
                state = TaskState(task)
                accumulator = self._run_steps(name, map(_copied, head))
                objects = list(accumulator.objects.values())
                if has_finalize and any(self._strategy.step_comm.all_gather(state.library_object_has_changed())):
                    self._clear_by_finalize(feed.name + "/", accumulator)
                state.restore()
                for metric in objects:
                    metric.reset()

    def first_loss(self, metrics: Iterable[str]) -> str:
        """The name of the loss of the first loader that has one among `metrics`; failing that, of the first loader."""
        names = [f"{feed.name}/loss" for feed in self.feeds.values()] or [f"{self._stage}/loss"]
        return next((name for name in names if name in metrics), names[0])

    def failed_together(self) -> bool:
        """Whether a loader has failed, and all processes know it."""
        return any(feed.failed_together for feed in self.feeds.values())

    def state_dict(self) -> dict[str, Any]:
        return {feed.name: feed.passes_state() for name, feed in self.feeds.items() if name not in self._open_passes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for feed in self.feeds.values():
            if feed.name in state:
                feed.load_state_dict(state[feed.name])

    def resume(self, checkpoint: Path) -> None:
        """Prepare to compare the validation data with that of the run which saved `checkpoint`."""

        def fingerprints_of_best() -> dict[str, Any]:
            # The best checkpoint may be from a validation that came after `checkpoint` was saved.
            best = CheckpointFolder(checkpoint.parent).best
            is_later = (peek_checkpoint(best, "step") or 0) >= self._run.step
            return (is_later and peek_checkpoint(best, "validation_data")) or {}

        self.data.load_state_dict(self._context.comm.on_rank_zero(fingerprints_of_best))
        self.data.resume(self._logger.latest, lambda loader: self._revalidate_best(checkpoint, loader))

    def close(self, abruptly: bool) -> None:
        self._open_passes.clear()
        for feed in self.feeds.values():
            feed.close(abruptly)

    def _new_feeds(self) -> dict[str | None, Feed]:
        """A feed for each loader; none, if the stage's limit turns it off."""
        settings, setting = self._context.settings, f"limit_{self._stage}_batches"
        limit = settings.limit_val_batches if self._stage == "val" else settings.limit_test_batches
        if limit == 0:
            return {}
        feeds = {}
        for name, data in self._loaders.items():
            label = self._stage if name is None else f"{self._stage}/{name}"
            feeds[name] = self._context.new_feed(data, label, limit=limit, limit_name=setting)
            feeds[name].length.endless_advice = f"If it is, set {setting} to a number of batches."
        return feeds

    @contextlib.contextmanager
    def _on_loader(self, name: str | None) -> Iterator[None]:
        self._run.loader = name
        self._throughputs[name].start()
        try:
            with self._logger.values_under(self.feeds[name].name + "/"):
                yield
        finally:
            self._throughputs[name].stop()
            self._run.loader = None

    def _evaluate_loader(
        self, name: str | None, steps: Iterable[MicroBatches], on_batch_end: Sequence[Hook] = ()
    ) -> dict[str, Any]:
        # torchmetrics' states are reset only after `finalize`, which may call `compute` itself.
        with contextlib.ExitStack() as resets:
            metrics = self._reduce(self.feeds[name].name + "/", self._run_steps(name, steps, on_batch_end), resets)
        return metrics | self._logger.reduce_logged_values()

    @torch.no_grad()
    def _run_steps(
        self, name: str | None, steps: Iterable[MicroBatches], on_batch_end: Sequence[Hook] = ()
    ) -> MetricAccumulator:
        """The evaluation loop."""
        accel, flags, prefix = self._context.accel, self._context.flags, self.feeds[name].name + "/"
        step_metrics, accumulator = StepMetrics(accel, self._logger.names, with_cats=True), MetricAccumulator(accel)
        loss_count = 0
        results: list[tuple[Any, Out]] = []

        def forward(batch: Any, size: int | None) -> bool:
            """Returns whether the batch had a loss."""
            out = self._step(batch)
            loss, _, weight = step_metrics.add_step(prefix, out, size)
            if out is None or (size and not isinstance(weight, torch.Tensor) and not weight):
                self._strategy.collectives.mark_finished(skips=True)
            if on_batch_end:
                results.append((batch, detached_out(out, weight)))
            return loss is not None

        work = functools.partial(self._strategy.run_forward_passes, forward)
        if self._capture is not None:
            self._capture.begin_round()
        for step in steps:
            if flags.signal:
                raise Interrupted(flags.signal)
            if self._capture is None:
                loss_count += sum(
                    work(self._strategy.batches_to_device(step.batches, step.sizes, step.same_shapes, step.counts))
                )
                accel.finish_step(False)
            else:
                loss_count += sum(self._capture.step(step, name, work, step_metrics))
            accumulator.take(step_metrics)
            self._steps[name] += 1
            if results:
                self._context.hooks.call_for_batches(on_batch_end, results)
                results.clear()
        if self._capture is not None:
            self._capture.check()
        accumulator.add(_LOSS_COUNT, loss_count, None)
        self._logger.learn_directions(accumulator.objects)
        return accumulator

    @torch.no_grad()
    def _reduce(self, prefix: str, accumulator: MetricAccumulator, resets: contextlib.ExitStack) -> dict[str, Any]:
        """One loader's metrics over all processes, with those that `Task.finalize` derives from them."""
        comm, names = self._strategy.step_comm, self._logger.names
        cats, metrics = accumulator.gather_cats(comm), accumulator.reduce(comm, resets)
        if not metrics.pop(_LOSS_COUNT):
            names.taken.discard(prefix + "loss")  # No step has returned a loss, so the user may log that name.
        elif prefix + "loss" in metrics:
            names.taken.add(prefix + "loss")
        else:
            raise DataError(
                f"Every batch of the {prefix[:-1]} data has weight 0, so there is no {prefix}loss. Check its labels "
                "and masks: truncation may have cut off all that counts."
            )
        for key, value in _merge_finalized(comm.all_gather(self._finalize(prefix, metrics | cats)), prefix).items():
            name = prefix + key
            if name not in metrics or not _are_equal(metrics[name], value):
                metrics[names.for_user(name)] = value
        return metrics

    def _finalize(self, prefix: str, metrics: dict[str, Any]) -> dict[str, Any]:
        """What `Task.finalize` adds to `metrics` on this process, without the prefix."""
        given = {name.removeprefix(prefix): value for name, value in metrics.items()}
        with contextlib.ExitStack() as stack:
            # If it draws random numbers, as for a bootstrap or k-means, all processes must still get the same result.
            if self._strategy.step_comm.world_size > 1:
                stack.enter_context(self._context.rng.same_on_all_ranks("finalize"))
            derived = self._context.task.finalize(dict(given)) or {}
        # It may return the dict that it was given, with more in it.
        return {key: _metric_value(key, value) for key, value in derived.items() if value is not given.get(key)}

    @torch.no_grad()
    def _clear_by_finalize(self, prefix: str, accumulator: MetricAccumulator) -> None:
        """Only `finalize` can empty a library's object that `eval_step` has filled, such as a metric of `evaluate`."""
        comm = self._strategy.step_comm
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                metrics = accumulator.gather_cats(comm) | accumulator.reduce(comm)
                del metrics[_LOSS_COUNT]
                self._finalize(prefix, metrics)
            except Exception as error:
                raise ConfigError(
                    f"eval_step keeps values in a library's object, so the sanity run called finalize to clear them, "
                    f"and on those few batches it raised {type(error).__name__}: {error}. Set num_sanity_val_steps=0."
                ) from error

    def _revalidate_best(self, resumed_from: Path, loader: str) -> tuple[MetricsByStep, MetricsByStep]:
        """The best checkpoints' metrics as they were saved, and as one loader gives them now."""
        context, weights = self._context, self._strategy.weights

        def best_checkpoints() -> dict[int, Path]:
            folder = CheckpointFolder(resumed_from.parent)
            if context.run_dir is not None:
                folder = RunFolder(context.run_dir).checkpoints
            paths = [*folder.top(), folder.best]
            return {peek_checkpoint(path, "step"): path for path in paths if peek_checkpoint(path, "best")}

        saved, now = {}, {}
        for step, path in context.comm.on_rank_zero(best_checkpoints).items():
            checkpoint = context.read_checkpoint("checkpoint", path)
            assert checkpoint is not None
            own = weights.state_dict()
            loaded = match_names(weights_to_load(checkpoint, own).weights, own)
            tensors = {name: loaded[name] for name in own if isinstance(own[name], Tensor)}
            with self.evaluating(), weights.swapped(tensors):
                saved[step], now[step] = checkpoint.state["metrics"], self._extra_pass(loader)
        context.resolver.discard_downloads()
        context.captures.expect_changes()
        return saved, now

    def _extra_pass(self, loader: str) -> dict[str, float]:
        """The metrics of a pass that is not logged, and leaves the loader's feed and the task as they were."""
        name, feed = next((name, feed) for name, feed in self._new_feeds().items() if feed.name == loader)
        state = TaskState(self._context.task)
        with closing(feed), self._on_loader(name):
            metrics = self._evaluate_loader(name, feed.one_pass())
        state.restore()
        return {key: value for key, value in metrics.items() if not isinstance(value, Tensor)}


@contextlib.contextmanager
def eval_mode(task: nn.Module) -> Iterator[None]:
    """Put `task` in eval mode, and afterwards give each module the mode that it had."""
    modes = [(module, module.training) for module in task.modules()]
    task.eval()
    try:
        yield
    finally:
        for module, training in modes:  # Parents come first, and `train` reaches their children.
            if module.training != training:
                module.train(training)


def _copied(micro_batches: MicroBatches) -> MicroBatches:
    copied = copy.copy(micro_batches)
    copied.batches = copy_of(micro_batches.batches)
    return copied


def _metric_value(key: str, given: Any) -> float | Tensor:
    """A value that `finalize` returned, as a number or a CPU tensor."""
    check_metric_name(key)
    if len(getattr(given, "shape", ())) and math.prod(given.shape) != 1:
        return torch.as_tensor(given).detach().cpu()
    return float(given)


def _merge_finalized(by_rank: list[dict[str, Any]], prefix: str) -> dict[str, Any]:
    """What `finalize` returned on any process. Where several return the same name, their values must agree."""
    merged: dict[str, Any] = {}
    for rank, metrics in enumerate(by_rank):
        for key, value in metrics.items():
            if not _are_equal(merged.setdefault(key, value), value, tolerance=1e-4):
                raise ConfigError(
                    f"finalize gives {prefix}{key} as {value} on rank {rank} and as {merged[key]} on an earlier one, "
                    "so it depends on values that only one process has. Return those values from eval_step as "
                    'Out(loss, metrics={"name": xt.Cat(tensor)}), and finalize finds all of them in metrics["name"].'
                )
    return merged


def _are_equal(first: Any, second: Any, tolerance: float = 0.0) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        first, second = torch.as_tensor(first).double(), torch.as_tensor(second).double()
        return first.shape == second.shape and first.allclose(second, tolerance, 0, equal_nan=True)
    return math.isclose(first, second, rel_tol=tolerance) or (math.isnan(first) and math.isnan(second))
