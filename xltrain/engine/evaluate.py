"""Runs a task over validation or test loaders, and leaves no trace on the training."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from xltrain._utils.batches import copy_of
from xltrain.data._window import MicroBatches
from xltrain.data.feed import Feed, FeedFactory, closing
from xltrain.data.spec import Data
from xltrain.distributed.comm import Communicator
from xltrain.distributed.strategy import Batches, Strategy
from xltrain.engine._activity import Activity
from xltrain.engine._generators import StepRng
from xltrain.engine.capture.capture import Capture
from xltrain.engine.logger import MetricLogger
from xltrain.engine.metrics import MetricAccumulator, check_metric_name, set_aside
from xltrain.engine.sanity import TaskState
from xltrain.engine.throughput import Throughput
from xltrain.engine.validation_data import ValidationData
from xltrain.errors import ConfigError, DataError, Interrupted
from xltrain.hooks import Run
from xltrain.settings import Limit
from xltrain.task import Task

_LOSSES_SEEN = ""
"""The name under which a tally counts the steps that returned a loss. Every real name has a prefix."""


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


def open_feeds(
    stage: str, loaders: dict[str | None, Data], limit: Limit, new_feed: FeedFactory
) -> dict[str | None, Feed]:
    """A feed for each of a stage's loaders; none, if the limit turns the stage off."""
    if limit == 0:
        return {}
    feeds, setting = {}, f"limit_{stage}_batches"
    for name, data in loaders.items():
        label = stage if name is None else f"{stage}/{name}"
        feeds[name] = new_feed(data, label, limit=limit, limit_name=setting)
        feeds[name].length.endless_advice = f"If it is, set {setting} to a number of batches."
    return feeds


def _copied(window: MicroBatches) -> MicroBatches:
    """A step may change its batch in place."""
    twin = copy.copy(window)
    twin.batches = copy_of(window.batches)
    return twin


def _same(first: Any, second: Any, tolerance: float = 0.0) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        first, second = torch.as_tensor(first).double(), torch.as_tensor(second).double()
        return first.shape == second.shape and first.allclose(second, tolerance, 0, equal_nan=True)
    return math.isclose(first, second, rel_tol=tolerance) or (math.isnan(first) and math.isnan(second))


def _metric_value(key: str, given: Any) -> float | Tensor:
    """What `finalize` gave, as a number or a matrix."""
    check_metric_name(key)
    if len(getattr(given, "shape", ())) and math.prod(given.shape) != 1:
        return torch.as_tensor(given).detach().cpu()
    return float(given)


def _agreed(views: list[dict[str, Any]], prefix: str) -> dict[str, Any]:
    """What `finalize` gave on any process. Where several gave a name, they must have computed it from the same."""
    agreed: dict[str, Any] = {}
    for rank, view in enumerate(views):
        for key, value in view.items():
            if not _same(agreed.setdefault(key, value), value, tolerance=1e-4):
                raise ConfigError(
                    f"finalize gives {prefix}{key} as {value} on rank {rank} and as {agreed[key]} on an earlier one, "
                    "so it goes by what each process has seen alone. Return those values from eval_step as "
                    'Out(loss, metrics={"name": xt.Cat(tensor)}), and finalize finds all of them in metrics["name"].'
                )
    return agreed


