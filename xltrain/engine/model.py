"""What a fit tracks about the model besides training it: the weights to validate and save, frozen parts, its size."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from xltrain._utils.console import first_few
from xltrain._utils.parameters import params_of
from xltrain._utils.weight_names import uncompiled_name
from xltrain.distributed.strategy import Strategy
from xltrain.engine.hooks import HookRunner
from xltrain.engine.optim import OptimizerModes
from xltrain.hooks import Run

_MAX_SUMMARY_ROWS = 200


class WeightViews:
    """The weights as validation, checkpoints and the user must see them. All methods are collectives.

    They differ from the weights being trained where buffers differ between ranks (BatchNorm), where an optimizer has
    an eval mode (schedule-free), and where a callback has evaluation weights (EMA).
    """

    def __init__(self, strategy: Strategy, modes: OptimizerModes, hooks: HookRunner) -> None:
        self._strategy = strategy
        self._weights = strategy.weights
        self._modes = modes
        self._hooks = hooks

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        """Swap in the weights to validate, for the block."""
        replacements = self._hooks.evaluation_weights()
        weights = replacements | self._strategy.synced_buffers(replacements)
        with self._modes.evaluating(), self._weights.swapped(weights):
            yield

    def model(self) -> dict[str, Any]:
        """The task's `state_dict`, as a checkpoint has it."""
        model = self._weights.state_dict()
        if self._modes.switchable:
            with self._modes.evaluating():
                model.update({name: value.detach().clone() for name, value in self._modes.affected(model).items()})
        model.update(self._strategy.synced_buffers())
        return model

    def trained_weights(self) -> dict[str, Tensor]:
        """The weights that training continues from, where they differ from `model`."""
        if not self._modes.switchable:
            return {}
        return self._modes.affected(self._weights.state_dict())

    def evaluation_weights(self) -> dict[str, Tensor]:
        """The entries of `model` that validation replaces."""
        replacements = self._hooks.evaluation_weights()
        synced = self._strategy.synced_buffers(replacements)
        return {name: synced.get(name, value) for name, value in replacements.items()}

    def apply_to_task(self) -> None:
        """After training, give the task the weights of `model`, on every process."""
        self._modes.eval()
        self._weights.assign(self._strategy.synced_buffers())


class TrainingFlags:
    """The `requires_grad` and `training` flags that have changed since the fit began, which a resume must restore."""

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


class ModelSummary:
    """Counts parameters, for the console and the trackers. Tied ones count once."""

    def __init__(self, task: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._task = task
        self._trained = _trained_ids(optimizers)

    def line(self) -> str:
        total, trained = self._count(self._task.parameters())
        line = f"parameters: {total:,} ({trained:,} trained, {total - trained:,} frozen)"
        if any(map(is_lazy, self._task.parameters())):
            line += ", and those of lazy modules"
        return line

    def table(self) -> str:
        """A table of the modules, as a Markdown code block, in which no name is read as markup."""
        rows = [("module", "class", "parameters", "trained")]
        for name, module in self._modules():
            total, trained = self._count(module.parameters())
            rows.append((name or "(all)", type(module).__name__, f"{total:,}", f"{trained:,}"))
        names, kinds, totals, parts = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(f"    {a:<{names}}  {b:<{kinds}}  {c:>{totals}}  {d:>{parts}}" for a, b, c, d in rows)

    def _modules(self) -> list[tuple[str, nn.Module]]:
        """The modules down to the greatest depth that fits in the table."""
        modules = list({uncompiled_name(name): module for name, module in self._task.named_modules()}.items())
        depths = sorted(name.count(".") for name, _ in modules)
        if len(modules) <= _MAX_SUMMARY_ROWS:
            return modules
        too_deep = max(depths[_MAX_SUMMARY_ROWS], 1)
        return [(name, module) for name, module in modules if name.count(".") < too_deep]

    def _count(self, params: Iterable[nn.Parameter]) -> tuple[int, int]:
        sizes = {id(param): param.numel() for param in params if not is_lazy(param)}
        return sum(sizes.values()), sum(size for key, size in sizes.items() if key in self._trained)


def warn_of_eval_mode(run: Run) -> None:
    """Warn of parts that are about to be trained in eval mode, as pretrained models often are when loaded."""
    names = _in_eval_mode(run.task, type(run.task).__name__, _trained_ids(run.optimizers))
    if names:
        run.warn(
            f"All of {first_few(names)} is in eval() mode, and stays so: dropout is off and BatchNorm is frozen. "
            "Pretrained models often load that way. If that isn't meant, call .train() where you build it.",
            "eval mode",
        )


def _in_eval_mode(module: nn.Module, name: str, trained: set[int], is_task: bool = True) -> list[str]:
    """The largest parts whose trained layers are all in eval mode. One layer, such as a BatchNorm, is so by intent."""
    layers = [each for each in module.modules() if any(id(p) in trained for p in each.parameters(recurse=False))]
    if not layers or (layers == [module] and not is_task):
        return []
    if not any(layer.training for layer in layers):
        return [name] if is_task or not module.training else []
    children = module.named_children()
    return [found for key, child in children for found in _in_eval_mode(child, f"{name}.{key}", trained, False)]


def _trained_ids(optimizers: Sequence[Optimizer]) -> set[int]:
    """The parameters that require a gradient and belong to an optimizer."""
    return {id(param) for optimizer in optimizers for param in params_of(optimizer) if param.requires_grad}
