"""A fit's model as others must see it: validation, checkpoints, and the user at the end.

That differs from the weights being trained where processes have buffers of their own, where an optimizer has an eval
mode, and where a callback has evaluation weights. All processes must call each method together.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from xltrain._utils.weight_names import uncompiled_name
from xltrain.distributed.strategy import Strategy
from xltrain.engine.optim import Modes


class WeightViews:
    def __init__(self, strategy: Strategy, modes: Modes, stand_ins: Callable[[], dict[str, Tensor]]) -> None:
        self._strategy = strategy
        self._weights = strategy.weights
        self._modes = modes
        self._stand_ins = stand_ins

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        """Lend the task the weights that are validated."""
        stand_ins = self._stand_ins()
        weights = stand_ins | self._strategy.synced_buffers(stand_ins)
        with self._modes.evaluating(), self._weights.swapped(weights):
            yield

    def model(self) -> dict[str, Any]:
        """The task's `state_dict`, as a checkpoint has it."""
        model = self._weights.state_dict()
        if self._modes.switched:
            with self._modes.evaluating():
                model.update({name: value.detach().clone() for name, value in self._modes.among(model).items()})
        model.update(self._strategy.synced_buffers())
        return model

    def trained_weights(self) -> dict[str, Tensor]:
        """The weights that training goes on from, where `model` has others."""
        if not self._modes.switched:
            return {}
        return self._modes.among(self._weights.state_dict())

    def evaluation_weights(self) -> dict[str, Tensor]:
        """What validation puts in the place of some of `model`."""
        stand_ins = self._stand_ins()
        agreed = self._strategy.synced_buffers(stand_ins)
        return {name: agreed.get(name, value) for name, value in stand_ins.items()}

    def settle(self) -> None:
        """Leave the task with `model`, on every process."""
        self._modes.eval()
        self._weights.assign(self._strategy.synced_buffers())


class TrainingFlags:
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


_MOST_ROWS = 200


class ModelSummary:
    """A parameter is trained if it wants a gradient and an optimizer has it. Tied ones count once."""

    def __init__(self, task: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._task = task
        params = [param for each in optimizers for group in each.param_groups for param in group["params"]]
        self._trained = {id(param) for param in params if param.requires_grad}

    def line(self) -> str:
        total, trained = self._count(self._task.parameters())
        line = f"parameters: {total:,} ({trained:,} trained, {total - trained:,} frozen)"
        if any(map(is_lazy, self._task.parameters())):
            line += ", and those of lazy modules"
        return line

    def table(self) -> str:
        """As Markdown. Indented, it is a code block, in which no name is read as markup."""
        rows = [("module", "class", "parameters", "trained")]
        for name, module in self._modules():
            total, trained = self._count(module.parameters())
            rows.append((name or "(all)", type(module).__name__, f"{total:,}", f"{trained:,}"))
        names, kinds, totals, parts = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(f"    {a:<{names}}  {b:<{kinds}}  {c:>{totals}}  {d:>{parts}}" for a, b, c, d in rows)

    def _modules(self) -> list[tuple[str, nn.Module]]:
        """As many levels as fit."""
        modules = list({uncompiled_name(name): module for name, module in self._task.named_modules()}.items())
        depths = sorted(name.count(".") for name, _ in modules)
        if len(modules) <= _MOST_ROWS:
            return modules
        too_deep = max(depths[_MOST_ROWS], 1)
        return [(name, module) for name, module in modules if name.count(".") < too_deep]

    def _count(self, params: Iterable[nn.Parameter]) -> tuple[int, int]:
        sizes = {id(param): param.numel() for param in params if not is_lazy(param)}
        return sum(sizes.values()), sum(size for key, size in sizes.items() if key in self._trained)
