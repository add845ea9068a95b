"""`Engine`: checks the settings, adds the default callbacks, and starts the loop."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from xltrain import _durations
from xltrain._settings import Settings
from xltrain.accel import Accelerator, choose
from xltrain.accel._processes import Launch
from xltrain.callbacks import Checkpoint, Progress, TensorBoard
from xltrain.data._source import as_data, by_name
from xltrain.engine import Result, _inference
from xltrain.engine._fit import Fit, Recipe
from xltrain.engine._session import Session, Setup
from xltrain.engine._update import as_schedule
from xltrain.epochs import Exhaust, Length, Steps
from xltrain.errors import ConfigError
from xltrain.hooks import Callback
from xltrain.task import Schedule, Task

__all__ = ["Engine"]


def _expect(name: str, value: object, valid: bool, rule: str) -> None:
    if not valid:
        shown = repr(value) if isinstance(value, (str, int, float, type)) else f"a {type(value).__name__}"
        raise ConfigError(f"{name} is {shown}, but it must be {rule}.")


def _with_defaults(callbacks: list[Callback], settings: Settings, has_folder: bool) -> list[Callback]:
    for callback in callbacks:
        _expect("A callback", callback, isinstance(callback, Callback), "an instance of a subclass of xltrain.Callback")
    if sum(isinstance(callback, Checkpoint) for callback in callbacks) > 1:
        raise ConfigError("There are several Checkpoint callbacks, which would write the same files. Keep one.")
    wanted = {Checkpoint: has_folder, TensorBoard: has_folder, Progress: settings.progress}
    callbacks += [kind() for kind in wanted if wanted[kind] and not any(isinstance(each, kind) for each in callbacks)]
    return [each for each in callbacks if not (settings.fast_dev_run and isinstance(each, Checkpoint))]


class Engine:
    """Trains, evaluates and predicts with a `Task`. The manual's config page explains each keyword."""

    def __init__(
        self,
        *,
        accel: str | Accelerator = "auto",
        epoch: Length | Steps | Exhaust | None = None,
        callbacks: Iterable[Callback] = (),
        optimizer: Callable[..., Optimizer] | None = None,
        scheduler: Callable[..., Any] | Schedule | None = None,
        max_epochs: int | None = None,
        max_steps: int | None = None,
        max_time: str | None = None,
        accumulate_grad_batches: int = 1,
        gradient_clip_val: float | None = None,
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        limit_test_batches: int | float | None = None,
        val_check_interval: int | float | str = 1.0,
        num_sanity_val_steps: int = 2,
        overfit_batches: int | float = 0,
        fast_dev_run: bool | int = False,
        precision: str = "fp32",
        compile: bool | str = False,
        seed: int = 0,
        log_every_n_steps: int = 50,
        progress: bool = True,
        nonfinite: str = "stop",
        timeout: str = "30m",
        run_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        given = locals()
        settings = Settings(**{name: given[name] for name in Settings.__dataclass_fields__}).with_debugging_applied()
        is_policy = epoch is None or isinstance(epoch, (Length, Steps, Exhaust))
        _expect(
            "epoch", epoch, is_policy, "a policy. Pass Length(), Steps(1000), Exhaust(), or None to let the data decide"
        )
        is_factory = optimizer is None or callable(optimizer)
        _expect("optimizer", optimizer, is_factory, "a function of the parameters. Pass functools.partial(SGD, lr=0.1)")
        _expect("callbacks", callbacks, isinstance(callbacks, Iterable), "a list. Pass callbacks=[...]")
        self._recipe = Recipe(epoch, optimizer or functools.partial(torch.optim.AdamW, lr=1e-3), as_schedule(scheduler))
        listed = _with_defaults(list(callbacks), settings, has_folder=run_dir is not None)
        device = accel if isinstance(accel, Accelerator) else choose(accel)
        if precision not in device._precisions:
            raise ConfigError(f"precision={precision} is not available on {device.kind}. Use precision=bf16.")
        launch = Launch.detect(_durations.parse("timeout", timeout))
        device._start(launch)
        folder = None if run_dir is None else Path(run_dir).expanduser().absolute()
        self._setup = Setup(device, launch, settings, listed, folder)

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._setup.launch.rank

    @property
    def world_size(self) -> int:
        """How many processes the run has."""
        return self._setup.launch.world_size

    def fit(
        self,
        task: Task,
        train: Any,
        val: Any = None,
        resume: str | os.PathLike[str] | None = None,
        init: str | os.PathLike[str] | None = None,
    ) -> Result:
        """Train `task`, which ends with its last weights.

        `resume` is a run folder, a checkpoint, or `"auto"` for this run folder's newest checkpoint
        if it has one. `init` takes only the weights of a run or checkpoint, and yields to `resume`.
        """
        settings = self._setup.settings
        if settings.max_epochs is settings.max_steps is settings.max_time is None:
            raise ConfigError(
                "None of max_epochs, max_steps and max_time is set, so the run would never end. Set one, such as "
                "max_epochs=10."
            )
        data, loaders = as_data("train", train), by_name("val", val)
        return Fit(self._session(task, "train"), self._recipe, data, loaders).run(resume, init)

    def evaluate(self, task: Task, data: Any, checkpoint: str | os.PathLike[str] | None = None) -> dict[str, float]:
        """The `test/` metrics of `task` on `data`, over all processes.

        `checkpoint` is `"best"`, `"last"` or a path. The task has its own weights back afterwards.
        """
        loaders = by_name("test", data)
        _expect("The test data", data, bool(loaders), "a loader, or a dict or list of them")
        return _inference.evaluate(self._session(task, "test"), loaders, checkpoint)

    def predict(
        self, task: Task, data: Any, checkpoint: str | os.PathLike[str] | None = None, with_indices: bool = False
    ) -> Iterator[Any]:
        """Yield `predict_step`'s output for each of this process's batches, on the CPU.

        `with_indices` yields `(index, output)`: the batch's place in the pass, or among this
        process's batches if the data divides itself.
        """
        source = as_data("predict", data)

        def outputs() -> Iterator[Any]:
            with contextlib.closing(_inference.predict(self._session(task, "predict"), source, checkpoint)) as pairs:
                for pair in pairs:
                    yield pair if with_indices else pair[1]

        return outputs()

    def _session(self, task: Task, stage: str) -> Session:
        _expect(
            "The task", task, isinstance(task, Task), "an xltrain.Task. Subclass that, and define step(self, batch)"
        )
        return Session(self._setup, task, stage)
