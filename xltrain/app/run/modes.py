"""What each `mode` does on one of a job's processes, and the two callbacks that the command line adds to the engine."""

from __future__ import annotations

import contextlib
import copy
import importlib
import signal
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import xltrain as xt
from xltrain._utils.metric_direction import of_name
from xltrain.accel import Accelerator
from xltrain.app.config.job import Job
from xltrain.app.config.keys import did_you_mean
from xltrain.app.config.run_record import config_as_yaml, write_run_record
from xltrain.app.config.schema import SPLITS
from xltrain.app.config.secrets import without_secrets
from xltrain.app.config.unused import no_effect
from xltrain.app.process import gc_paused
from xltrain.app.run.build import build_epoch_policy, engine_keywords, lightning_module_of, refuse_unused_optimizer_keys
from xltrain.app.run.hparams import write_hparams
from xltrain.app.run.output import print_results, print_resume_command, run_logging
from xltrain.app.run.parts import JobParts
from xltrain.app.run.predictions import write_predictions
from xltrain.app.run.summary import mark_failed, mark_summary, result_metrics, run_result
from xltrain.app.run.trained import export_weights
from xltrain.checkpoint.weights import FrozenWeightsChanged
from xltrain.engine.remote_copy import upload_records
from xltrain.storage.run_folder import RunFolder


def run_engine_mode(job: Job, accel: Accelerator, rank: int) -> None:
    """Fit, validate, test or predict. For all but the first, the job's checkpoint has been chosen already."""
    mode = {"fit": _fit, "validate": _evaluate, "test": _evaluate, "predict": _predict}[job.config.mode]
    detect_anomaly = job.config.detect_anomaly or torch.is_anomaly_enabled()
    with run_logging(rank), torch.autograd.set_detect_anomaly(detect_anomaly):
        keywords = engine_keywords(job)
        if job.config.mode == "fit" and job.config.checkpoint == "ema":
            _require_ema(keywords["callbacks"])
        if keywords["trackers"]:
            keywords["tracked_config"] = without_secrets(job.unresolved)
        recorder = _ConfigRecorder(job)
        keywords["callbacks"].append(recorder)
        if job.is_in_sweep:
            keywords["callbacks"].append(_ObjectiveDirection(job))
        engine = xt.Engine(accel=accel, run_dir=job.folder, config=copy.deepcopy(job.resolved), **keywords)
        try:
            mode(job, engine)
        finally:
            if recorder.started and job.config.mode != "predict":
                write_hparams(job)
        # The engine has uploaded everything but what this command wrote after it had finished.
        if rank == 0 and job.remote is not None:
            warning = upload_records(job.folder, job.remote, strict=True)
            if warning is not None:
                warnings.warn(warning, xt.XltrainWarning, 1)


def run_export(job: Job, rank: int) -> int:
    """`mode=export`, which only rank 0 works on. Returns the exit status."""
    if rank == 0:
        with run_logging(rank):
            export_weights(job)
        _record_command(job, {}, {})
    return 0


def run_check(job: Job) -> int:
    """`mode=check`: examine every configured loader, and train nothing. Returns the exit status."""
    from xltrain.app.run.data_report import check_data

    splits: dict[str, xt.Data] = {}
    parts = JobParts(job)
    for split in SPLITS:
        if split in ("test", "predict"):  # A DataModule's `setup` for these may undo that for the fit.
            parts = JobParts(job)
        data = parts.data(split)
        if isinstance(data, dict):
            splits.update({f"{split}/{name}": each for name, each in data.items()})
        elif data is not None:
            splits[split] = data
    if not splits:
        parts.required_data("train")
    with run_logging(rank=0):
        return check_data(splits, job.config.engine, build_epoch_policy(job.config.epoch))


