"""`Engine`, the entry point from Python. It checks its arguments, adds the defaults, and calls into `engine/`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from xltrain import callbacks as built_in
from xltrain._utils.weight_names import as_patterns, as_renames
from xltrain.accel import Accelerator, ProcessInfo, choose
from xltrain.data.spec import Data, as_data, by_name
from xltrain.distributed.mesh import Launch
from xltrain.distributed.strategy_factory import check_settings
from xltrain.engine import inference
from xltrain.engine.context import CheckpointSource, RunContext
from xltrain.engine.fit import fit
from xltrain.engine.optim import as_schedule
from xltrain.engine.remote_copy import check_remote
from xltrain.epochs import Exhaust, Length, Steps
from xltrain.errors import ConfigError
from xltrain.hooks import Callback, Tracker
from xltrain.settings import Fsdp, Settings, as_fsdp, checked_int, parse_duration
from xltrain.storage.records import Result
from xltrain.task import Schedule, Task
from xltrain.trackers import TensorBoard

__all__ = ["Engine"]


class Engine:
    """Trains, evaluates and predicts with a `Task`.

    A fit needs one of `max_epochs`, `max_steps`, `max_tokens` and `max_time`, and ends at the first that it reaches. A
    step is one update of the weights. A duration is written `"90s"`, `"20m"` or `"1h30m"`.

    Args:
        accel: Where to compute: `"cpu"`, `"gpu"`, `"tpu"`, `"xpu"`, `"mps"`, `"xla_cpu"`, or an
            `xltrain.accel.Accelerator`. `"auto"` is a TPU if there is one, else `"gpu"`, `"xpu"` or `"cpu"`.
        parallel: `"replicate"` is data parallel: each device has the whole model. `"fsdp"`, or an `Fsdp`, shards it.
        epoch: What an epoch is: `Length()`, `Steps(n)` or `Exhaust()`. None is `Length()` for map-style data, and
            `Exhaust()` for a stream.
        callbacks: `Callback`s, in the order in which their hooks run. `Checkpoint` and `Progress` are added if they
            are missing, and `run_dir` and `progress` allow.
        trackers: `Tracker`s, which get all that TensorBoard gets. With a `run_dir`, TensorBoard's is added.
        optimizer: A function of the parameters, such as `functools.partial(torch.optim.SGD, lr=0.1)`. None is AdamW
            with a learning rate of 1e-3.
        scheduler: A function of the optimizer, whose scheduler advances every step; or a `Schedule`.
        max_epochs: The budget of epochs.
        max_steps: The budget of steps.
        max_tokens: The budget of tokens, over all processes: the batches' `num_tokens`, or else the sums of their
            `attention_mask`. The step that reaches it is the last.
        max_time: The budget of time, as a duration. Resumed parts count together.
        global_batch_size: The samples of a step, on any number of processes: a whole number of the loader's batches.
            It takes the place of `accumulate_grad_batches`.
        accumulate_grad_batches: Gradient accumulation: how many micro-batches each process puts into one step.
        gradient_clip_val: The largest norm that the whole gradient may have, or None for no clipping.
        gradient_clip_algorithm: `"norm"`, or `"value"` to clamp each element to plus or minus `gradient_clip_val`.
        limit_train_batches: The most batches of each process in a pass (an int), or a fraction of the data's length (a
            float). 0 turns the stage off. With `global_batch_size`, an int counts the batches of all processes.
        limit_val_batches: The same, for each validation loader. An int always counts each process's batches.
        limit_test_batches: The same, for each test loader.
        val_check_interval: How often to validate: in steps (an int), as a fraction of an epoch (a float), or as a
            duration. With None, only `run.request_validation` validates, even the final weights.
        check_val_every_n_epoch: Validate only in every so many epochs. The final weights are validated anyway.
        num_sanity_val_steps: How many validation batches to try before training. -1 is all.
        overfit_batches: For debugging, train repeatedly on this many batches (an int), or this fraction (a float).
        fast_dev_run: For debugging, run one batch of each stage (or this many, if an int), and save no checkpoint.
        precision: `"fp32"`, or autocast to `"bf16"` or `"fp16"`; under all three, trained weights are held in fp32.
            `"bf16-true"` trains them in the type that they were loaded in.
        channels_last: Whether 4-D and 5-D weights and batch tensors get the layout in which convolutions are faster.
        matmul_precision: How exactly fp32 matrices are multiplied on a TPU or GPU: `"highest"`, `"high"` or
            `"medium"`. None leaves it as the device has it.
        compile: Whether to `torch.compile` the task's steps, or the mode to do so in, such as `"reduce-overhead"`.
        capture: Whether to record the step on XLA or a GPU, and replay it without its Python. It is your promise that
            the step depends on tensors alone. `"xla"` records on XLA only.
        recompute: Activation checkpointing: whether the model's blocks run again in the backward pass, to save memory.
        sync_batchnorm: Whether BatchNorm takes its statistics over the rows of all processes.
        seed: Seeds the data's order, its workers, and all that steps draw, such as dropout.
        deterministic: Whether torch must use kernels that give the same bits in every run. With `"warn"`, an operator
            that has none is a warning, not an error.
        log_every_n_steps: How often training metrics are logged. Each epoch's end logs too.
        progress: Whether to show a progress bar, or lines where there is no terminal.
        nonfinite: What a NaN or infinite loss or gradient does: `"stop"` the run, or `"skip"` that step.
        count_flops: Whether to count the first step's FLOPs for `perf/tflops`, if the task has no `training_flops`.
        peak_tflops: One device's peak, for `perf/mfu`. That of common GPUs in half precision is known.
        timeout: The longest wait for a batch or for another process, as a duration.
        run_dir: The folder for checkpoints, metrics and the summary. With None, no file is written.
        remote: A URL, such as `"s3://bucket/run"`, under which a copy of `run_dir` is kept. `resume="auto"` carries
            on from there when the disk is empty or behind.
        config: Settings of your own, as plain data. They are `run.config`, and go to the trackers.
        tracked_config: What the trackers get in place of `config`, such as a copy without its secrets.
    """

    def __init__(
        self,
        *,
        accel: str | Accelerator = "auto",
        parallel: str | Fsdp = "replicate",
        epoch: Length | Steps | Exhaust | None = None,
        callbacks: Iterable[Callback] = (),
        trackers: Iterable[Tracker] = (),
        optimizer: Callable[..., Optimizer] | None = None,
        scheduler: Callable[..., Any] | Schedule | None = None,
        max_epochs: int | None = None,
        max_steps: int | None = None,
        max_tokens: int | None = None,
        max_time: str | None = None,
        global_batch_size: int | None = None,
        accumulate_grad_batches: int = 1,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str = "norm",
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        limit_test_batches: int | float | None = None,
        val_check_interval: int | float | str | None = 1.0,
        check_val_every_n_epoch: int = 1,
        num_sanity_val_steps: int = 2,
        overfit_batches: int | float = 0,
        fast_dev_run: bool | int = False,
        precision: str = "fp32",
        channels_last: bool = False,
        matmul_precision: str | None = None,
        compile: bool | str = False,
        capture: bool | str = False,
        recompute: bool = False,
        sync_batchnorm: bool = False,
        seed: int = 0,
        deterministic: bool | str = False,
        log_every_n_steps: int = 50,
        progress: bool = True,
        nonfinite: str = "stop",
        count_flops: bool = False,
        peak_tflops: float | None = None,
        timeout: str = "30m",
        run_dir: str | os.PathLike[str] | None = None,
        remote: str | os.PathLike[str] | None = None,
        config: Mapping[str, Any] | None = None,
        tracked_config: Mapping[str, Any] | None = None,
    ) -> None:
        given = locals()
        settings = Settings(**{name: given[name] for name in Settings.__dataclass_fields__}).with_debugging_applied()
        is_policy = epoch is None or isinstance(epoch, (Length, Steps, Exhaust))
        _expect(
            "epoch", epoch, is_policy, "a policy. Pass Length(), Steps(1000), Exhaust(), or None to let the data decide"
        )
        is_factory = optimizer is None or callable(optimizer)
        _expect("optimizer", optimizer, is_factory, "a function of the parameters. Pass functools.partial(SGD, lr=0.1)")
        _expect("config", config, config is None or isinstance(config, Mapping), "a dict. Pass, say, vars(arguments)")
        if tracked_config is None:
            tracked_config = config
        _expect("tracked_config", tracked_config, isinstance(tracked_config, Mapping | None), "a dict")
        schedule, fsdp = as_schedule(scheduler), as_fsdp(parallel)
        callbacks = _with_default_callbacks(_list_of("callback", callbacks, Callback), settings, run_dir is not None)
        trackers = _list_of("tracker", trackers, Tracker)
        tensorboard, folder = _tensorboard_tracker(trackers, callbacks), None
        if run_dir is not None:
            folder = Path(run_dir).expanduser().absolute()
        check_remote(settings.remote, folder)
        if tensorboard not in trackers and (folder or trackers):  # Without a folder, it only serves `run.writer`.
            trackers.insert(0, tensorboard)
        if not isinstance(accel, Accelerator):
            accel = choose(accel)
        if settings.compute_precision not in accel.precisions:
            raise ConfigError(
                f"precision={precision} is not available on {accel.kind}. Use precision={accel.precisions[-1]}."
            )
        launch = Launch.detect(parse_duration("timeout", timeout))
        accel.start(ProcessInfo(launch.world_size, launch.local_rank, launch.local_size))
        check_settings(settings, accel, fsdp, launch.world_size)
        launch.join(accel.backend)
        self._settings, self._launch = settings, launch
        self._new_context = functools.partial(
            RunContext,
            accel=accel,
            launch=launch,
            fsdp=fsdp,
            settings=settings,
            epoch_policy=epoch,
            optimizer=optimizer or functools.partial(torch.optim.AdamW, lr=1e-3),
            schedule=schedule,
            callbacks=callbacks,
            trackers=trackers,
            tensorboard=tensorboard,
            run_dir=folder,
            keep_checkpoints=next((each.keep for each in callbacks if isinstance(each, built_in.Checkpoint)), 1),
            config=None if config is None else dict(config),
            tracked_config=None if tracked_config is None else dict(tracked_config),
        )

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._launch.rank

    @property
    def world_size(self) -> int:
        """How many processes the run has."""
        return self._launch.world_size

    def fit(
        self,
        task: Task,
        train: Any,
        val: Any = None,
        resume: str | os.PathLike[str] | None = None,
        init: str | os.PathLike[str] | None = None,
        init_skip: str | Sequence[str] | None = None,
        init_rename: str | Sequence[str] | None = None,
        skip_batches: int | None = None,
    ) -> Result:
        """Train, and return the run's summary.

        Args:
            task: What to train. It ends with its last weights.
            train: The batches: any iterable, a function that returns one, or a `Data`.
            val: The same for validation, or a dict or list of several, or None.
            resume: A run folder or a checkpoint to carry on from, as a path or a URL; or `"auto"` for the newest
                checkpoint of this run folder or its `remote`, if there is one.
            init: A run folder, a checkpoint or a saved `state_dict` to take only the weights from. `resume` wins.
            init_skip: Patterns of the weights that `init` leaves as they are, such as `["head"]`. A pattern is some
                whole parts of a dotted name, with `*` for anything.
            init_rename: Rules `"OLD:NEW"`: the task's weights that have NEW in their names are loaded from those of
                `init` that have OLD in its place, as in `["model:policy", "model:reference"]`.
            skip_batches: With `resume`, how many global batches to pass over before the next step. A call that is
                repeated, and resumes from the run's newest checkpoint, does not do so again.
        """
        settings = self._settings
        if skip_batches is not None:
            skip_batches = checked_int("skip_batches", skip_batches, 1)
        if settings.max_epochs is settings.max_steps is settings.max_tokens is settings.max_time is None:
            raise ConfigError(
                "None of max_epochs, max_steps and max_time is set, nor max_tokens, so the run would never end. Set "
                "one, such as max_epochs=10."
            )
        _check_task(task)
        data, loaders = as_data("train", train), by_name("val", val)
        skip = as_patterns("init_skip", init_skip)
        if skip and init is None and resume is None:
            raise ConfigError(f"init_skip={skip} names weights that init leaves alone, but there is no init. Add one.")
        renames = as_renames(init_rename)
        if renames and init is None and resume is None:
            raise ConfigError(f"init_rename={init_rename} renames the weights of init, but there is no init. Add one.")
        return fit(self._new_context(task=task), data, loaders, resume, init, skip, renames, skip_batches)

    def evaluate(self, task: Task, data: Any, checkpoint: str | os.PathLike[str] | None = None) -> dict[str, float]:
        """The `test/` metrics over all processes. They are added to the run folder too.

        Args:
            task: What to evaluate. It has its own weights back afterwards.
            data: The batches, as for `fit`; or a dict or list of several.
            checkpoint: The weights to use: `"best"`, `"last"`, `"average"`, `"ema"`, a path or a URL; or None for
                the task's own.
        """
        loaders = by_name("test", data)
        _expect("The test data", data, bool(loaders), "a loader, or a dict or list of them")
        _check_task(task)
        return inference.evaluate(self._new_context(task=task), loaders, checkpoint, "test")

    def validate(self, task: Task, data: Any, checkpoint: str | os.PathLike[str] | None = None) -> dict[str, float]:
        """As `evaluate`, but the metrics are `val/`, and `limit_val_batches` applies.

        Args:
            task: What to validate. It has its own weights back afterwards.
            data: The batches, as for `fit`; or a dict or list of several.
            checkpoint: As for `evaluate`.
        """
        loaders = by_name("val", data)
        _expect("The validation data", data, bool(loaders), "a loader, or a dict or list of them")
        _check_task(task)
        return inference.evaluate(self._new_context(task=task), loaders, checkpoint, "val")

    def predict(
        self, task: Task, data: Any, checkpoint: str | os.PathLike[str] | None = None, with_indices: bool = False
    ) -> Iterator[Any]:
        """Yield `predict_step`'s output for each of this process's batches, on the CPU.

        Args:
            task: What to predict with.
            data: The batches, as for `fit`.
            checkpoint: As for `evaluate`.
            with_indices: Whether to yield `(index, output)`. The index is the batch's position in the pass, or among
                this process's batches if the data shards itself.
        """
        source = as_data("predict", data)

        def outputs() -> Iterator[Any]:
            _check_task(task)
            with contextlib.closing(self._predict(task, source, checkpoint)) as batches:
                for index, output, _ in batches:
                    yield (index, output) if with_indices else output

        return outputs()

    def _predict(
        self, task: Task, data: Data, checkpoint: CheckpointSource
    ) -> Generator[tuple[int, Any, int | None], None, None]:
        """As `predict`, but yields `(index, output, samples)`, for the command line."""
        return inference.predict(self._new_context(task=task), data, checkpoint)


def _expect(name: str, value: object, valid: bool, rule: str) -> None:
    if valid:
        return
    shown = repr(value) if isinstance(value, (str, int, float, type)) else f"a {type(value).__name__}"
    raise ConfigError(f"{name} is {shown}, but it must be {rule}.")


def _list_of(name: str, given: Any, kind: type) -> list[Any]:
    _expect(f"{name}s", given, isinstance(given, Iterable), f"a list. Pass {name}s=[...]")
    listed = list(given)
    for each in listed:
        _expect(f"A {name}", each, isinstance(each, kind), f"an instance of a subclass of xltrain.{kind.__name__}")
    return listed


def _check_task(task: object) -> None:
    if not isinstance(task, Task) and any(kind.__name__ == "LightningModule" for kind in type(task).__mro__):
        raise ConfigError(
            f"The task is a {type(task).__name__}, a LightningModule, but it must be an xltrain.Task. Pass "
            "xltrain.lightning.LightningTask(module), or train it with xltrain.lightning.Trainer."
        )
    _expect("The task", task, isinstance(task, Task), "an xltrain.Task. Subclass that, and define step(self, batch)")


def _with_default_callbacks(callbacks: list[Callback], settings: Settings, has_folder: bool) -> list[Callback]:
    """The callbacks with `Checkpoint` and `Progress` added where they are wanted and missing."""
    if sum(isinstance(callback, built_in.Checkpoint) for callback in callbacks) > 1:
        raise ConfigError("There are several Checkpoint callbacks, which would write the same files. Keep one.")
    wanted = {built_in.Checkpoint: has_folder, built_in.Progress: settings.progress}
    callbacks += [kind() for kind in wanted if wanted[kind] and not any(isinstance(each, kind) for each in callbacks)]
    return [each for each in callbacks if not (settings.fast_dev_run and isinstance(each, built_in.Checkpoint))]


def _tensorboard_tracker(trackers: list[Tracker], callbacks: list[Callback]) -> TensorBoard:
    """The user's TensorBoard tracker, or a new one. It leaves the metrics to a `TensorBoard` among the callbacks."""
    as_tracker = [each for each in trackers if isinstance(each, TensorBoard)]
    as_callback = [each for each in callbacks if isinstance(each, TensorBoard)]
    if len(as_tracker) > 1:
        raise ConfigError("There are several TensorBoard trackers, which would write each curve twice. Keep one.")
    for listed, ignored, right_list in (
        (as_tracker, ("on_log", "on_eval_end"), "callbacks"),
        (as_callback, ("log_scalars", "log_text", "log_image"), "trackers"),
    ):
        for each, name in itertools.product(listed, ignored):
            if getattr(type(each), name) is not getattr(TensorBoard, name):
                raise ConfigError(
                    f"{type(each).__name__}.{name} would never be called. Pass it in {right_list}=[...] instead."
                )
    tracker = next(iter(as_tracker), TensorBoard())
    if as_callback:
        tracker.metrics = False
    return tracker
