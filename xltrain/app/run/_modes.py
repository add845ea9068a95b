"""What each `mode` does, on one of a job's processes."""

from __future__ import annotations

import contextlib
import copy
import importlib
import signal
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

import xltrain as xt
from xltrain._utils.console import counted, logger
from xltrain.accel import Accelerator
from xltrain.app.config import _record
from xltrain.app.config._job import Job
from xltrain.app.config._remedy import remedy
from xltrain.app.config._schema import SPLITS
from xltrain.app.config._secrets import without_secrets
from xltrain.app.process import gc_paused
from xltrain.app.run import _build, _data, _export, _hparams, _json_lines, _optimizer_keys, _output, _summary
from xltrain.app.run._direction import Direction
from xltrain.app.run._recorder import Recorder
from xltrain.checkpoint.weights import FrozenWeightsChanged
from xltrain.storage.files import atomic_write
from xltrain.storage.run_folder import RunFolder
from xltrain.storage.uploader import upload_records


def execute(job: Job, accel: Accelerator, rank: int) -> None:
    """Fit, test or predict. For the last two, the job's checkpoint has been chosen."""
    mode = {"fit": _fit, "validate": _test, "test": _test, "predict": _predict}[job.config.mode]
    detect_anomaly = job.config.detect_anomaly or torch.is_anomaly_enabled()
    with _output.speaking(rank), torch.autograd.set_detect_anomaly(detect_anomaly):
        keywords = _build.engine_keywords(job)
        if keywords["trackers"]:
            keywords["tracked_config"] = without_secrets(job.written)
        recorder = Recorder(job)
        keywords["callbacks"].append(recorder)
        if job.is_in_sweep:
            keywords["callbacks"].append(Direction(job))
        engine = xt.Engine(accel=accel, run_dir=job.folder, config=copy.deepcopy(job.values), **keywords)
        try:
            mode(job, engine)
        finally:
            if recorder.started and job.config.mode != "predict":
                _hparams.write(job)
        # The engine has uploaded all but this command's own closing records.
        if rank == 0 and job.remote is not None:
            warning = upload_records(job.folder, job.remote, strict=True)
            if warning is not None:
                warnings.warn(warning, xt.XltrainWarning, 1)


def export(job: Job, rank: int) -> int:
    if rank == 0:
        with _output.speaking(rank):
            _export.export(job)
        _note_use(job, {}, {})
    return 0


def check(job: Job) -> int:
    from xltrain.app.run import _data_report

    splits: dict[str, xt.Data] = {}
    for split in SPLITS:
        data = _data.of_split(job, split)
        if isinstance(data, dict):
            splits.update({f"{split}/{name}": each for name, each in data.items()})
        elif data is not None:
            splits[split] = data
    with _output.speaking(rank=0):
        return _data_report.check(splits, {**job.config.engine, "epoch": _build.epoch(job.config.epoch)})


def _fit(job: Job, engine: xt.Engine) -> None:
    with gc_paused():
        # The first optimizer and the first log would load these, with the garbage collector running.
        for module in ("torch._dynamo", "torch.utils.tensorboard"):
            importlib.import_module(module)
    config = job.config
    train, val, test = (_data.of_split(job, split) for split in ("train", "val", "test"))
    task = _build.task(config)
    _optimizer_keys.check_when_built(job, task)
    try:
        result = engine.fit(task, train, val, resume=config.resume, init=config.init, init_skip=config.init_skip)
        metrics = result.metrics
        if test is not None:
            checkpoint = config.checkpoint
            if checkpoint is None and result.steps and not config.engine.get("fast_dev_run"):
                checkpoint = "best"
            with _completing(job.folder, engine.rank):
                try:
                    tested = engine.evaluate(task, test, checkpoint)
                except FrozenWeightsChanged:  # A layer has thawed since that checkpoint.
                    tested = engine.evaluate(_build.task(config), test, checkpoint)
                metrics = {**metrics, **tested}
    except (xt.Interrupted, KeyboardInterrupt):
        if engine.rank == 0:
            _output.how_to_resume(job)
        raise
    if engine.rank == 0:
        _output.results(job, metrics, {"": result.steps, **result.metric_steps, **_steps_in(job)}, result.best)
    _require_objective(job, replace(result, metrics=metrics))


