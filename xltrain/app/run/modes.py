"""What each `mode` does, on one of a job's processes."""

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

import torch

import xltrain as xt
from xltrain._utils.console import counted, logger
from xltrain._utils.metric_direction import of_name
from xltrain.accel import Accelerator
from xltrain.app.config import _record
from xltrain.app.config._job import Job
from xltrain.app.config._remedy import remedy
from xltrain.app.config._schema import SPLITS
from xltrain.app.config._secrets import without_secrets
from xltrain.app.process import gc_paused
from xltrain.app.run.build import build_epoch_policy, build_task, engine_keywords, refuse_unused_optimizer_keys
from xltrain.app.run.hparams import write_hparams
from xltrain.app.run.loaders import build_split
from xltrain.app.run.output import display_path, file_name, print_results, print_resume_command, run_logging
from xltrain.app.run.predictions import write_json_lines
from xltrain.app.run.summary import mark_failed, mark_summary, result_metrics, run_result
from xltrain.app.run.trained import export_weights
from xltrain.checkpoint.weights import FrozenWeightsChanged
from xltrain.storage.files import atomic_write
from xltrain.storage.run_folder import RunFolder
from xltrain.storage.uploader import upload_records


def run_engine_mode(job: Job, accel: Accelerator, rank: int) -> None:
    """Fit, test or predict. For the last two, the job's checkpoint has been chosen."""
    mode = {"fit": _fit, "validate": _evaluate, "test": _evaluate, "predict": _predict}[job.config.mode]
    detect_anomaly = job.config.detect_anomaly or torch.is_anomaly_enabled()
    with run_logging(rank), torch.autograd.set_detect_anomaly(detect_anomaly):
        keywords = engine_keywords(job)
        if keywords["trackers"]:
            keywords["tracked_config"] = without_secrets(job.written)
        recorder = _ConfigRecorder(job)
        keywords["callbacks"].append(recorder)
        if job.is_in_sweep:
            keywords["callbacks"].append(_ObjectiveDirection(job))
        engine = xt.Engine(accel=accel, run_dir=job.folder, config=copy.deepcopy(job.values), **keywords)
        try:
            mode(job, engine)
        finally:
            if recorder.started and job.config.mode != "predict":
                write_hparams(job)
        # The engine has uploaded all but this command's own closing records.
        if rank == 0 and job.remote is not None:
            warning = upload_records(job.folder, job.remote, strict=True)
            if warning is not None:
                warnings.warn(warning, xt.XltrainWarning, 1)


def run_export(job: Job, rank: int) -> int:
    if rank == 0:
        with run_logging(rank):
            export_weights(job)
        _record_command(job, {}, {})
    return 0


def run_check(job: Job) -> int:
    from xltrain.app.run.data_report import check_data

    splits: dict[str, xt.Data] = {}
    for split in SPLITS:
        data = build_split(job, split)
        if isinstance(data, dict):
            splits.update({f"{split}/{name}": each for name, each in data.items()})
        elif data is not None:
            splits[split] = data
    with run_logging(rank=0):
        return check_data(splits, {**job.config.engine, "epoch": build_epoch_policy(job.config.epoch)})


def _fit(job: Job, engine: xt.Engine) -> None:
    with gc_paused():
        # The first optimizer and the first log would load these, with the garbage collector running.
        for module in ("torch._dynamo", "torch.utils.tensorboard"):
            importlib.import_module(module)
    config = job.config
    train, val, test = (build_split(job, split) for split in ("train", "val", "test"))
    task = build_task(config)
    refuse_unused_optimizer_keys(job, task)
    try:
        result = engine.fit(task, train, val, resume=config.resume, init=config.init, init_skip=config.init_skip)
        metrics = result.metrics
        if test is not None:
            checkpoint = config.checkpoint
            if checkpoint is None and result.steps and not config.engine.get("fast_dev_run"):
                checkpoint = "best"
            with _recording_test_failure(job.folder, engine.rank):
                try:
                    tested = engine.evaluate(task, test, checkpoint)
                except FrozenWeightsChanged:  # A layer has thawed since that checkpoint.
                    tested = engine.evaluate(build_task(config), test, checkpoint)
                metrics = {**metrics, **tested}
    except (xt.Interrupted, KeyboardInterrupt):
        if engine.rank == 0:
            print_resume_command(job)
        raise
    if engine.rank == 0:
        print_results(job, metrics, {"": result.steps, **result.metric_steps, **_metric_steps(job)}, result.best)
    _require_objective(job, replace(result, metrics=metrics))


def _metric_steps(job: Job) -> dict[str, int]:
    """The summary has the step of the weights that were last validated or tested."""
    result = run_result(job.folder)
    return result.metric_steps if result else {}


def _require_objective(job: Job, result: xt.Result) -> None:
    """One run makes nothing of a file's objective, and a sweep checks its own."""
    objective = job.config.objective
    known = (None, "val/loss", "best/val/loss", *result_metrics(result))
    if job.origins.is_typed("objective") and not job.is_in_sweep and objective not in known:
        advice = remedy(str(objective), result.metrics, "objective=")
        raise xt.ConfigError(f"The run is complete, but objective={objective} is not among its metrics. {advice}")


