"""Tensor parallelism on processes, as in Megatron-LM: the ranks of a group hold slices of a layer, and share a batch.

A `colwise` layer gives each rank some of its output features, and a `rowwise` layer takes those and all-reduces its
result. Activations are plain tensors, and FSDP shards each slice over the data-parallel ranks. `region_checks` refuses
a plan under which the code between those layers would compute something else.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Placement, Replicate, Shard
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from xltrain.distributed.fsdp import region_checks
from xltrain.distributed.fsdp.dtensor import chunk_of, to_local
from xltrain.distributed.fsdp.proxy import Slot
from xltrain.distributed.fsdp.tensor_group import GatherFeatures, Sum, SumGradient, TensorGroup
from xltrain.distributed.tensor_plan import SPLIT_DIMS, SUMMED, TensorPlan
from xltrain.errors import ConfigError

_MAX_JOINED_ELEMENTS = 1 << 20
"""Smaller gradients are all-reduced together, in a copy."""
_PLAIN_FORWARDS = nn.Linear.forward, nn.Embedding.forward


class TensorParallel:
    """The split layers of one task.

    Attributes:
        plan: What is split.
        group: The ranks that hold the other slices.
        slots: By the name of a split parameter, where its layers look for this rank's slice. The modules themselves
            keep the `DTensor`, so that code which reads a weight cannot take a slice for the whole.
    """

    def __init__(self, task: nn.Module, plan: TensorPlan, group: TensorGroup) -> None:
        self.plan, self.group = plan, group
        self.slots: dict[str, list[Slot]] = {name: [] for name in plan.split_dims}
        self._task = task
        self._layers = [
            SplitLayer(name, task.get_submodule(name), style, group)
            for name, style in plan.styles.items()
            if style != SUMMED
        ]
        names = {id(param): name for name, param in task.named_parameters()}
        for layer in self._layers:
            for key, param in layer.module.named_parameters(recurse=False):
                if key in SPLIT_DIMS[layer.style]:
                    self.slots[names[id(param)]].append((layer.slices, key))
        summed = [task.get_submodule(name) for name, style in plan.styles.items() if style == SUMMED]
        self._summed = {names[id(param)] for module in summed for param in module.parameters()}
        self._regions = list(map(self._describe_region, plan.regions))
        self._untried = {region.kind for region in self._regions}
        self._trial: region_checks.Trial | None = None
        self._kinds_of_pass: set[Hashable] = set()
        self._unchecked: set[SplitLayer] = set()
        self._checks_next_input = self._has_new_layer = self._is_compiled = self._in_region = False
        self._last_input: tuple[Tensor, Tensor] | None = None

    def wrap_modules(self) -> list[Callable[[], None]]:
        """Route the calls of split layers and of their regions through here. Returns what undoes that."""
        undo = [_Route(layer.module, functools.partial(self._call_layer, layer)).undo for layer in self._layers]
        for region in self._regions:
            module = self._task.get_submodule(region.name)
            undo.append(_Route(module, functools.partial(self._call_region, region)).undo)
        return undo

    def placement(self, name: str) -> Placement:
        """How the parameter of that name lies on the group's ranks."""
        return Shard(self.plan.split_dims[name]) if name in self.plan.split_dims else Replicate()

    def begin_another_run(self) -> None:
        self._kinds_of_pass.clear()

    def begin_pass(self, function: Hashable | None, in_bf16: bool) -> bool:
        """Before a forward pass of a step `function`, or with None outside the steps. All of the group call it.

        Returns whether it is the first of its kind, in which the layers are checked, so that it must not be compiled.
        """
        self.group.share_rng_state()
        self.group.in_bf16, self._checks_next_input = in_bf16, function is None
        self._has_new_layer = self._is_compiled = False
        kind = function, torch.is_grad_enabled(), tuple(param.requires_grad for param in self._task.parameters())
        if kind in self._kinds_of_pass:
            return False
        self._kinds_of_pass.add(kind)
        self._unchecked = set(self._layers)
        return True

    def check_loss(self, loss: Tensor, params: Iterable[tuple[str, Tensor]], is_due: bool) -> None:
        """Refuse a wrong loss or wrong gradients, if a check `is_due` or the pass has made a layer's first call.

        `params` are those that the pass has computed with, and their names.
        """
        if not (is_due or self._has_new_layer):
            return
        if not self._is_compiled:  # A compiled graph hides the collectives.
            region_checks.check_gradient_paths(loss, params, self.plan.split_dims.keys() | self._summed)
        self.group.check_same(loss, "losses")

    def reduce_gradients(self) -> None:
        """Once a step, give the group the same gradients of the parameters that it has not split.

        Inside a region, a rank has its own features' share, and the shares are summed. Elsewhere each has it all, but
        kernels that are not deterministic would let the copies drift apart, so those are averaged.
        """
        small: dict[torch.dtype, list[Tensor]] = {}
        for name, param in self._task.named_parameters():
            if param.grad is None or name in self.plan.split_dims:
                continue
            grad = to_local(param.grad)
            if name not in self._summed:
                grad /= self.plan.size
            if grad.numel() > _MAX_JOINED_ELEMENTS:
                self.group.sum(grad)
            else:
                small.setdefault(grad.dtype, []).append(grad)
        for grads in small.values():
            sums = self.group.sum(torch.cat([grad.flatten() for grad in grads]))
            for grad, total in zip(grads, sums.split([grad.numel() for grad in grads]), strict=True):
                grad.copy_(total.view_as(grad))

    def _describe_region(self, name: str) -> _Region:
        modules = set(self._task.get_submodule(name).modules())
        colwise = [layer.module for layer in self._layers if layer.style == "colwise" and layer.module in modules]
        is_uneven = any(module.out_features % self.plan.size for module in colwise)
        return _Region(name, region_checks.kind_of(self._task, self.plan, name), is_uneven)

    def _call_region(self, region: _Region, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and region.kind in self._untried and self._trial is None:
            self._trial = region_checks.Trial(self._task, self.plan, region.name, self.group)
            try:
                self._trial.run(forward, args, kwargs)
            finally:
                self._trial = None
            self._untried.remove(region.kind)
        was_in_region, self._in_region = self._in_region, True
        try:
            output = forward(*args, **kwargs)
        finally:
            self._in_region, self._last_input = was_in_region, None
        if region.is_uneven:  # A dropout in it draws fewer numbers on the last rank.
            self.group.share_rng_state()
        return output

    def _call_layer(self, layer: SplitLayer, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if layer.is_plain:
            return self._compute(layer, *args, **kwargs)
        with _UsesOfWeight(layer.module, functools.partial(self._compute, layer)):
            return forward(*args, **kwargs)

    def _compute(self, layer: SplitLayer, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            self._is_compiled = True
        elif self._trial is not None:
            return self._trial.stand_in(layer.name, input, layer.slices["weight"])
        else:
            self._check(layer, input)
        if layer.style == "embedding_rowwise":
            return layer.look_up(input)
        if layer.style != "rowwise":
            input = self._summing_gradient(input)
        return layer.multiply(input)

    def _summing_gradient(self, input: Tensor) -> Tensor:
        """A region's layers that take the same input, as the query's, key's and value's do, share one all-reduce."""
        if not (input.requires_grad and torch.is_grad_enabled()):
            return input
        if self._last_input is not None and self._last_input[0] is input:
            return self._last_input[1]
        output: Tensor = SumGradient.apply(input, self.group.device_group)
        if self._in_region:
            self._last_input = input, output
        return output

    def _check(self, layer: SplitLayer, input: Tensor) -> None:
        if layer.style in ("colwise", "rowwise") and not self._in_region:
            raise ConfigError(
                f"The plan has {layer.name} as {layer.style}, but it is called outside the forward of the module that "
                "holds it and its partner. Call that module, or use colwise_gather_output and rowwise_split_input."
            )
        if layer not in self._unchecked and not self._checks_next_input:
            return
        self._unchecked.discard(layer)
        self._checks_next_input, self._has_new_layer = False, True
        if layer.style != "rowwise":
            self.group.check_same(input, f"inputs to {layer.name}")


@dataclass
class _Region:
    """One of `TensorPlan.regions`. It `is_uneven` if the ranks have different numbers of its features."""

    name: str
    kind: str
    is_uneven: bool


class _Route:
    """As `wrap_forward`, but with a method. TorchDynamo would compile each block anew for any other callable."""

    def __init__(self, module: nn.Module, wrapper: Callable[..., Any]) -> None:
        self._module, self._wrapper = module, wrapper
        self._own = vars(module).get("forward")
        self._inner = self._own or functools.partial(type(module).forward, module)  # torch 2.9 guards on bound ones.
        vars(module)["forward"] = self.forward

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._inner, *args, **kwargs)

    def undo(self) -> None:
        del vars(self._module)["forward"]
        if self._own is not None:
            vars(self._module)["forward"] = self._own


class SplitLayer:
    """An `nn.Linear` or `nn.Embedding`, as computed from this rank's `slices` of its parameters."""

    def __init__(self, name: str, module: Any, style: str, group: TensorGroup) -> None:
        self.name, self.module, self.style = name, module, style
        self.slices: dict[str, Tensor] = {}
        self.is_plain = "forward" not in vars(module) and type(module).forward in _PLAIN_FORWARDS
        self._group = group.device_group
        self._features: int = module.weight.shape[SPLIT_DIMS[style]["weight"]]
        own = chunk_of(self._features, group.size, group.rank)
        self._start, self._stop = own.start, own.stop

    def multiply(self, input: Tensor) -> Tensor:
        weight = self.slices["weight"]
        if self.style == "colwise":
            return F.linear(input, weight, self.slices.get("bias"))
        output: Tensor
        if self.style == "colwise_gather_output":
            own = F.linear(input, weight, self.slices.get("bias"))
            output = GatherFeatures.apply(own, self._group, self._start, self._features)
            return output
        if self.style == "rowwise_split_input":
            input = input[..., self._start : self._stop]
        output, bias = Sum.apply(F.linear(input, weight), self._group), self.module.bias
        return output if bias is None else output + bias.to(output.dtype)

    def look_up(self, ids: Tensor) -> Tensor:
        start, stop, padding = self._start, self._stop, self.module.padding_idx
        # An id that no rank has is left as it is, so that it raises.
        elsewhere = ((ids >= 0) & (ids < start)) | ((ids >= stop) & (ids < self._features))
        own_padding = padding - start if padding is not None and start <= padding < stop else None
        rows = F.embedding((ids - start).masked_fill(elsewhere, 0), self.slices["weight"], own_padding)
        output: Tensor = Sum.apply(rows.masked_fill(elsewhere[..., None], 0), self._group)
        return output


class _UsesOfWeight(TorchFunctionMode):
    """Takes over the lookup or the product in a layer with a `forward` of its own, as Gemma's embedding has."""

    def __init__(self, module: Any, compute: Callable[[Tensor], Tensor]) -> None:
        self._module, self._compute = module, compute

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_lookup = func is F.embedding and args[1] is self._module.weight
        is_product = func is F.linear and len(args) == 3 and args[1] is self._module.weight
        if is_lookup or (is_product and args[2] is self._module.bias):
            return self._compute(args[0])
        return func(*args, **kwargs or {})
