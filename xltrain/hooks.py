"""What users subclass to follow a run, `Callback` and `Tracker`, and the `Run` that both are given."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, overload

from xltrain.errors import ConfigError

if TYPE_CHECKING:
    from concurrent.futures import Future

    import torch

    from xltrain.accel import Accelerator
    from xltrain.metrics import Mean, Sum
    from xltrain.settings import Settings

__all__ = ["Callback", "EpochProgress", "Run", "Snapshot", "Tracker"]

T = TypeVar("T")


class Run:
    """The run in progress. The engine makes it; tasks, callbacks and trackers read it and make requests of it.

    The `run` of a task from `xltrain.load` has no engine. It drops what is logged or said, and refuses other requests.

    Attributes:
        task: The task.
        optimizers: The task's optimizers, in a fit.
        accel: The `xltrain.accel.Accelerator` that the run computes on.
        device: Its `torch.device`.
        rank: This process's number, from 0.
        world_size: How many processes the run has.
        data_rank: This process's number among those with different batches. It is `rank`, but under `parallel.tensor`.
        data_world_size: How many of those there are.
        run_dir: The run folder, or None.
        config: The resolved config as plain data. From Python, it is what `Engine(config=...)` was given, or None.
        settings: `Engine`'s checked keywords that are also config keys, as attributes. None without an engine.
        resumed_from: The checkpoint that this fit carries on from, or None.
        loaded_weights: The names of the weights that this fit took from `resume` or `init`.
        step: How many steps are done.
        epoch: How many epochs are done.
        total_steps: The steps of the whole run, or None if that is unknown.
        max_epochs: The budget of epochs, or None.
        stage: `train`, `val`, `test` or `predict`.
        loader: The name of the loader being evaluated, if it has one.
        validates: Whether this is a fit with validation data.
        default_monitor: The name of the loss of the first validation loader that has one.
        metrics: The latest value of each metric that has been logged.
        matrices: The same for those whose value is a tensor, such as a confusion matrix.
        best: The `step` and the `metrics` of the best checkpoint so far, or None. The callback that saves it sets this.
    """

    def __init__(
        self, task: Any, accel: Accelerator, rank: int, world_size: int, context: RunRequests | None = None
    ) -> None:
        self._context = context
        self.task = task  # Untyped, so that callbacks can use the attributes of the user's own subclass.
        self.optimizers: list[torch.optim.Optimizer] = []
        self.accel = accel
        self.device: torch.device = accel.device
        self.rank = self.data_rank = rank
        self.world_size = self.data_world_size = world_size
        self.run_dir: Path | None = None
        self.config: dict[str, Any] | None = None
        self.settings: Settings | None = None
        self.resumed_from: Path | None = None
        self.loaded_weights: frozenset[str] = frozenset()
        self.step = 0
        self.epoch = 0
        self.total_steps: int | None = None
        self.max_epochs: int | None = None
        self.stage = "train"
        self.loader: str | None = None
        self.validates = False
        self.default_monitor = "val/loss"
        self.metrics: Mapping[str, float] = {}
        self.matrices: Mapping[str, torch.Tensor] = {}
        self.best: dict[str, Any] | None = None

    @property
    def writer(self) -> Any:
        """TensorBoard's `SummaryWriter`, whose scalars, text and images also go to the other trackers.

        It writes nothing off rank 0, or with neither a run folder nor a tracker. On a TPU slice, make the same calls on
        all hosts, as they read a device tensor together.
        """
        return NullWriter() if self._context is None else self._context.writer()

    def log(self, name: str, value: torch.Tensor | float | Mean | Sum) -> None:
        """Log a value. Values given between two logs are averaged, over all processes.

        Args:
            name: The metric's name. In `eval_step`, one without `/` gets the loader's prefix.
            value: A number, a tensor with one element, a `Mean` or a `Sum`.
        """
        if self._context is not None:
            self._context.log(name, value)

    def read_metric(self, name: str, reader: str = "A callback") -> float:
        """A metric's latest value, after logging what is pending. All processes must call it together.

        Args:
            name: The metric's full name. If the run has no such metric, that is a `ConfigError`.
            reader: Who asks, for that error's message.
        """
        return self._engine("read_metric").read_metric(name, reader)

    def direction(self, name: str) -> str | None:
        """`"min"` or `"max"` for the metric's best value, or None if nothing tells.

        A torchmetrics metric's `higher_is_better` decides once the sanity run has seen it; else a well-known name does.

        Args:
            name: The metric's full name.
        """
        return self._engine("direction").direction(name)

    def data_version(self, name: str) -> int | None:
        """A number that changes when a resumed run computes the metric on other validation samples; None until then.

        Values from before and after a change can't be compared. All processes must call it together.

        Args:
            name: The metric's full name.
        """
        return self._engine("data_version").data_version(name)

    def revalidated(self, name: str) -> dict[int, dict[str, float]] | None:
        """The best checkpoints' metrics by their steps, computed again; None while the metric's earlier values hold.

        They may not after a resume with another validation batch size, or under an unseeded transform. All processes
        must call it together, after a validation.

        Args:
            name: The metric's full name.
        """
        return self._engine("revalidated").revalidated(name)

    def epoch_progress(self) -> EpochProgress:
        """How far the present epoch has come; between two epochs, the one that has just ended."""
        return self._engine("epoch_progress").epoch_progress()

    def wrap_loading(self, decorator: Callable[[Callable[[], Any]], Callable[[], Any]]) -> None:
        """Decorate the calls in which this fit waits for training batches, to time or trace them.

        Args:
            decorator: Takes a function without arguments, and returns one that calls it and passes its result on.
        """
        self._engine("wrap_loading").wrap_loading(decorator)

    def after_hooks(self, action: Callable[[], object]) -> None:
        """Defer a call until all callbacks have run the present hook, and have logged what they log there.

        Args:
            action: A function without arguments.
        """
        self._engine("after_hooks").after_hooks(action)

    def request_stop(self, reason: str = "requested") -> None:
        """End the run on all processes, within a step.

        Args:
            reason: What the summary gives as the reason.
        """
        self._engine("request_stop").request_stop(reason)

    def request_checkpoint(self, agreed: bool = False) -> None:
        """Save a checkpoint, within a step.

        Args:
            agreed: Whether all processes make this call at this same point. The save is then of this very step.
        """
        self._engine("request_checkpoint").request_checkpoint(agreed)

    def request_validation(self) -> None:
        """Validate at the end of this step; between steps, of the next. All processes must call it together."""
        self._engine("request_validation").request_validation()

    def broadcast(self, item: T) -> T:
        """What rank 0 passes. All processes must call it together.

        Args:
            item: Anything that can be pickled.
        """
        return self._engine("broadcast").broadcast(item)

    @overload
    def gather(self, tensor: torch.Tensor, *, return_offset: Literal[False] = False) -> torch.Tensor: ...
    @overload
    def gather(self, tensor: torch.Tensor, *, return_offset: Literal[True]) -> tuple[torch.Tensor, int]: ...
    def gather(self, tensor: torch.Tensor, *, return_offset: bool = False) -> torch.Tensor | tuple[torch.Tensor, int]:
        """Inside a step, all processes' rows of this micro-batch, in rank order: an all-gather with gradients.

        A process that has no batch adds no rows. On one process and on XLA, the result is `tensor` itself.

        Args:
            tensor: This process's rows. Only its first dimension may differ between processes.
            return_offset: Whether to return a pair: the rows, and the index among them of this process's first.
        """
        rows, offset = (tensor, 0) if self._context is None else self._context.gather(tensor)
        return (rows, offset) if return_offset else rows

    def say(self, line: str) -> None:
        """Print a line on rank 0, and put it in the log, unless the run has done so before.

        Args:
            line: The text.
        """
        if self._context is not None:
            self._context.say(line)

    def warn(self, text: str, cause: str | None = None) -> None:
        """Give an `XltrainWarning`, which the summary keeps.

        Args:
            text: What is wrong, and the remedy.
            cause: A run warns once for each cause. By default, each text is one.
        """
        if self._context is not None:
            self._context.warn(text, cause=cause or text)

    def _engine(self, method: str) -> RunRequests:
        if self._context is None:
            raise ConfigError(
                f"run.{method} needs a run in progress, and this task is only loaded. Use Engine.evaluate."
            )
        return self._context


@dataclass(frozen=True)
class EpochProgress:
    """How far an epoch has come, over all processes.

    Attributes:
        steps: The steps that it has made.
        samples: The samples that those have trained on.
        expected_steps: The steps that it is likely to have in all, or None if that is not known yet.
        ended_by: None until its last step; then `length`, `steps` or `exhausted`.
    """

    steps: int = 0
    samples: int = 0
    expected_steps: int | None = None
    ended_by: str | None = None


@dataclass(frozen=True)
class Snapshot:
    """A run's state at one step, copied to the host.

    Attributes:
        state: What a checkpoint file holds, for `torch.save`. It is whole on rank 0, and may be empty elsewhere.
        resumable: False if the state has seen the closing validation of a stopped run. Its weights may be kept as the
            best, but it must not take the place of the last checkpoint.
    """

    state: dict[str, Any]
    resumable: bool = True


class Callback:
    """Hooks run on every process, in list order, after the task's own. Saving follows all of them.

    Attributes:
        needs_run_dir: Whether its `on_save` writes to the run folder. If not, a run without one calls it too.
    """

    needs_run_dir = True

    def on_start(self, run: Run) -> None:
        """The task is on its device. A resumed run loads `state_dict` after this."""

    def on_resume(self, run: Run) -> None:
        """The run carries on from `run.resumed_from`, and every callback has had its `load_state_dict`."""

    def on_epoch_start(self, run: Run) -> None:
        """An epoch begins. A run resumed in mid-epoch does not call this for that epoch again."""

    def on_gradients(self, run: Run, phase: str) -> None:
        """The gradients of `phase` ("" without phases) are all-reduced and averaged, but not clipped.

        For tensor work only, which `capture` records.
        """

    def vetoes_update(self, run: Run, phase: str, loss: torch.Tensor, grad_norm: torch.Tensor) -> torch.Tensor | bool:
        """Whether to leave out this update of `phase`, as a boolean tensor. For tensor work only, as `on_gradients`.

        `loss` is the mean over the global batch, and `grad_norm` is before clipping. They are on the device, may not be
        finite, and are the same on all ranks, as the result must be.
        """
        return False

    def on_before_update(self, run: Run) -> None:
        """The gradients are final: all-reduced, averaged and clipped. Called once for each phase."""

    def on_update(self, run: Run) -> None:
        """The weights have been updated. For tensor work only, which on XLA is part of the step's graph."""

    def on_batch_end(self, run: Run, batch: Any, out: Any) -> None:
        """This process has run `batch`, in training, validation or test. `out` is an `Out` with detached tensors.

        In training it comes after the step's update, once for each micro-batch. With phases, `out.loss` is None, and
        `out.metrics` has `<phase>/loss` and `<phase>/<name>`. Processes may have different numbers of batches, so
        call no collective here.
        """

    def on_step_end(self, run: Run) -> None:
        """The weights have been updated, and `run.step` counts this step."""

    def on_log(self, run: Run, metrics: dict[str, float]) -> None:
        """`metrics` has the training metrics since the last log, and whatever `run.log` was given."""

    def on_eval_start(self, run: Run) -> None:
        """A validation or a test begins."""

    def on_eval_end(self, run: Run, metrics: dict[str, float]) -> None:
        """A validation or a test has finished, with these `metrics` for all of its loaders."""

    def on_epoch_end(self, run: Run, ended_by: str) -> None:
        """An epoch and its validation are over. `ended_by` is `length`, `steps`, `exhausted` or `stopped`."""

    def on_save(self, run: Run, snapshot: Snapshot) -> Future[Any] | None:
        """A checkpoint is due, in a run that has a folder, and `snapshot` holds it.

        To write in the background, return the `Future`: the engine takes no further snapshot until that is done.
        """

    def on_end(self, run: Run, error: BaseException | None) -> None:
        """The run is over. `error` is what ended it, or None if it ended well."""

    def evaluation_weights(self) -> Mapping[str, torch.Tensor]:
        """Weights that replace the task's in validation and in `best.pt`, by their names in its `state_dict`."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """What checkpoints keep of this callback: tensors, arrays, numbers, strings and containers of them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the `state` that `state_dict` returned."""

    def merge_state_dicts(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        """On a resume on another number of processes, what each loads, given the earlier ranks' `states`."""
        return states[0]

    def load_evaluation_state(self, state: dict[str, Any]) -> None:
        """An evaluation or a prediction is about to load a checkpoint's weights. `state` is rank 0's from that one."""


