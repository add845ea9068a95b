"""Counts XLA's compiles, and says what is behind them when they go on."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from xltrain._utils.console import counted
from xltrain.accel._places import HUGGING_FACE_READS, ReadFinder

_MANY = 10
_GRAPHS = "UncachedCompile"
_READ = "aten::_local_scalar_dense"


class CompileWatch:
    """Reads `metrics`, which is `torch_xla.debug.metrics`, around each step."""

    def __init__(self, metrics: Any, warn: Callable[[str, str], None]) -> None:
        self._metrics = metrics
        self._warn = warn
        self._has_warned = False
        self._before = {name: metrics.counter_value(name) for name in metrics.counter_names()}
        self._compiles_before = self._all_compiles()
        self._graphs = self._compiles = self._reads = 0
        self._compiling_steps = {True: 0, False: 0}
        self._reading_steps = 0
        self._shapes: dict[bool, dict[Any, None]] = {True: {}, False: {}}
        self._latest: Any = None
        self._finder = ReadFinder(lambda: self._counter(_READ))
        self._finding = contextlib.ExitStack()

    def _counter(self, name: str) -> int:
        return (self._metrics.counter_value(name) or 0) - self._before.get(name, 0)

    def _all_compiles(self) -> int:
        # The UncachedCompile counter misses the programs that gather a split tensor for the host.
        data = self._metrics.metric_data("CompileTime")
        return data[0] if data else 0

    @property
    def count(self) -> int:
        return self._all_compiles() - self._compiles_before

    def begin_step(self, shapes: Any) -> None:
        self._latest = shapes
        self._graphs, self._compiles, self._reads = self._counter(_GRAPHS), self.count, self._counter(_READ)
        # Looking at every call is slow, so it begins only once a step has read, and ends with the warning.
        if self._reading_steps and self._finder.place is None and not self._has_warned:
            self._finding.enter_context(self._finder)

    def end_step(self, training: bool) -> None:
        self._finding.close()
        if training and self._counter(_READ) > self._reads:
            self._reading_steps += 1
        # A copy to the host compiles a little too, but whoever asks for one means it; a fallback is unasked for.
        if self._counter(_GRAPHS) > self._graphs or (self.count > self._compiles and self._fallbacks()):
            self._compiling_steps[training] += 1
            self._shapes[training][self._latest] = None
        if max(self._compiling_steps[training], self._reading_steps) >= _MANY and not self._has_warned:
            self._has_warned = True
            self._warn("recompiles", f"XLA has compiled {counted(self.count, 'graph')}{self._cause(training)}")

    def leave_reads_to_others(self) -> None:
        """The run is told of the step's reads in another warning."""
        self._has_warned = True

    def close(self) -> None:
        """Stop looking, also if the step has raised."""
        self._finding.close()

    def summary(self) -> dict[str, Any]:
        return {
            "training_shapes": len(self._shapes[True]),
            "evaluation_shapes": len(self._shapes[False]),
            "steps_that_read_values": self._reading_steps,
            "cpu_fallbacks": self._fallbacks(),
        }

    def _fallbacks(self) -> dict[str, int]:
        names = [name for name in self._metrics.counter_names() if name.startswith("aten::") and name != _READ]
        return {name: count for name in names if (count := self._counter(name))}

    def _describe_reads(self) -> str:
        where, remedy = "", "Leave values as tensors; Out and run.log take them as they are."
        if self._finder.place is not None:
            where = f" at {self._finder.place}"
        if "transformers" in where and "mask" in where:
            remedy = HUGGING_FACE_READS
        return f"the step reads a value from the device{where}: .item(), float() or an if on a tensor. {remedy}"

    def _cause(self, training: bool) -> str:
        shapes = list(self._shapes[training])
        if len(shapes) >= _MANY // 2 and self._compiling_steps[training] >= _MANY:
            shown = "; ".join(" ".join(map(str, map(list, each[:3]))) for each in shapes[-4:])
            return (
                f", because the batch shapes keep changing: {len(shapes)} so far, lately {shown}. Pad to a few fixed "
                "shapes, with the buckets of xltrain.data's batch and pad stages or in collate_fn."
            )
        if self._reading_steps >= _MANY // 2:
            return f", and runs each step in pieces, because {self._describe_reads()}"
        if fallbacks := self._fallbacks():
            return (
                f" and goes on compiling, because each use of {', '.join(fallbacks)} gathers its inputs and falls back "
                "to the CPU. Write that part with operators that XLA has."
            )
        return (
            " and goes on compiling, though the batch shapes repeat. The step's own "
            "shapes change, as with boolean indexing or slicing by a length. Use masks and torch.where."
        )