@contextlib.contextmanager
def _recording_test_failure(folder: Path, rank: int) -> Iterator[None]:
    """`fit` has left a summary that says "completed", and that is only true once the test has run."""
    try:
        yield
    except BaseException as error:
        if rank == 0 and isinstance(error, xt.Interrupted | KeyboardInterrupt):
            mark_summary(folder, status="interrupted", reason=getattr(error, "signal", signal.SIGINT).name)
        elif rank == 0:
            mark_failed(folder, f"{type(error).__name__}: {error}")
        raise


def _evaluate(job: Job, engine: xt.Engine) -> None:
    split, evaluate = {"test": ("test", engine.evaluate), "validate": ("val", engine.validate)}[job.config.mode]
    data = build_split(job, split)
    _warn_if_untrained(job)
    task = build_task(job.config)
    metrics = evaluate(task, data, job.config.checkpoint)
    if engine.rank == 0:
        # In a folder that has no summary yet, the run's step is that of the checkpoint.
        step = _metric_steps(job).get(split, task.run.step)
        _record_command(job, metrics, {split: step})
        print_results(job, metrics, {"": step})


def _predict(job: Job, engine: xt.Engine) -> None:
    split = next(split for split in ("predict", "test") if split in job.config.dataset)
    data = build_split(job, split, loader="predict")
    assert data is not None
    if not isinstance(data, dict):
        data = {"": data}
    task = build_task(job.config)
    _warn_if_untrained(job)
    for name, each in data.items():
        batches = list(engine._predict(task, each, job.config.checkpoint))
        file = RunFolder(job.folder).prediction_file(file_name(name), engine.rank)
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file) as stream:
            torch.save({"indices": [each[0] for each in batches], "outputs": [each[1] for each in batches]}, stream)
        if engine.rank == 0:
            _remove_other_ranks(RunFolder(job.folder), file_name(name), first=engine.world_size)
            others = ", and the other ranks theirs beside it" * (engine.world_size > 1)
            logger.info(f"Wrote {counted(len(batches), 'batch')} to {display_path(job, file)}{others}.")
        lines = RunFolder(job.folder).prediction_lines(file_name(name))
        if engine.rank == 0:
            lines.unlink(missing_ok=True)  # It is an earlier prediction's.
        if job.config.predictions == "jsonl":
            count = write_json_lines(lines, batches, engine.rank, engine.world_size)
            if engine.rank == 0:
                logger.info(f"Wrote {counted(count, 'line')} to {display_path(job, lines)}.")
    if engine.rank == 0:
        _record_command(job, {}, {})


def _remove_other_ranks(folder: RunFolder, loader: str, first: int) -> None:
    """An earlier prediction may have had more ranks."""
    pattern = folder.prediction_file(loader, "*")
    for file in pattern.parent.glob(pattern.name):
        rank = file.stem.removeprefix(pattern.stem.rstrip("*"))
        if rank.isdigit() and int(rank) >= first:
            file.unlink(missing_ok=True)


def _warn_if_untrained(job: Job) -> None:
    if job.config.checkpoint is None:
        text = f"mode={job.config.mode} uses the weights that the model is built with. For a run's, add resume=FOLDER."
        warnings.warn(text, xt.XltrainWarning, 1)


def _record_command(job: Job, metrics: dict[str, float], steps: dict[str, int]) -> None:
    """Record a test or a prediction. In a folder with no training, nothing else would say that it completed."""
    _record.write(job, continues=True)
    result = run_result(job.folder)
    trained = result is not None and result.steps > 0
    if not trained and not RunFolder(job.folder).checkpoints.path.exists():
        mark_summary(
            job.folder, status="completed", reason=job.config.mode, error=None, metrics=metrics, metric_steps=steps
        )


class _ConfigRecorder(xt.Callback):
    """Waits until the engine has accepted the config, so that a refused override leaves the run as it was.

    A resumed run must also have made a step or ended well, as a wrong path shows only when the data is read.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._due = False
        self.started = False

    def on_start(self, run: xt.Run) -> None:
        # A try-out in a real run's folder leaves that run's record alone.
        trying = self._job.config.engine.get("fast_dev_run") and RunFolder(self._job.folder).checkpoints.path.exists()
        if run.rank or self.started or trying:
            return
        self.started = True
        if self._job.config.mode == "fit":
            self._due = True
            if not run.step:
                self._write()
            # Indented, it is a code block, in which nothing is read as Markdown or HTML.
            run.writer.add_text("config", textwrap.indent(_record.as_yaml(self._job), "    "), run.step)

    def on_step_end(self, run: xt.Run) -> None:
        self._write()

    def on_end(self, run: xt.Run, error: BaseException | None) -> None:
        if not isinstance(error, Exception):
            self._write()

    def _write(self) -> None:
        if self._due:
            self._due = False
            _record.write(self._job, continues=self._job.config.resume is not None)


class _ObjectiveDirection(xt.Callback):
    """Answers a job that only asks. In any other job, it checks that the sweep was right to go by the name."""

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
