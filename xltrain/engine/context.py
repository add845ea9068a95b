"""The run context: `Engine`'s arguments, and the resources of one call of `fit`, `evaluate` or `predict`.

The loop, the step, the evaluator and the saver all take it. Callbacks and tasks see only its `run`.
"""

from __future__ import annotations

import contextlib
import gc
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from xltrain._utils import random_state
from xltrain._utils.console import Console, logger
from xltrain.accel import Accelerator, RunOptions
from xltrain.accel.determinism import deterministic_algorithms
from xltrain.checkpoint.resolve import CheckpointResolver
from xltrain.checkpoint.shard_transfer import ShardUploader
from xltrain.checkpoint.state import LoadedCheckpoint
from xltrain.data.feed import Feed
from xltrain.data.spec import Data
from xltrain.data.subprocesses import protecting_hidden_workers
from xltrain.distributed.comm import SAVE, STOP, VALIDATE, Communicator, LoaderWait, SyncedFlags
from xltrain.distributed.exit_barrier import ExitBarrier
from xltrain.distributed.mesh import Launch, Mesh
from xltrain.distributed.strategy import Strategy
from xltrain.distributed.strategy_factory import create_strategy
from xltrain.distributed.sync_batchnorm import sync_batchnorm
from xltrain.engine.capture.manager import CaptureManager
from xltrain.engine.controller import EpochController
from xltrain.engine.hooks import HookRunner, callbacks_of_task
from xltrain.engine.logger import MetricLogger, TrackerGroup, WriterSource
from xltrain.engine.metrics import weighted_by_labels
from xltrain.engine.remote_copy import RemoteCopy
from xltrain.engine.signals import SignalGuard
from xltrain.engine.torchmetrics import is_torchmetric, syncing_each_batch_once
from xltrain.engine.validation_data import MetricsByStep, ValidationData
from xltrain.epochs import Policy
from xltrain.errors import ConfigError, Interrupted, NonFiniteError, XltrainError
from xltrain.hooks import Callback, EpochProgress, Run, Tracker
from xltrain.settings import Fsdp, Limit, Settings
from xltrain.storage.run_folder import RunFolder, lock_for_run
from xltrain.task import Schedule, Task

T = TypeVar("T")
CheckpointSource = str | os.PathLike[str] | None

_open_runs: weakref.WeakSet[Run] = weakref.WeakSet()
_ended_large_runs: weakref.WeakSet[Run] = weakref.WeakSet()
_LARGE_PARAMETER_COUNT = 1 << 22


