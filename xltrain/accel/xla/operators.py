"""Makes the parts of torch that torch_xla gets wrong behave as on other devices.

| part | with torch_xla alone |
| --- | --- |
| `batch_norm` | keeps the biased variance as the running one, and has no gradient in `eval()` mode |
| `nn.GRU` | is replaced by a class that needs jax, and takes fewer arguments and kinds of input |
| `torch.unique` | compiles a program in every call |
| activation checkpointing | restores neither the RNG state nor autocast, and the compiler merges the two passes |
"""

from __future__ import annotations

import contextlib
import functools
import re
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.rnn import GRU
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import DefaultDeviceType, checkpoint

from xltrain._compat.xla import UNIQUE_COUNTER, scan_gru_class
from xltrain._utils.batches import columns, map_tensors
from xltrain.accel.xla.runtime import XlaRuntime
from xltrain.errors import ConfigError

# Layers


def restore_torch_gru() -> None:
    """Undo what importing torch_xla did to `nn.GRU`, so that models built from now on get torch's own class."""
    nn.GRU = GRU  # type: ignore[misc]


def convert_scan_grus(task: nn.Module) -> None:
    """Make the layers that were built from torch_xla's GRU class, before `restore_torch_gru`, run torch's `forward`."""
    scan_gru = scan_gru_class()
    for module in task.modules():
        kind = type(module)
        if kind is scan_gru:
            module.__class__ = GRU
        elif scan_gru is not None and issubclass(kind, scan_gru) and not issubclass(kind, _torch_forward_for(scan_gru)):
            # The user's subclass comes first, and its `super().forward` then reaches torch's.
            module.__class__ = type(kind.__name__, (kind, _torch_forward_for(scan_gru)), {})


@functools.cache
def _torch_forward_for(scan_gru: type) -> type:
    return type("TorchForward", (scan_gru,), {"forward": GRU.forward})


def disable_hub_kernels(task: nn.Module) -> None:
    """A Hugging Face model looks for hub kernels in each `train()` and `eval()`, and raises on a device that has none.

    Turning them off looks for them too, so this must come before the model is moved.
    """
    for module in task.modules():
        if isinstance(getattr(type(module), "use_kernels", None), property) and module.use_kernels:
            module.use_kernels = False  # type: ignore[assignment]


# Batch normalization

_batch_norm_library: weakref.ref[torch.library.Library] | None = None


@contextlib.contextmanager
def override_batch_norm() -> Iterator[None]:
    """Register `_batch_norm` as the kernel for XLA tensors, for the length of a run.

    A `TorchFunctionMode` would slow the tracing of every operator, and miss the calls from `instance_norm`'s C++. The
    registration is process-wide, and ends with the last reference to its library. So overlapping runs share one.
    """
    global _batch_norm_library
    library = None if _batch_norm_library is None else _batch_norm_library()
    if library is None:
        library = torch.library.Library("aten", "IMPL")
        library.impl("batch_norm", _batch_norm, "AutogradXLA")
        _batch_norm_library = weakref.ref(library)
    try:
        yield
    finally:
        del library


