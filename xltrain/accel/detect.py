"""Detects which devices this machine has, without initializing any of them."""

from __future__ import annotations

import contextlib
from importlib.util import find_spec
from pathlib import Path

import torch

from xltrain._utils.console import counted

# PCI ids. torch_xla has them too, but the module that holds them also calls a cloud metadata server.
_GOOGLE_VENDOR_ID = "0x1ae0"
_TPU_DEVICE_IDS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def count_tpu_chips(pci: Path = Path("/sys/bus/pci/devices")) -> int:
    chips = 0
    for device in pci.glob("*"):
        with contextlib.suppress(OSError):
            if (device / "vendor").read_text().strip() == _GOOGLE_VENDOR_ID:
                chips += (device / "device").read_text().strip() in _TPU_DEVICE_IDS
    return chips


def has_xla() -> bool:
    """Whether torch_xla is installed. It is not imported."""
    return find_spec("torch_xla") is not None


def describe_available() -> str:
    """The values of `accel` that would work here, for error messages: "cpu, gpu (2 devices)"."""
    gpus, chips = torch.cuda.device_count(), count_tpu_chips()
    found = {
        "cpu": True,
        "xla_cpu": has_xla(),
        f"gpu ({counted(gpus, 'device')})": gpus,
        f"tpu ({counted(chips, 'chip')})": chips,
    }
    return ", ".join(name for name, present in found.items() if present)
