"""Builds the parts that a fit, a test and a prediction all need, and holds their resources.

Only `_fit` and `_inference` see the bundle. They take it apart, and hand each further part what it uses.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from xltrain._services import EpochProgress
from xltrain._utils.console import Console, logger
from xltrain.accel import Accelerator, RunOptions
from xltrain.checkpoint.resolve import CheckpointResolver
from xltrain.checkpoint.state import LoadedCheckpoint
from xltrain.data._worker_process import protecting_hidden_workers
from xltrain.data.feed import Feed, FeedFactory
from xltrain.data.spec import Data
from xltrain.distributed.comm import SAVE, STOP, Communicator, LoaderWait, SyncedFlags
from xltrain.distributed.factory import create_strategy
from xltrain.distributed.mesh import Launch
from xltrain.distributed.strategy import Strategy
from xltrain.engine._activity import Activity
from xltrain.engine._generators import StepRng
from xltrain.engine.capture.manager import CaptureManager
from xltrain.engine.evaluate import Evaluator, open_feeds
from xltrain.engine.hooks import HookRunner
from xltrain.engine.logger import MetricLogger, Trackers
from xltrain.engine.metrics import weighted_by_labels
from xltrain.engine.remote_copy import RemoteCopy
from xltrain.engine.signals import SignalGuard
from xltrain.epochs import Policy
from xltrain.errors import ConfigError, Interrupted, XltrainError
from xltrain.hooks import Callback, Run, Tracker
from xltrain.settings import Fsdp, Limit, Settings
from xltrain.storage.run_folder import RunFolder, lock_for_run
from xltrain.task import Schedule, Task

_open_runs: weakref.WeakSet[Run] = weakref.WeakSet()
_large_ended_runs: weakref.WeakSet[Run] = weakref.WeakSet()
_LARGE_ELEMENTS = 1 << 22


def is_running(task: Task) -> bool:
    """Whether the task is in the middle of a run, as it is when a callback evaluates it."""
    run = vars(task).get("run")
    return isinstance(run, Run) and run in _open_runs


def _free_dropped_tasks(task: Task) -> None:
    """A task and its run refer to each other, so one that was dropped keeps its memory until a full collection."""
    if any(run.task is not task for run in _large_ended_runs):
        _large_ended_runs.clear()
        gc.collect()


def status_after(error: BaseException | None) -> str:
    if error is None:
        return "completed"
    if isinstance(error, (Interrupted, KeyboardInterrupt)):
        return "interrupted"
    return "failed"


@dataclass(frozen=True, kw_only=True)
class Basics:
    """The parts of one call of the engine on this process."""

    settings: Settings
    run: Run
    accel: Accelerator
    strategy: Strategy
    comm: Communicator
    flags: SyncedFlags
    console: Console
    activity: Activity
    new_feed: FeedFactory
    guard: SignalGuard
    generators: StepRng
    hooks: HookRunner
    record: MetricLogger
    trackers: Trackers
    services: RunServices
    remote: RemoteCopy
    resolver: CheckpointResolver
    captures: CaptureManager
    folder: RunFolder | None
    """The run folder, if this process is to write the record there."""

    def fetch(self, argument: str, value: str | os.PathLike[str] | None) -> LoadedCheckpoint | None:
        if value is None:
            return None
        return self.resolver.resolve(argument, value, self.folder)

    def evaluator(self, stage: str, loaders: dict[str | None, Data], limit: Limit) -> Evaluator:
        flags, settings, task = self.flags, self.settings, self.run.task
        step = self.strategy.prepare_step(task.eval_step, settings.compute_precision, settings.compile)
        return Evaluator(
            stage,
            functools.partial(open_feeds, stage, loaders, limit, self.new_feed),
            weighted_by_labels(step, task, self.console.say),
            run=self.run,
            strategy=self.strategy,
            comm=self.comm,
            record=self.record,
            generators=self.generators,
            activity=self.activity,
            signal=lambda: flags.signal,
            warn=self.console.warn,
            capture=self.captures.make("evaluation", {"eval_step": self.run.task.eval_step}),
        )

    def share_warnings(self) -> None:
        """Give every process the warnings of all, for the summary."""
        for view in self.comm.all_gather(self.console.warnings):
            for cause, text in list(view.items()):
                self.console.warn(cause, text)

    @contextlib.contextmanager
    def ending(self) -> Iterator[None]:
        """Say where an error that does not explain itself came from, and call every `on_end`."""
        explained = XltrainError if self.run.world_size == 1 else ConfigError
        with self.hooks.calling_on_end():
            try:
                yield
            except Exception as error:
                if not isinstance(error, explained):
                    logger.error(
                        f"Rank {self.run.rank} failed while {self.activity.describe()}: {type(error).__name__}"
                    )
                raise


@contextlib.contextmanager
def opened(setup: Setup, task: Task, stage: str, writes: bool) -> Iterator[Basics]:
    """Hold the device and the line to the other processes; if the call `writes`, also the folder and the signals."""
    settings, launch, console = setup.settings, setup.launch, Console(setup.launch.rank)
    _free_dropped_tasks(task)
    with contextlib.ExitStack() as stack:
        options = RunOptions(console.say, console.warn, settings.matmul_precision, settings.channels_last)
        accel = stack.enter_context(setup.accel.running(options))
        run = Run(task, accel, launch.rank, launch.world_size)
        run.run_dir, run.config, run.stage, run.max_epochs = setup.run_dir, setup.config, stage, settings.max_epochs
        activity = Activity(run)
        comm = launch.new_communicator(activity.describe)
        stack.push(lambda kind, *_: comm.close(abruptly=kind not in (None, GeneratorExit)))
        flags, loader_wait = SyncedFlags(comm), LoaderWait()
        guard = SignalGuard(
            flags, loader_wait, launch.rank, launch.timeout, give_up=functools.partial(_say_stuck, launch.rank)
        )
        stack.enter_context(guard.guarding(handles_signals=writes))
        stack.enter_context(protecting_hidden_workers())
        records = writes and _claim_folder(stack, setup, comm)
        folder = None
        if records and setup.run_dir is not None:
            folder = RunFolder(setup.run_dir)
        hooks = HookRunner(setup.callbacks, run)
        remote = RemoteCopy(folder, settings.remote, setup.keep, launch.timeout, console)
        stack.callback(remote.close)
        resolver = CheckpointResolver(
            setup.run_dir, settings.remote, remote.mirror, comm, console.warn, setup.fsdp is not None
        )
        stack.callback(resolver.discard_downloads)
        tracking = list(setup.trackers) if records else []
        if remote.mirror is not None:
            tracking.append(remote)
        trackers = Trackers(run, tracking, setup.open_writer, setup.writers_tracker)
        stack.push(lambda kind, error, traceback: trackers.finish(status_after(error)))
        record = MetricLogger(run, folder, trackers, hooks.call, comm, console)
        stack.callback(record.close)
        run._services = services = RunServices(record, trackers, hooks, comm, flags, console)
        stack.enter_context(_lent(task, run))
        strategy = create_strategy(task, accel, comm, setup.fsdp, launch.timeout)
        stack.push(lambda kind, error, traceback: strategy.close(error))
        captures = stack.enter_context(contextlib.closing(CaptureManager(settings, run, strategy, record)))
        yield Basics(
            settings=settings,
            run=run,
            accel=accel,
            strategy=strategy,
            comm=comm,
            flags=flags,
            console=console,
            activity=activity,
            new_feed=functools.partial(
                Feed,
                seed=settings.seed,
                data_group=comm,
                world=comm,
                flags=flags,
                console=console,
                loader_wait=loader_wait,
                compare_shapes=accel.one_program,
            ),
            guard=guard,
            generators=StepRng(settings.seed, strategy.step_comm.rank, accel),
            hooks=hooks,
            record=record,
            trackers=trackers,
            services=services,
            remote=remote,
            resolver=resolver,
            captures=captures,
            folder=folder,
        )


def _say_stuck(rank: int, error: BaseException) -> None:
    logger.error(f"{error} It cannot be interrupted, so rank {rank} exits.")


def _claim_folder(stack: contextlib.ExitStack, setup: Setup, comm: Communicator) -> bool:
    """Lock the run folder, if there is one, and tell whether this process keeps the run's record."""
    path = setup.run_dir
    if path is not None:
        comm.on_rank_zero(lambda: stack.enter_context(lock_for_run(path)))
    if comm.rank:
        return False
    # A quick try-out must leave the record of a real run as it is.
    return not (path is not None and setup.settings.fast_dev_run and RunFolder(path).checkpoints.path.exists())


