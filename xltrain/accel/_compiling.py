"""`torch.compile`, with kernels that depend on the batch alone. It uses torch's private names.

Left to itself, torch compiles the first shape that a process meets as it is, and all others as one dynamic graph, which
rounds differently. So a resumed run, which meets another shape first, would drift from the unbroken one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

MOST_STATIC = 4
"""A step that compiles more often than this goes over to dynamic shapes."""


def compiled(step: Callable[[Any], Any], mode: str | None, say: Callable[[str], None]) -> Callable[[Any], Any]:
    """`step`, compiled for each shape while there are few, and then as torch sees fit."""
    from torch._dynamo import config
    from torch._dynamo.utils import counters

    # Past its limit torch stops compiling a function, and the static graphs of training and validation count too.
    with_room = config.patch(recompile_limit=config.recompile_limit + 2 * (MOST_STATIC + 1))
    static = with_room(torch.compile(step, mode=mode, dynamic=False))
    dynamic = with_room(torch.compile(step, mode=mode))
    compiles = 0

    def compiled_step(batch: Any) -> Any:
        nonlocal compiles
        if compiles > MOST_STATIC:
            return dynamic(batch)
        graphs = counters["stats"]["unique_graphs"]
        out = static(batch)
        compiles += counters["stats"]["unique_graphs"] != graphs
        if compiles > MOST_STATIC:
            say(
                f"compile: a step has compiled {compiles} times, so its shapes are dynamic from now on, and a resumed "
                "run may differ by rounding"
            )
        return out

    return compiled_step
