"""Devices' random generators, each with the three methods of a `torch.Generator` that a run needs."""

from __future__ import annotations

from typing import Any, Protocol

import torch


class Generator(Protocol):
    """A device's random generator. A `torch.Generator` is one."""

    def manual_seed(self, seed: int, /) -> object:
        """Start again from `seed`."""

    def get_state(self) -> Any:
        """The state, as a tensor or plain data."""

    def set_state(self, state: Any, /) -> object:
        """Go back to a `state` that `get_state` gave."""


class _NoGenerator:
    """For a device that draws from the host's generator, which the engine looks after."""

    def manual_seed(self, seed: int) -> None:
        pass

    def get_state(self) -> None:
        return None

    def set_state(self, state: None) -> None:
        pass


class _ModuleGenerator:
    """The generator behind a module such as `torch.cuda`."""

    def __init__(self, module: Any, device: torch.device) -> None:
        self._module = module
        self._device = device

    def manual_seed(self, seed: int) -> None:
        self._module.manual_seed(seed)

    def get_state(self) -> Any:
        return self._module.get_rng_state(self._device)

    def set_state(self, state: Any) -> None:
        self._module.set_rng_state(state, self._device)


def generator_of(device: torch.device) -> Generator:
    """The generator that torch keeps for `device`."""
    module = getattr(torch, device.type, None)
    if hasattr(module, "get_rng_state"):
        return _ModuleGenerator(module, device)
    return _NoGenerator()
