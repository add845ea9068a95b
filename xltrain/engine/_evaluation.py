"""Runs a task over validation or test loaders, and leaves no trace on the training."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from xltrain._batches import copy_of
from xltrain._settings import Limit
from xltrain.data._feed import Feed
from xltrain.data._source import Data
from xltrain.data._window import Window
from xltrain.engine import _torchmetrics
from xltrain.engine._session import Session
from xltrain.engine._tally import Tally
from xltrain.errors import Interrupted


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


def _copied(window: Window) -> Window:
    """A step may change its batch in place."""
    twin = copy.copy(window)
    twin.batches = copy_of(window.batches)
    return twin


class Evaluator:
    """One stage's loaders."""

    def __init__(self, session: Session, stage: str, loaders: dict[str | None, Data], limit: Limit) -> None:
        self._session = session
        self._stage = stage
        self._step = session.prepared(session.task.eval_step)
        self._begun: dict[str | None, Iterable[Window]] = {}
        self.feeds: dict[str | None, Feed] = {}
        for name, data in loaders.items() if limit != 0 else ():
            label, setting = stage if name is None else f"{stage}/{name}", f"limit_{stage}_batches"
            feed = self.feeds[name] = Feed(data, label, session.context, limit=limit, limit_name=setting)
            feed.length.endless_advice = f"If it is, set {setting} to a number of batches."

    @contextlib.contextmanager
    def evaluating(self, other_metrics: Iterable[nn.Module] = ()) -> Iterator[None]:
        """Enter the stage. Modes, generators and the training's metric objects come back as they were."""
        session, run = self._session, self._session.run
        before = run.stage, session.activity
        run.stage, session.activity = self._stage, f"evaluating the {self._stage} data"
        try:
            holders = [session.task, *other_metrics]
            with session.keeping_generators(), eval_mode(session.task), _torchmetrics.set_aside(holders):
                session.seed(self._stage)
                yield
        finally:
            run.stage, run.loader = before[0], None
        session.activity = before[1]

    def run(self) -> dict[str, float]:
        """The metrics of one pass over each loader. Call it while `evaluating`."""
        metrics: dict[str, float] = {}
        for name, feed in self.feeds.items():
            windows = self._begun.pop(name) if name in self._begun else feed.one_pass()
            metrics |= self._measure(name, windows, finalize=True)
        return metrics

    def try_out(self, batches: int) -> None:
        """Run the first few batches of each loader, or all if `batches` is -1, and drop the results."""
        for name, feed in self.feeds.items():
            rest = feed.one_pass()
            head = list(itertools.islice(rest, None if batches < 0 else batches))
            if feed.reader.map_style or feed.data.reload:
                feed.rewind(0)
            else:
                # A stream may not start over, so the first validation carries this pass on.
                self._begun[name] = itertools.chain(head, rest)
            self._measure(name, map(_copied, head), finalize=False)

    def _measure(self, name: str | None, windows: Iterable[Window], finalize: bool) -> dict[str, float]:
        session, accel = self._session, self._session.accel
        prefix, tally, outer_notes = self.feeds[name].name + "/", Tally(accel), session.notes
        session.run.loader, session.notes, session.note_prefix = name, Tally(accel), prefix
        try:
            with torch.no_grad():
                for window in windows:
                    if session.requests.signal:
                        raise Interrupted(session.requests.signal)
                    for batch, size in accel._load(window.batches, window.sizes, window.same_shapes):
                        tally.add_step("", self._step(batch), size)
                    accel._finish_step(False)
                if not finalize:
                    for metric in tally.objects.values():
                        metric.reset()
                    return {}
                own = tally.collect(session.metric_peers)
                derived = session.task.finalize(dict(own)) or {}
            own |= {key: float(value) for key, value in derived.items()}
            return {prefix + key: value for key, value in own.items()} | session.notes.collect(session.peers)
        finally:
            session.run.loader, session.notes, session.note_prefix = None, outer_notes, ""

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
