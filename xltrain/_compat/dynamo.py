"""The private parts of TorchDynamo that `engine.compile` needs to compile each batch shape, or each block."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from xltrain._compat.private import required

_FEATURE = "engine.compile"


def graph_counter() -> Callable[[], int]:
    """A function that returns how many graphs `torch.compile` has compiled in this process."""
    counters = required("torch._dynamo.utils:counters", _FEATURE)
    return lambda: counters["stats"]["unique_graphs"]


def extra_recompiles(count: int) -> Callable[[Callable[[Any], Any]], Callable[[Any], Any]]:
    """A decorator that raises the recompile limit by `count` during each call of a function."""
    limit = required("torch._dynamo:config.recompile_limit", _FEATURE)
    return required("torch._dynamo:config.patch", _FEATURE)(recompile_limit=limit + count)


def with_hook_guards(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Keep a compiled `function` from running a module that has hooks with the graph of one that has none."""
    required("torch._dynamo:config.skip_nnmodule_hook_guards", _FEATURE)
    return required("torch._dynamo:config.patch", _FEATURE)(skip_nnmodule_hook_guards=False)(function)
