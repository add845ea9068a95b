"""What every call of the engine needs: the device, the other processes, the hooks and the record."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor

from xltrain import _folder, _randomness
from xltrain._console import Console, counted, logger
from xltrain._peers import SAVE, STOP, Peers, Requests, Watch
from xltrain._settings import Settings
from xltrain.accel._base import Accelerator
from xltrain.accel._processes import Launch
from xltrain.data._context import Context
from xltrain.data._worker_process import sparing_hidden_workers
from xltrain.engine._faults import Guard
from xltrain.engine._journal import Journal
from xltrain.engine._tally import Tally
from xltrain.errors import ConfigError, XltrainError
from xltrain.hooks import Callback, Run
from xltrain.task import Task

if TYPE_CHECKING:
    from xltrain.engine._training import Training

T = TypeVar("T")


class Builtin(Callback):
    """A callback that ships with xltrain, with the few further hooks that those need."""

    def _on_update(self, run: Run) -> None:
        """The weights have been updated. On XLA, what this does is part of the step's graph."""

    def _evaluation_weights(self) -> dict[str, Tensor]:
        """Weights that take the place of the task's in validation and in `best.pt`."""
        return {}

    def _store(self, run: Run, state: dict[str, Any], closing: bool) -> None:
        """Write a checkpoint. A `closing` state has seen the end of a stopped run, so it is not one to resume."""


@dataclass(frozen=True)
class Setup:
    """An engine's checked arguments."""

    accel: Accelerator
    launch: Launch
    settings: Settings
    callbacks: Sequence[Callback]
    run_dir: Path | None


def session_of(run: Run) -> Session:
    return run._session


