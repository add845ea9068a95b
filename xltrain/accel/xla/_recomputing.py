"""Recomputation as part of an XLA graph.

torch's `checkpoint` knows neither XLA's generator nor its autocast, and the compiler would merge the two runs.
torch_xla's is reentrant: it gives no gradients after a frozen embedding, and none to a phase.
"""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import DefaultDeviceType, checkpoint

from xltrain._utils.batches import columns, map_tensors
from xltrain.accel.xla._runtime import Runtime
from xltrain.errors import ConfigError


def refusing_checkpoints(step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`step`, in which torch's `checkpoint` is a `ConfigError`.

    It looks for a module `torch.xla`, which is not there. Without tensor arguments it would assume CUDA instead, and
    silently draw other dropout masks in the backward pass.
    """

    def refusing(batch: Any) -> Any:
        with explaining_checkpoints(), _checkpoints_assuming("xla"):
            return step(batch)

    return refusing


@contextlib.contextmanager
def explaining_checkpoints() -> Iterator[None]:
    """With `preserve_rng_state=False`, the reentrant kind gets as far as the backward pass."""
    try:
        yield
    except (AttributeError, RuntimeError) as error:
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        lacks_module = re.search("'torch' has no attribute 'xla'|torch has no module of `xla`", str(error))
        if not (lacks_module and torch.utils.checkpoint.__file__ in files):
            raise
        raise ConfigError(
            "The step uses torch.utils.checkpoint, as gradient_checkpointing_enable() does. That can't restore XLA's "
            "random generator, and XLA's compiler would merge its two passes. Take it out, and set "
            "engine.recompute=true for activation checkpointing on any device."
        ) from error


@contextlib.contextmanager
def _checkpoints_assuming(device_type: str) -> Iterator[None]:
    before = DefaultDeviceType.get_device_type()
    DefaultDeviceType.set_device_type(device_type)
    try:
        yield
    finally:
        DefaultDeviceType.set_device_type(before)


def recomputed(runtime: Runtime, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """See `Accelerator.recomputed`."""
    generator, host_state = runtime.generator, torch.get_rng_state()
    state, autocast = generator.get_state(), (torch.get_autocast_dtype("xla"), torch.is_autocast_enabled("xla"))
    has_run = False
    grads: list[Tensor] = []

    def run_or_repeat() -> Any:
        if not has_run:
            with _checkpoints_assuming("xla"):
                return run(*args, **kwargs)
        own_args, own_kwargs = _behind_a_barrier(runtime, (args, kwargs), grads)
        present = generator.get_state()
        generator.set_state(state)
        try:
            with torch.random.fork_rng([]), torch.autocast("xla", *autocast):
                torch.set_rng_state(host_state)
                return run(*own_args, **own_kwargs)
        finally:
            generator.set_state(present)

    with _checkpoints_assuming("cpu"):
        output = checkpoint(run_or_repeat, use_reentrant=False, preserve_rng_state=False)
    has_run = True
    for part in columns(output):
        if isinstance(part, Tensor) and part.grad_fn is not None:
            part.register_hook(grads.append)
    return output


def _behind_a_barrier(runtime: Runtime, inputs: Any, grads: list[Tensor]) -> Any:
    """Copies that the compiler cannot take for the `inputs`, and that are not there before the `grads` are."""
    copies: dict[Tensor, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        if tensor.is_cpu or not tensor.is_floating_point():
            return tensor
        return copies.setdefault(tensor, tensor.detach().clone())

    inputs = map_tensors(copy, inputs)
    runtime.barrier([*copies.values(), *(grad.detach().clone() for grad in grads if grad is not None)])
    grads.clear()
    for original, own in copies.items():
        own.requires_grad_(original.requires_grad)
    return inputs