def _steps_in(job: Job) -> dict[str, int]:
    """The summary has the step of the weights that were last validated or tested."""
    result = _summary.of_run(job.folder)
    return result.metric_steps if result else {}


def _require_objective(job: Job, result: xt.Result) -> None:
    """One run makes nothing of a file's objective, and a sweep checks its own."""
    objective = job.config.objective
    known = (None, "val/loss", "best/val/loss", *_summary.figures(result))
    if job.origins.is_typed("objective") and not job.is_in_sweep and objective not in known:
        advice = remedy(str(objective), result.metrics, "objective=")
        raise xt.ConfigError(f"The run is complete, but objective={objective} is not among its metrics. {advice}")


@contextlib.contextmanager
def _completing(folder: Path, rank: int) -> Iterator[None]:
    """`fit` has left a summary that says "completed", and that is only true once the test has run."""
    try:
        yield
    except BaseException as error:
        if rank == 0 and isinstance(error, xt.Interrupted | KeyboardInterrupt):
            _summary.mark(folder, status="interrupted", reason=getattr(error, "signal", signal.SIGINT).name)
        elif rank == 0:
            _summary.mark_failed(folder, f"{type(error).__name__}: {error}")
        raise


def _test(job: Job, engine: xt.Engine) -> None:
    split, evaluate = {"test": ("test", engine.evaluate), "validate": ("val", engine.validate)}[job.config.mode]
    data = _data.of_split(job, split)
    _warn_if_untrained(job)
    task = _build.task(job.config)
    metrics = evaluate(task, data, job.config.checkpoint)
    if engine.rank == 0:
        # In a folder that has no summary yet, the run's step is that of the checkpoint.
        step = _steps_in(job).get(split, task.run.step)
        _note_use(job, metrics, {split: step})
        _output.results(job, metrics, {"": step})


def _predict(job: Job, engine: xt.Engine) -> None:
    split = next(split for split in ("predict", "test") if split in job.config.dataset)
    data = _data.of_split(job, split, loader="predict")
    assert data is not None
    if not isinstance(data, dict):
        data = {"": data}
    task = _build.task(job.config)
    _warn_if_untrained(job)
    for name, each in data.items():
        batches = list(engine._predict(task, each, job.config.checkpoint))
        file = RunFolder(job.folder).prediction_file(_output.file_name(name), engine.rank)
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file) as stream:
            torch.save({"indices": [each[0] for each in batches], "outputs": [each[1] for each in batches]}, stream)
        if engine.rank == 0:
            _remove_other_ranks(RunFolder(job.folder), _output.file_name(name), first=engine.world_size)
            others = ", and the other ranks theirs beside it" * (engine.world_size > 1)
            logger.info(f"Wrote {counted(len(batches), 'batch')} to {_output.nearby(job, file)}{others}.")
        lines = RunFolder(job.folder).prediction_lines(_output.file_name(name))
        if engine.rank == 0:
            lines.unlink(missing_ok=True)  # It is an earlier prediction's.
        if job.config.predictions == "jsonl":
            count = _json_lines.write(lines, batches, engine.rank, engine.world_size)
            if engine.rank == 0:
                logger.info(f"Wrote {counted(count, 'line')} to {_output.nearby(job, lines)}.")
    if engine.rank == 0:
        _note_use(job, {}, {})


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


def _note_use(job: Job, metrics: dict[str, float], steps: dict[str, int]) -> None:
    """Record a test or a prediction. In a folder with no training, nothing else would say that it completed."""
    _record.write(job, continues=True)
    result = _summary.of_run(job.folder)
    trained = result is not None and result.steps > 0
    if not trained and not RunFolder(job.folder).checkpoints.path.exists():
        _summary.mark(
            job.folder, status="completed", reason=job.config.mode, error=None, metrics=metrics, metric_steps=steps
        )
