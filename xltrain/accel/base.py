"""`Accelerator`, the interface between the engine and a device. Its defaults serve any device in eager mode."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer
from torch.utils.checkpoint import checkpoint

from xltrain._compat import dynamo, shortcuts
from xltrain._utils.batches import map_tensors
from xltrain.accel import placement
from xltrain.accel.optimizer_step import build_optimizer_step, fuse_adam
from xltrain.accel.recording import StepRecorder
from xltrain.accel.types import Generator, ProcessInfo, Report, RunOptions, Scalar, Splitter, Stepper
from xltrain.errors import ConfigError

_MAX_STATIC_COMPILES = 4
"""A step that compiles more often than this switches to dynamic shapes."""


class Accelerator:
    """A device: the base class of `Cpu`, `Gpu`, `Tpu` and the others, and of a device of your own.

    The defaults serve any device that torch runs in eager mode, so a subclass may need to set only `device`:

        class Npu(xltrain.accel.Accelerator):
            device = torch.device("npu")

    Pass an instance as `Engine(accel=...)`, or name the class in `accel._target_`. The constructor must not initialize
    the device.

    The engine calls `start` once. Each fit, evaluation or prediction happens inside `running`, and begins with
    `describe`, `place`, `prepare` and `stepper`. A training step calls `send`, the function from `prepare`, `norm`, the
    function from `stepper`, and `finish_step`.

    Attributes:
        device: Where this process computes. `start` may set it.
        kind: The device's name in summaries and checkpoints; by default, the type of `device`.
        processes: How many processes the command line launches on this host.
        precisions: The values of `engine.precision` that the device supports.
        backend: The `torch.distributed` backend of the default process group. It must support CPU tensors too.
        gradient_backend: The backend for the gradient all-reduce.
        one_program: Whether the device is SPMD: all processes compute each step together as one program. They must
            then run the same shapes, and gradients and metrics need no all-reduce.
        hosts: Over how many hosts the device's own runtime spreads that program. See `joined` in `send`.
        local_devices: How many devices this process drives.
        generator: The device's random number generator, with `manual_seed`, `get_state` and `set_state` as on a
            `torch.Generator`. By default it is the one that torch keeps for `device`.
        identity: A unique id of this process's device, if no two processes may share one; else None.
        options: Inside `running`, the run's `RunOptions`.
        profiler_activities: What `callbacks.Profiler` records.
    """

    device: torch.device = torch.device("cpu")
    processes: int = 1
    precisions: tuple[str, ...] = ("fp32", "bf16", "fp16")
    backend: str = "gloo"
    gradient_backend: str = "gloo"
    one_program: bool = False
    hosts: int = 1
    local_devices: int = 1
    identity: str | None = None
    options: RunOptions = RunOptions()
    profiler_activities: tuple[torch.profiler.ProfilerActivity, ...] = (torch.profiler.ProfilerActivity.CPU,)

    @functools.cached_property
    def kind(self) -> str:
        """The device's name in summaries and checkpoints."""
        return self.device.type

    @functools.cached_property
    def generator(self) -> Generator:
        """The device's random number generator."""
        module = getattr(torch, self.device.type, None)
        if module is not None and hasattr(module, "get_rng_state"):
            return _DeviceModuleGenerator(module, self.device)
        return _NoGenerator()

    def before_launch(self) -> None:
        """Called in the command line's own process before it launches the `processes`, which inherit `os.environ`."""

    def start(self, process: ProcessInfo) -> None:
        """Initialize the device, or raise a `ConfigError`. It is called before the process group is created.

        Args:
            process: This process's rank and the world size, from which it picks its device.
        """
        process.check_launched(self.processes)

    @contextlib.contextmanager
    def running(self, options: RunOptions) -> Iterator[Accelerator]:
        """A context for one fit, evaluation or prediction, which yields the accelerator that the run uses.

        That is a shallow copy, since a callback may start an evaluation in the middle of a fit.

        Args:
            options: The run's settings for the device, and its logging functions.
        """
        accel = copy.copy(self)
        accel.options = options
        with contextlib.ExitStack() as stack:
            if options.matmul_precision is not None:
                stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision(options.matmul_precision)
            yield accel

    def describe(self) -> str:
        """The device in a few words, for the first line that a run prints."""
        return self.kind

    def place(self, task: nn.Module) -> None:
        """Move the weights to the device. Tied weights stay tied, and each parameter stays the same object.

        Args:
            task: The module to move, in place.
        """
        placement.move_module(task, self.device)
        if self.options.channels_last:
            placement.module_to_channels_last(task)

    def prepare(self, step: Callable[[Any], Any], precision: str, compile: bool | str) -> Callable[[Any], Any]:
        """Wrap `step` in `torch.compile` and autocast, as the settings ask.

        Args:
            step: One of the task's step functions, which takes a batch.
            precision: One of `precisions`.
            compile: Whether to use `torch.compile`, or the mode to use it in.
        """
        if compile:
            step = self._compile(step, compile if isinstance(compile, str) else None)
        if self.options.channels_last:
            step = placement.explain_view_errors(step)
        if precision == "fp32":
            return step
        device_type, dtype = self.device.type, {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]

        def under_autocast(batch: Any) -> Any:
            with torch.autocast(device_type, dtype):
                return step(batch)

        return under_autocast

    def _compile(self, step: Callable[[Any], Any], mode: str | None) -> Callable[[Any], Any]:
        return _compile_per_shape(step, mode, self.options.say)

    def recomputed(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """`run(*args, **kwargs)` under activation checkpointing: it runs again in the backward pass.

        Args:
            run: A block's `forward`.
            args: Its positional arguments.
            kwargs: Its keyword arguments.
        """
        # torch restores the RNG state only of the devices that it finds among the arguments.
        on_device = torch.empty(0, device=self.device)
        return checkpoint(lambda _, *given: run(*given, **kwargs), on_device, *args, use_reentrant=False)

    def splitter(self, shards: int, tensor: int = 1) -> Splitter:
        """What shards tensors for `parallel=fsdp` under `one_program`. Other devices use torch's FSDP2.

        Args:
            shards: Over how many devices a tensor is sharded. It divides the number of devices.
            tensor: The size of a tensor-parallel group. Its product with `shards` divides that number too.
        """
        raise ConfigError(f"{self.kind} cannot shard a model over its devices. Use parallel=replicate.")

    def stepper(self, optimizer: Optimizer, must_hold: bool, fuse: bool = True) -> Stepper:
        """The function that runs this optimizer's steps, in the fastest way that the device has.

        That function takes None, or a boolean tensor on the device that skips the step if it is true.

        Args:
            optimizer: An optimizer of the placed weights, before a checkpoint's state is loaded into it.
            must_hold: Whether every step will come with that flag, as under `nonfinite="skip"`. Obey a flag either way.
            fuse: Whether an Adam for which the user chose no implementation may be switched to a fused one.
        """
        placement.move_optimizer_state(optimizer)
        placement.keep_state_in_param_format(optimizer)
        fused_step = None
        if fuse and self.device.type == "cpu":
            fused_step = fuse_adam(optimizer)
            for group in optimizer.param_groups:
                if type(optimizer) is SGD and group["foreach"] is group["fused"] is None:
                    group["foreach"] = False  # torch would choose the same on the CPU, but again in every step.

        def step_unless(skip: Tensor) -> None:
            if not skip:
                optimizer.step()

        return build_optimizer_step(optimizer, fused_step, step_unless)

    def send(self, batches: list[Any], joined: bool = False) -> list[Any]:
        """Begin a step: return its micro-batches on the device, in order.

        Args:
            batches: All micro-batches of the step, of any structure. There may be none.
            joined: Whether each is this host's shard of a global batch that spans the `hosts`. Return the global batch.
        """
        if self.device.type != "cpu":
            batches = [map_tensors(lambda tensor: tensor.to(self.device), batch, self.device) for batch in batches]
        return self._in_memory_format(batches)

    def _in_memory_format(self, batches: list[Any]) -> list[Any]:
        if self.options.channels_last:
            return [map_tensors(placement.to_channels_last, batch) for batch in batches]
        return batches

    def keep(self, value: Tensor) -> Scalar:
        """A tensor's current value, without a device sync: a number if it is on the host, else a 0-d copy.

        Args:
            value: A tensor with one element, which may be changed in place later.
        """
        if value.is_cpu:
            return value.item()
        if value.dim():
            return value.detach().reshape(()).clone()
        return value.detach().clone()

    def norm(self, tensors: list[Tensor]) -> Scalar:
        """The 2-norm of all elements together, without a device sync: a number on the host, else a tensor.

        Args:
            tensors: One or more dense tensors, such as gradients.
        """
        if tensors[0].is_cpu:
            return math.hypot(*[norm.item() for norm in _norms(tensors)])
        return torch.nn.utils.get_total_norm(tensors)

    def finish_step(self, training: bool) -> None:
        """End the step that `send` began. A lazy device, which has only traced the step so far, launches it now.

        Args:
            training: Whether the step trained, rather than evaluated or predicted.
        """

    def recorder(self, compile: bool | str) -> StepRecorder[Any] | None:
        """What records a step once and replays it, for `engine.capture`; None if the device gains nothing from that.

        Args:
            compile: As for `prepare`.
        """
        return None

    def flush(self, adopt: Sequence[Tensor] = ()) -> None:
        """On a lazy device, run the operations that were traced between two steps, to keep them out of the next step.

        Args:
            adopt: Tensors that are new or were just loaded, to be given the device layout that a step would leave.
        """

    def to_host(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copies on the CPU, which later steps do not change. Under `one_program`, all processes must call it.

        Args:
            tensors: Tensors on the device or on the host.
        """
        return [tensor.detach().to("cpu", copy=True, memory_format=self._host_format(tensor)) for tensor in tensors]

    def _host_format(self, tensor: Tensor) -> torch.memory_format:
        """Checkpoints and predictions are contiguous, even under `channels_last`."""
        if self.options.channels_last and placement.supports_channels_last(tensor):
            return torch.contiguous_format
        return torch.preserve_format

    def expect_snapshots(self, held: Callable[[], list[Tensor]]) -> None:
        """Called before the first step if this process will save checkpoints, so that it can allocate memory early.

        Args:
            held: Returns the current weights and optimizer state. Most of that state exists only after the first step.
        """

    def snapshot(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """`to_host` for a checkpoint. It may reuse the memory of earlier copies that are no longer referenced.

        Args:
            tensors: Tensors on the device or on the host.
        """
        return self.to_host(tensors)

    def read(self, scalars: Sequence[Tensor]) -> list[float]:
        """The values of tensors as numbers, with as few device syncs as possible.

        Args:
            scalars: 0-d tensors, such as `keep` and `norm` return.
        """
        return [scalar.item() for scalar in self.to_host(scalars)]

    def report(self) -> Report:
        """The run's peak memory and compiles so far."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if sys.platform != "darwin":
            peak *= 1024
        return Report(peak_memory=peak)


def _norms_one_by_one(tensors: list[Tensor]) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor) for tensor in tensors]