@contextlib.contextmanager
def _lent(task: Task, run: Run) -> Iterator[None]:
    """Give the task its `run`. It keeps that afterwards, unless it was in the middle of another."""
    outer = task.run if is_running(task) else run
    task.run = run
    _open_runs.add(run)
    try:
        yield
    finally:
        _open_runs.discard(run)
        task.run = outer
        if sum(param.numel() for param in task.parameters() if not is_lazy(param)) >= _LARGE_ELEMENTS:
            _large_ended_runs.add(run)


@dataclass(frozen=True, kw_only=True)
class Setup:
    accel: Accelerator
    launch: Launch
    fsdp: Fsdp | None
    settings: Settings
    policy: Policy | None
    optimizer: Callable[..., Optimizer]
    schedule: Schedule | None
    callbacks: Sequence[Callback]
    trackers: Sequence[Tracker]
    open_writer: Callable[[Run, Tracker], Any]
    """Makes `run.writer`, given a tracker for it to pass things on to."""
    writers_tracker: Tracker
    """The tracker that has what that writer is given without being passed it."""
    run_dir: Path | None
    keep: int
    """How many recent checkpoints stay in the remote copy."""
    config: dict[str, Any] | None
    tracked_config: dict[str, Any] | None


T = TypeVar("T")


def no_version(name: str) -> None:
    return None


class RunServices:
    """The `Services` of one run."""

    def __init__(
        self,
        record: MetricLogger,
        trackers: Trackers,
        hooks: HookRunner,
        comm: Communicator,
        flags: SyncedFlags,
        console: Console,
    ) -> None:
        self.stop_reason = ""
        self.epoch_progress: Callable[[], EpochProgress] = EpochProgress
        self.writer = trackers.writer
        self.log = record.note
        self.read_metric = record.read
        self.direction = record.directions.of
        self.data_version: Callable[[str], int | None] = no_version
        self.revalidated: Callable[[str], dict[int, dict[str, float]] | None] = no_version
        self.after_hooks = hooks.after_hooks
        self.say = console.say
        self.warn = console.warn
        self._comm = comm
        self._flags = flags

    def request_stop(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason
        self._flags.request(STOP)

    def request_checkpoint(self, agreed: bool) -> None:
        if agreed:
            self._flags.set(SAVE)
        else:
            self._flags.request(SAVE)

    def broadcast(self, item: T) -> T:
        return self._comm.broadcast(item)
