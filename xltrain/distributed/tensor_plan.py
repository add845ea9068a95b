"""`TensorPlan`: which of a task's layers tensor parallelism splits, and along which dimension.

One plan serves processes (`fsdp/tensor_parallel.py`) and XLA (`spmd.py`). The styles have Hugging Face's names.
"""

from __future__ import annotations

import fnmatch
import inspect
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from xltrain._utils.console import nearest
from xltrain._utils.weight_names import uncompiled_name
from xltrain.distributed.blocks import has_forward
from xltrain.errors import ConfigError
from xltrain.settings import Fsdp

SUMMED = "replicated_with_grad_allreduce"
SPLIT_DIMS: dict[str, dict[str, int]] = {
    "colwise": {"weight": 0, "bias": 0},
    "colwise_gather_output": {"weight": 0, "bias": 0},
    "rowwise": {"weight": 1},
    "rowwise_split_input": {"weight": 1},
    "embedding_rowwise": {"weight": 0},
    SUMMED: {},
}
"""For each style, the dimension along which it splits each of a layer's parameters."""

_PARTNERS = {"colwise": "rowwise", "rowwise": "colwise"}
_WITHOUT_PARTNER = {"colwise": "colwise_gather_output", "rowwise": "rowwise_split_input"}
_STYLES_BY_TIED_DIM = {
    (nn.Embedding, 0): "embedding_rowwise",
    (nn.Linear, 0): "colwise_gather_output",
    (nn.Linear, 1): "rowwise_split_input",
}


@dataclass(frozen=True)
class TensorPlan:
    """A plan that fits its task. Modules and parameters go by their names in that task.

    Attributes:
        size: Over how many devices a layer is split.
        styles: The style of each planned module.
        split_dims: For each split parameter, the dimension.
        regions: The smallest modules that hold a `colwise` layer and a `rowwise` one, such as an attention or an MLP.
            Between those layers, each device has only its part of the features.
    """

    size: int
    styles: dict[str, str]
    split_dims: dict[str, int]
    regions: list[str]


def plan_for(task: nn.Module, fsdp: Fsdp) -> TensorPlan | None:
    """The plan of `fsdp`, or else the task's own; None without tensor parallelism. Refuses one that does not fit."""
    if fsdp.tensor == 1:
        return None
    modules = {name: module for name, module in task.named_modules() if name}
    matched = _declared_styles(task, "") if fsdp.plan is None else _match(fsdp.plan, task, "", "parallel.plan")
    styles = {}
    for name, style in matched.items():
        _check_heads(name, style, modules[name], task.get_submodule(name.rpartition(".")[0]), fsdp.tensor)
        styles.update(_through_lora(name, style, modules[name]))
    for name, style in styles.items():
        _check_layer(name, style, modules[name], fsdp.tensor)
    planned, split_dims = set(styles), _follow_ties(task, styles)
    for name, style in styles.items():
        if name not in planned:
            _check_layer(name, style, modules[name], fsdp.tensor)
    if not split_dims:
        raise ConfigError(
            f"parallel.tensor={fsdp.tensor} needs a plan, and no module of {type(task).__name__} has a tp_plan that "
            "splits a layer. Name the layers, as in 'parallel.plan={mlp.up:colwise,mlp.down:rowwise}'."
        )
    return TensorPlan(fsdp.tensor, styles, split_dims, _find_regions(task, styles))


def _match(plan: Mapping[str, str | None], owner: nn.Module, prefix: str, source: str) -> dict[str, str]:
    """The styles of the modules in `owner`, whose own name is `prefix`. `source` is what errors call the plan.

    A pattern matches a whole name in `owner`, or its last parts. The last one that matches a module wins.
    """
    modules = [name for name, _ in owner.named_modules() if name]
    styles: dict[str, str | None] = {}
    for pattern, style in plan.items():
        names = [name for name in modules if _matches(name, pattern) or _matches(name, f"*.{pattern}")]
        if not names and style is not None:
            patterns = {re.sub(r"(?<![^.])\d+(?![^.])", "*", uncompiled_name(name)) for name in modules}
            raise ConfigError(
                f"{source} has {pattern!r}, which is not the name of one of the modules, nor the end of one. Try "
                f"{nearest(pattern, sorted(patterns), 0)}, or give it the style null."
            )
        styles.update(dict.fromkeys(names, style))
    return {prefix + name: style for name, style in styles.items() if style is not None}


def _declared_styles(module: nn.Module, prefix: str) -> dict[str, str]:
    """By the outermost `tp_plan`s. A wrapper that only passes attributes on, as PEFT's do, has none."""
    declared = inspect.getattr_static(module, "tp_plan", None)
    plan: Any = declared and module.tp_plan
    if not plan:
        children = [_declared_styles(child, f"{prefix}{name}.") for name, child in module.named_children()]
        return {name: style for styles in children for name, style in styles.items()}
    if not isinstance(declared, property):
        return _match(plan, module, prefix, f"{type(module).__name__}.tp_plan")
    # Hugging Face's plans are properties. They have whole names, also of layers that this configuration lacks.
    styles = {}
    for pattern, style in plan.items():
        styles.update({prefix + name: style for name, _ in module.named_modules() if _matches(name, pattern)})
        if name := next((name for name, _ in module.named_parameters() if _matches(name, pattern)), None):
            raise ConfigError(
                f"The model's tp_plan splits the parameter {name} by itself, as {style}, but xltrain splits only whole "
                "linear layers and embeddings. Name those in parallel.plan, and the rest stays whole."
            )
    return styles


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(uncompiled_name(name), pattern)