def _fit(job: Job, engine: xt.Engine) -> None:
    """Train, then test the best checkpoint if there is test data."""
    with gc_paused():
        importlib.import_module("torch.utils.tensorboard")  # The first log would, with the garbage collector running.
    config = job.config
    parts = JobParts(job)
    train, val = parts.required_data("train"), parts.data("val")
    has_test = parts.has("test")
    # A DataModule is set up for the test only once its fit is over.
    test = None if job.has_datamodule else parts.data("test")
    task = parts.task
    _check_final_test(job, task, has_test)
    refuse_unused_optimizer_keys(job, task)
    try:
        result = engine.fit(
            task,
            train,
            val,
            resume=config.resume,
            skip_batches=config.skip_batches,
            init=config.init,
            init_skip=config.init_skip,
            init_rename=config.init_rename,
        )
        metrics = result.metrics
        if has_test:
            checkpoint = config.checkpoint
            if checkpoint is None and result.steps and not config.engine.fast_dev_run:
                checkpoint = "best"
            with _recording_test_failure(job.folder, engine.rank):
                test = test or parts.required_data("test")
                try:
                    tested = engine.evaluate(task, test, checkpoint)
                except FrozenWeightsChanged:  # A frozen layer has been trained since that checkpoint.
                    tested = engine.evaluate(parts.new_task(), test, checkpoint)
                metrics = {**metrics, **tested}
    except (xt.Interrupted, KeyboardInterrupt):
        if engine.rank == 0:
            print_resume_command(job)
        raise
    if engine.rank == 0:
        print_results(job, metrics, {"": result.steps, **result.metric_steps, **_metric_steps(job)}, result.best)
    _require_objective(job, replace(result, metrics=metrics))


def _require_ema(callbacks: list[xt.Callback]) -> None:
    """The test would find out only after training."""
    if all(type(each).evaluation_weights is xt.Callback.evaluation_weights for each in callbacks):
        raise xt.ConfigError("checkpoint=ema tests EMA's averages, but this run keeps none. Add callbacks=ema.")


def _check_final_test(job: Job, task: xt.Task, has_test: bool) -> None:
    """Refuse before training what only Lightning's built objects show."""
    if job.has_datamodule and not has_test and job.config.checkpoint and job.origins.is_typed("checkpoint"):
        reason = "here: it chooses the weights to test, and there is no test. Did you mean resume or init?"
        raise no_effect(job, "checkpoint", reason)
    module = lightning_module_of(task)
    if has_test and module is not None:
        from xltrain.lightning.hooks import overrides

        if not overrides(module, "test_step"):
            raise xt.ConfigError(
                f"dataset.test is tested after the fit, but {type(module).__name__} has no test_step. Define it, or "
                "set dataset.test=null."
            )


def _metric_steps(job: Job) -> dict[str, int]:
    """From `summary.json`: the step of the weights that were last validated (`val`) and tested (`test`)."""
    result = run_result(job.folder)
    return result.metric_steps if result else {}


def _require_objective(job: Job, result: xt.Result) -> None:
    """Refuse an `objective` given on the command line that the run never logged. A sweep checks its own."""
    objective = job.config.objective
    known = (None, "val/loss", "best/val/loss", *result_metrics(result))
    if job.origins.is_typed("objective") and not job.is_in_sweep and objective not in known:
        advice = did_you_mean(str(objective), result.metrics, "objective=")
        raise xt.ConfigError(f"The run is complete, but objective={objective} is not among its metrics. {advice}")


@contextlib.contextmanager
def _recording_test_failure(folder: Path, rank: int) -> Iterator[None]:
    """Correct `summary.json` if the final test fails, since `fit` has already written "completed" there."""
    try:
        yield
    except BaseException as error:
        if rank == 0 and isinstance(error, xt.Interrupted | KeyboardInterrupt):
            received = error.signal if isinstance(error, xt.Interrupted) else signal.SIGINT
            mark_summary(folder, status="interrupted", reason=received.name)
        elif rank == 0:
            mark_failed(folder, f"{type(error).__name__}: {error}")
        raise


def _evaluate(job: Job, engine: xt.Engine) -> None:
    """`mode=validate` and `mode=test`."""
    split, evaluate = {"test": ("test", engine.evaluate), "validate": ("val", engine.validate)}[job.config.mode]
    parts = JobParts(job)
    data = parts.required_data(split)
    _warn_if_untrained(job)
    task = parts.task
    metrics = evaluate(task, data, job.config.checkpoint)
    if engine.rank == 0:
        # In a folder that has no summary yet, the run's step is that of the checkpoint.
        step = _metric_steps(job).get(split, task.run.step)
        _record_command(job, metrics, {split: step})
        print_results(job, metrics, {"": step})