def _batch_norm(
    inputs: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    if running_mean is None or running_var is None:
        return torch.native_batch_norm(inputs, weight, bias, None, None, training, momentum, eps)[0]
    if not training:
        return _normalize_with_running_stats(inputs, weight, bias, running_mean, running_var, eps)
    _update_running_stats(inputs, running_mean, running_var, momentum)
    return torch.native_batch_norm(inputs, weight, bias, None, None, True, momentum, eps)[0]


def _normalize_with_running_stats(
    inputs: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    by_channel = (-1,) + (1,) * (inputs.dim() - 2)
    scale = (variance + eps).rsqrt()
    if weight is not None:
        scale = scale * weight
    outputs = (inputs - mean.reshape(by_channel)) * scale.reshape(by_channel)
    if bias is not None:
        outputs = outputs + bias.reshape(by_channel)
    return outputs.to(inputs.dtype)


@torch.no_grad()
def _update_running_stats(inputs: Tensor, running_mean: Tensor, running_var: Tensor, momentum: float) -> None:
    all_but_channels = [0, *range(2, inputs.dim())]
    upcast = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
    variance, mean = torch.var_mean(upcast, all_but_channels)
    running_mean.lerp_(mean.to(running_mean.dtype), momentum)
    running_var.lerp_(variance.to(running_var.dtype), momentum)


# torch.unique, with which torchmetrics validates each batch's labels


def run_unique_on_host(runtime: XlaRuntime, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap `step` so that `torch.unique` runs on the host. XLA's own CPU fallback compiles an all-gather each time."""
    fallbacks_at_start = runtime.metrics.counter_value(UNIQUE_COUNTER)

    def wrapped(batch: Any) -> Any:
        # The mode slows every torch call, so it is entered only once the operator has been seen.
        if runtime.metrics.counter_value(UNIQUE_COUNTER) == fallbacks_at_start:
            return step(batch)
        with _UniqueOnHost(runtime):
            return step(batch)

    return wrapped


class _UniqueOnHost(TorchFunctionMode):
    def __init__(self, runtime: XlaRuntime) -> None:
        super().__init__()
        self._runtime = runtime

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.unique, Tensor.unique) or not args or args[0].is_cpu or args[0].requires_grad:
            return func(*args, **(kwargs or {}))
        # A copy is computed, so that the rest of the step's graph stays as it is.
        copy = args[0].detach().clone()
        self._runtime.bindings.compute_only(copy)
        (values,) = self._runtime.fetch([copy])
        return map_tensors(self._runtime.send_replicated, func(values, *args[1:], **(kwargs or {})))


# Activation checkpointing


def checkpoint_activations(runtime: XlaRuntime, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`Accelerator.recomputed` on XLA: torch's non-reentrant `checkpoint`, with the RNG state and autocast restored.

    torch_xla's own version is reentrant, so it gives no gradients after a frozen embedding, and none to a `Phase`.
    """
    generator = runtime.generator
    host_rng_state, device_rng_state = torch.get_rng_state(), generator.get_state()
    autocast = torch.get_autocast_dtype("xla"), torch.is_autocast_enabled("xla")
    is_recomputing = False
    output_grads: list[Tensor] = []

    def run() -> Any:
        if not is_recomputing:
            with _checkpoint_device_type("xla"):
                return forward(*args, **kwargs)
        copied_args, copied_kwargs = _copy_behind_barrier(runtime, (args, kwargs), output_grads)
        current_rng_state = generator.get_state()
        generator.set_state(device_rng_state)
        try:
            with torch.random.fork_rng([]), torch.autocast("xla", *autocast):
                torch.set_rng_state(host_rng_state)
                return forward(*copied_args, **copied_kwargs)
        finally:
            generator.set_state(current_rng_state)

    with _checkpoint_device_type("cpu"):
        output = checkpoint(run, use_reentrant=False, preserve_rng_state=False)
    is_recomputing = True
    for part in columns(output):
        if isinstance(part, Tensor) and part.grad_fn is not None:
            part.register_hook(output_grads.append)
    return output


def _copy_behind_barrier(runtime: XlaRuntime, inputs: Any, output_grads: list[Tensor]) -> Any:
    """Copies of `inputs` that the compiler can't merge with the originals, nor use before `output_grads` are ready."""
    copies: dict[Tensor, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        if tensor.is_cpu or not tensor.is_floating_point():
            return tensor
        return copies.setdefault(tensor, tensor.detach().clone())

    inputs = map_tensors(copy, inputs)
    runtime.optimization_barrier(
        [*copies.values(), *(grad.detach().clone() for grad in output_grads if grad is not None)]
    )
    output_grads.clear()
    for original, copied in copies.items():
        copied.requires_grad_(original.requires_grad)
    return inputs


def refuse_torch_checkpoint(step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap `step` so that the user's own call of `torch.utils.checkpoint` raises a `ConfigError`.

    That function fails on XLA tensors, since there is no module `torch.xla`. But without tensor arguments it would
    assume CUDA, and silently draw other dropout masks in the backward pass. So it is told to assume XLA.
    """

    def wrapped(batch: Any) -> Any:
        with explain_checkpoint_errors(), _checkpoint_device_type("xla"):
            return step(batch)

    return wrapped


@contextlib.contextmanager
def explain_checkpoint_errors() -> Iterator[None]:
    """Turn the failure of `torch.utils.checkpoint` on XLA into a `ConfigError` with the remedy.

    It also surrounds the whole run: the reentrant variant with `preserve_rng_state=False` fails only in `backward`.
    """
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
def _checkpoint_device_type(device_type: str) -> Iterator[None]:
    """Set the device that `checkpoint` assumes when it finds none among its arguments."""
    before = DefaultDeviceType.get_device_type()
    DefaultDeviceType.set_device_type(device_type)
    try:
        yield
    finally:
        DefaultDeviceType.set_device_type(before)
