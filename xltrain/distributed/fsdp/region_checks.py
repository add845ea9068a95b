"""Refuses a tensor-parallel plan under which a region would silently compute something else, or get wrong gradients.

Between its `colwise` and `rowwise` layers, a region's own code runs on one rank's part of the features. That is right
only if it treats those parts apart, as attention does its heads, and an activation function each feature.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xltrain._utils.batches import columns
from xltrain._utils.console import first_few
from xltrain._utils.weight_names import uncompiled_name
from xltrain.distributed.fsdp.dtensor import chunk_of
from xltrain.distributed.fsdp.tensor_group import GatherFeatures, Sum, SumGradient, TensorGroup
from xltrain.distributed.tensor_plan import SUMMED, TensorPlan
from xltrain.errors import ConfigError

_ENTRY = f"{SumGradient.__name__}Backward"
_EXITS = f"{Sum.__name__}Backward", f"{GatherFeatures.__name__}Backward"
_OUTPUT = "its output"


def kind_of(task: nn.Module, plan: TensorPlan, region: str) -> str:
    """Equal for regions that need only one trial between them, as the MLPs of a transformer do."""
    module = task.get_submodule(region)
    layers = module.named_modules(prefix=region)
    layout = [(name.removeprefix(region), type(layer), plan.styles.get(name)) for name, layer in layers]
    return str([*layout, *(param.shape for param in module.parameters())])


class Trial:
    """Runs a region on whole features, and then on each rank's part, to see whether its layers get the same inputs.

    Fixed noise stands in for the split layers' outputs. So a trial needs no collective, and weights that begin at zero
    hide nothing. It runs in eval mode, on copies of the arguments, and leaves the module as it was.
    """

    def __init__(self, task: nn.Module, plan: TensorPlan, region: str, group: TensorGroup) -> None:
        self._task, self._plan, self._region, self._group = task, plan, region, group
        self._rank: int | None = None
        """Whose part is being tried; None for the whole."""
        self._inputs: list[tuple[str, Tensor]] = []

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> None:
        whole = self._record(forward, args, kwargs)
        for rank in range(self._plan.size):
            self._rank = rank
            try:
                split = self._record(forward, args, kwargs)
            except (RuntimeError, ValueError, IndexError, AssertionError) as error:
                raise self._misfit(f"it raises {type(error).__name__}: {str(error).rstrip('.')}") from error
            for (name, expected), (_, found) in zip(whole, split, strict=False):
                self._compare(name, expected, found)

    def stand_in(self, name: str, input: Tensor, weight: Tensor) -> Tensor:
        """What the split layer of that name returns during the trial. `weight` is its slice."""
        layer: Any = self._task.get_submodule(name)
        style, device = self._plan.styles[name], input.device.type
        self._inputs.append((name, input.clone()))
        if style == "embedding_rowwise":
            shape, dtype = (*input.shape, layer.embedding_dim), weight.dtype
        else:
            shape = *input.shape[:-1], layer.out_features
            dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        generator = torch.Generator(input.device).manual_seed(len(self._inputs))
        noise = torch.randn(shape, generator=generator, dtype=dtype, device=input.device)
        return self._own_part(noise).contiguous() if style == "colwise" else noise

    def _own_part(self, features: Tensor) -> Tensor:
        if self._rank is None:
            return features
        return features[..., chunk_of(features.shape[-1], self._plan.size, self._rank)]

    @torch.no_grad()
    def _record(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> list[tuple[str, Tensor]]:
        """The input of each planned layer that the region calls, and last its first output."""
        self._inputs = []
        region = self._task.get_submodule(self._region)
        with _CopyingTensors():
            args, kwargs = copy.deepcopy((args, kwargs), {id(module): module for module in self._task.modules()})
        with self._group.fork_rng(), _evaluating(region), contextlib.ExitStack() as hooks:
            for name, layer in region.named_modules(prefix=self._region):
                if self._plan.styles.get(name) == SUMMED:
                    hooks.enter_context(
                        layer.register_forward_hook(lambda _, __, out, name=name: self._note(name, out))
                    )
            self._note(_OUTPUT, forward(*args, **kwargs))
        return self._inputs

    def _note(self, name: str, value: Any) -> None:
        self._inputs += [(name, each.clone()) for each in columns(value) if isinstance(each, Tensor)][:1]

    def _compare(self, name: str, whole: Tensor, split: Tensor) -> None:
        style = self._plan.styles.get(name)
        if style == SUMMED:
            if whole.shape == split.shape:
                raise ConfigError(
                    f"The plan has {name} as {SUMMED}, but it works on whole features, so the sum would multiply its "
                    "gradient. Leave it out of parallel.plan."
                )
            return
        expected = (self._own_part(whole) if style == "rowwise" else whole).float()
        tolerance = self._group.tolerance(whole.dtype) * expected.norm()
        if expected.shape != split.shape or (split - expected).norm() > tolerance:
            raise self._misfit(f"{name if style is None else 'the input of ' + name} comes out differently")

    def _misfit(self, symptom: str) -> ConfigError:
        layers = self._task.get_submodule(self._region).named_modules(prefix=self._region)
        planned = [f"{name} as {self._plan.styles[name]}" for name, _ in layers if name in self._plan.styles]
        return ConfigError(
            f"The plan does not fit {self._region or 'the task'}: on 1/{self._plan.size} of the features, {symptom}. "
            f"It has {first_few(planned, 6)}. A rowwise layer must take what colwise ones give. "
            "Between them, the code must treat each head or feature by itself, and take their "
            "number from the shapes, as in x.view(rows, length, -1, head_dim); and parallel.tensor must divide that "
            "of the heads. For a fused projection, or a norm over all features, use colwise_gather_output and "
            "rowwise_split_input in parallel.plan, which fit any code."
        )


class _CopyingTensors(TorchFunctionMode):
    """Lets `copy.deepcopy` copy tensors that have a gradient function, as those in a key-value cache do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].detach().clone() if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})


