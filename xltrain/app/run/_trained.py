"""A run's trained task on the CPU, with no engine."""

from __future__ import annotations

import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

import xltrain as xt
from xltrain._utils import parameters, random_state
from xltrain._utils.tree import map_leaves
from xltrain._utils.urls import checked_url, is_url
from xltrain.accel import choose
from xltrain.app.config import _record, _remote, _resolvers
from xltrain.app.config._quoting import literal
from xltrain.app.config._refusals import resolving
from xltrain.app.config._schema import Config
from xltrain.app.run import _build, _project
from xltrain.app.run._idle_run import idle_run, is_idle
from xltrain.checkpoint._finding import LoadedCheckpoint
from xltrain.checkpoint.resolve import CheckpointResolver
from xltrain.checkpoint.weights import weights_to_load
from xltrain.distributed._weights import Weights
from xltrain.distributed.comm import Communicator
from xltrain.errors import ConfigError
from xltrain.storage.run_folder import RunFolder, is_checkpoint_folder, likeliest_run, stored_path

Source = str | os.PathLike[str]


def read(checkpoint: Source, folder: Path | None, remote: str | None = None) -> LoadedCheckpoint:
    """The checkpoint that `checkpoint` means for the run in `folder`."""
    resolver = CheckpointResolver(
        folder, remote, None, Communicator(), lambda cause, text: warnings.warn(text, xt.XltrainWarning, 2)
    )
    saved = resolver.resolve("checkpoint", checkpoint, None)
    assert saved is not None
    return saved


def with_weights(task: xt.Task, saved: LoadedCheckpoint) -> xt.Task:
    accel = choose("cpu")
    if parameters.would_round(task, saved.state["model"]):
        parameters.to_fp32(task)
    weights = Weights(task.cpu(), accel)
    weights.load(weights_to_load(saved, weights.state_dict()).weights, saved.origin)
    run = vars(task).get("run")
    if run is None or is_idle(run):  # One that an engine gave it may be in progress.
        task.run = idle_run(task, accel, saved.state)
    return task.eval()


def load(run: Source, checkpoint: Source, task: xt.Task | None) -> xt.Task:
    if not isinstance(run, (str, os.PathLike)):
        raise ConfigError(f"load needs the path of a run folder, but got a {type(run).__name__}. Pass its run_dir.")
    if not isinstance(task, xt.Task | None):
        raise ConfigError(f"task is a {type(task).__name__}, but it must be an xltrain.Task, or None.")
    if is_url(run):
        return _load_under(checked_url("run", run), checkpoint, task)
    path = stored_path(Path(os.path.abspath(os.path.expanduser(run))))
    folder: Path | None = None
    if path.is_file() or is_checkpoint_folder(path):
        around = RunFolder.around(path)
        if around is not None:
            folder = around.path
        if checkpoint == "best":
            checkpoint = path
    else:
        folder = _run_folder(path)
    saved = read(checkpoint, folder)
    if task is None:
        record = None if folder is None else _record.read(folder)
        task = _built(record, folder, str(path))
    return with_weights(task, saved)


def _load_under(url: str, checkpoint: Source, task: xt.Task | None) -> xt.Task:
    if checkpoint == "average":
        raise ConfigError(f"checkpoint=average needs the run on a disk, but {url} is a URL. Download that folder.")
    if checkpoint == "best":
        checkpoint = _remote.checkpoint_under(url, None)
    elif checkpoint == "last":
        checkpoint = _remote.checkpoint_under(url, "last")
    saved = read(checkpoint, None)
    if task is None:
        task = _built(_remote.record_under(url), None, url)
    return with_weights(task, saved)


def _run_folder(path: Path) -> Path:
    if RunFolder(path).checkpoints.path.is_dir():
        return path
    if not path.exists():
        raise ConfigError(f"{path} does not exist. Give a run folder.")
    inner = likeliest_run(path)
    if inner:
        raise ConfigError(f"{path} is no run, but holds some. Give one of them, such as {inner}.")
    raise ConfigError(f"{path} is no run that has saved a checkpoint. Give the folder that holds checkpoints/.")


def _built(record: _record.Record | None, folder: Path | None, origin: str) -> xt.Task:
    if record is None:
        raise ConfigError(
            f"{origin} has no saved config to build the task from, as only runs from the command line have. "
            "Build it yourself, and pass task=..."
        )
    project = _project.of_run(record, folder)
    places = {"cwd": str(project), "output_dir": str(folder or origin)}
    written = map_leaves(lambda leaf: _with_places(leaf, places), record.values())
    generators = random_state.capture()
    try:
        with _project.entered(project):
            cfg = OmegaConf.create(written)
            _resolvers.import_missing(cfg, written)
            # Only what the model needs is resolved: the data's variables need not be set here.
            with resolving():
                model, seed = OmegaConf.to_container(cfg.model, resolve=True), OmegaConf.select(cfg, "engine.seed")
            with torch.random.fork_rng(devices=range(torch.cuda.device_count() * torch.cuda.is_initialized())):
                return _build.task(Config(model=model, engine={"seed": seed or 0}))
    finally:
        random_state.restore(generators)


def _with_places(leaf: Any, places: dict[str, str]) -> Any:
    """No Hydra job is running to answer `${hydra:runtime.cwd}`."""
    if not isinstance(leaf, str):
        return leaf
    return re.sub(r"\$\{hydra:runtime\.(cwd|output_dir)\}", lambda match: literal(places[match[1]]), leaf)
