"""How large a task is: a line for the console, and a table of its modules for the trackers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from xltrain._utils.weight_names import uncompiled_name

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
