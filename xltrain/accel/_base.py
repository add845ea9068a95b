"""What the engine needs from a device. The defaults serve any device that torch drives eagerly."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer
from torch.utils.checkpoint import checkpoint

from xltrain._utils.batches import map_tensors
from xltrain.accel import _adam, _compiling, _layout, _placement, _shortcuts
from xltrain.accel._generators import Generator, generator_of
from xltrain.accel._recorder import StepRecorder
from xltrain.accel._types import OptimizerStep, ProcessInfo, Report, RunOptions, Scalar, Splitter
from xltrain.errors import ConfigError


class Accelerator:
    """A device, and nothing else: the base of `Cpu`, `Gpu`, `Tpu` and `XlaCpu`, and of a device of your own.

    The defaults serve any device that torch drives eagerly, so a subclass may need to set only `device`:

        class Mps(xltrain.accel.Accelerator):
            device = torch.device("mps")

    Pass an instance as `Engine(accel=...)`, or name the class in `accel._target_`. Making one must start nothing.

    The engine calls `start` once. Each fit, evaluation or prediction happens inside `running`, and begins with
    `describe`, `place`, `prepare` and `stepper`. A step is `send`, the prepared function, `norm`, the stepper and
    `finish_step`.

    Attributes:
        device: Where this process computes. `start` may set it.
        kind: The device's name in summaries and checkpoints; by default, the type of `device`.
        processes: How many processes the command line launches on this host.
        precisions: The values of `engine.precision` that the device takes.
        backend: The `torch.distributed` backend of the default process group. It must carry CPU tensors too.
        gradient_backend: The backend that carries gradients.
        one_program: Whether all processes compute each step together, so that they must run the same shapes, and
            gradients and metrics need no exchange.
        hosts: Over how many hosts the device's own runtime spreads one program. If more than one, `send` can join.
        local_devices: How many devices this process drives.
        generator: The device's own random generator, with `manual_seed`, `get_state` and `set_state` as on a
            `torch.Generator`. By default it is the one that torch keeps for `device`.
        identity: What tells this process's device from all others, if no two processes may share one; else None.
        options: Inside `running`, what the run has told the device.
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
        """The device's own random generator."""
        return generator_of(self.device)

    def start(self, process: ProcessInfo) -> None:
        """Claim the device, or raise a `ConfigError`. It is called before the processes join.

        Args:
            process: This process's place among the others, by which it picks its device.
        """
        process.check_launched(self.processes)

    @contextlib.contextmanager
    def running(self, options: RunOptions) -> Iterator[Accelerator]:
        """A context for one fit, evaluation or prediction, which yields the accelerator that it uses.

        That is a shallow copy, since a callback may evaluate in the middle of a fit.

        Args:
            options: The run's settings for the device, and its voice.
        """
        own = copy.copy(self)
        own.options = options
        with contextlib.ExitStack() as stack:
            if options.matmul_precision is not None:
                stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision(options.matmul_precision)
            yield own

    def describe(self) -> str:
        """The device in a few words, for the first line of a run."""
        return self.kind

    def place(self, task: nn.Module) -> None:
        """Move weights to the device. Those that are tied stay tied, and each parameter stays the same object.

        Args:
            task: The module to move, in place.
        """
        _placement.move(task, self.device)
        if self.options.channels_last:
            _placement.to_channels_last(task)

    def prepare(self, step: Callable[[Any], Any], precision: str, compile: bool | str) -> Callable[[Any], Any]:
        """The function to call in place of `step`: under autocast, and compiled, as asked.

        Args:
            step: One of the task's steps, which takes a batch.
            precision: One of `precisions`.
            compile: Whether to use `torch.compile`, or the mode to use it in.
        """
        if compile is True:
            step = _compiling.compiled(step, None, self.options.say)
        elif compile:
            step = _compiling.compiled(step, compile, self.options.say)
        if self.options.channels_last:
            step = _layout.explaining_views(step)
        if precision == "fp32":
            return step
        device_type, dtype = self.device.type, {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]

        def under_autocast(batch: Any) -> Any:
            with torch.autocast(device_type, dtype):
                return step(batch)

        return under_autocast

    def recomputed(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """`run(*args, **kwargs)`, which keeps no activations, and runs again in the backward pass.

        Args:
            run: A block's `forward`.
            args: Its arguments by place.
            kwargs: Those by name.
        """
        # The generators that torch restores are those of its arguments' devices.
        on_device = torch.empty(0, device=self.device)
        return checkpoint(lambda _, *given: run(*given, **kwargs), on_device, *args, use_reentrant=False)

    def splitter(self, shards: int) -> Splitter:
        """What serves `parallel=fsdp` under `one_program`. Other devices are served by torch's FSDP2.

        Args:
            shards: Over how many devices a tensor is split. It divides their number.
        """
        raise ConfigError(f"{self.kind} cannot split a model over its devices. Use parallel=replicate.")

    def stepper(self, optimizer: Optimizer, must_hold: bool, fuse: bool = True) -> OptimizerStep:
        """The function that makes this optimizer's steps, in the fastest way that the device has.

        That function takes `hold`: None, or a flag on the device that cancels the step if it is true.

        Args:
            optimizer: An optimizer of the placed weights, before a checkpoint's state is loaded into it.
            must_hold: Whether each step will come with a flag, as under `nonfinite="skip"`. Obey a flag either way.
            fuse: Whether an Adam whose owner named no implementation may be switched to a fused one.
        """
        _placement.move_state(optimizer)
        _layout.keep_state_like_params(optimizer)
        kernel = None
        if fuse and self.device.type == "cpu":
            kernel = _adam.fuse(optimizer)
            for group in optimizer.param_groups:
                if type(optimizer) is SGD and group["foreach"] is group["fused"] is None:
                    group["foreach"] = False  # As torch chooses on the CPU, but anew in each step.

        def step_unless(hold: Tensor) -> None:
            if not hold:
                optimizer.step()

        return _shortcuts.stepper(optimizer, kernel, step_unless)

    def send(self, batches: list[Any], joined: bool = False) -> list[Any]:
        """Begin a step: give its batches on the device, in order.

        Args:
            batches: All the batches of the step, of any structure. There may be none.
            joined: Whether each is this host's part of a batch that spans the `hosts`. The whole is given back.
        """
        if self.device.type != "cpu":
            batches = [map_tensors(lambda tensor: tensor.to(self.device), batch, self.device) for batch in batches]
        return self._laid_out(batches)

    def _laid_out(self, batches: list[Any]) -> list[Any]:
        if self.options.channels_last:
            return [map_tensors(_layout.channels_last, batch) for batch in batches]
        return batches

    def keep(self, value: Tensor) -> Scalar:
        """A tensor's present value, without a wait: a number if it is on the host, else a copy with no dimensions.

        Args:
            value: A tensor with one element, which may be changed in place later.
        """
        if value.is_cpu:
            return value.item()
        if value.dim():
            return value.detach().reshape(()).clone()
        return value.detach().clone()

    def norm(self, tensors: list[Tensor]) -> Scalar:
        """The 2-norm of all elements together, without a wait: a number on the host, else a tensor.

        Args:
            tensors: One or more dense tensors, such as gradients.
        """
        if tensors[0].is_cpu:
            return math.hypot(*[norm.item() for norm in _shortcuts.norms(tensors)])
        return torch.nn.utils.get_total_norm(tensors)

    def finish_step(self, training: bool) -> None:
        """End the step that `send` began. A device that gathers work before it runs any starts it now.

        Args:
            training: Whether the step trained, rather than evaluated or predicted.
        """

    def recorder(self, compile: bool | str) -> StepRecorder | None:
        """What records a step once and replays it, for `engine.capture`; None if the device gains nothing from that.

        Args:
            compile: As for `prepare`.
        """
        return None

    def flush(self, adopt: Sequence[Tensor] = ()) -> None:
        """Carry out what was asked for between two steps, so that it becomes no part of the next.

        Args:
            adopt: Tensors that are new or were just loaded, to be given the form that a step would leave them in.
        """

    def to_host(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copies on the CPU, which later steps do not change. Under `one_program`, all processes must call it.

        Args:
            tensors: Tensors on the device or on the host.
        """
        return [tensor.detach().to("cpu", copy=True, memory_format=self._host_format(tensor)) for tensor in tensors]

    def _host_format(self, tensor: Tensor) -> torch.memory_format:
        """What leaves the run does not show that it used `channels_last`."""
        if self.options.channels_last and _layout.has_channels(tensor):
            return torch.contiguous_format
        return torch.preserve_format

    def expect_snapshots(self, held: Callable[[], list[Tensor]]) -> None:
        """Hear, before the first step, that this process will save checkpoints, so as to get memory for them in time.

        Args:
            held: Gives the weights and the optimizers' state as they are then. Most of that state comes with a step.
        """

    def snapshot(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """`to_host` for a checkpoint. It may reuse the memory of earlier copies that nobody holds any more.

        Args:
            tensors: Tensors on the device or on the host.
        """
        return self.to_host(tensors)

    def read(self, scalars: Sequence[Tensor]) -> list[float]:
        """The values of tensors as numbers, with as few waits as the device allows.

        Args:
            scalars: Tensors with no dimensions, such as `keep` and `norm` give.
        """
        return [scalar.item() for scalar in self.to_host(scalars)]

    def report(self) -> Report:
        """What the run has cost the device so far."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if sys.platform != "darwin":
            peak *= 1024
        return Report(peak_memory=peak)
