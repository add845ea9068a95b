"""A run's trained task on the CPU, with no engine: for `xt.load`, and for `mode=export`."""

from __future__ import annotations

import contextlib
import copy
import inspect
import os
import re
import shutil
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from omegaconf import OmegaConf
from torch import nn

import xltrain as xt
from xltrain._utils import parameters, random_state
from xltrain._utils.console import Console, first_few, logger
from xltrain._utils.shards import to_full_tensors
from xltrain._utils.tree import map_leaves
from xltrain._utils.urls import checked_url, is_url
from xltrain._utils.weight_names import match_names, uncompiled_name
from xltrain.accel import Accelerator, choose
from xltrain.app.config.interpolation import import_resolvers, literal, resolving
from xltrain.app.config.job import Job
from xltrain.app.config.run_lookup import remote_run_record
from xltrain.app.config.run_record import RunRecord, read_run_record
from xltrain.app.config.schema import Config
from xltrain.app.run.build import as_task, build_model, is_model, lightning_module_of
from xltrain.app.run.output import display_path
from xltrain.app.run.project import find_project, inside_project
from xltrain.checkpoint.resolve import CheckpointResolver
from xltrain.checkpoint.state import SHARDED_FORMAT, LoadedCheckpoint
from xltrain.checkpoint.weights import MODULE_HOOKS, weights_to_load
from xltrain.distributed.comm import Communicator
from xltrain.distributed.model_init import copy_to_disk, move_parameters_to_disk, parameters_on_disk
from xltrain.distributed.model_state import Weights
from xltrain.errors import ConfigError
from xltrain.hooks import Run, has_engine
from xltrain.settings import Settings
from xltrain.storage.checkpoint_paths import checkpoint_under, is_checkpoint, likeliest_run, refuse_foreign_folder
from xltrain.storage.run_folder import RunFolder, stored_path

_Location = str | os.PathLike[str]
_Model = TypeVar("_Model", bound=nn.Module)


def load_trained_task(run: _Location, checkpoint: _Location, task: nn.Module | None) -> nn.Module:
    """The body of `xt.load`, which documents the arguments."""
    if not isinstance(run, (str, os.PathLike)):
        raise ConfigError(f"load needs the path of a run folder, but got a {type(run).__name__}. Pass its run_dir.")
    if task is not None and not is_model(task):
        raise ConfigError(f"task is a {type(task).__name__}, but it must be an xltrain.Task or a LightningModule.")
    if is_url(run):
        return _load_from_url(checked_url("run", run), checkpoint, task)
    path = stored_path(Path(os.path.abspath(os.path.expanduser(run))))
    folder: Path | None = None
    if is_checkpoint(path):
        enclosing = RunFolder.around(path)
        if enclosing is not None:
            folder = enclosing.path
        if checkpoint == "best":
            checkpoint = path
    else:
        folder = _checked_run_folder(path)
    saved = _read_checkpoint(checkpoint, folder)
    if task is None:
        record = None if folder is None else read_run_record(folder)
        task = _build_saved_task(record, folder, str(path), saved)
    return _with_weights(task, saved)


