"""`Engine.fit`: puts a training run together, runs it, and sums it up however it ends."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from torch.optim import Optimizer

from xltrain import _folder
from xltrain._console import counted
from xltrain.data._feed import closing
from xltrain.data._source import Data
from xltrain.engine import _misnamed, _plan, _state, _store, _weights
from xltrain.engine._session import Session
from xltrain.engine._training import Training
from xltrain.engine._update import Updater
from xltrain.engine._validation import Validation
from xltrain.epochs._policies import Length, Policy
from xltrain.errors import Interrupted
from xltrain.run_folder import Result
from xltrain.task import Schedule

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Recipe:
    """How to train."""

    policy: Policy | None
    optimizer: Callable[..., Optimizer]
    schedule: Schedule | None


class Fit:
    """One call of `Engine.fit`."""

    def __init__(self, session: Session, recipe: Recipe, train: Data, val: dict[str | None, Data]) -> None:
        self._session = session
        self._recipe = recipe
        self._training = Training(session, _plan.training_feed(session, train), Validation(session, val))
        self._started = False
        self._reason = ""
        self._earlier: dict[str, Any] = {}
        session.training, session.on_giving_up = self._training, self._sum_up

    def run(self, resume: PathLike | None, init: PathLike | None) -> Result:
        session = self._session
        with session.opened(writes=True):
            try:
                with session.ending():
                    self._run(resume, init)
            except BaseException as error:
                self._sum_up(error)
                raise
            finally:
                # The task keeps its `run`, which must not keep the optimizers' state and the data alive.
                del session.training
                session.on_giving_up = None
            return self._sum_up(None)

    def _run(self, resume: PathLike | None, init: PathLike | None) -> None:
        session, training = self._session, self._training
        with contextlib.ExitStack() as stack:
            for reader in (training.validation.evaluator, training.feed):
                stack.enter_context(closing(reader))
            saved = self._prepare(resume, init)
            stack.callback(training.updater.close)
            self._start(saved, expected=resume is not None)
            session.activity, session.guard.deferring = "training", True
            training.run()
            self._finish()

    def _prepare(self, resume: PathLike | None, init: PathLike | None) -> _store.Saved | None:
        """All that can refuse the run. The run folder is not touched yet."""
        session, training, settings = self._session, self._training, self._session.settings
        session.say_device()
        _misnamed.check(session.task, session.callbacks, session.console)
        saved = None if resume is None else _store.fetch(session, "resume", resume)
        session.accel._place(session.task)
        if saved is not None:
            _state.restore_position(training, saved)
        elif init is not None and (initial := _store.fetch(session, "init", init)):
            _weights.load(session, initial.state["model"], initial.path)
        else:
            _weights.take_rank_zeros(session)
        controller = training.controller
        controller.max_epochs, controller.max_steps = settings.max_epochs, settings.max_steps
        if settings.limit_train_batches == 0:
            session.run.total_steps = 0
        else:
            plan = _plan.make(session, training.feed, self._recipe.policy, saved.state["plan"] if saved else None)
            controller.policy, training.plan = plan.policy, plan
            plan.total_steps = plan.total_steps or controller.total_steps(plan.epoch_steps)
            session.run.total_steps = plan.total_steps
            training.validation.plan(plan.stated_steps, plan.no_length)
        training.updater = Updater(session, training.finite, self._recipe.optimizer, self._recipe.schedule)
        if saved is not None:
            _state.restore_updater(training, saved.state)
        self._look_over()
        return saved

    def _look_over(self) -> None:
        session, training = self._session, self._training
        training.finite.exempt_present()
        trained = [
            each for each in session.task.modules() if any(p.requires_grad for p in each.parameters(recurse=False))
        ]
        if trained and not any(module.training for module in trained):
            session.console.warn(
                "eval mode",
                f"All of {type(session.task).__name__} is in eval() mode, and stays so: dropout is off and BatchNorm "
                "is frozen. Pretrained models often load that way. If that isn't meant, call .train() on it before "
                "fit.",
            )
        if training.updater.scheduled("eval") and not training.validation.enabled:
            session.console.warn(
                "plateau", "The schedule advances after validations, and this run has none. Pass validation data."
            )

    def _start(self, saved: _store.Saved | None, expected: bool) -> None:
        session, training, folder = self._session, self._training, self._session.journal.folder
        session.resumed_from = saved.path if saved else None
        if saved is not None:
            training.earlier_seconds = saved.state["seconds"]
            session.console.say(f"resume: {saved.path}, at step {session.run.step:,}")
        if saved is not None and folder is not None and saved.is_in(folder):
            self._earlier = _folder.read_summary(folder) or {}
            session.journal.rewind(session.run.step)
        else:
            session.journal.start_afresh(expected and saved is None)
        if folder is not None:
            # If this run is killed, an earlier summary must not speak for it.
            (folder / "summary.json").unlink(missing_ok=True)
        self._started = True
        session.seed()
        session.call("on_start")
        if saved is not None:
            _state.restore_callbacks(session, saved.state)
            session.earlier_warnings = saved.state["warnings"]
        _state.adopt(session)
        if saved is None:
            self._check_before_training()

    def _check_before_training(self) -> None:
        session, training = self._session, self._training
        _state.check_portable(training)
        session.requests.agree()
        if session.settings.num_sanity_val_steps and training.validation.enabled and not training.reason_to_stop():
            with training.validation.evaluator.evaluating():
                training.validation.evaluator.try_out(session.settings.num_sanity_val_steps)

    def _finish(self) -> None:
        session, training = self._session, self._training
        training.close()
        training.feed.audit()
        if isinstance(training.controller.policy, Length):
            training.feed.length.warn_if_longer(training.feed.batches)
        self._reason = training.reason_to_stop() or ""
        if self._reason == "requested":
            self._reason = next(filter(None, session.peers.gather(session.stop_reason)), self._reason)
        if session.resumed_from is not None and session.run.step == training.first_step:
            session.console.say(f"resume: the run had ended ({self._reason}) after {counted(session.run.step, 'step')}")
            if self._earlier.get("steps") == session.run.step:
                session.metrics.update(self._earlier.get("metrics", {}))
        report = session.accel._report().get("compile_report")
        if report is not None:
            fallbacks = ", ".join(report["cpu_fallbacks"]) or "none"
            compiles = counted(session.accel._compiles() or 0, "graph")
            session.console.say(f"xla: compiled {compiles}; operators that fell back to the CPU: {fallbacks}")
        session.share_warnings()

    def _sum_up(self, error: BaseException | None) -> Result:
        session, training = self._session, self._training
        status, reason = "completed", self._reason
        if isinstance(error, (Interrupted, KeyboardInterrupt)):
            status, reason = "interrupted", error.signal.name if isinstance(error, Interrupted) else "SIGINT"
        elif error is not None:
            status, reason = "failed", type(error).__name__
        accel, world = session.accel, session.run.world_size
        result = Result(
            status=status,
            reason=reason,
            steps=session.run.step,
            seconds=round(training.seconds(), 3),
            epochs=training.controller.history(),
            metrics=dict(session.metrics),
            accel={"kind": accel.kind, "processes": world, "devices": accel._devices(world)},
            warnings=list((session.earlier_warnings | session.console.warnings).values()),
            skipped_steps=training.finite.skipped,
            error=str(error) if status == "failed" else None,
            **accel._report(),
        )
        folder = session.journal.folder
        # A request that was refused must not replace the summary of the run that it was about.
        if folder is not None and (self._started or not (folder / "summary.json").exists()):
            with session.journal.surviving():
                _folder.write_summary(folder, asdict(result))
        if status == "interrupted" and folder is not None and (folder / "checkpoints" / _store.LAST).exists():
            session.console.say(
                f"{reason} stopped the run at step {result.steps:,}; resume={str(folder)!r} carries it on"
            )
        return result
