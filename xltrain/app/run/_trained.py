"""A run's trained task on the CPU, with no engine."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

import xltrain as xt
from xltrain import _randomness
from xltrain._peers import Peers
from xltrain._tree import map_leaves
from xltrain.accel import choose
from xltrain.app.config import _record, _resolvers
from xltrain.app.config._quoting import literal
from xltrain.app.config._refusals import resolving
from xltrain.app.config._schema import Config
from xltrain.app.run import _build
from xltrain.checkpoint._fetching import Fetcher
from xltrain.checkpoint._finding import Saved
from xltrain.checkpoint._loading import loading
from xltrain.errors import ConfigError
from xltrain.parallel._weights import Weights
from xltrain.run_folder import RunFolder, is_checkpoint_folder

Source = str | os.PathLike[str]


def read(checkpoint: Source, folder: Path | None, remote: str | None = None) -> Saved:
    """The checkpoint that `checkpoint` means for the run in `folder`."""
    fetcher = Fetcher(folder, remote, None, Peers(), lambda cause, text: warnings.warn(text, xt.XltrainWarning, 2))
    saved = fetcher.fetch("checkpoint", checkpoint, None)
    assert saved is not None
    return saved


def with_weights(task: xt.Task, saved: Saved) -> xt.Task:
    weights = Weights(task.cpu(), choose("cpu"))
    weights.load(loading(saved, weights.state_dict()).weights, saved.origin)
    return task.eval()


def load(run: Source, checkpoint: Source, task: xt.Task | None) -> xt.Task:
    if not isinstance(run, (str, os.PathLike)):
        raise ConfigError(f"load needs the path of a run folder, but got a {type(run).__name__}. Pass its run_dir.")
    if not isinstance(task, xt.Task | None):
        raise ConfigError(f"task is a {type(task).__name__}, but it must be an xltrain.Task, or None.")
    path = Path(run).expanduser().absolute()
    folder = RunFolder.around(path)
    if folder is None and not (path.is_file() or is_checkpoint_folder(path)):
        folder = _run_folder(path)
    elif checkpoint == "best":
        checkpoint = path
    saved = read(checkpoint, None if folder is None else folder.path)
    if task is None:
        task = _built(folder, path)
    return with_weights(task, saved)


def _run_folder(path: Path) -> RunFolder:
    folder = RunFolder(path)
    if folder.checkpoints.path.is_dir():
        return folder
    if not path.exists():
        raise ConfigError(f"{path} does not exist. Give a run folder.")
    inner = sorted(each for each in path.glob("*") if RunFolder(each).has_checkpoint())
    if inner:
        raise ConfigError(f"{path} is no run, but holds some. Give one of them, such as {inner[-1]}.")
    raise ConfigError(f"{path} is no run that has saved a checkpoint. Give the folder that holds checkpoints/.")


def _built(folder: RunFolder | None, path: Path) -> xt.Task:
    record = folder and _record.read(folder.path)
    if not folder or not record:
        raise ConfigError(
            f"{path} has no saved config to build the task from, as only runs from the command line have. "
            "Build it yourself, and pass task=..."
        )
    project = next((str(start["folder"]) for start in reversed(record.starts) if "folder" in start), os.getcwd())
    if not os.path.isdir(project):
        project = os.getcwd()
    places = {"cwd": project, "output_dir": str(folder.path)}
    written = map_leaves(lambda leaf: _with_places(leaf, places), record.values())
    generators = _randomness.capture()
    try:
        with _importing_from(project):
            cfg = OmegaConf.create(written)
            _resolvers.import_missing(cfg, written)
            # Only what the model needs is resolved: the data's variables need not be set here.
            with resolving():
                model, seed = OmegaConf.to_container(cfg.model, resolve=True), OmegaConf.select(cfg, "engine.seed")
            with torch.random.fork_rng(devices=range(torch.cuda.device_count() * torch.cuda.is_initialized())):
                return _build.task(Config(model=model, engine={"seed": seed or 0}))
    finally:
        _randomness.restore(generators)


def _with_places(leaf: Any, places: dict[str, str]) -> Any:
    """No Hydra job is running to answer `${hydra:runtime.cwd}`."""
    if not isinstance(leaf, str):
        return leaf
    return re.sub(r"\$\{hydra:runtime\.(cwd|output_dir)\}", lambda match: literal(places[match[1]]), leaf)


@contextlib.contextmanager
def _importing_from(project: str) -> Iterator[None]:
    """The folder that the run was started in has its modules."""
    sys.path.insert(0, project)
    try:
        yield
    finally:
        sys.path.remove(project)
