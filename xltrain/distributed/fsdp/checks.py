"""Refuses the tasks, optimizers and steps that FSDP2 would train wrongly, or fail on without saying why."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn, optim
from torch.distributed.tensor import DTensor

from xltrain._compat.modules import gradient_hooks_of
from xltrain._utils.batches import columns
from xltrain._utils.parameters import refuse_lazy_modules
from xltrain.accel.placement import overlapping_pairs
from xltrain.distributed.comm import Communicator
from xltrain.distributed.ddp import has_sparse_embedding
from xltrain.distributed.fsdp.proxy import ParameterProxy, Slot
from xltrain.errors import ConfigError

USE_OTHER_BLOCKS = (
    "Name other modules in parallel.blocks; with parallel.blocks=[], all weights are unsharded during the step."
)
USED_OUTSIDE_BLOCK = (
    f"The step uses a block's weights outside that block's forward, where they are sharded. {USE_OTHER_BLOCKS} Under "
    "parallel.tensor, only a split layer itself can use its weights: give a parallel.plan without that layer."
)

_ELEMENTWISE_OPTIMIZERS = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adamax,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
)
"""They update each element by itself, and so give the same result on shards."""


def check_task(task: nn.Module, units: list[dict[str, list[Slot]]], comm: Communicator) -> None:
    """Refuse a task that cannot be sharded into these `units`, each of which has its parameters' names as keys."""
    refuse_lazy_modules(task, "parallel=fsdp needs")
    params = dict(task.named_parameters())
    layout = [[(name, params[name].shape, params[name].dtype) for name in unit] for unit in units]
    if any(other != layout for other in comm.all_gather(layout)):
        raise ConfigError("The processes have built different models. Build it in the same way on every process.")
    if has_sparse_embedding(task):
        raise ConfigError("The task has an embedding with sparse=True, which cannot be sharded. Use sparse=False.")
    for name, param in params.items():
        _check_parameter(name, param)
    check_no_gradient_hooks(list(params), list(params.values()))
    for first, second in overlapping_pairs(dict(params)):
        raise ConfigError(
            f"{first} and {second} are two parameters in the same memory, and parallel=fsdp would untie them. Use one "
            "parameter in both places: b.weight = a.weight."
        )
    for unit in units:
        dtypes = {params[name].dtype: name for name in unit if params[name].requires_grad and params[name].dim()}
        if len(dtypes) > 1:
            found = " and ".join(f"{name} is {dtype}" for dtype, name in dtypes.items())
            raise ConfigError(
                f"{found}, but parallel=fsdp reduce-scatters their gradients together. Give the trained weights one "
                "type, and use precision=bf16 to compute in another."
            )


def _check_parameter(name: str, param: nn.Parameter) -> None:
    problems = {
        f"is {param.dtype}. Keep to real floating-point parameters": not param.is_floating_point(),
        "is on the meta device. Build the model as usual": param.is_meta,
    }
    for problem, applies in problems.items():
        if applies:
            raise ConfigError(f"parallel=fsdp cannot shard {name}, which {problem}, or use parallel=replicate.")


def check_optimizer(optimizer: optim.Optimizer) -> None:
    """Refuse an optimizer that is not known to be elementwise. A user's class can declare `elementwise = True`."""
    kind = type(optimizer)
    if kind.step is optim.Rprop.step:
        raise ConfigError(
            f"{kind.__name__} assigns through masks, which torch cannot do on the tensors that parallel=fsdp has "
            "sharded. Use another optimizer, or parallel=replicate."
        )
    is_known = any(kind.step is known.step for known in _ELEMENTWISE_OPTIMIZERS)
    if not (is_known or getattr(optimizer, "elementwise", False)):
        raise ConfigError(
            f"{kind.__name__} may need a whole weight for its update, and under parallel=fsdp a process has only a "
            "shard. Use AdamW, SGD or Muon; or, if it updates each element by itself, set elementwise = True on its "
            "class."
        )


def check_no_gradient_hooks(names: list[str], params: list[Any]) -> None:
    """Autograd computes the gradients of the unsharded copies, so hooks on the parameters themselves would not run."""
    for name, param in zip(names, params, strict=True):
        if any(gradient_hooks_of(param)):
            raise ConfigError(
                f"{name} has a gradient hook, which parallel=fsdp would lose. Use a callback's on_before_update, or "
                "parallel=replicate."
            )


def check_no_dtensors(step_output: Any) -> None:
    """Refuse a loss or metric that was computed from sharded parameters, as this rank holds only a part of it."""
    if any(isinstance(leaf, DTensor) for leaf in columns(step_output)):
        raise ConfigError(USED_OUTSIDE_BLOCK)


def checked_graph(roots: list[Tensor]) -> dict[int, Any]:
    """The leaves and nodes of the autograd graph of `roots`, by their ids. Refuses one that would lose gradients."""
    leaves, pending = [], [root.grad_fn for root in roots]
    seen = {None, *pending}
    while pending:
        node: Any = pending.pop()
        if type(node).__name__ == "CheckpointFunctionBackward":  # Other libraries copy torch's class and its name.
            raise ConfigError(
                "The task uses reentrant checkpointing, which hides from parallel=fsdp which weights it used. Pass "
                "use_reentrant=False, or use engine.recompute=true in its place."
            )
        if hasattr(node, "variable"):  # It is an AccumulateGrad node.
            if isinstance(node.variable, DTensor):
                raise ConfigError(USED_OUTSIDE_BLOCK)
            if isinstance(node.variable, ParameterProxy):
                raise ConfigError(
                    "The step passes an autograd.Function a parameter that it took before parallel=fsdp sharded the "
                    "task, and which would get no gradient. Ask the module for the parameter inside the step."
                )
            leaves.append(node.variable)
        for child, _ in getattr(node, "next_functions", ()):
            if child not in seen:
                seen.add(child)
                pending.append(child)
    return {id(each): each for each in (*leaves, *seen)}


@contextlib.contextmanager
def translate_mixed_tensor_errors(in_bf16: bool) -> Iterator[None]:
    """A context that gives the cause and the remedy for torch's errors about a sharded or a bf16 parameter."""
    try:
        yield
    except RuntimeError as error:
        if "mixed torch.Tensor and DTensor" in str(error):
            raise ConfigError(USED_OUTSIDE_BLOCK) from error
        if in_bf16 and re.search("type.*bfloat16|mixed dtype", str(error), re.IGNORECASE):
            raise ConfigError(
                f"torch says: {error}\nUnder parallel=fsdp with precision=bf16, a step sees the weights in bf16. Where "
                "autocast does not convert them, write weight.to(x.dtype); or use precision=fp32."
            ) from error
        raise


def changed_parameter_error(name: str) -> ConfigError:
    return ConfigError(
        f"The step changes the parameter {name}, but under parallel=fsdp it sees a copy or a shard, and the change "
        "would be lost. Make the change in a callback's on_update, or make that a buffer."
    )


def replaced_parameter_error(name: str) -> ConfigError:
    return ConfigError(
        f"The parameter {name} has been added, replaced or removed since parallel=fsdp sharded the task. Change its "
        "values with copy_() instead; or, between runs, call xltrain.Fsdp.gather(task), and the next run shards anew."
    )