class Tracker:
    """Sends a run's logs to an experiment tracker. It gets all that TensorBoard gets, on rank 0 only.

    Each fit and each test is a `start`, some logs and a `finish`. An error in any of them is a warning.
    """

    def start(self, run: Run, run_id: str | None) -> str | None:
        """Start the tracker's run, and return its id, which the run folder keeps.

        Args:
            run: The run. Its `stage` is `train`, `val` or `test`.
            run_id: The id returned before, if this is a resume or a test of that run. None for a new run.
        """
        return run_id

    def log_config(self, config: dict[str, Any]) -> None:
        """Record the settings. It is called at each start of a fit that has a config.

        Args:
            config: `run.config`. On the command line, `${oc.env:...}` and other resolvers' calls are left as written.
        """

    def log_scalars(self, scalars: dict[str, float], step: int) -> None:
        """Record some values. After a crash, the steps since the last checkpoint come again.

        Args:
            scalars: Metrics, timings (`perf/*`) or an epoch's size (`epoch/*`), by name.
            step: How many steps were done. Several calls may have the same.
        """

    def log_text(self, name: str, text: str, step: int) -> None:
        """Record a text.

        Args:
            name: Its title.
            text: Markdown.
            step: How many steps were done.
        """

    def log_image(self, name: str, image: bytes, step: int) -> None:
        """Record an image.

        Args:
            name: Its title.
            image: The content of a PNG file, or of a GIF for a video.
            step: How many steps were done.
        """

    def flush(self) -> None:
        """Send whatever is buffered. It is called before each checkpoint."""

    def finish(self, status: str) -> None:
        """End the tracker's run.

        Args:
            status: `completed`, `interrupted` or `failed`.
        """