def _predict(job: Job, engine: xt.Engine) -> None:
    """`mode=predict`, on `dataset.predict` or else on the test data."""
    parts = JobParts(job)
    data = parts.required_data("predict", "test")
    if not isinstance(data, dict):
        data = {"": data}
    task = parts.task
    _warn_if_untrained(job)
    for index, (name, each) in enumerate(data.items()):
        if len(data) > 1 and lightning_module_of(task) is not None:  # For its `dataloader_idx`.
            hooks: Any = task.lightning_hooks
            hooks.predict_loader, hooks.last_predict_loader = str(index), str(len(data) - 1)
        batches = list(engine._predict(task, each, job.config.checkpoint))
        write_predictions(job, name, batches, engine.rank, engine.world_size)
    if engine.rank == 0:
        _record_command(job, {}, {})


def _warn_if_untrained(job: Job) -> None:
    if job.config.checkpoint is None:
        text = f"mode={job.config.mode} uses the weights that the model is built with. For a run's, add resume=FOLDER."
        warnings.warn(text, xt.XltrainWarning, 1)


def _record_command(job: Job, metrics: dict[str, float], steps: dict[str, int]) -> None:
    """Add this command to `run.json`. In a folder with no training, also write the summary, as nothing else would."""
    write_run_record(job, continues=True)
    result = run_result(job.folder)
    trained = result is not None and result.steps > 0
    if not trained and not RunFolder(job.folder).checkpoints.path.exists():
        mark_summary(
            job.folder, status="completed", reason=job.config.mode, error=None, metrics=metrics, metric_steps=steps
        )


class _ConfigRecorder(xt.Callback):
    """Saves the config in `run.json`, but only once it works, so that a refused override leaves the run as it was.

    For a new run, that is when the engine has accepted it. A resumed run must also have made a step or ended well,
    since a wrong path shows only when the data is read.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._unsaved = False
        self.started = False

    def on_start(self, run: xt.Run) -> None:
        # A `fast_dev_run` in a real run's folder leaves that run's saved config alone.
        is_trial = self._job.config.engine.fast_dev_run and RunFolder(self._job.folder).checkpoints.path.exists()
        if run.rank or self.started or is_trial:
            return
        self.started = True
        if self._job.config.mode == "fit":
            self._unsaved = True
            if not run.step:
                self._save()
            # Indented, it is a code block, in which nothing is read as Markdown or HTML.
            run.writer.add_text("config", textwrap.indent(config_as_yaml(self._job), "    "), run.step)

    def on_step_end(self, run: xt.Run) -> None:
        self._save()

    def on_end(self, run: xt.Run, error: BaseException | None) -> None:
        if not isinstance(error, Exception):
            self._save()

    def _save(self) -> None:
        if self._unsaved:
            self._unsaved = False
            write_run_record(self._job, continues=self._job.config.resume is not None)


class _ObjectiveDirection(xt.Callback):
    """Looks up whether a sweep's objective is better lower or higher. A torchmetrics metric tells only at run time.

    A job with a `direction_file` writes the answer there and ends. Any other job checks it against the direction that
    the sweep inferred from the metric's name.
    """

    def __init__(self, job: Job) -> None:
        self._job = job

    def on_epoch_start(self, run: xt.Run) -> None:
        objective = str(self._job.config.objective)
        found, by_name = run.direction(objective.removeprefix("best/")), of_name(objective)
        if self._job.direction_file is not None:
            Path(self._job.direction_file).write_text(found or "")
            raise xt.XltrainError("This job has only looked up the objective's direction.")
        if self._job.config.direction is None and None not in (found, by_name) and found != by_name:
            raise xt.ConfigError(
                f"objective={objective} has a name that is {by_name}imized, but its metric's higher_is_better says "
                f"otherwise. Add direction={found}imize."
            )

    def on_eval_end(self, run: xt.Run, metrics: dict[str, float]) -> None:
        self.on_epoch_start(run)  # For a job that has no sanity validation, or no epochs.