class Session:
    """One `fit`, `evaluate` or `predict` on this process."""

    training: Training
    """Set for the length of a fit."""

    def __init__(self, setup: Setup, task: Task, stage: str) -> None:
        launch = setup.launch
        self.settings = setup.settings
        self.callbacks = setup.callbacks
        self.task = task
        self.activity = "starting"
        # A callback may evaluate in the middle of a fit, so each session has an accelerator of its own.
        self.accel = copy.copy(setup.accel)
        self.console = Console(launch.rank)
        self.peers = launch.peers(self.phase)
        self.requests = Requests(self.peers)
        self.metric_peers = Peers() if self.accel._one_program else self.peers
        """The processes whose steps see different batches."""
        self.context = Context(
            self.settings.seed,
            self.peers,
            self.requests,
            self.console,
            Watch(),
            self.accel._one_program,
        )
        self.guard = Guard(self.requests, self.context.watch, launch.rank, launch.timeout, self._give_up)
        self.journal = Journal(None, self.console)
        self.notes = Tally(self.accel)
        self.note_prefix = ""
        self.metrics: dict[str, float] = {}
        """The latest value of each metric."""
        self.stop_reason = ""
        self.resumed_from: Path | None = None
        self.earlier_warnings: dict[str, str] = {}
        self.on_giving_up: Callable[[BaseException], object] | None = None
        self.run = Run(self, task, self.accel._device, launch.rank, launch.world_size)
        self.run.run_dir, self.run.stage = setup.run_dir, stage
        self.accel._begin_run(self.peers, self.console)

    @contextlib.contextmanager
    def opened(self, writes: bool) -> Iterator[None]:
        """Hold the session's resources; if it `writes`, also the run folder and the stop signals."""
        with contextlib.ExitStack() as stack:
            stack.push(lambda kind, *_: self.peers.close(abruptly=kind not in (None, GeneratorExit)))
            stack.enter_context(self.guard.guarding(stop_signals=writes))
            stack.enter_context(sparing_hidden_workers())
            if self.is_nested():
                stack.callback(setattr, self.task, "run", self.task.run)
            stack.callback(setattr, self, "activity", "over")
            self.task.run = self.run
            if writes and (folder := self.run.run_dir) is not None:
                self.on_rank_zero(lambda: stack.enter_context(_folder.occupy(folder)))
                # A quick try-out must leave the record of a real run as it is.
                spared = self.settings.fast_dev_run and (folder / "checkpoints").exists()
                self.journal.folder = None if self.run.rank or spared else folder
                stack.callback(self.journal.close)
            yield

    @contextlib.contextmanager
    def ending(self) -> Iterator[None]:
        """Call every `on_end`, whatever happens before it or in it."""
        error: BaseException | None = None
        with contextlib.ExitStack() as stack:
            for callback in reversed(self.callbacks):
                stack.callback(lambda callback=callback: callback.on_end(self.run, error))  # type: ignore[misc]
            try:
                yield
            except GeneratorExit:
                raise
            except BaseException as raised:
                error = raised
                explained = isinstance(raised, ConfigError if self.run.world_size > 1 else XltrainError)
                if isinstance(raised, Exception) and not explained:
                    logger.error(f"Rank {self.run.rank} failed while {self.phase()}: {type(raised).__name__}")
                raise

    def is_nested(self) -> bool:
        """Whether the task is in the middle of another run."""
        return "run" in vars(self.task) and session_of(self.task.run).activity != "over"

    def phase(self) -> str:
        done = self.run.step if hasattr(self, "run") else 0
        return f"{self.activity}, after step {done:,}" if done else self.activity

    def hooks(self, name: str) -> list[Callable[..., Any]]:
        """The callbacks' methods of that name, less those that do nothing."""
        idle = getattr(Builtin, name)
        methods = [
            getattr(each, name) for each in self.callbacks if name.startswith("on_") or isinstance(each, Builtin)
        ]
        return [method for method in methods if getattr(method, "__func__", None) is not idle]

    def call(self, name: str, *args: Any) -> None:
        for hook in self.hooks(name):
            hook(self.run, *args)

    def evaluation_weights(self) -> dict[str, Tensor]:
        return {name: value for hook in self.hooks("_evaluation_weights") for name, value in hook().items()}

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        """Do something on rank 0 alone. All processes get its result, or its refusal."""
        outcome: Any = None
        if self.run.rank == 0:
            try:
                outcome = action()
            except XltrainError as error:
                outcome = error
        outcome = self.peers.broadcast(outcome)
        if isinstance(outcome, XltrainError):
            raise outcome
        return outcome

    def say_device(self) -> None:
        processes = counted(self.run.world_size, "process")
        self.console.say(f"device: {self.accel._describe()}; {processes}; {self.settings.precision}")

    def prepared(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return self.accel._prepare(step, self.settings.precision, self.settings.compile)

    def seed(self, *purpose: object) -> None:
        """Seed the generators that steps draw from. Rank 0 starts training where `torch.manual_seed` would."""
        seed = self.settings.seed
        if purpose or self.metric_peers.rank:
            seed = _randomness.derive(seed, self.metric_peers.rank, *purpose)
        _randomness.seed(seed)
        self.accel._seed(seed)

    @contextlib.contextmanager
    def keeping_generators(self) -> Iterator[None]:
        host, device = _randomness.capture(), self.accel._generator_state()
        try:
            yield
        finally:
            _randomness.restore(host)
            self.accel._set_generator_state(device)

    def note(self, name: str, value: Any) -> None:
        self.notes.add_metric(name if "/" in name else self.note_prefix + name, value, 1)

    def record(self, metrics: dict[str, float]) -> None:
        self.metrics.update(metrics)
        self.journal.write(self.run.step, self.run.epoch, metrics)

    def log(self, metrics: dict[str, float]) -> None:
        """Log `metrics`, together with what `run.log` has been given. All processes must call this."""
        if metrics := metrics | self.notes.collect(self.peers):
            self.record(metrics)
            self.call("on_log", metrics)

    def request_stop(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason
        self.requests.ask(STOP)

    def request_checkpoint(self) -> None:
        self.requests.ask(SAVE)

    def share_warnings(self) -> None:
        """Give every process the warnings of all, for the summary."""
        for view in self.peers.gather(self.console.warnings):
            for cause, text in list(view.items()):
                self.console.warn(cause, text)

    def _give_up(self, error: BaseException) -> None:
        logger.error(f"{error} It cannot be interrupted, so rank {self.run.rank} exits.")
        if self.on_giving_up is not None:
            self.on_giving_up(error)
