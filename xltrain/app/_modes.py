"""What each `mode` does, on one of a job's processes."""

from __future__ import annotations

import contextlib
import importlib
import signal
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import xltrain as xt
from xltrain._console import counted
from xltrain._folder import read_summary, replacing
from xltrain.app import _build, _hparams, _loaders, _record, _report, _resume, _torchrun
from xltrain.app._job import Job
from xltrain.app._nearest import remedy
from xltrain.app._outcome import mark, mark_failed
from xltrain.app._schema import SPLITS
from xltrain.app._startup import importing


def execute(job: Job, accel: Any) -> None:
    """Fit, test or predict."""
    mode = {"fit": _fit, "test": _test, "predict": _predict}[job.config.mode]
    with _report.speaking(), torch.autograd.set_detect_anomaly(job.config.detect_anomaly or torch.is_anomaly_enabled()):
        parts = _build.engine_parts(job.config)
        recorder = _Recorder(job)
        parts["callbacks"].append(recorder)
        engine = xt.Engine(accel=accel, run_dir=job.folder, **parts)
        try:
            mode(job, engine)
        finally:
            summary = read_summary(job.folder) if recorder.started and job.config.mode != "predict" else None
            if summary:
                _hparams.write(job, summary)


def check(job: Job) -> int:
    from xltrain.app import _check

    splits: dict[str, xt.Data] = {}
    for split in SPLITS:
        data = _loaders.data(job.config, split)
        if isinstance(data, dict):
            splits.update({f"{split}/{name}": each for name, each in data.items()})
        elif data is not None:
            splits[split] = data
    settings = {**job.config.engine, "epoch": _build.epoch(job.config.epoch), "accel": job.config.accel.name}
    with _report.speaking():
        return _check.check(splits, settings)


class _Recorder(xt.Callback):
    """Saves the config once the engine has accepted it, so that a refused override leaves the run as it was.

    A resumed run must also have made a step or ended well, as a wrong path shows only when the data is read.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._due = False
        self.started = False

    def on_start(self, run: xt.Run) -> None:
        # A try-out in a real run's folder leaves that run's record alone.
        trying = self._job.config.engine.get("fast_dev_run") and (self._job.folder / "checkpoints").exists()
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


def _fit(job: Job, engine: xt.Engine) -> None:
    with importing():
        # The first optimizer and the first log would load these, with the garbage collector running.
        for module in ("torch._dynamo", "torch.utils.tensorboard"):
            importlib.import_module(module)
    config = job.config
    train, val, test = (_loaders.data(config, split) for split in ("train", "val", "test"))
    task = _build.task(config)
    try:
        result = engine.fit(task, train, val, resume=config.resume, init=config.init)
        metrics = result.metrics
        if test is not None:
            saved = result.steps and not config.engine.get("fast_dev_run")
            with _completing(job.folder):
                metrics = {**metrics, **engine.evaluate(task, test, config.checkpoint or ("best" if saved else None))}
    except (xt.Interrupted, KeyboardInterrupt):
        _report.how_to_resume(job)
        raise
    _report.results(job, metrics)
    if config.objective not in (None, "val/loss", *metrics):
        advice = remedy(str(config.objective), metrics, "objective=")
        warnings.warn(f"objective={config.objective} is not among the metrics. {advice}", xt.XltrainWarning, 1)


@contextlib.contextmanager
def _completing(folder: Path) -> Iterator[None]:
    """`fit` has left a summary that says "completed", and that is only true once the test has run."""
    try:
        yield
    except BaseException as error:
        if _torchrun.rank() == 0 and isinstance(error, xt.Interrupted | KeyboardInterrupt):
            mark(folder, status="interrupted", reason=getattr(error, "signal", signal.SIGINT).name)
        elif _torchrun.rank() == 0:
            mark_failed(folder, f"{type(error).__name__}: {error}")
        raise


def _test(job: Job, engine: xt.Engine) -> None:
    data = _loaders.data(job.config, "test")
    metrics = engine.evaluate(_build.task(job.config), data, _weights(job))
    _note_use(job, metrics)
    _report.results(job, metrics)


def _predict(job: Job, engine: xt.Engine) -> None:
    data = _loaders.data(job.config, "predict" if "predict" in job.config.dataset else "test", loader="predict")
    task, weights = _build.task(job.config), _weights(job)
    for name, each in data.items() if isinstance(data, dict) else [("", data)]:
        folder = job.folder / "predictions" / _report.file_name(name)
        batches = list(engine.predict(task, each, weights, with_indices=True))
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / f"rank{engine.rank}.pt") as file:
            torch.save({"indices": [index for index, _ in batches], "outputs": [out for _, out in batches]}, file)
        # An earlier prediction may have had more ranks.
        for old in folder.glob("rank*.pt"):
            if old.stem[4:].isdigit() and int(old.stem[4:]) >= engine.world_size:
                old.unlink(missing_ok=True)
        others = ", and the other ranks theirs beside it" if engine.world_size > 1 else ""
        _report.say(f"Wrote {counted(len(batches), 'batch')} to {_report.nearby(job, folder / 'rank0.pt')}{others}.")
    _note_use(job, {})


def _note_use(job: Job, metrics: dict[str, float]) -> None:
    """Record a test or a prediction. In a folder with no training, nothing else would say that it completed."""
    if _torchrun.rank() == 0:
        _record.write(job, continues=True)
        if not (read_summary(job.folder) or {}).get("steps") and not (job.folder / "checkpoints").exists():
            mark(job.folder, status="completed", reason=job.config.mode, error=None, metrics=metrics)


def _weights(job: Job) -> str | None:
    """The checkpoint that a test or a prediction uses."""
    config = job.config
    if config.checkpoint not in (None, "best", "last"):
        return config.checkpoint
    source = config.resume or config.init
    if source is None:
        if config.checkpoint is None and not any(job.folder.glob("checkpoints/*.pt")):
            text = f"mode={config.mode} uses the weights that the model is built with. For a run's, add resume=FOLDER."
            warnings.warn(text, xt.XltrainWarning, 1)
            return None
        return config.checkpoint or "best"
    if source != "auto" and Path(source).is_file() and config.checkpoint is None:
        return source
    folder = job.folder if source == "auto" else _resume.run_folder(Path(source))
    which = config.checkpoint or "best"
    if folder is None:
        raise xt.ConfigError(f"checkpoint={which} needs a run folder, but {source} is a file on its own. Leave it out.")
    if folder == job.folder:
        return which
    file = folder / "checkpoints" / f"{which}.pt"
    return str(file if file.exists() else file.with_name("last.pt"))
