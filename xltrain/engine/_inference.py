"""`Engine.evaluate` and `Engine.predict`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator, Iterator
from typing import Any

import torch

from xltrain import _folder, _portable
from xltrain._batches import map_tensors
from xltrain.data._feed import Feed, closing
from xltrain.data._source import Data
from xltrain.engine import _store, _weights
from xltrain.engine._evaluation import Evaluator, eval_mode
from xltrain.engine._session import Session


@contextlib.contextmanager
def _with_weights(session: Session, checkpoint: str | os.PathLike[str] | None) -> Iterator[None]:
    """Put the task on the device and lend it the checkpoint's weights."""
    saved = None if checkpoint is None else _store.fetch(session, "checkpoint", checkpoint)
    session.accel._place(session.task)
    if saved is None:
        yield
        return
    session.run.step, session.run.epoch = saved.state.get("step", 0), saved.state.get("epoch", 0)
    lazy = any(map(torch.nn.parameter.is_lazy, session.task.parameters()))
    own = None if lazy else _weights.on_host(session)
    _weights.load(session, saved.state["model"], saved.path)
    del saved
    try:
        yield
    finally:
        if own is not None:
            _weights.load(session, _portable.unpack(own), "The task's own state")


def evaluate(
    session: Session, loaders: dict[str | None, Data], checkpoint: str | os.PathLike[str] | None
) -> dict[str, float]:
    evaluator = Evaluator(session, "test", loaders, session.settings.limit_test_batches)
    # A callback may evaluate during a fit, whose folder and record stay its own.
    nested = session.is_nested()
    with session.opened(writes=not nested), session.ending(), _with_weights(session, checkpoint):
        folder, run = session.journal.folder, session.run
        summary = folder and _folder.read_summary(folder)
        if summary:
            # The figures go at the end of the run's curves, whichever weights they are from.
            run.step = summary.get("steps", run.step)
            run.epoch = sum(epoch["ended_by"] != "stopped" for epoch in summary.get("epochs", ()))
        run.step, run.epoch = session.peers.broadcast((run.step, run.epoch))
        session.call("on_start")
        if not evaluator.feeds:
            return {}
        with closing(evaluator), evaluator.evaluating():
            session.call("on_eval_start")
            metrics = evaluator.run()
            session.record(metrics)
            session.call("on_eval_end", metrics)
        session.log({})
        session.share_warnings()
        if folder and summary:
            summary["metrics"] = summary.get("metrics", {}) | session.metrics
            summary["warnings"] = list(
                dict.fromkeys([*summary.get("warnings", ()), *session.console.warnings.values()])
            )
            summary["compiles"] = summary.get("compiles", 0) + (session.accel._compiles() or 0)
            with session.journal.surviving():
                _folder.write_summary(folder, summary)
        return metrics


def predict(
    session: Session, data: Data, checkpoint: str | os.PathLike[str] | None
) -> Generator[tuple[int, Any], None, None]:
    """Each of this process's batches' place in the pass, and its output on the host."""
    accel, step = session.accel, session.prepared(session.task.predict_step)
    feed = Feed(data, "predict", session.context)
    with session.opened(writes=False), session.ending(), _with_weights(session, checkpoint), eval_mode(session.task):
        session.call("on_start")
        session.activity = "predicting"
        try:
            for window in feed.one_pass():
                # The caller's own code runs between the outputs, and must find gradients as it left them.
                with torch.no_grad():
                    # Joined with other hosts' batches, a batch would have no output of its own.
                    outputs = [step(batch) for batch, _ in accel._load(window.batches, window.sizes, False)]
                accel._finish_step(False)
                # All of XLA's hosts take part in fetching an output, whoever it belongs to.
                outputs = map_tensors(lambda tensor: accel._to_host([tensor])[0], outputs, torch.device("cpu"))
                for output in accel._own_outputs(outputs):
                    yield window.first_index, output
        finally:
            feed.close()
