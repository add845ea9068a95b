"""The two kinds of XLA device that a user can ask for."""

from __future__ import annotations

import os

from xltrain.accel._presence import devices_present, has_xla, tpu_chips
from xltrain.accel._types import ProcessInfo
from xltrain.accel.xla._accelerator import Xla
from xltrain.accel.xla._compiler import describe_products
from xltrain.accel.xla._startup import check_tpu_host, how_to_install
from xltrain.errors import ConfigError
from xltrain.settings import whole


class XlaCpu(Xla):
    """XLA on CPU devices: the TPU's code path, on any machine.

    Args:
        devices: How many devices each batch is split over. A process cannot change that once XLA has started.
    """

    _device_type = "CPU"

    def __init__(self, devices: int = 8) -> None:
        self.devices = whole("accel.devices", devices, 1)
        if not has_xla():
            raise ConfigError(
                f"accel=xla_cpu needs torch_xla, which is not installed. Present here: {devices_present()}. "
                f"Run {how_to_install('xla')}, or use accel=cpu."
            )

    def start(self, process: ProcessInfo) -> None:
        os.environ["CPU_NUM_DEVICES"] = str(self.devices)
        super().start(process)
        if self.local_devices != self.devices:
            raise ConfigError(
                f"accel.devices={self.devices}, but XLA has already started in this process with {self.local_devices}, "
                f"and cannot change. Use devices={self.local_devices}, or a new process."
            )


class Tpu(Xla):
    """All cores of a TPU. With `PJRT_DEVICE=CPU` in the environment, XLA's CPU devices stand in."""

    def __init__(self) -> None:
        self._on_cpu = os.environ.get("PJRT_DEVICE") == "CPU"
        if not (self._on_cpu or tpu_chips()):
            raise ConfigError(
                f"accel=tpu needs a TPU, and this machine has none. Present here: {devices_present()}. "
                f"accel=xla_cpu runs the same code on the CPU; it needs {how_to_install('xla')}. "
                f"On a TPU VM, run {how_to_install('tpu')}."
            )
        if not has_xla():
            raise ConfigError(
                f"accel=tpu needs torch_xla, which is not installed. Run {how_to_install('tpu')}; "
                f"for accel=xla_cpu on a machine without a TPU, {how_to_install('xla')}."
            )

    def start(self, process: ProcessInfo) -> None:
        if self._on_cpu:
            os.environ.setdefault("CPU_NUM_DEVICES", "8")
            self._device_type = "CPU"
        else:
            check_tpu_host(process)
            self._device_type = "TPU"
        super().start(process)

    def describe(self) -> str:
        devices, products = super().describe(), describe_products(self._runtime)
        if self._on_cpu:
            return f"{devices} (not a TPU, because PJRT_DEVICE=CPU is set; one would multiply {products})"
        return f"{devices}, multiplying {products} (see engine.matmul_precision)"