class NullWriter:
    """`run.writer` where there is nowhere to write: it has any method, and each does nothing."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None


class RunRequests(Protocol):
    """The methods of the engine's `RunContext` that serve a `Run`, which documents each under the same name."""

    def writer(self) -> Any: ...
    def log(self, name: str, value: torch.Tensor | float | Mean | Sum) -> None: ...
    def read_metric(self, name: str, reader: str) -> float: ...
    def direction(self, name: str) -> str | None: ...
    def data_version(self, name: str) -> int | None: ...
    def revalidated(self, name: str) -> dict[int, dict[str, float]] | None: ...
    def epoch_progress(self) -> EpochProgress: ...
    def wrap_loading(self, decorator: Callable[[Callable[[], Any]], Callable[[], Any]]) -> None: ...
    def after_hooks(self, action: Callable[[], object]) -> None: ...
    def request_stop(self, reason: str) -> None: ...
    def request_checkpoint(self, agreed: bool) -> None: ...
    def request_validation(self) -> None: ...
    def broadcast(self, item: T) -> T: ...
    def gather(self, tensor: torch.Tensor) -> tuple[torch.Tensor, int]: ...
    def say(self, line: str) -> None: ...
    def warn(self, text: str, *, cause: str) -> None: ...


def has_engine(run: Run) -> bool:
    """False for the `run` of a task from `xltrain.load`."""
    return run._context is not None
