"""Tensor parallelism on processes, as in Megatron-LM: the ranks of a group hold slices of a layer, and share a batch.

A `colwise` layer gives each rank some of its output features, and a `rowwise` layer takes those and all-reduces its
result. Activations are plain tensors, and FSDP shards each slice over the data-parallel ranks. `region_checks` refuses
a plan under which the code between those layers would compute something else.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import Placement, Replicate, Shard
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from xltrain.distributed.fsdp import region_checks
from xltrain.distributed.fsdp.dtensor import chunk_of, to_local
from xltrain.distributed.fsdp.proxy import Slot
from xltrain.distributed.fsdp.tensor_group import TensorGroup
from xltrain.distributed.tensor_plan import SPLIT_DIMS, SUMMED, TensorPlan
from xltrain.errors import ConfigError

_MAX_JOINED_ELEMENTS = 1 << 20
"""Smaller gradients are all-reduced together, in a copy."""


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
        self._untried = {region_checks.kind_of(task, plan, name) for name in plan.regions}
        self._trial: region_checks.Trial | None = None
        self._kinds_of_pass: set[Hashable] = set()
        self._unchecked: set[SplitLayer] = set()
        self._checks_next_input = self._in_region = False
        self._last_input: tuple[Tensor, Tensor] | None = None

    def wrap_modules(self) -> list[Callable[[], None]]:
        """Route the calls of split layers and of their regions through here. Returns what undoes that."""
        undo = [_Route(layer.module, functools.partial(self._call_layer, layer)).undo for layer in self._layers]
        for name in self.plan.regions:
            call = functools.partial(self._call_region, name, region_checks.kind_of(self._task, self.plan, name))
            undo.append(_Route(self._task.get_submodule(name), call).undo)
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
        kind = function, torch.is_grad_enabled(), tuple(param.requires_grad for param in self._task.parameters())
        if kind in self._kinds_of_pass:
            return False
        self._kinds_of_pass.add(kind)
        self._unchecked = set(self._layers)
        return True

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

    def _call_region(self, name: str, kind: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and kind in self._untried and self._trial is None:
            self._trial = region_checks.Trial(self._task, self.plan, name, self.group)
            try:
                self._trial.run(forward, args, kwargs)
            finally:
                self._trial = None
            self._untried.remove(kind)
        was_in_region, self._in_region = self._in_region, True
        try:
            return forward(*args, **kwargs)
        finally:
            self._in_region, self._last_input = was_in_region, None

    def _call_layer(self, layer: SplitLayer, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if type(layer.module).forward in (nn.Linear.forward, nn.Embedding.forward):
            return self._compute(layer, *args, **kwargs)
        with _Lookups(layer.module.weight, functools.partial(self._compute, layer)):
            return forward(*args, **kwargs)

    def _compute(self, layer: SplitLayer, input: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            if self._trial is not None:
                return self._trial.stand_in(layer.name, input, layer.slices["weight"])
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
        output: Tensor = _SumGradient.apply(input, self.group.device_group)
        if not torch.compiler.is_compiling():
            region_checks.mark_entry(output)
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
        self._checks_next_input = False
        if layer.style != "rowwise":
            self.group.check_same(input, f"inputs to {layer.name}")
            return
        names = {id(param): name for name, param in self._task.named_parameters()}
        allowed = {id(each) for other in self._layers for each in other.slices.values()}
        allowed |= {key for key, name in names.items() if name in self._summed}
        region_checks.check_gradient_paths(layer.name, input, allowed, names)


class _Route:
    """As `wrap_forward`, but with a method. TorchDynamo would compile each block anew for any other callable."""

    def __init__(self, module: nn.Module, wrapper: Callable[..., Any]) -> None:
        self._module, self._wrapper = module, wrapper
        self._inner, self._had_own = module.forward, "forward" in vars(module)
        vars(module)["forward"] = self.forward

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._inner, *args, **kwargs)

    def undo(self) -> None:
        vars(self._module)["forward"] = self._inner
        if not self._had_own:
            del vars(self._module)["forward"]


class SplitLayer:
    """An `nn.Linear` or `nn.Embedding`, as computed from this rank's `slices` of its parameters."""

    def __init__(self, name: str, module: Any, style: str, group: TensorGroup) -> None:
        self.name, self.module, self.style = name, module, style
        self.slices: dict[str, Tensor] = {}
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
            output = _GatherFeatures.apply(own, self._group, self._start, self._features)
            return output
        if self.style == "rowwise_split_input":
            input = input[..., self._start : self._stop]
        output, bias = _Sum.apply(F.linear(input, weight), self._group), self.module.bias
        return output if bias is None else output + bias.to(output.dtype)

    def look_up(self, ids: Tensor) -> Tensor:
        start, stop, padding = self._start, self._stop, self.module.padding_idx
        # An id that no rank has is left as it is, so that it raises.
        elsewhere = ((ids >= 0) & (ids < start)) | ((ids >= stop) & (ids < self._features))
        own_padding = padding - start if padding is not None and start <= padding < stop else None
        rows = F.embedding((ids - start).masked_fill(elsewhere, 0), self.slices["weight"], own_padding)
        output: Tensor = _Sum.apply(rows.masked_fill(elsewhere[..., None], 0), self._group)
        return output


class _Lookups(TorchFunctionMode):
    """Takes over the lookup in an embedding that has a `forward` of its own, such as Gemma's, which scales the rows."""

    def __init__(self, weight: Tensor, look_up: Callable[[Tensor], Tensor]) -> None:
        self._weight, self._look_up = weight, look_up

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding and args[1] is self._weight:
            return self._look_up(args[0])
        return func(*args, **kwargs or {})


# `DTensor.redistribute` could do the following three, but its results cannot be changed in place, as by `x += skip`.


class _SumGradient(torch.autograd.Function):
    """The way into split layers: the input stays as it is, and its gradient is all-reduced."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return input.view_as(input)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _all_reduced(grad, ctx.group), None


class _Sum(torch.autograd.Function):
    """The way out: the ranks' results are all-reduced, and each has the whole gradient already."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, group: dist.ProcessGroup) -> Tensor:
        return _all_reduced(input, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


class _GatherFeatures(torch.autograd.Function):
    """Joins the ranks' parts of the last dimension, which has that many `features`. This rank's begin at `start`."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, group: dist.ProcessGroup, start: int, features: int) -> Tensor:
        ctx.start, ctx.count = start, input.shape[-1]
        ranks = dist.get_world_size(group)
        width = -(-features // ranks)  # Only the last rank may have fewer.
        parts = [input.new_empty((*input.shape[:-1], width)) for _ in range(ranks)]
        dist.all_gather(parts, F.pad(input, (0, width - input.shape[-1])).contiguous(), group=group)
        return torch.cat([*parts[:-1], parts[-1][..., : features - width * (ranks - 1)]], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.narrow(-1, ctx.start, ctx.count), None, None, None


def _all_reduced(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total