@dataclass(kw_only=True, eq=False, repr=False)
class RunContext:
    """`Engine` makes one for each call, from its checked arguments. `open` adds the parts that all calls need."""

    task: Task
    settings: Settings
    accel: Accelerator
    launch: Launch
    fsdp: Fsdp | None
    epoch_policy: Policy | None
    optimizer: Callable[..., Optimizer]
    schedule: Schedule | None
    callbacks: Sequence[Callback]
    trackers: Sequence[Tracker]
    tensorboard: WriterSource
    run_dir: Path | None
    keep_checkpoints: int
    """How many recent checkpoints stay in the remote copy."""
    config: dict[str, Any] | None
    tracked_config: dict[str, Any] | None

    # What `open` adds.
    run: Run = field(init=False)
    console: Console = field(init=False)
    mesh: Mesh = field(init=False)
    comm: Communicator = field(init=False)
    """All processes."""
    data_group: Communicator = field(init=False)
    """The data-parallel group: the processes among which the data is sharded."""
    flags: SyncedFlags = field(init=False)
    signal_guard: SignalGuard = field(init=False)
    exit_barrier: ExitBarrier = field(init=False)
    """Only a fit has one."""
    hooks: HookRunner = field(init=False)
    folder: RunFolder | None = field(init=False)
    """The run folder, on the one process that writes the metrics and the summary there."""
    remote: RemoteCopy = field(init=False)
    resolver: CheckpointResolver = field(init=False)
    tracker: TrackerGroup = field(init=False)
    logger: MetricLogger = field(init=False)
    strategy: Strategy = field(init=False)
    captures: CaptureManager = field(init=False)
    rng: StepRng = field(init=False)

    # What changes during the call.
    activity: str = "starting"
    """What the process is doing, for error messages."""
    is_open: bool = False
    has_gathered: bool = False
    """Whether the task has called `run.gather`, in this run or one that it resumes."""
    stop_reason: str = ""
    """What this process has passed to `run.request_stop`."""
    controller: EpochController | None = None
    """Set during a fit, for `run.epoch_progress`."""
    validation_data: ValidationData | None = None
    """Set during a fit, for `run.data_version` and `run.revalidated`."""

    @contextlib.contextmanager
    def open(self, stage: str, writes: bool) -> Iterator[None]:
        """Hold the device and the process groups. A call that `writes` also locks the folder and handles signals."""
        settings, launch = self.settings, self.launch
        self.console = console = Console(launch.rank)
        self.say, self.warn = console.say, console.warn
        _free_dropped_tasks(self.task)
        with contextlib.ExitStack() as stack:
            if settings.deterministic:
                stack.enter_context(deterministic_algorithms(warn_only=settings.deterministic == "warn"))
            options = RunOptions(
                console.say,
                lambda cause, text: console.warn(text, cause=cause),
                settings.matmul_precision,
                settings.channels_last,
            )
            self.accel = stack.enter_context(self.accel.running(options))
            self.run = run = Run(self.task, self.accel, launch.rank, launch.world_size, self)
            run.stage, run.run_dir, run.config, run.max_epochs = stage, self.run_dir, self.config, settings.max_epochs
            run.settings = settings
            # Under SPMD, it is devices that split a layer, and every process reads batches of its own.
            tensor = 1 if self.fsdp is None or self.accel.one_program else self.fsdp.tensor
            self.mesh = mesh = launch.new_mesh(self.describe_activity, tensor)
            run.data_rank, run.data_world_size = mesh.data_parallel.rank, mesh.data_parallel.world_size
            self.comm, self.data_group = mesh.world, mesh.data_parallel
            stack.push(lambda kind, *_: mesh.close(abruptly=kind not in (None, GeneratorExit)))
            self.flags, self._loader_wait = SyncedFlags(self.comm), LoaderWait()
            self.signal_guard = SignalGuard(self.flags, self._loader_wait, launch.rank, launch.timeout)
            stack.enter_context(self.signal_guard.guarding(handles_signals=writes))
            shards = None
            if stage == "train":
                if settings.remote is not None:  # It closes after the exit barrier, so all serve the last upload.
                    shards = ShardUploader(launch, self.run_dir, settings.remote, self.fsdp is not None)
                    stack.callback(shards.close)
                self.exit_barrier = ExitBarrier(launch, mesh, self.run_dir and RunFolder(self.run_dir).saving)
                stack.push(lambda kind, *_: self.exit_barrier.close(failed=kind is not None))
            stack.enter_context(protecting_hidden_workers())
            stack.enter_context(_attached(self.task, run))
            self.callbacks = [*callbacks_of_task(run), *self.callbacks]
            self.hooks = HookRunner(self.callbacks, run)
            if tensor > 1:
                held = [value for each in self.callbacks for value in vars(each).values() if is_torchmetric(value)]
                stack.enter_context(syncing_each_batch_once([self.task, *held], tensor))
            self._open_outputs(stack, writes, shards)
            self.strategy = strategy = create_strategy(self.task, self.accel, mesh, self.fsdp, launch.timeout)
            # The task keeps its `run` afterwards, and with it this context, which must then hold no device memory.
            stack.callback(delattr, self, "strategy")
            stack.push(lambda kind, error, traceback: strategy.close(error))
            ranks = self.data_group.world_size
            stack.enter_context(sync_batchnorm(self.task, strategy.collectives, settings.sync_batchnorm, ranks))
            self.captures = CaptureManager(settings, run, strategy, self.logger)
            stack.callback(delattr, self, "captures")
            stack.callback(self.captures.close)
            self.rng = StepRng(settings.seed, strategy.step_comm.rank, self.accel)
            self.is_open = True
            stack.callback(setattr, self, "is_open", False)
            yield

    def _open_outputs(self, stack: contextlib.ExitStack, writes: bool, shards: ShardUploader | None) -> None:
        """Open the run folder, its remote copy, the trackers and the metric logger."""
        settings, console = self.settings, self.console
        is_writer = writes and self._lock_folder(stack)
        self.folder = RunFolder(self.run_dir) if is_writer and self.run_dir is not None else None
        self.remote = RemoteCopy(
            self.folder, settings.remote, self.keep_checkpoints, self.launch.timeout, console, shards
        )
        stack.callback(self.remote.close)
        self.resolver = CheckpointResolver(
            self.run_dir, settings.remote, self.remote.mirror, self.comm, console, self.fsdp is not None
        )
        stack.callback(self.resolver.discard_downloads)
        trackers = list(self.trackers) if is_writer else []
        if self.remote.mirror is not None:
            trackers.append(self.remote)
        self.tracker = TrackerGroup(self.run, trackers, self.tensorboard)
        stack.push(lambda kind, error, traceback: self.tracker.finish(status_after(error)))
        self.logger = MetricLogger(self.run, self.folder, self.tracker, self.hooks, self.mesh.metrics, console)
        stack.callback(self.logger.close)
        self.log = self.logger.add_value

    def _lock_folder(self, stack: contextlib.ExitStack) -> bool:
        """Lock the run folder, if there is one. Returns whether this process writes to it and to the trackers."""
        path = self.run_dir
        if path is not None:
            self.comm.on_rank_zero(lambda: stack.enter_context(lock_for_run(path)))
        if self.comm.rank:
            return False
        # `fast_dev_run` must not overwrite the results of a real run.
        return not (path is not None and self.settings.fast_dev_run and RunFolder(path).checkpoints.path.exists())

    def new_feed(self, data: Data, name: str, limit: Limit = None, limit_name: str = "limit") -> Feed:
        """A feed of this process's shard of `data`."""
        return Feed(
            data,
            name,
            seed=self.settings.seed,
            data_group=self.data_group,
            world=self.comm,
            flags=self.flags,
            console=self.console,
            loader_wait=self._loader_wait,
            compare_shapes=self.accel.hosts > 1,
            limit=limit,
            limit_name=limit_name,
            on_demand=name == "train" and data.read_ahead == 0,
            device_rng=self.rng.seeded_device,
        )

    def prepare_step(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """One of the task's steps that return a loss, with autocast, compilation and the default weight applied."""
        prepared = self.strategy.prepare_step(step, self.settings.compute_precision, self.settings.compile)
        return weighted_by_labels(prepared, self.task, self.console.say)

    def read_checkpoint(self, argument: str, source: CheckpointSource) -> LoadedCheckpoint | None:
        """The checkpoint that the user passed as `argument`, or None if there is none. This is a collective."""
        if source is None:
            return None
        return self.resolver.resolve(argument, source, self.folder)

    def share_warnings(self) -> None:
        """Give every process the warnings of all, for the summary."""
        for of_rank in self.comm.all_gather(self.console.warnings):
            for cause, text in list(of_rank.items()):
                self.console.warn(text, cause=cause)

    def describe_activity(self) -> str:
        if not self.run.step:
            return self.activity
        return f"{self.activity}, after step {self.run.step:,}"

    @contextlib.contextmanager
    def ending(self) -> Iterator[None]:
        """After the block, call every `on_end`. First log the rank and the activity of an error that doesn't say."""
        self_explaining = XltrainError if self.run.world_size == 1 else (ConfigError, NonFiniteError)
        with self.hooks.calling_on_end():
            try:
                yield
            except Exception as error:
                self.strategy.collectives.explain(error)
                if not isinstance(error, self_explaining):
                    rank, activity = self.run.rank, self.describe_activity()
                    logger.error(f"Rank {rank} failed while {activity}: {type(error).__name__}")
                raise

    # The `RunRequests` protocol. `open` binds its `log`, `say` and `warn` directly, to save a step one call each.

    def writer(self) -> Any:
        return self.tracker.writer()

    def read_metric(self, name: str, reader: str) -> float:
        return self.logger.read(name, reader)

    def direction(self, name: str) -> str | None:
        return self.logger.direction(name)

    def data_version(self, name: str) -> int | None:
        return None if self.validation_data is None else self.validation_data.version(name)

    def revalidated(self, name: str) -> MetricsByStep | None:
        return None if self.validation_data is None else self.validation_data.revalidated(name)

    def epoch_progress(self) -> EpochProgress:
        return EpochProgress() if self.controller is None else self.controller.progress()

    def wrap_loading(self, decorator: Callable[[Callable[[], Any]], Callable[[], Any]]) -> None:
        if self.controller is not None:
            self.controller.wrap_loading(decorator)

    def after_hooks(self, action: Callable[[], object]) -> None:
        self.hooks.after_hooks(action)

    def request_stop(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason
        self.flags.request(STOP)

    def request_checkpoint(self, agreed: bool) -> None:
        if agreed:
            self.flags.set(SAVE)
        else:
            self.flags.request(SAVE)

    def request_validation(self) -> None:
        if not self.run.validates:
            raise ConfigError(
                "run.request_validation needs a fit with validation data. Pass some, or check run.validates first."
            )
        self.flags.set(VALIDATE)

    def broadcast(self, item: T) -> T:
        return self.comm.broadcast(item)

    def gather(self, tensor: Tensor) -> tuple[Tensor, int]:
        if not isinstance(tensor, Tensor) or not tensor.dim():
            found = "a tensor without dimensions" if isinstance(tensor, Tensor) else f"a {type(tensor).__name__}"
            raise ConfigError(
                f"run.gather joins tensors along their first dimension, but was given {found}. Gather one tensor at a "
                "time, and a single number as value[None]."
            )
        self.has_gathered = True
        # After the run, the task's steps are plain functions of their batch.
        return self.strategy.collectives.gather(tensor) if self.is_open else (tensor, 0)


class StepRng:
    """The RNGs that steps draw from, as for dropout: torch's, Python's and NumPy's on the host, and the device's.

    `rank` is the data-parallel rank, so that replicas get different dropout masks. It is 0 on all of XLA's hosts, which
    run one program.
    """

    def __init__(self, seed: int, rank: int, accel: Accelerator) -> None:
        self._seed = seed
        self._rank = rank
        self._kind = accel.kind
        self._device = accel.generator

    def seed(self, *purpose: object) -> None:
        """Seed them for this rank and `purpose`. With none, rank 0 starts where `torch.manual_seed(seed)` would."""
        self._set_seed(random_state.derive(self._seed, self._rank, *purpose) if purpose or self._rank else self._seed)

    @contextlib.contextmanager
    def fork(self) -> Iterator[None]:
        """Restore the RNG state after the block, as `torch.random.fork_rng` does."""
        host, device = random_state.capture(), self._device.get_state()
        try:
            yield
        finally:
            random_state.restore(host)
            self._device.set_state(device)

    @contextlib.contextmanager
    def same_on_all_ranks(self, *purpose: object) -> Iterator[None]:
        with self.fork():
            self._set_seed(random_state.derive(self._seed, *purpose))
            yield

    @contextlib.contextmanager
    def seeded_device(self, seed: int) -> Iterator[None]:
        """Give the device's RNG this seed in the block, and its state back afterwards."""
        state = self._device.get_state()
        self._device.manual_seed(seed)
        try:
            yield
        finally:
            self._device.set_state(state)

    def device_state(self) -> dict[str, Any]:
        """Keyed by the kind of device, since another kind could not use it."""
        return {self._kind: self._device.get_state()}

    def restore(self, host: random_state.State, devices: dict[str, Any]) -> None:
        random_state.restore(host)
        if devices.get(self._kind) is not None:
            self._device.set_state(devices[self._kind])

    def _set_seed(self, seed: int) -> None:
        random_state.seed(seed)
        self._device.manual_seed(seed)


def status_after(error: BaseException | None) -> str:
    """The status of a run that ended with this error, or with none."""
    if error is None:
        return "completed"
    if isinstance(error, (Interrupted, KeyboardInterrupt)):
        return "interrupted"
    return "failed"


def is_running(task: Task) -> bool:
    """Whether the task is in the middle of a run, as it is when a callback evaluates it."""
    run = vars(task).get("run")
    return isinstance(run, Run) and run in _open_runs


@contextlib.contextmanager
def _attached(task: Task, run: Run) -> Iterator[None]:
    """Set `task.run`. It stays set afterwards, unless the task was in the middle of another run."""
    outer, outer_device = task.run if is_running(task) else run, task._run_device
    task.run, task._run_device = run, run.device
    _open_runs.add(run)
    try:
        yield
    finally:
        _open_runs.discard(run)
        task.run, task._run_device = outer, outer_device
        if sum(param.numel() for param in task.parameters() if not is_lazy(param)) >= _LARGE_PARAMETER_COUNT:
            _ended_large_runs.add(run)


def _free_dropped_tasks(task: Task) -> None:
    """A task and its run refer to each other, so a task that was dropped keeps its memory until a full collection."""
    if any(run.task is not task for run in _ended_large_runs):
        _ended_large_runs.clear()
        gc.collect()
