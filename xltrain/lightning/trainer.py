"""`Trainer`: Lightning's arguments and its four entry points, each of which becomes a call of an `Engine`."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from xltrain import Callback, ConfigError, Data, Engine, NonFiniteError, Steps
from xltrain._compat import lightning as compat
from xltrain.accel import Cpu
from xltrain.lightning import arguments, data, processes
from xltrain.lightning.checkpoints import RUN_KEY, SnapshotTaker
from xltrain.lightning.hooks import check_callback, is_a, is_datamodule, is_lightning_module, overrides, package_of
from xltrain.lightning.state import TrainerState
from xltrain.lightning.task import LightningTask

_Path = str | os.PathLike[str]
_Duration = str | timedelta | dict[str, int]


class Trainer(TrainerState):
    """Takes the place of Lightning's `Trainer`. Each argument means what it means there, or is refused.

    `accelerator` may also be `"xla_cpu"`, which simulates `devices` XLA devices, or an `xltrain.accel.Accelerator`.
    `callbacks` may also hold `xltrain.Callback`s.
    """

    leads = True

    def __init__(
        self,
        *,
        accelerator: Any = "auto",
        strategy: Any = "auto",
        devices: Any = "auto",
        num_nodes: int = 1,
        precision: str | int | None = None,
        logger: Any = None,
        callbacks: Any = None,
        fast_dev_run: bool | int = False,
        max_epochs: int | None = None,
        min_epochs: int | None = None,
        max_steps: int = -1,
        min_steps: int | None = None,
        max_time: _Duration | None = None,
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        limit_test_batches: int | float | None = None,
        limit_predict_batches: int | float | None = None,
        overfit_batches: int | float = 0.0,
        val_check_interval: int | float | _Duration | None = None,
        check_val_every_n_epoch: int | None = 1,
        num_sanity_val_steps: int | None = None,
        log_every_n_steps: int | None = None,
        enable_checkpointing: bool | None = None,
        enable_progress_bar: bool | None = None,
        enable_model_summary: bool | None = None,
        accumulate_grad_batches: int = 1,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
        deterministic: bool | str | None = None,
        benchmark: bool | None = None,
        inference_mode: bool = True,
        use_distributed_sampler: bool = True,
        profiler: Any = None,
        detect_anomaly: bool = False,
        barebones: bool = False,
        plugins: Any = None,
        sync_batchnorm: bool = False,
        reload_dataloaders_every_n_epochs: int = 0,
        default_root_dir: _Path | None = None,
        enable_autolog_hparams: bool = True,
        model_registry: str | None = None,
    ) -> None:
        given = locals()
        arguments.refuse_unless("strategy", strategy, "auto")
        arguments.refuse_unless("profiler", profiler, None)
        arguments.refuse_unless("plugins", plugins, None, [])
        arguments.refuse_unless("model_registry", model_registry, None)
        for least, names in (
            (-1, ("max_epochs", "max_steps", "num_sanity_val_steps")),
            (0, ("min_epochs", "min_steps", "log_every_n_steps", "reload_dataloaders_every_n_epochs")),
            (1, ("num_nodes", "accumulate_grad_batches", "check_val_every_n_epoch")),
        ):
            for name in names:
                arguments.whole_number(name, given[name], least)
        callbacks = _as_list(callbacks)
        super().__init__(package_of([*callbacks, *_as_list(logger)]))
        self.default_root_dir = os.path.expanduser(os.fspath(default_root_dir or os.getcwd()))
        self.precision = arguments.precision_name(precision)
        self.max_epochs, self.min_epochs, self.max_steps, self.min_steps = max_epochs, min_epochs, max_steps, min_steps
        if max_epochs is None:
            has_timer = max_time is not None or any(is_a(each, "Timer") for each in callbacks)
            self.max_epochs = -1 if max_steps != -1 or has_timer else 1000
        self.accumulate_grad_batches, self.check_val_every_n_epoch = accumulate_grad_batches, check_val_every_n_epoch
        self.barebones, self.fast_dev_run = barebones, int(fast_dev_run)
        self.overfit_batches = arguments.batch_limit("overfit_batches", overfit_batches)
        self.enable_autolog_hparams = enable_autolog_hparams
        self.reload_dataloaders_every_n_epochs = reload_dataloaders_every_n_epochs
        self.log_every_n_steps = self._unless_barebones("log_every_n_steps", log_every_n_steps, 50)
        sanity_steps = self._unless_barebones("num_sanity_val_steps", num_sanity_val_steps, 2)
        self.num_sanity_val_steps = float("inf") if sanity_steps == -1 else sanity_steps
        self._set_limits({split: given[f"limit_{split}_batches"] for split in data.STAGES}, val_check_interval)
        self._set_clipping(gradient_clip_val, gradient_clip_algorithm)
        self._set_loggers(self._unless_barebones("logger", logger, True))
        switches = ("enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        self._set_callbacks(
            callbacks, max_time, *(self._unless_barebones(name, given[name], True) for name in switches)
        )
        _set_determinism(deterministic, benchmark)
        self._shard = "auto" if use_distributed_sampler else "self"
        self._detect_anomaly, self._sync_batchnorm = detect_anomaly, sync_batchnorm
        self._sources: dict[str, Any] = {}
        """The loaders that the present call has as arguments, by split."""
        self._seed = 0
        self._has_fitted = False
        self._start_devices(accelerator, devices, num_nodes)

    def _unless_barebones(self, name: str, value: Any, default: Any) -> Any:
        if self.barebones and value:
            raise ConfigError(f"barebones=True turns {name} off, but it is {value!r}. Leave one of them out.")
        return type(default)() if self.barebones else default if value is None else value

    def _set_limits(self, limits: dict[str, Any], interval: Any) -> None:
        if self.overfit_batches:
            limits["train"] = limits["val"] = self.overfit_batches
        if self.fast_dev_run:
            limits, interval = dict.fromkeys(limits, self.fast_dev_run), 1.0
            self.max_epochs, self.max_steps, self.num_sanity_val_steps = 1, self.fast_dev_run, 0
            self.check_val_every_n_epoch = 1
        for split, limit in limits.items():
            setattr(self, f"limit_{split}_batches", arguments.batch_limit(f"limit_{split}_batches", limit))
        if isinstance(interval, (str, timedelta, dict)):
            self.val_check_interval, self.val_check_seconds = (
                interval,
                arguments.seconds("val_check_interval", interval),
            )
            return
        self.val_check_interval = arguments.batch_limit("val_check_interval", interval)
        if not self.val_check_interval:
            raise ConfigError("val_check_interval=0 must be above 0. To turn validation off, use limit_val_batches=0.")
        if self.check_val_every_n_epoch is None and isinstance(self.val_check_interval, float):
            raise ConfigError(
                "check_val_every_n_epoch=None counts batches across epochs, so val_check_interval must be a number of "
                "them. Try val_check_interval=100."
            )

    def _set_clipping(self, value: float | None, algorithm: str | None) -> None:
        if value is not None and not (isinstance(value, (int, float)) and value >= 0):
            raise ConfigError(f"gradient_clip_val={value!r} must be a number, 0 or more. Try gradient_clip_val=1.0.")
        if algorithm is not None and algorithm.lower() not in ("norm", "value"):
            raise ConfigError(f"gradient_clip_algorithm={algorithm!r} must be norm or value. Try 'norm'.")
        self.gradient_clip_val, self.gradient_clip_algorithm = value, algorithm and algorithm.lower()

    def _set_loggers(self, logger: Any) -> None:
        loggers = self.package.loggers
        if logger is True:
            kind = loggers.TensorBoardLogger if importlib.util.find_spec("tensorboard") else loggers.CSVLogger
            logger = kind(self.default_root_dir)
        self.loggers = _as_list(logger or None)
        for each in self.loggers:
            if not is_a(each, "Logger"):
                raise ConfigError(f"A logger is a {type(each).__name__}, but it must be a Lightning Logger. Try True.")
        if self.fast_dev_run and self.loggers:
            self.loggers = [loggers.logger.DummyLogger()]

    def _set_callbacks(self, given: list[Any], max_time: Any, checkpoints: bool, progress: bool, summary: bool) -> None:
        built_in = self.package.callbacks
        self._engine_callbacks = [each for each in given if isinstance(each, Callback)]
        self.callbacks = [each for each in given if not isinstance(each, Callback)]
        for callback in self.callbacks:
            check_callback(callback)
        for name, enabled, found in (
            ("enable_checkpointing", checkpoints, self.checkpoint_callback),
            ("enable_progress_bar", progress, self.progress_bar_callback),
        ):
            if found is not None and not enabled:
                raise ConfigError(
                    f"{name}=False, but the callbacks have a {type(found).__name__}. Leave one of them out."
                )
        self._shows_progress = progress
        if max_time is not None and not self.fast_dev_run:
            self.callbacks.append(built_in.Timer(timedelta(seconds=arguments.seconds("max_time", max_time))))
        if summary and not any(is_a(each, "ModelSummary") for each in self.callbacks):
            self.callbacks.append(built_in.ModelSummary())
        if checkpoints and self.checkpoint_callback is None:
            self.callbacks.append(built_in.ModelCheckpoint())

    def _start_devices(self, accelerator: Any, devices: Any, num_nodes: int) -> None:
        self._accel, count = arguments.choose_accelerator(accelerator, devices)
        Engine(accel=self._accel, precision=arguments.PRECISIONS[self.precision])  # It joins the other processes.
        self.device = self._accel.device
        self.num_devices = self._accel.local_devices * self.world_size // self.num_nodes
        if count not in (None, self.num_devices):
            raise ConfigError(
                f"devices={devices!r}, but xltrain computes on all {self.num_devices} that this host has. Leave it out."
            )
        if num_nodes not in (1, self.num_nodes):
            raise ConfigError(
                f"num_nodes={num_nodes}, but the run has {self.num_nodes}. Start the script on each with torchrun "
                f"--nnodes={num_nodes}."
            )

    def fit(
        self,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: _Path | None = None,
        weights_only: bool | None = None,
    ) -> None:
        """Train.

        Args:
            model: A `LightningModule`.
            train_dataloaders: A loader, a collection of them, or a DataModule. By default, the model's.
            val_dataloaders: The same for validation.
            datamodule: A DataModule, in place of those two.
            ckpt_path: A `.ckpt` of this `Trainer` to carry on from exactly, or `"last"`.
            weights_only: False lets the file run pickled code.
        """
        if self._has_fitted and ckpt_path is None:
            raise ConfigError(
                "This Trainer has fitted already, and its optimizer is gone. Make a new one; or, to carry the run on, "
                "give fit a ckpt_path."
            )
        loaders = {"train": train_dataloaders, "val": val_dataloaders}
        with self._running("fit", model, loaders, datamodule) as task, contextlib.ExitStack() as stack:
            if not overrides(self.lightning_module, "configure_optimizers"):
                raise ConfigError(f"{type(model).__name__} has no configure_optimizers, which fit needs. Define it.")
            resume = self._restore(ckpt_path, weights_only, stack)
            (train,), val = self._data("train"), None
            if overrides(self.lightning_module, "validation_step"):
                val = data.by_index(self._data("val", required=False)) if self.limit_val_batches else None
            elif val_dataloaders is not None:
                raise ConfigError(f"{type(model).__name__} has no validation_step for val_dataloaders. Define it.")
            if val and self.num_sanity_val_steps:
                task.lightning_hooks.sanity_check = lambda: self._sanity_check(task, val)
            engine = self._engine(
                callbacks=[*self._engine_callbacks, SnapshotTaker(self.writer)],
                **self._budget(),
                **self._training_limits(self.loaders("train")[0]),
                limit_val_batches=self.limit_val_batches,
                accumulate_grad_batches=self.accumulate_grad_batches,
                val_check_interval=None,
                num_sanity_val_steps=0,
                log_every_n_steps=self.log_every_n_steps or sys.maxsize,
            )
            engine.fit(task, train, val, resume=resume)
            self._has_fitted = True

    def validate(
        self,
        model: Any = None,
        dataloaders: Any = None,
        ckpt_path: _Path | None = None,
        verbose: bool = True,
        datamodule: Any = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """The logged values of one validation, for each loader.

        Args:
            model: A `LightningModule`; by default, the last one, with the weights of its best checkpoint.
            dataloaders: A loader, a collection of them, or a DataModule. By default, the model's.
            ckpt_path: The `.ckpt` whose weights the model gets, or `"best"` or `"last"`.
            verbose: Whether to print the values.
            datamodule: A DataModule, in place of `dataloaders`.
            weights_only: False lets the file run pickled code.
        """
        return self._evaluate("val", model, dataloaders, datamodule, ckpt_path, weights_only, verbose)

    def test(
        self,
        model: Any = None,
        dataloaders: Any = None,
        ckpt_path: _Path | None = None,
        verbose: bool = True,
        datamodule: Any = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """The logged values of the test, for each loader.

        Args:
            model: As for `validate`.
            dataloaders: As for `validate`.
            ckpt_path: As for `validate`.
            verbose: As for `validate`.
            datamodule: As for `validate`.
            weights_only: As for `validate`.
        """
        return self._evaluate("test", model, dataloaders, datamodule, ckpt_path, weights_only, verbose)

    def predict(
        self,
        model: Any = None,
        dataloaders: Any = None,
        datamodule: Any = None,
        return_predictions: bool | None = None,
        ckpt_path: _Path | None = None,
        weights_only: bool | None = None,
    ) -> list[Any] | None:
        """`predict_step`'s output for each of this process's batches. With several loaders, such a list for each.

        Args:
            model: As for `validate`.
            dataloaders: As for `validate`.
            datamodule: As for `validate`.
            return_predictions: False keeps no output, and returns None.
            ckpt_path: As for `validate`.
            weights_only: As for `validate`.
        """
        with self._running("predict", model, {"predict": dataloaders}, datamodule) as task:
            self._restore(self._default_checkpoint(model, ckpt_path), weights_only)
            loaders, hooks, outputs = self._data("predict"), task.lightning_hooks, []
            engine, is_one = self._engine(callbacks=self._engine_callbacks), len(loaders) == 1
            hooks.last_predict_loader = None if is_one else str(len(loaders) - 1)
            for index, (loader, count) in enumerate(zip(loaders, self.num_predict_batches, strict=True)):
                hooks.predict_loader = None if is_one else str(index)
                limit = None if self.limit_predict_batches == 1 and type(self.limit_predict_batches) is float else count
                if limit == float("inf"):
                    raise ConfigError("limit_predict_batches is a fraction, but the data has no length. Give a number.")
                with contextlib.closing(engine.predict(task, loader)) as batches:  # type: ignore[type-var]
                    outputs.append(
                        [each for each in itertools.islice(batches, limit) if return_predictions is not False]
                    )
        if return_predictions is False:
            return None
        return outputs[0] if is_one else outputs

    def _evaluate(
        self, split: str, model: Any, loaders: Any, datamodule: Any, ckpt_path: Any, weights_only: Any, verbose: bool
    ) -> list[dict[str, float]]:
        with self._running({"val": "validate"}.get(split, split), model, {split: loaders}, datamodule) as task:
            self._restore(self._default_checkpoint(model, ckpt_path), weights_only)
            limits = {"limit_val_batches": self.limit_val_batches, "limit_test_batches": self.limit_test_batches}
            engine = self._engine(callbacks=self._engine_callbacks, **limits)
            (engine.evaluate if split == "test" else engine.validate)(task, data.by_index(self._data(split)))
        outputs = task.lightning_hooks.evaluation.outputs
        if verbose and self.is_global_zero:
            for name, value in sorted({name: value for each in outputs for name, value in each.items()}.items()):
                print(f"{name}: {value:.6g}")
        return outputs

    @contextlib.contextmanager
    def _running(self, stage: str, model: Any, loaders: dict[str, Any], datamodule: Any) -> Iterator[LightningTask]:
        """Attach the model and the data, and call the hooks that come before and after any loop."""
        statuses = self.package.trainer.states.TrainerStatus
        if self.state.status == statuses.RUNNING:
            raise ConfigError(f"trainer.{stage} was called during a run of that trainer. Call it afterwards.")
        if model is None and self.lightning_module is None:
            raise ConfigError(f"trainer.{stage} has no model, as nothing has been fitted. Pass one.")
        if not is_lightning_module(model) and is_lightning_module(compat.uncompiled(model)):
            raise ConfigError("xltrain doesn't serve torch.compile of a whole LightningModule. Compile its layers.")
        self._attach_data(loaders, datamodule)
        task = LightningTask(self.lightning_module if model is None else model, self.datamodule, trainer=self)
        module, hooks = task.lightning_module, task.lightning_hooks
        self.package, self.state.status, self.run = package_of([module]), statuses.RUNNING, None
        # The seed follows from the global RNG but leaves it as it is, so that `setup` draws what it would in Lightning.
        generator = torch.Generator().set_state(torch.get_rng_state())
        self._seed = processes.broadcast(int(torch.randint(1 << 31, (), generator=generator, device="cpu")))
        try:
            self._set_rank()
            hooks.set_up(stage)
            if self.precision.endswith("-true") and self.precision != "32-true":
                module.to(torch.float64 if self.precision == "64-true" else torch.bfloat16)
            with torch.autograd.set_detect_anomaly(True) if self._detect_anomaly else contextlib.nullcontext():
                yield task
            hooks.tear_down()
        except BaseException as error:
            hooks.report_failure(error)
            for logger in self.loggers:
                logger.finalize("failed")
            if isinstance(error, NonFiniteError):
                error.args = (f"{error} A Trainer has neither run_dir nor nonfinite: return None from training_step.",)
            raise
        if self.device.type != "cpu":
            Cpu().place(module)
        for logger in self.loggers:
            logger.finalize("success")
        self.state.status = statuses.FINISHED

    def _set_rank(self) -> None:
        """Have Lightning's loggers write on rank 0 alone, and choose their version before any folder is made."""
        self.package.utilities.rank_zero_only.rank = self.global_rank
        for logger in self.loggers:
            _ = logger.version
        processes.barrier()

    def _attach_data(self, loaders: dict[str, Any], datamodule: Any) -> None:
        first = next(iter(loaders))
        if is_datamodule(loaders[first]) and datamodule is None:
            datamodule, loaders[first] = loaders[first], None
        given = {split: each for split, each in loaders.items() if each is not None}
        if datamodule is not None:
            if given:
                raise ConfigError("Both loaders and a datamodule were passed. Leave one of them out.")
            self.datamodule = datamodule
        self._sources, self.uses_datamodule = given, datamodule is not None
        for split in loaders:
            setattr(self, "train_dataloader" if split == "train" else f"{split}_dataloaders", self._sources.get(split))

    def _data(self, split: str, required: bool = True) -> list[Data]:
        """The split's loaders: the arguments', else the DataModule's, else the module's."""
        hook = f"{split}_dataloader"
        attribute = hook if split == "train" else hook + "s"
        owner = self.data_hook_owner(hook)
        if getattr(self, attribute) is None and overrides(owner, hook):
            setattr(self, attribute, getattr(owner, hook)())
        loaders = self.loaders(split)
        if required and not loaders:
            raise ConfigError(f"There is no {split} data. Pass a loader or a DataModule, or define {hook}.")
        if self.reload_dataloaders_every_n_epochs and self.state.fn == "fit" and split not in self._sources:
            reloader = data.Reloader(self, owner, split, loaders)
            return [Data(functools.partial(reloader.loader, n), self._shard, reload=True) for n in range(len(loaders))]
        return [each if isinstance(each, Data) else Data(each, shard=self._shard) for each in loaders]

    @property
    def estimated_stepping_batches(self) -> int | float:
        """The steps of the whole fit."""
        if self.state.fn == "fit" and self.train_dataloader is None:
            self._data("train")
        return super().estimated_stepping_batches

    def _engine(self, **settings: Any) -> Engine:
        if self.enable_autolog_hparams and not self.sanity_checking:
            compat.log_hyperparameters(self.package.__name__, self)
        return Engine(
            accel=self._accel,
            precision=arguments.PRECISIONS[self.precision],
            sync_batchnorm=self._sync_batchnorm,
            seed=self._seed,
            progress=self._shows_progress
            and self.progress_bar_callback is None
            and self.state.stage is None
            and self.state.fn == "fit",
            **settings,
        )

    def _budget(self) -> dict[str, int | None]:
        epochs, steps = (None if each == -1 else each for each in (self.max_epochs, self.max_steps))
        return {"max_epochs": epochs, "max_steps": 1 << 53 if epochs is steps is None else steps}

    def _training_limits(self, loader: Any) -> dict[str, Any]:
        limit, accumulated = self.limit_train_batches, self.accumulate_grad_batches
        if self.overfit_batches and not self.fast_dev_run:
            return {"overfit_batches": self.overfit_batches}
        cuts_short = isinstance(limit, int) and 0 < limit < data.count_batches(loader, 1.0, self.world_size)
        if not (cuts_short and data.is_stream(loader)):
            return {"limit_train_batches": None if isinstance(limit, int) and limit and not cuts_short else limit}
        if self.reload_dataloaders_every_n_epochs:  # Each epoch begins a new loader, and so at its head.
            return {"limit_train_batches": limit}
        if limit % accumulated and not self.fast_dev_run:
            raise ConfigError(
                f"limit_train_batches={limit} makes epochs of a stream, which must be whole steps of "
                f"accumulate_grad_batches={accumulated}. Try limit_train_batches={limit + -limit % accumulated}."
            )
        return {"epoch": Steps(max(int(limit) // accumulated, 1), one_pass=True)}

    def _sanity_check(self, task: LightningTask, val: Any) -> None:
        most = max(self.num_sanity_val_batches)
        self._engine(limit_val_batches=None if most == float("inf") else most).validate(task, val)

    def _default_checkpoint(self, model: Any, ckpt_path: _Path | None) -> _Path | None:
        """As in Lightning, a call without a model means the best checkpoint."""
        return "best" if ckpt_path is None and model is None and not self.fast_dev_run else ckpt_path

    def _find_checkpoint(self, ckpt_path: _Path) -> str | None:
        """The path that `ckpt_path` means. None if it is `"last"` in a fit that has saved nothing yet."""
        callbacks = [each for each in self.checkpoint_callbacks if is_a(each, "ModelCheckpoint")]
        if ckpt_path == "best":
            if not callbacks or not callbacks[0].best_model_path:
                raise ConfigError(
                    'No ModelCheckpoint has saved a best checkpoint, which ckpt_path="best" or a call without a model '
                    "means. Pass the model, or a path."
                )
            return str(callbacks[0].best_model_path)
        if ckpt_path != "last":
            return os.fspath(ckpt_path)
        paths = [path for each in callbacks for path in compat.last_checkpoints(each, self)]
        last = processes.broadcast(
            max(paths, key=lambda path: self.writer.file_system(path).modified(path), default=None)
        )
        if last is None and not (self.state.fn == "fit" and any(each.save_last for each in callbacks)):
            raise ConfigError('ckpt_path="last" finds no last.ckpt. Use ModelCheckpoint(save_last=True), or a path.')
        return last

    def _restore(self, ckpt_path: Any, weights_only: Any, stack: contextlib.ExitStack | None = None) -> Path | None:
        """Load a `.ckpt`. A fit passes a `stack`, and gets a file of the engine's to resume from, until that closes."""
        self.ckpt_path = None if ckpt_path is None else self._find_checkpoint(ckpt_path)
        if self.ckpt_path is None:
            return None
        checkpoint, module = self.writer.load(self.ckpt_path, weights_only), self.lightning_module
        if stack is not None and RUN_KEY not in checkpoint:
            raise ConfigError(
                f"{self.ckpt_path} has weights, but no run to carry on from: Lightning wrote it, or it was "
                f"saved in mid-step or with save_weights_only. Fit {type(module).__name__}.load_from_checkpoint(path)."
            )
        self.writer.run_state = None
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"], strict=module.strict_loading)
        self.writer.load_datamodule_state(checkpoint)
        if "callbacks" in checkpoint:
            for callback in self.callbacks:
                callback.on_load_checkpoint(self, module, checkpoint)
            self.writer.load_callback_states(checkpoint["callbacks"])
        if stack is None:
            return None
        self.current_epoch, self.global_step = checkpoint[RUN_KEY]["epoch"], checkpoint["global_step"]
        self._seed = checkpoint[RUN_KEY]["settings"]["seed"]
        path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="xltrain-")), Path(self.ckpt_path).name)
        path = path.with_suffix(".pt")
        if self.is_global_zero:
            torch.save(checkpoint[RUN_KEY], path)
        return path


def _as_list(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) else [given]


def _set_determinism(deterministic: bool | str | None, benchmark: bool | None) -> None:
    """As in Lightning, these hold for the whole process."""
    if deterministic not in (None, True, False, "warn"):
        raise ConfigError(f"deterministic={deterministic!r} must be True, False or 'warn'. Try deterministic=True.")
    if deterministic is not None:
        torch.use_deterministic_algorithms(bool(deterministic), warn_only=deterministic == "warn")
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if benchmark is not None or deterministic:
        torch.backends.cudnn.benchmark = bool(benchmark)
