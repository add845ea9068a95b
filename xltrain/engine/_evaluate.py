"""Runs a task over validation or test loaders, and leaves no trace on the training."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from xltrain._batches import copy_of
from xltrain._settings import Limit
from xltrain.data._context import Context
from xltrain.data._feed import Feed
from xltrain.data._source import Data
from xltrain.data._window import Window
from xltrain.engine._activity import Activity
from xltrain.engine._generators import Generators
from xltrain.engine.capture._capture import Capture
from xltrain.engine.metrics import _names, _torchmetrics
from xltrain.engine.metrics._record import Record
from xltrain.engine.metrics._tally import Tally
from xltrain.engine.metrics._throughput import Throughput
from xltrain.errors import Interrupted
from xltrain.hooks import Run
from xltrain.parallel import Batches, Parallel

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


def open_feeds(stage: str, loaders: dict[str | None, Data], limit: Limit, context: Context) -> dict[str | None, Feed]:
    """A feed for each of a stage's loaders; none, if the limit turns the stage off."""
    if limit == 0:
        return {}
    feeds, setting = {}, f"limit_{stage}_batches"
    for name, data in loaders.items():
        label = stage if name is None else f"{stage}/{name}"
        feeds[name] = Feed(data, label, context, limit=limit, limit_name=setting)
        feeds[name].length.endless_advice = f"If it is, set {setting} to a number of batches."
    return feeds


def _copied(window: Window) -> Window:
    """A step may change its batch in place."""
    twin = copy.copy(window)
    twin.batches = copy_of(window.batches)
    return twin


def _same(first: float, second: float) -> bool:
    return first == second or (math.isnan(first) and math.isnan(second))


class Evaluator:
    """One stage's loaders. `step` is the task's `eval_step`, ready for the device."""

    def __init__(
        self,
        stage: str,
        feeds: dict[str | None, Feed],
        step: Callable[[Any], Any],
        *,
        run: Run,
        parallel: Parallel,
        record: Record,
        generators: Generators,
        activity: Activity,
        signal: Callable[[], int],
        warn: Callable[[str, str], None],
        capture: Capture | None,
    ) -> None:
        self.feeds = feeds
        self._stage = stage
        self._step = step
        self._run = run
        self._accel = run.accel
        self._parallel = parallel
        self._record = record
        self._generators = generators
        self._activity = activity
        self._signal = signal
        self._capture = capture
        self._begun: dict[str | None, Iterable[Window]] = {}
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
            with self._generators.kept(), eval_mode(run.task), _torchmetrics.set_aside([run.task, *other_metrics]):
                self._generators.seed(self._stage)
                yield
        finally:
            run.stage = stage_before
        activity.doing = doing_before

    def run(self) -> dict[str, float]:
        """The metrics of one pass over each loader. Call it while `evaluating`."""
        metrics: dict[str, float] = {}
        for name, feed in self.feeds.items():
            with self._on_loader(name):
                tally = self._measure(name, self._begun.pop(name, ()) or feed.one_pass())
                metrics |= self._finalized(feed.name + "/", tally)
                metrics |= self._record.collect_notes()
            self._throughputs[name].warn_if_starved(self._steps[name])
        return metrics

    def try_out(self, batches: int) -> None:
        """Run the first few batches of each loader, or all if `batches` is -1, and drop the results."""
        for name, feed in self.feeds.items():
            with self._on_loader(name):
                rest = feed.one_pass()
                # A loader may refill a batch's buffers as it reads on.
                head = list(map(_copied, itertools.islice(rest, None if batches < 0 else batches)))
                if feed.reader.map_style or feed.data.reload:
                    feed.rewind(0)
                else:
                    # A stream may not start over, so the first validation carries this pass on.
                    self._begun[name] = itertools.chain(head, rest)
                for metric in self._measure(name, map(_copied, head)).objects.values():
                    metric.reset()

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
    def _measure(self, name: str | None, windows: Iterable[Window]) -> Tally:
        prefix, figures, tally = self.feeds[name].name + "/", self._record.new_figures(), Tally(self._accel)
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
                losses_seen += sum(work(self._parallel.send(window.batches, window.sizes, window.same_shapes)))
                self._accel.finish_step(False)
            else:
                losses_seen += sum(self._capture.step(window, name, work, figures))
            tally.take(figures)
            self._steps[name] += 1
        tally.add(_LOSSES_SEEN, losses_seen, None)
        return tally

    @torch.no_grad()
    def _finalized(self, prefix: str, tally: Tally) -> dict[str, float]:
        """The tally's figures over all processes, with those that the task derives from them."""
        names, metrics = self._record.names, tally.collect(self._parallel.step_peers)
        # Where no step returns a loss, that name is the user's to fill.
        if metrics.pop(_LOSSES_SEEN):
            names.taken.add(prefix + "loss")
        else:
            names.taken.discard(prefix + "loss")
        derived = self._run.task.finalize({name.removeprefix(prefix): value for name, value in metrics.items()})
        for key, given in (derived or {}).items():
            _names.check(key)
            name, value = prefix + key, float(given)
            if name not in metrics or not _same(metrics[name], value):
                metrics[names.free(name)] = value
        return metrics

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
