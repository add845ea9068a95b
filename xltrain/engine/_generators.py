"""The random generators that steps draw from: the host's three, and the device's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from xltrain._utils import random_state
from xltrain.accel import Accelerator


class StepRng:
    """`rank` is this process's number among those that must draw differently."""

    def __init__(self, seed: int, rank: int, accel: Accelerator) -> None:
        self._seed = seed
        self._rank = rank
        self._kind = accel.kind
        self._device = accel.generator

    def seed(self, *purpose: object) -> None:
        """Rank 0 starts training where `torch.manual_seed` would."""
        seed = self._seed
        if purpose or self._rank:
            seed = random_state.derive(seed, self._rank, *purpose)
        random_state.seed(seed)
        self._device.manual_seed(seed)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        host, device = random_state.capture(), self._device.get_state()
        try:
            yield
        finally:
            random_state.restore(host)
            self._device.set_state(device)

    @contextlib.contextmanager
    def alike(self, *purpose: object) -> Iterator[None]:
        """For a while, all processes draw the same."""
        with self.kept():
            seed = random_state.derive(self._seed, *purpose)
            random_state.seed(seed)
            self._device.manual_seed(seed)
            yield

    def device_state(self) -> dict[str, Any]:
        """By kind, since another device could not use it."""
        return {self._kind: self._device.get_state()}

    def restore(self, host: random_state.State, devices: dict[str, Any]) -> None:
        random_state.restore(host)
        if devices.get(self._kind) is not None:
            self._device.set_state(devices[self._kind])