_norms = shortcuts.foreach_norm() or _norms_one_by_one


def _compile_per_shape(
    step: Callable[[Any], Any], mode: str | None, say: Callable[[str], None]
) -> Callable[[Any], Any]:
    """`torch.compile` with a static graph for each batch shape while there are few shapes, and dynamic ones after that.

    By default torch compiles the first shape that a process sees statically, and all others as one dynamic graph, which
    rounds differently. A resumed run, which sees another shape first, would then drift from an uninterrupted one.
    """
    graphs_compiled = dynamo.graph_counter()
    # Past its recompile limit torch stops compiling a function. The static graphs of training and validation count too.
    with_higher_limit = dynamo.extra_recompiles(2 * (_MAX_STATIC_COMPILES + 1))
    static = with_higher_limit(torch.compile(step, mode=mode, dynamic=False))
    dynamic = with_higher_limit(torch.compile(step, mode=mode))
    compiles = 0

    def compiled_step(batch: Any) -> Any:
        nonlocal compiles
        if compiles > _MAX_STATIC_COMPILES:
            return dynamic(batch)
        graphs = graphs_compiled()
        out = static(batch)
        compiles += graphs_compiled() != graphs
        if compiles > _MAX_STATIC_COMPILES:
            say(
                f"compile: a step has compiled {compiles} times, so its shapes are dynamic from now on, and a resumed "
                "run may differ by rounding"
            )
        return out

    return compiled_step


class _DeviceModuleGenerator:
    """The `Generator` interface for the default RNG of a device module, such as `torch.cuda` or `torch.mps`."""

    def __init__(self, module: ModuleType, device: torch.device) -> None:
        self._module = module
        self._device = device

    def manual_seed(self, seed: int) -> None:
        self._module.manual_seed(seed)

    def get_state(self) -> Tensor:
        return self._module.get_rng_state(self._device)

    def set_state(self, state: Tensor) -> None:
        self._module.set_rng_state(state, self._device)


class _NoGenerator:
    """For a device that draws from the host's RNG, which the engine seeds and saves itself."""

    def manual_seed(self, seed: int) -> None:
        pass

    def get_state(self) -> None:
        return None

    def set_state(self, state: None) -> None:
        pass