class Evaluator:
    """One stage's loaders. `step` is the task's `eval_step`, ready for the device."""

    def __init__(
        self,
        stage: str,
        new_feeds: Callable[[], dict[str | None, Feed]],
        step: Callable[[Any], Any],
        *,
        run: Run,
        strategy: Strategy,
        comm: Communicator,
        record: MetricLogger,
        generators: StepRng,
        activity: Activity,
        signal: Callable[[], int],
        warn: Callable[[str, str], None],
        capture: Capture | None,
    ) -> None:
        self.feeds = feeds = new_feeds()
        self._new_feeds = new_feeds
        self.data = ValidationData(lambda: {feed.name: feed for feed in new_feeds().values()}, comm, run.say)
        self.checks_data = False
        """Whether `data` sees the batches, which only a run that is resumed, or can be, has use for."""
        self._stage = stage
        self._finalizes = type(run.task).finalize is not Task.finalize
        self._step = step
        self._run = run
        self._accel = run.accel
        self._strategy = strategy
        self._record = record
        self._generators = generators
        self._activity = activity
        self._signal = signal
        self._capture = capture
        self._begun: dict[str | None, tuple[Iterable[MicroBatches], dict[str, Any]]] = {}
        """The passes that the sanity run has begun, each with its feed's state before that."""
        self._throughputs = {name: Throughput(feed, warn) for name, feed in feeds.items()}
        self._steps = dict.fromkeys(feeds, 0)
        record.names.taken.update(f"{feed.name}/loss" for feed in feeds.values())

    @contextlib.contextmanager
    def evaluating(self, other_metrics: Iterable[nn.Module] = ()) -> Iterator[None]:
        """Enter the stage. Modes, generators and the training's metric objects come back as they were."""
        run, activity = self._run, self._activity
        stage_before, doing_before = run.stage, activity.doing
        run.stage, activity.doing = self._stage, f"evaluating the {self._stage} data"
        try:
            with self._generators.kept(), eval_mode(run.task), set_aside([run.task, *other_metrics]):
                self._generators.seed(self._stage)
                yield
        finally:
            run.stage = stage_before
        activity.doing = doing_before

    def run(self) -> dict[str, float]:
        """The metrics of one pass over each loader. Call it while `evaluating`."""
        metrics: dict[str, Any] = {}
        for name, feed in self.feeds.items():
            with self._on_loader(name):
                windows, passes = self._begun.pop(name, (feed.one_pass(), feed.passes_state()))
                if self.checks_data:
                    windows = self.data.watching(feed.name, windows, passes)
                # Until `finalize` has returned, it may call a metric's `compute` itself.
                with contextlib.ExitStack() as resets:
                    metrics |= self._finalized(feed.name + "/", self._measure(name, windows), resets)
                metrics |= self._record.collect_notes()
            self._throughputs[name].warn_if_starved(self._steps[name])
        return self._record.keep_matrices(metrics)

    def run_aside(self, loader: str) -> dict[str, float]:
        """The metrics of an extra pass over one loader, which leaves no trace. Call it while `evaluating`."""
        name, feed = next((name, feed) for name, feed in self._new_feeds().items() if feed.name == loader)
        state = TaskState(self._run.task)
        with closing(feed), self._on_loader(name), contextlib.ExitStack() as resets:
            metrics = self._finalized(f"{loader}/", self._measure(name, feed.one_pass()), resets)
            metrics |= self._record.collect_notes()
        state.restore()
        return {key: value for key, value in metrics.items() if not isinstance(value, Tensor)}

    def first_loss(self, metrics: Iterable[str]) -> str:
        """The name of the first loader's loss that is among `metrics`; failing that, of the first loader's."""
        names = [f"{feed.name}/loss" for feed in self.feeds.values()] or [f"{self._stage}/loss"]
        return next((name for name in names if name in metrics), names[0])

    def try_out(self, batches: int) -> None:
        """Run the first few batches of each loader, or all if `batches` is -1, and drop the results."""
        for name, feed in self.feeds.items():
            with self._on_loader(name):
                passes, rest = feed.passes_state(), feed.one_pass()
                # A loader may refill a batch's buffers as it reads on.
                head = list(map(_copied, itertools.islice(rest, None if batches < 0 else batches)))
                if feed.reader.map_style or feed.data.reload:
                    feed.rewind(0)
                else:
                    # A stream may not start over, so the first validation carries this pass on.
                    self._begun[name] = itertools.chain(head, rest), passes
                state = TaskState(self._run.task)
                tally = self._measure(name, map(_copied, head))
                objects = list(tally.objects.values())
                if self._finalizes and any(self._strategy.step_comm.all_gather(state.library_object_has_changed())):
                    self._clear_by_finalize(feed.name + "/", tally)
                state.restore()
                for metric in objects:
                    metric.reset()

    @torch.no_grad()
    def _clear_by_finalize(self, prefix: str, tally: MetricAccumulator) -> None:
        """Only `finalize` can empty a library's object that `eval_step` has filled, such as a metric of `evaluate`."""
        comm = self._strategy.step_comm
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                metrics = tally.collect_rows(comm) | tally.collect(comm)
                del metrics[_LOSSES_SEEN]
                self._derived(prefix, metrics)
            except Exception as error:
                raise ConfigError(
                    f"eval_step keeps values in a library's object, so the sanity run called finalize to clear them, "
                    f"and on those few batches it raised {type(error).__name__}: {error}. Set num_sanity_val_steps=0."
                ) from error

    @contextlib.contextmanager
    def _on_loader(self, name: str | None) -> Iterator[None]:
        self._run.loader = name
        self._throughputs[name].start()
        try:
            with self._record.noting_under(self.feeds[name].name + "/"):
                yield
        finally:
            self._throughputs[name].stop()
            self._run.loader = None

    @torch.no_grad()
    def _measure(self, name: str | None, windows: Iterable[MicroBatches]) -> MetricAccumulator:
        prefix, figures, tally = (
            self.feeds[name].name + "/",
            self._record.new_figures(True),
            MetricAccumulator(self._accel),
        )
        losses_seen = 0

        def work(batches: Batches) -> list[bool]:
            """Gives whether each batch had a loss."""
            return [figures.add_step(prefix, self._step(batch), size)[0] is not None for batch, size in batches]

        if self._capture is not None:
            self._capture.begin_round()
        for window in windows:
            if self._signal():
                raise Interrupted(self._signal())
            if self._capture is None:
                losses_seen += sum(
                    work(self._strategy.batches_to_device(window.batches, window.sizes, window.same_shapes))
                )
                self._accel.finish_step(False)
            else:
                losses_seen += sum(self._capture.step(window, name, work, figures))
            tally.take(figures)
            self._steps[name] += 1
        if self._capture is not None:
            self._capture.check()
        tally.add(_LOSSES_SEEN, losses_seen, None)
        self._record.directions.learn(tally.objects)
        return tally

    @torch.no_grad()
    def _finalized(self, prefix: str, tally: MetricAccumulator, resets: contextlib.ExitStack) -> dict[str, Any]:
        """The tally's figures over all processes, with those that the task derives from them."""
        comm = self._strategy.step_comm
        names, rows, metrics = self._record.names, tally.collect_rows(comm), tally.collect(comm, resets)
        # Where no step returns a loss, that name is the user's to fill.
        if not metrics.pop(_LOSSES_SEEN):
            names.taken.discard(prefix + "loss")
        elif prefix + "loss" in metrics:
            names.taken.add(prefix + "loss")
        else:
            raise DataError(
                f"Every batch of the {prefix[:-1]} data has weight 0, so there is no {prefix}loss. Check its labels "
                "and masks: truncation may have cut off all that counts."
            )
        for key, value in _agreed(comm.all_gather(self._derived(prefix, metrics | rows)), prefix).items():
            name = prefix + key
            if name not in metrics or not _same(metrics[name], value):
                metrics[names.free(name)] = value
        return metrics

    def _derived(self, prefix: str, metrics: dict[str, Any]) -> dict[str, Any]:
        given = {name.removeprefix(prefix): value for name, value in metrics.items()}
        # Processes that draw, as for a bootstrap or k-means, must come to the same result.
        with contextlib.ExitStack() as stack:
            if self._strategy.step_comm.world_size > 1:
                stack.enter_context(self._generators.alike("finalize"))
            derived = self._run.task.finalize(dict(given)) or {}
        # It may return the dict that it was given, with more in it.
        return {key: _metric_value(key, value) for key, value in derived.items() if value is not given.get(key)}

    def failed_together(self) -> bool:
        return any(feed.failed_together for feed in self.feeds.values())

    def state_dict(self) -> dict[str, Any]:
        return {feed.name: feed.passes_state() for name, feed in self.feeds.items() if name not in self._begun}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for feed in self.feeds.values():
            if feed.name in state:
                feed.load_state_dict(state[feed.name])

    def close(self, abruptly: bool) -> None:
        self._begun.clear()
        for feed in self.feeds.values():
            feed.close(abruptly)
