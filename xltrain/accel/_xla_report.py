"""Counts XLA's compiles, and says what is behind them when they go on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from xltrain._console import Console, counted

_MANY = 10
_READ = "aten::_local_scalar_dense"


class CompileReport:
    """Reads torch_xla's counters after each step."""

    def __init__(self, counter: Callable[[str], int | None], names: Callable[[], list[str]], console: Console) -> None:
        self._counter = counter
        self._names = names
        self._console = console
        self._before = {name: counter(name) or 0 for name in names()}
        self._compiles = self._reads = 0
        self._compiling_steps = {True: 0, False: 0}
        self._reading_steps = 0
        self._shapes: dict[bool, dict[Any, None]] = {True: {}, False: {}}
        self._latest: Any = None

    def _count(self, name: str) -> int:
        return (self._counter(name) or 0) - self._before.get(name, 0)

    @property
    def compiles(self) -> int:
        return self._count("UncachedCompile")

    def begin_step(self, shapes: Any) -> None:
        self._latest = shapes
        self._compiles, self._reads = self.compiles, self._count(_READ)

    def end_step(self, training: bool) -> None:
        if training and self._count(_READ) > self._reads:
            self._reading_steps += 1
        if self.compiles > self._compiles:
            self._compiling_steps[training] += 1
            self._shapes[training][self._latest] = None
        if self._compiling_steps[training] >= _MANY or self._reading_steps >= _MANY:
            self._warn(training)

    def summary(self) -> dict[str, Any]:
        fallbacks = {name: self._count(name) for name in self._names() if name.startswith("aten::") and name != _READ}
        report = {
            "training_shapes": len(self._shapes[True]),
            "evaluation_shapes": len(self._shapes[False]),
            "steps_that_read_values": self._reading_steps,
            "cpu_fallbacks": {name: count for name, count in fallbacks.items() if count},
        }
        return {"compiles": self.compiles, "compile_report": report}

    def _warn(self, training: bool) -> None:
        shapes = list(self._shapes[training])
        lead = f"XLA has compiled {counted(self.compiles, 'graph')}"
        if len(shapes) >= _MANY // 2 and self._compiling_steps[training] >= _MANY:
            shown = "; ".join(" ".join(map(str, map(list, each[:3]))) for each in shapes[-4:])
            text = (
                f"{lead}, because the batch shapes keep changing: {len(shapes)} so far, lately {shown}. Pad to a few "
                "fixed shapes, with the buckets of xltrain.data's batch and pad stages or in collate_fn."
            )
        elif self._reading_steps >= _MANY // 2:
            text = (
                f"{lead}, and runs each step in pieces, because the step reads a value from the device: .item(), "
                "float() or an if on a tensor. Leave values as tensors; Out and run.log take them as they are."
            )
        else:
            text = (
                f"{lead} and goes on compiling, though the batch shapes repeat. The step's own shapes or Python values "
                "change, as with boolean indexing or slicing by a length. Use masks and torch.where."
            )
        self._console.warn("recompiles", text)
