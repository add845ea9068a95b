"""The parameters and modules that have been frozen or thawed since a run began, which a resume must repeat."""

from __future__ import annotations

from typing import Any

from torch import nn

from xltrain._utils.weight_names import uncompiled_name


class Toggles:
    def __init__(self, task: nn.Module) -> None:
        self._task = task
        self._at_start = self._flags()

    def _owners(self) -> dict[str, dict[str, Any]]:
        return {"requires_grad": dict(self._task.named_parameters()), "training": dict(self._task.named_modules())}

    def _flags(self) -> dict[str, dict[str, bool]]:
        return {
            flag: {name: getattr(owner, flag) for name, owner in owners.items()}
            for flag, owners in self._owners().items()
        }

    def state_dict(self) -> dict[str, dict[str, bool]]:
        return {
            flag: {name: value for name, value in values.items() if value != self._at_start[flag].get(name, value)}
            for flag, values in self._flags().items()
        }

    def load_state_dict(self, state: dict[str, dict[str, bool]]) -> None:
        for flag, owners in self._owners().items():
            saved = {uncompiled_name(name): value for name, value in state[flag].items()}
            for name, owner in owners.items():
                if uncompiled_name(name) in saved:
                    setattr(owner, flag, saved[uncompiled_name(name)])