def export_weights(job: Job) -> None:
    """Write the weights to `export/`, in a form that needs no xltrain.

    The folder appears only once it is complete, and an earlier one moves to the run's archive.
    """
    if job.config.checkpoint is None:
        raise ConfigError("mode=export needs a run's weights, and there are none. Add resume=FOLDER.")
    task, origin = _task_to_export(job, job.config.checkpoint)
    if (module := lightning_module_of(task)) is not None:
        module.trainer.global_step, module.trainer.current_epoch = task.run.step, task.run.epoch
    folder = RunFolder(job.folder)
    partial = folder.export.with_name(f".{folder.export.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        if _has_export_method(task):
            task.export(partial)  # type: ignore[operator]
        else:
            _save_safetensors(task, partial / "model.safetensors")
        if not any(partial.iterdir()):
            raise ConfigError(f"{type(task).__name__}.export(folder) wrote nothing there. Save into that folder.")
        _follow_umask(partial)
        if folder.export.exists():
            archive = folder.next_archive() / folder.export.name
            folder.export.rename(archive)
            logger.info(f"The earlier export is now in {display_path(job, archive)}.")
        partial.rename(folder.export)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    files = first_few(sorted(file.name for file in folder.export.iterdir()), 6)
    logger.info(f"Exported {display_path(job, Path(origin))} to {display_path(job, folder.export)}: {files}")


def _task_to_export(job: Job, checkpoint: str) -> tuple[xt.Task, str]:
    """The task with the checkpoint's weights, and their origin. A sharded model is in files, not in memory."""
    resolver = CheckpointResolver(job.folder, job.remote, None, Communicator(), Console(), is_sharded=True)
    try:
        saved = resolver.resolve("checkpoint", checkpoint, None)
        assert saved is not None
        on_disk = job.config.parallel.name == "fsdp" or saved.state.get("format") == SHARDED_FORMAT
        with parameters_on_disk() if on_disk else contextlib.nullcontext():
            model = build_model(job.config)
            if _needs_setup(model, saved):
                _set_up(model, job.resolved.get("dataset"), job.config)
        return _with_weights(as_task(model), saved, on_disk), saved.origin
    finally:
        resolver.discard_downloads()


def _call_load_hook(module: Any, saved: LoadedCheckpoint) -> None:
    """Give `on_load_checkpoint` what `on_save_checkpoint` has left in the state of `LightningHooks`."""
    entries = (saved.state.get("callbacks") or {}).get(MODULE_HOOKS, {}).get("extras")
    if entries is not None:
        module.on_load_checkpoint({**to_full_tensors(entries), "state_dict": module.state_dict()})


def _read_checkpoint(checkpoint: _Location, folder: Path | None) -> LoadedCheckpoint:
    """The checkpoint that `checkpoint` means for the run in `folder`."""
    resolver = CheckpointResolver(folder, None, None, Communicator(), Console())
    saved = resolver.resolve("checkpoint", checkpoint, None)
    assert saved is not None
    return saved


def _with_weights(task: _Model, saved: LoadedCheckpoint, on_disk: bool = False) -> _Model:
    """Load the checkpoint's weights into `task`, and return it on the CPU and in `eval()` mode.

    Args:
        on_disk: Whether to keep the parameters in files, and to read the checkpoint a tensor at a time.
    """
    accel = choose("cpu")
    if _needs_setup(task, saved):
        _set_up(task, None, Config())
    if (module := lightning_module_of(task)) is not None:
        _call_load_hook(module, saved)
    if parameters.would_round(task, saved.state["model"]):
        parameters.to_fp32(task, copy_to_disk if on_disk else torch.Tensor.to)
    weights = Weights(task.cpu(), accel)
    chosen = weights_to_load(saved, weights.state_dict()).weights
    if on_disk:
        move_parameters_to_disk(task, pretrained_too=True)
        chosen = _read_into_parameters(chosen, weights.state_dict())
    weights.load(to_full_tensors(chosen), saved.origin)
    run = vars(task).get("run")
    # A run that an engine gave it may be in progress, so that one stays.
    if isinstance(task, xt.Task) and (run is None or (isinstance(run, Run) and not has_engine(run))):
        task.run = _run_without_engine(task, accel, saved.state)
    return task.eval()


def _read_into_parameters(saved: Mapping[str, Any], own: dict[str, Any]) -> Mapping[str, Any]:
    """Read `saved` into the parameters that it fits, one at a time. Returns it with those in its tensors' place.

    So `load_state_dict` and its hooks still get every weight.
    """
    result: Any = copy.copy(saved)  # A copy keeps the modules' versions.
    for name, param in match_names(own, saved).items():
        if type(param) is nn.Parameter and name in saved and saved[name].shape == param.shape:
            result[name] = param.detach().copy_(to_full_tensors(saved[name]))
    return result


def _load_from_url(url: str, checkpoint: _Location, task: nn.Module | None) -> nn.Module:
    if checkpoint == "average":
        raise ConfigError(f"checkpoint=average needs the run on a disk, but {url} is a URL. Download that folder.")
    if checkpoint == "best":
        checkpoint = checkpoint_under(url, None)
    elif checkpoint in ("last", "ema"):
        checkpoint = checkpoint_under(url, str(checkpoint))
    saved = _read_checkpoint(checkpoint, None)
    if task is None:
        task = _build_saved_task(remote_run_record(url), None, url, saved)
    return _with_weights(task, saved)


def _checked_run_folder(path: Path) -> Path:
    refuse_foreign_folder(path)
    if RunFolder(path).checkpoints.path.is_dir():
        return path
    if not path.exists():
        raise ConfigError(f"{path} does not exist. Give a run folder.")
    inner = likeliest_run(path)
    if inner:
        raise ConfigError(f"{path} is no run, but holds some. Give one of them, such as {inner}.")
    raise ConfigError(f"{path} is no run that has saved a checkpoint. Give the folder that holds checkpoints/.")


def _build_saved_task(record: RunRecord | None, folder: Path | None, origin: str, saved: LoadedCheckpoint) -> nn.Module:
    """Build the task from a run's saved config, in the run's project, leaving the caller's RNG state as it was."""
    if record is None:
        raise ConfigError(
            f"{origin} has no saved config to build the task from, as only runs from the command line have. "
            "Build it yourself, and pass task=..."
        )
    project = find_project(record, folder)
    paths = {"cwd": str(project), "output_dir": str(folder or origin)}
    written = map_leaves(lambda leaf: _with_runtime_paths(leaf, paths), record.base_config())
    rng_state = random_state.capture()
    try:
        with inside_project(project):
            cfg = OmegaConf.create(written)
            import_resolvers(cfg, written)
            # Only what the model needs is resolved: the data's environment variables need not be set here.
            with resolving():
                model: Any = OmegaConf.to_container(cfg.model, resolve=True)
                seed = OmegaConf.select(cfg, "engine.seed")
            with _fork_device_rng():
                config = Config(model=model, engine=Settings(seed=int(seed or 0)))
                built = build_model(config)
                if _needs_setup(built, saved):
                    with resolving():
                        dataset = OmegaConf.to_container(cfg.dataset, resolve=True)
                    _set_up(built, dataset, config)
                return built
    finally:
        random_state.restore(rng_state)


def _needs_setup(model: nn.Module, saved: LoadedCheckpoint) -> bool:
    """Whether a LightningModule lacks weights even after `configure_model`, so that its `setup` may be their source."""
    module = lightning_module_of(model)
    if module is None:
        return False
    from xltrain.lightning.hooks import overrides

    def lacks_weights() -> bool:
        return bool(set(map(uncompiled_name, saved.state["model"])) - set(map(uncompiled_name, module.state_dict())))

    if lacks_weights():
        module.configure_model()
    return lacks_weights() and overrides(module, "setup")


def _set_up(model: nn.Module, dataset: Any, config: Config) -> None:
    """Call a LightningModule's `setup("fit")`, beside the DataModule of the config's `dataset` node if that is one."""
    from xltrain.app.run.lightning import set_up_without_engine

    set_up_without_engine(model, dataset, config)


def _fork_device_rng() -> contextlib.AbstractContextManager[None]:
    """Building a task seeds the devices' RNGs. Restore those that may be in use, and initialize no device for it."""
    device = torch.accelerator.current_accelerator()
    if device is None:
        return contextlib.nullcontext()
    module = torch.get_device_module(device)
    # CUDA's `is_available` starts its driver, which a forked child then cannot use. MPS has no `is_initialized`.
    if not (module.is_initialized() if hasattr(module, "is_initialized") else module.is_available()):
        return contextlib.nullcontext()
    indices = range(torch.cuda.device_count()) if device.type == "cuda" else [torch.accelerator.current_device_index()]
    return torch.random.fork_rng(indices, device_type=device.type)


def _with_runtime_paths(leaf: Any, paths: dict[str, str]) -> Any:
    """Fill in `${hydra:runtime.cwd}` and `${hydra:runtime.output_dir}`, as no Hydra job is running to resolve them."""
    if not isinstance(leaf, str):
        return leaf
    return re.sub(r"\$\{hydra:runtime\.(cwd|output_dir)\}", lambda match: literal(paths[match[1]]), leaf)


def _follow_umask(folder: Path) -> None:
    """safetensors makes files that only their owner can read. The new folder's mode tells what the umask allows."""
    for file in folder.rglob("*.safetensors"):
        if file.is_file() and not file.is_symlink():
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                file.chmod(folder.stat().st_mode & 0o666)


def _has_export_method(task: xt.Task) -> bool:
    """Whether it has `export(folder)`. The name may be taken by a layer, or by a method with other arguments."""
    method = getattr(task, "export", None)
    if isinstance(method, nn.Module) or not callable(method):
        return False
    try:
        inspect.signature(method).bind(Path())
    except TypeError:
        text = f"{type(task).__name__}.export is ignored, as it cannot be called as export(folder)."
        warnings.warn(text, xt.XltrainWarning, 1)
        return False
    return True


def _save_safetensors(task: xt.Task, file: Path) -> None:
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


def _run_without_engine(task: xt.Task, accel: Accelerator, state: dict[str, Any]) -> Run:
    """The `run` of a loaded task. It reads as in a test of the checkpoint with this `state`."""
    # With no cycle between the two, a task that is dropped frees its weights at once.
    run = Run(weakref.proxy(task), accel, rank=0, world_size=1)
    run.stage, run.step, run.epoch = "test", state.get("step", 0), state.get("epoch", 0)
    run.metrics = state.get("metrics", {})
    return run
