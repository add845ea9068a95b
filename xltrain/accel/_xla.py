"""XLA, on TPUs or on CPU devices: one process a host, with each batch split over the devices (SPMD)."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from xltrain import _lazy
from xltrain._batches import map_tensors, shapes_of
from xltrain._console import Console, counted
from xltrain._peers import Peers
from xltrain._settings import whole
from xltrain.accel._adam import Kernel, fuse_on_xla, is_open_to_choice
from xltrain.accel._base import Accelerator, Loaded, Scalar
from xltrain.accel._presence import devices_present, has_xla, tpu_chips
from xltrain.accel._processes import Launch
from xltrain.accel._xla_hosts import share
from xltrain.accel._xla_report import CompileReport
from xltrain.errors import ConfigError


def _install(extra: str) -> str:
    return f'pip install ".[{extra}]" in a clone of xltrain'


class _Xla(Accelerator):
    kind = "xla"
    _one_program = True
    _precisions = ("fp32", "bf16")
    _note = ""

    def _start_runtime(self, launch: Launch) -> None:
        # At the default level, XLA warns of its own partitioner's future on every compile.
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
        import torch_xla
        import torch_xla.debug.metrics
        import torch_xla.distributed.spmd

        self._xla = torch_xla
        runtime = torch_xla.runtime
        if not runtime.is_spmd():
            runtime.use_spmd()
        self._device = torch_xla.device()
        self._check_autograd()
        self._count = runtime.global_runtime_device_count()
        self._hosts = runtime.process_count()
        if self._hosts > 1 and self._hosts != launch.world_size:
            raise ConfigError(
                f"This TPU slice has {self._hosts} hosts, but {counted(launch.world_size, 'process')} joined the run. "
                f"Start one on each host, with torchrun --nnodes={self._hosts} --nproc-per-node=1."
            )
        self._mesh = torch_xla.distributed.spmd.Mesh(list(range(self._count)), (self._count,), ("data",))
        self._shardings: dict[Any, Any] = {}
        launch.join("gloo")

    def _check_autograd(self) -> None:
        try:
            with torch.enable_grad():
                (torch.zeros(()).to(self._device).requires_grad_() * 2).backward()
        except RuntimeError as error:
            raise ConfigError(
                "XLA was started after this process's first backward pass, and torch's autograd takes no new device "
                "from then on. Make the XLA engine first, or use a new process."
            ) from error

    def _begin_run(self, peers: Peers, console: Console) -> None:
        self._peers, self._console = peers, console
        self._compile_report = CompileReport(self._xla.debug.metrics, console)

    def _devices(self, world_size: int) -> int:
        return self._count

    def _describe(self) -> str:
        return f"xla, {counted(self._count, self._xla.runtime.device_type() + ' device')}{self._note}"

    def _place(self, task: nn.Module) -> None:
        _lazy.refuse(task, "XLA needs")
        # Module.to would give each user of a shared tensor a copy of its own.
        places = [
            (table, name, tensor)
            for module in task.modules()
            for table in (module._parameters, module._buffers)
            for name, tensor in table.items()
            if tensor is not None
        ]
        task.to(self._device)
        first: dict[int, Any] = {}
        for table, name, before in places:
            table[name] = first.setdefault(id(before), table[name])

    def _sharding(self, tensor: Tensor, joined: bool) -> Any:
        """How to split `tensor` along its first axis, or None for every device to get all of it."""
        if self._count == 1 or not tensor.dim() or not tensor.numel():
            return None
        key = tensor.dim(), joined
        if key not in self._shardings:
            axes = ("data",) + (None,) * (tensor.dim() - 1)
            self._shardings[key] = self._xla.distributed.spmd.ShardingSpec(self._mesh, axes, minibatch=joined)
        return self._shardings[key].xla_spec(tensor)

    def _load(self, batches: list[Any], sizes: list[int | None], same_shapes: bool) -> Loaded:
        joined = False
        if self._peers.world_size > 1:
            local_devices = self._count // self._hosts if self._hosts > 1 else None
            self._turns = share(self._peers, batches, sizes, same_shapes, local_devices)
            batches, sizes, joined = self._turns.batches, self._turns.sizes, self._turns.joined
        self._compile_report.begin_step(shapes_of(batches))

        # The previous step is still running on the devices, so this transfer overlaps it.
        def send(tensor: Tensor) -> Tensor:
            if not tensor.is_cpu:
                return tensor.to(self._device)
            sharding = self._sharding(tensor, joined)
            return self._xla._XLAC._xla_tensors_from_aten([tensor], [str(self._device)], [sharding])[0]

        return [(map_tensors(send, batch, self._device), size) for batch, size in zip(batches, sizes, strict=True)]

    def _own_outputs(self, outputs: list[Any]) -> list[Any]:
        if self._peers.world_size == 1:
            return outputs
        return [each for each, host in zip(outputs, self._turns.owners, strict=True) if host == self._peers.rank]

    def _prepare(self, step: Callable[[Any], Any], precision: str, compile: bool | str) -> Callable[[Any], Any]:
        if compile:
            self._console.say("compile: XLA compiles every step as it is, so the setting changes nothing")
        return super()._prepare(step, precision, False)

    def _tune(self, optimizer: Optimizer, holding: bool) -> Kernel | None:
        for group in optimizer.param_groups:
            # A step can be undone on the device only if the optimizer counts its steps there.
            if holding and "capturable" in group and not optimizer.state:
                group["capturable"] = True
        operator = self._xla._XLAC._xla_adam_optimizer_step_
        return fuse_on_xla(optimizer, operator, self._settle) if is_open_to_choice(optimizer) else None

    def _keep(self, value: Tensor) -> Scalar:
        if value.is_cpu:
            return value.item()
        return (value.detach().reshape(()) if value.dim() else value.detach()).clone()

    def _norm(self, tensors: list[Tensor]) -> Scalar:
        # Tracing costs by the operator, not by the element.
        return torch.stack([(tensor * tensor).sum(dtype=torch.float32) for tensor in tensors]).sum().sqrt()

    def _step_unless(self, optimizer: Optimizer, hold: Tensor, must: bool) -> None:
        def changing() -> list[Tensor]:
            state = [value for each in optimizer.state.values() for value in each.values()]
            params = [param for group in optimizer.param_groups for param in group["params"] if param.grad is not None]
            return params + [value for value in state if isinstance(value, Tensor) and not value.is_cpu]

        if not must:
            optimizer.step()
            return
        with torch.no_grad():
            before = {id(tensor): (tensor, tensor.clone()) for tensor in changing()}
            optimizer.step()
            for tensor in changing():
                old = before[id(tensor)][1] if id(tensor) in before else torch.zeros_like(tensor)
                tensor.copy_(torch.where(hold, old, tensor))

    def _finish_step(self, training: bool) -> None:
        self._xla.sync()
        self._compile_report.end_step(training)

    def _adopt(self, tensors: Sequence[Tensor]) -> None:
        self._flush()
        for tensor in tensors:
            if not tensor.is_cpu and not self._xla._XLAC._get_xla_sharding_spec(tensor):
                self._replicate(tensor)

    def _settle(self, tensor: Tensor) -> Tensor:
        # `to` would make a lone zero a constant of the first step's graph.
        return self._replicate(self._xla._XLAC._xla_tensors_from_aten([tensor], [str(self._device)], [None])[0])

    def _replicate(self, tensor: Tensor) -> Tensor:
        # Without the mark, the first step is a graph of its own, which costs a compile and can round differently.
        self._xla.distributed.spmd.mark_sharding(tensor, self._mesh, (None,) * tensor.dim())
        return tensor

    def _flush(self) -> None:
        state = self._generator_state()  # Each sync moves the generator on.
        self._xla.sync()
        self._set_generator_state(state)

    def _to_host(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        remote = [tensor.detach() for tensor in tensors if not tensor.is_cpu]
        fetched = iter(self._xla._XLAC._xla_get_cpu_tensors(remote) if remote else ())
        return [tensor.detach().clone() if tensor.is_cpu else next(fetched) for tensor in tensors]

    def _seed(self, seed: int) -> None:
        self._xla.core.xla_model.set_rng_state(seed)

    def _generator_state(self) -> Any:
        return self._xla.core.xla_model.get_rng_state()

    def _set_generator_state(self, state: Any) -> None:
        self._xla.core.xla_model.set_rng_state(state)

    def _compiles(self) -> int | None:
        return self._compile_report.compiles

    def _report(self) -> dict[str, Any]:
        return self._compile_report.summary()


class XlaCpu(_Xla):
    """XLA on `devices` CPU devices: the TPU's code path, on any machine."""

    _options = ("devices",)

    def __init__(self, devices: int = 8) -> None:
        self.devices = whole("accel.devices", devices, 1)
        if not has_xla():
            raise ConfigError(
                f"accel=xla_cpu needs torch_xla, which is not installed. Present here: {devices_present()}. "
                f"Run {_install('xla')}, or use accel=cpu."
            )

    def _start(self, launch: Launch) -> None:
        os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES=str(self.devices))
        self._start_runtime(launch)
        if self._count != self.devices:
            raise ConfigError(
                f"accel.devices={self.devices}, but XLA has already started in this process with {self._count}, and "
                f"cannot change. Use devices={self._count}, or a new process."
            )


class Tpu(_Xla):
    """All cores of a TPU. With `PJRT_DEVICE=CPU` in the environment, XLA's CPU devices stand in."""

    def __init__(self) -> None:
        self._on_cpu = os.environ.get("PJRT_DEVICE") == "CPU"
        if not (self._on_cpu or tpu_chips()):
            raise ConfigError(
                f"accel=tpu needs a TPU, and this machine has none. Present here: {devices_present()}. "
                f"accel=xla_cpu runs the same code on the CPU; it needs {_install('xla')}. "
                f"On a TPU VM, run {_install('tpu')}."
            )
        if not has_xla():
            raise ConfigError(
                f"accel=tpu needs torch_xla, which is not installed. Run {_install('tpu')}; "
                f"for accel=xla_cpu on a machine without a TPU, {_install('xla')}."
            )

    @staticmethod
    def _present() -> bool:
        return has_xla() and tpu_chips() > 0

    def _start(self, launch: Launch) -> None:
        if self._on_cpu:
            os.environ.setdefault("CPU_NUM_DEVICES", "8")
            self._note = " (not a TPU, because PJRT_DEVICE=CPU is set)"
        else:
            os.environ["PJRT_DEVICE"] = "TPU"
        self._start_runtime(launch)
