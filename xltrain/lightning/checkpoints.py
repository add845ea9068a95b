"""Writes and reads `.ckpt` files: Lightning's entries, and under `RUN_KEY` the engine's state for an exact resume.

The engine takes its state only between steps, once their hooks and their validation are over. So a file that a hook
asks for gets the weights at once, if it is new, and is completed before the next step. Removals wait for that too.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from xltrain import Callback, ConfigError, Run, Snapshot
from xltrain._compat.lightning import hparams_name
from xltrain.accel import Cpu
from xltrain.lightning import processes

RUN_KEY = "xltrain_run"


class CheckpointWriter:
    """A trainer's files. All processes call each method together, and rank 0 writes."""

    def __init__(self, trainer: Any) -> None:
        self.defers = False
        """True in the hooks that a snapshot of the same step can follow."""
        self.run_state: dict[str, Any] | None = None
        """The engine's latest snapshot, until the next step."""
        self.postponed: list[tuple[str, bool]] | None = None
        """While this is a list, not all processes are there to save, and it takes the arguments of `save`."""
        self._trainer = trainer
        self._io = trainer.package.plugins.TorchCheckpointIO()
        self._to_write: dict[str, dict[str, Any]] = {}
        self._to_remove: list[str] = []

    def save(self, path: str, weights_only: bool) -> None:
        if self.postponed is not None:
            self.postponed.append((path, weights_only))
            return
        checkpoint = self._weights()
        if self.defers and not weights_only:
            if processes.broadcast(processes.rank() == 0 and not self.file_system(path).exists(path)):
                self._write(path, checkpoint, weights_only=True)
            self._to_write[path] = checkpoint
            self._to_remove = [each for each in self._to_remove if each != path]
            self._trainer.run.request_checkpoint(agreed=True)
        else:
            self._write(path, checkpoint, weights_only)

    @contextlib.contextmanager
    def deferring(self, defers: bool) -> Iterator[None]:
        self.defers = defers
        yield
        self.defers = False

    def export(self, path: str) -> None:
        """Write the weights and hyperparameters from this process alone."""
        self._io.save_checkpoint(self._completed(self._weights(), weights_only=True), path)

    def remove(self, path: str) -> None:
        self._to_write.pop(path, None)
        self._to_remove.append(path)
        if not self._to_write:
            self.flush()

    def take(self, snapshot: Snapshot) -> None:
        """Complete the files that wait for the engine's state."""
        if snapshot.resumable:
            self.run_state = snapshot.state
        self.flush()

    def flush(self) -> None:
        files, self._to_write = self._to_write, {}
        for path, checkpoint in files.items():
            self._write(path, checkpoint, weights_only=False)
        while self._to_remove:
            path = self._to_remove.pop()
            if processes.rank() == 0:
                self._io.remove_checkpoint(path)

    def abandon(self) -> None:
        """After an error, leave the earlier files as they are, since those can be resumed."""
        self._to_write, self._to_remove, self.defers, self.postponed = {}, [], False, None

    def load(self, path: str, weights_only: bool | None) -> dict[str, Any]:
        """Read a `.ckpt`. It runs pickled code only under `weights_only=False`."""
        if not self.file_system(path).exists(path):
            raise ConfigError(f"ckpt_path={path!r} does not exist. Check the path.")
        with self.file_system(path).open(path, "rb") as file:
            checkpoint = torch.load(file, map_location="cpu", weights_only=weights_only is not False)
        if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
            raise ConfigError(
                f'ckpt_path={path!r} has no "state_dict", so it is no .ckpt. Name one that a Trainer wrote.'
            )
        return checkpoint

    def callback_states(self) -> dict[str, Any]:
        return {each.state_key: state for each in self._trainer.callbacks if (state := each.state_dict())}

    def load_callback_states(self, states: dict[str, Any]) -> None:
        for callback in self._trainer.callbacks:
            if states.get(callback.state_key):
                callback.load_state_dict(copy.deepcopy(states[callback.state_key]))

    def datamodule_state(self) -> dict[str, Any]:
        datamodule = self._trainer.datamodule
        state = datamodule is not None and datamodule.state_dict()
        return {type(datamodule).__qualname__: state} if state else {}

    def load_datamodule_state(self, checkpoint: dict[str, Any]) -> None:
        datamodule = self._trainer.datamodule
        if datamodule is not None and type(datamodule).__qualname__ in checkpoint:
            datamodule.load_state_dict(checkpoint[type(datamodule).__qualname__])

    @staticmethod
    def file_system(path: str) -> Any:
        return importlib.import_module("fsspec.core").url_to_fs(path)[0]  # Lightning depends on it.

    def _weights(self) -> dict[str, Any]:
        trainer = self._trainer
        weights = trainer.lightning_module.state_dict(keep_vars=True)
        tensors = {id(each): each for each in weights.values() if isinstance(each, Tensor)}
        accel = Cpu() if trainer.run is None else trainer.run.accel
        copies = dict(zip(tensors, accel.to_host(list(tensors.values())), strict=True))
        weights.update({name: copies.get(id(each), each) for name, each in weights.items()})
        return {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": trainer.package.__version__,
            "state_dict": weights,
        }

    def _write(self, path: str, weights: dict[str, Any], weights_only: bool) -> None:
        checkpoint = self._completed(weights, weights_only)
        if processes.rank() == 0:
            self._io.save_checkpoint(checkpoint, path)
        processes.barrier()

    def _completed(self, weights: dict[str, Any], weights_only: bool) -> dict[str, Any]:
        trainer = self._trainer
        checkpoint = {**weights, "state_dict": copy.copy(weights["state_dict"]), **self.datamodule_state()}
        for owner in (trainer.lightning_module, trainer.datamodule):
            if owner is not None and owner.hparams:
                checkpoint[owner.CHECKPOINT_HYPER_PARAMS_NAME] = hparams_name(owner)
                if isinstance(owner.hparams, dict):
                    checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY] = dict(owner.hparams)
                else:  # One of OmegaConf's containers, which the module expects back.
                    checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY] = owner.hparams
                    checkpoint[owner.CHECKPOINT_HYPER_PARAMS_TYPE] = type(owner.hparams)
        hooks = trainer.hooks("on_save_checkpoint")
        if weights_only:
            hooks = [(owner, hook) for owner, hook in hooks if owner is trainer.lightning_module]
        else:
            state = self.run_state or {}
            checkpoint["callbacks"] = self.callback_states()
            checkpoint["lr_schedulers"] = [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs]
            checkpoint["optimizer_states"] = [each["optimizer"] for each in state.get("optimizers", ())]
            if state:
                checkpoint[RUN_KEY] = {**state, "model": _sharing(state["model"], weights["state_dict"])}
        trainer.call_each("on_save_checkpoint", hooks, checkpoint)
        return checkpoint


def _sharing(weights: dict[str, Any], others: dict[str, Any]) -> dict[str, Any]:
    """`weights`, with the very tensors of `others` where they are equal, so that the file has each only once."""
    shared = copy.copy(weights)
    for name, own in weights.items():
        other = others.get(name)
        are_dense = all(isinstance(each, Tensor) and each.layout == torch.strided for each in (own, other))
        if are_dense and own.dtype == other.dtype and own.equal(other):  # type: ignore[union-attr]
            shared[name] = other
    return shared


class SnapshotTaker(Callback):
    """Hands the engine's snapshots to a trainer's `CheckpointWriter`."""

    needs_run_dir = False

    def __init__(self, writer: CheckpointWriter) -> None:
        self._writer = writer

    def on_save(self, run: Run, snapshot: Snapshot) -> None:
        self._writer.take(snapshot)