@contextlib.contextmanager
def _evaluating(region: nn.Module) -> Iterator[None]:
    """Eval mode, after which the modules have their attributes and buffers back."""
    attributes = [(vars(module), dict(vars(module))) for module in region.modules()]
    buffers = [(name, buffer, buffer.clone()) for name, buffer in region.named_buffers()]
    for module in region.modules():
        module.training = False
    try:
        yield
    finally:
        for now, before in attributes:
            now.clear()
            now.update(before)
        for name, buffer, values in buffers:
            owner, _, key = name.rpartition(".")
            setattr(region.get_submodule(owner), key, buffer)
            if not buffer.equal(values):
                buffer.copy_(values)


def check_gradient_paths(loss: Tensor, params: Iterable[tuple[str, Tensor]], takes_shares: Collection[str]) -> None:
    """Refuse a graph in which something would get one rank's share of its gradient, or the sum of whole gradients.

    From an exit of the split layers back to an entry, each rank has its share of the gradient, and elsewhere the whole.
    `takes_shares` names the `params` that belong between the two: those that are split, and those that are summed.
    """
    names = {id(param): name for name, param in params}
    pending: list[tuple[Any, bool]] = [(loss.grad_fn, False)] if loss.grad_fn else []
    seen = set(pending)
    for node, is_share in pending:
        if hasattr(node, "variable"):  # It is an AccumulateGrad node.
            name = names.get(id(node.variable), "An input")
            if (name in takes_shares) != is_share:
                raise _gets_a_share(uncompiled_name(name)) if is_share else _gets_the_whole()
        elif node.name() == _ENTRY:
            if not is_share:
                raise _gets_the_whole()
            is_share = False
        elif node.name() in _EXITS:
            if is_share:
                raise _gets_a_share("An earlier layer's whole output")
            is_share = True
        children = [(child, is_share) for child, _ in node.next_functions if child and (child, is_share) not in seen]
        seen.update(children)
        pending += children


def _gets_a_share(what: str) -> ConfigError:
    return ConfigError(
        f"{what} acts on the split features between a colwise and a rowwise layer, so each rank would get only its "
        f"share of the gradient. If it is of a layer that works on those alone, as a norm of each head does, add that "
        f"to parallel.plan as {SUMMED}. If not, use colwise_gather_output and rowwise_split_input there."
    )


def _gets_the_whole() -> ConfigError:
    return ConfigError(
        "The loss uses something from between a colwise and a rowwise layer, as a penalty on activations or on "
        "attention weights does, but each rank has only a part of those features. Use colwise_gather_output and "
        "rowwise_split_input there, in parallel.plan."
    )