def _through_lora(name: str, style: str, module: nn.Module) -> dict[str, str]:
    """In a layer that PEFT has wrapped, the style goes to the base layer, and to the adapters' factor on its side."""
    children = dict(module.named_children())
    if not {"base_layer", "lora_A", "lora_B"} <= children.keys():
        return {name: style}
    factor = "lora_B" if style.startswith("colwise") else "lora_A"
    adapters = [f"{name}.{factor}.{adapter}" for adapter, _ in children[factor].named_children()]
    return dict.fromkeys([f"{name}.base_layer", *adapters], style)


def _check_heads(name: str, style: str, layer: nn.Module, parent: nn.Module, size: int) -> None:
    """Give the cause of the commonest misfit. On processes, a region's first call finds it in any model."""
    head_dim, features = vars(parent).get("head_dim"), vars(layer).get("out_features")
    if style != "colwise" or type(head_dim) is not int or not features or features % head_dim:
        return
    if (heads := features // head_dim) % size:
        fitting = max(each for each in range(1, size) if heads % each == 0)
        raise ConfigError(
            f"parallel.tensor={size} must divide the number of attention heads, and {name} has {heads}. Try "
            f"parallel.tensor={fitting}, or a parallel.plan that leaves attention whole."
        )


def _check_layer(name: str, style: str, layer: nn.Module, size: int) -> None:
    if style not in SPLIT_DIMS:
        raise ConfigError(
            f"The plan has {name} as {style!r}, but the styles are {', '.join(SPLIT_DIMS)}. Give one of those names "
            "in parallel.plan, or leave that layer out."
        )
    if style == SUMMED:
        return
    if style == "embedding_rowwise":
        kind, fits = (
            "nn.Embedding",
            isinstance(layer, nn.Embedding) and not (layer.scale_grad_by_freq or layer.max_norm),
        )
    else:
        kind, fits = "nn.Linear", type(layer).forward is nn.Linear.forward
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    if not fits or weight is None:
        raise ConfigError(
            f"The plan has {name} as {style}, which takes a plain {kind}, but that is a {type(layer).__name__}. Give "
            "a parallel.plan without it, and it stays whole."
        )
    features = weight.shape[SPLIT_DIMS[style]["weight"]]
    if -(-features // size) * (size - 1) >= features:
        raise ConfigError(
            f"The plan has {name} as {style}, but its {features} features are too few to split over "
            f"parallel.tensor={size} devices. Give a parallel.plan without it, and it stays whole."
        )


def _follow_ties(task: nn.Module, styles: dict[str, str]) -> dict[str, int]:
    """The split parameters' dimensions. A layer that shares a weight with a planned one is added to the `styles`."""
    names = {id(param): name for name, param in task.named_parameters()}
    holders: dict[str, list[tuple[str, nn.Module, str]]] = defaultdict(list)
    for name, module in task.named_modules():
        for key, param in module.named_parameters(recurse=False):
            holders[names[id(param)]].append((name, module, key))
    split_dims = {}
    for param_name, tied in holders.items():
        planned = [SPLIT_DIMS[styles[name]].get(key) for name, _, key in tied if name in styles]
        if (dim := next((each for each in planned if each is not None), None)) is None:
            continue
        split_dims[param_name] = dim
        for name, module, key in tied:
            kind = nn.Embedding if isinstance(module, nn.Embedding) else type(module)
            style = styles.get(name) or _STYLES_BY_TIED_DIM.get((kind, dim))
            if style is None or SPLIT_DIMS[style].get(key) != dim:
                raise ConfigError(
                    f"The plan splits {param_name} along dimension {dim}, but it is tied to {name or 'the task'}, "
                    "which cannot be split so. Give a parallel.plan with all the tied layers alike, or with none."
                )
            styles[name] = style
    return split_dims


def _find_regions(task: nn.Module, styles: dict[str, str]) -> list[str]:
    regions: dict[str, None] = {}
    for name, style in styles.items():
        if style in _PARTNERS:
            partners = [other for other, its_style in styles.items() if its_style == _PARTNERS[style]]
            around = set().union(*map(_ancestors, partners))
            region = next(
                (each for each in _ancestors(name) if each in around and has_forward(task.get_submodule(each))), None
            )
            if region is None:
                raise ConfigError(
                    f"The plan has {name} as {style}, but no module's forward holds both it and a {_PARTNERS[style]} "
                    f"layer. Keep the two in one, such as an nn.Sequential, or make it {_WITHOUT_PARTNER[style]}."
                )
            regions[region] = None
    for name, style in styles.items():
        if style == SUMMED and regions.keys().isdisjoint(_ancestors(name)):
            raise ConfigError(
                f"The plan has {name} as {SUMMED}, which is for a layer between a colwise and a rowwise one. Leave it "
                "out of parallel.plan."
            )
    return list(regions)


def _ancestors(name: str) -> list[str]:
    """The names of the modules that hold this one, from its parent to the task."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in reversed(range(len(parts)))]
