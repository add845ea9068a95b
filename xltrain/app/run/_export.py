"""`mode=export`: a run's weights, in a form that needs no xltrain."""

from __future__ import annotations

import contextlib
import inspect
import shutil
import warnings
from pathlib import Path

import torch
from torch import nn

import xltrain as xt
from xltrain._utils.console import first_few, logger
from xltrain._utils.weight_names import uncompiled_name
from xltrain.app.config._job import Job
from xltrain.app.run import _build, _output, _trained
from xltrain.errors import ConfigError
from xltrain.storage.run_folder import RunFolder


def export(job: Job) -> None:
    """The folder appears only once it is whole, and an earlier one moves to the run's archive."""
    if job.config.checkpoint is None:
        raise ConfigError("mode=export needs a run's weights, and there are none. Add resume=FOLDER.")
    saved = _trained.read(job.config.checkpoint, job.folder, job.remote)
    task = _trained.with_weights(_build.task(job.config), saved)
    folder = RunFolder(job.folder)
    partial = folder.export.with_name(f".{folder.export.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        if _exports_itself(task):
            task.export(partial)  # type: ignore[operator]
        else:
            _save(task, partial / "model.safetensors")
        if not any(partial.iterdir()):
            raise ConfigError(f"{type(task).__name__}.export(folder) wrote nothing there. Save into that folder.")
        _follow_umask(partial)
        if folder.export.exists():
            archive = folder.next_archive() / folder.export.name
            folder.export.rename(archive)
            logger.info(f"The earlier export is now in {_output.nearby(job, archive)}.")
        partial.rename(folder.export)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    files = first_few(sorted(file.name for file in folder.export.iterdir()), 6)
    logger.info(f"Exported {_output.nearby(job, Path(saved.origin))} to {_output.nearby(job, folder.export)}: {files}")


def _follow_umask(folder: Path) -> None:
    """safetensors makes files that only their owner can read. The new folder's mode tells what the umask allows."""
    for file in folder.rglob("*.safetensors"):
        if file.is_file() and not file.is_symlink():
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                file.chmod(folder.stat().st_mode & 0o666)


def _exports_itself(task: xt.Task) -> bool:
    """A task may have used the name for something else, such as a layer or a method with other arguments."""
    method = getattr(task, "export", None)
    if isinstance(method, nn.Module) or not callable(method):
        return False
    try:
        inspect.signature(method).bind(Path())
    except TypeError:
        text = f"{type(task).__name__}.export is passed over, as it cannot be called as export(folder)."
        warnings.warn(text, xt.XltrainWarning, 1)
        return False
    return True


def _save(task: xt.Task, file: Path) -> None:
    """A tied weight is written under each of its names, so that a strict `load_state_dict` takes the file."""
    from safetensors.torch import save_file

    tensors, others, storages = {}, [], set()
    for name, value in task.state_dict().items():
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            others.append(name)
            continue
        storage = value.untyped_storage()
        if storage.data_ptr() in storages or storage.nbytes() != value.nbytes:
            value = value.clone()
        storages.add(storage.data_ptr())
        tensors[uncompiled_name(name)] = value.contiguous()
    if others:
        raise ConfigError(
            f"safetensors holds dense tensors alone, but the task's state also has {first_few(others)}. "
            "Give the task an export(self, folder) of its own."
        )
    save_file(tensors, file, metadata={"format": "pt"})
