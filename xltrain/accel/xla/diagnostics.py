"""Warns about what makes XLA slow: recompiles, reads on the host, CPU fallbacks, and batches that can't be sharded.

Nothing here changes a result. `CompileMonitor` also supplies the compile report in a run's summary.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

from xltrain._compat.xla import COMPILE_METRIC, ITEM_COUNTER, UNCACHED_COMPILE_COUNTER
from xltrain._utils.console import counted
from xltrain.accel.recording import HUGGING_FACE_MASK_ADVICE, HostReadLocator

_SLOW_STEPS_TO_WARN = 10
"""The warning comes after this many steps that compile, or that read a value on the host."""
_MIN_ROWS_TO_WARN = 32
"""A run that has seen no more rows than this is too small for its speed to matter."""

_Shapes = tuple[tuple[int, ...], ...]
"""The shapes of all tensors in a step's batches."""


class CompileMonitor:
    """Reads torch_xla's counters around each step, and warns once, naming the cause, if the steps keep compiling.

    `metrics` is the module `torch_xla.debug.metrics`.
    """

    def __init__(self, metrics: ModuleType, warn: Callable[[str, str], None]) -> None:
        self._metrics = metrics
        self._warn = warn
        self._has_warned = False
        self._counters_at_start = {name: metrics.counter_value(name) for name in metrics.counter_names()}
        self._compiles_at_start = self._compiles_of_process()
        self._graphs_before_step = self._compiles_before_step = self._reads_before_step = 0
        self._step_shapes: _Shapes = ()
        # These two are keyed by whether the step trained. The shapes are an ordered set.
        self._compiling_steps = {True: 0, False: 0}
        self._compiled_shapes: dict[bool, dict[_Shapes, None]] = {True: {}, False: {}}
        self._reading_steps = 0
        self._locator = HostReadLocator(lambda: self._counter(ITEM_COUNTER))
        self._locating = contextlib.ExitStack()

    @property
    def compiles(self) -> int:
        """How many programs this run has compiled."""
        return self._compiles_of_process() - self._compiles_at_start

    def begin_step(self, shapes: _Shapes) -> None:
        self._step_shapes = shapes
        self._graphs_before_step = self._counter(UNCACHED_COMPILE_COUNTER)
        self._compiles_before_step = self.compiles
        self._reads_before_step = self._counter(ITEM_COUNTER)
        # The locator slows every torch call, so it is on only from the first step that reads until the warning.
        if self._reading_steps and self._locator.location is None and not self._has_warned:
            self._locating.enter_context(self._locator)

    def end_step(self, training: bool) -> None:
        self._locating.close()
        if training and self._counter(ITEM_COUNTER) > self._reads_before_step:
            self._reading_steps += 1
        # A copy to the host compiles a small program too. That counts only if it may be an unintended CPU fallback.
        has_new_graph = self._counter(UNCACHED_COMPILE_COUNTER) > self._graphs_before_step
        if has_new_graph or (self.compiles > self._compiles_before_step and self._cpu_fallbacks()):
            self._compiling_steps[training] += 1
            self._compiled_shapes[training][self._step_shapes] = None
        if max(self._compiling_steps[training], self._reading_steps) >= _SLOW_STEPS_TO_WARN and not self._has_warned:
            self._has_warned = True
            self._warn("recompiles", f"XLA has compiled {counted(self.compiles, 'graph')}{self._cause(training)}")

    def silence(self) -> None:
        """Keep counting, but don't warn."""
        self._has_warned = True

    def close(self) -> None:
        """Turn the locator off, which is still on if a step has raised."""
        self._locating.close()

    def summary(self) -> dict[str, Any]:
        """The `compile_report` of `summary.json`."""
        return {
            "training_shapes": len(self._compiled_shapes[True]),
            "evaluation_shapes": len(self._compiled_shapes[False]),
            "steps_that_read_values": self._reading_steps,
            "cpu_fallbacks": self._cpu_fallbacks(),
        }

    def _counter(self, name: str) -> int:
        """A counter's increase since the run began."""
        return (self._metrics.counter_value(name) or 0) - self._counters_at_start.get(name, 0)

    def _compiles_of_process(self) -> int:
        # Unlike the counter of uncached compiles, this includes the programs that gather a sharded tensor for the host.
        data = self._metrics.metric_data(COMPILE_METRIC)
        return data[0] if data else 0

    def _cpu_fallbacks(self) -> dict[str, int]:
        names = [name for name in self._metrics.counter_names() if name.startswith("aten::") and name != ITEM_COUNTER]
        return {name: count for name in names if (count := self._counter(name))}

    def _cause(self, training: bool) -> str:
        """The rest of the warning, after the number of graphs."""
        shapes = list(self._compiled_shapes[training])
        if len(shapes) >= _SLOW_STEPS_TO_WARN // 2 and self._compiling_steps[training] >= _SLOW_STEPS_TO_WARN:
            shown = "; ".join(" ".join(map(str, map(list, each[:3]))) for each in shapes[-4:])
            return (
                f", because the batch shapes keep changing: {len(shapes)} so far, lately {shown}. Pad to a few fixed "
                "shapes, with the buckets of xltrain.data's batch and pad stages or in collate_fn."
            )
        if self._reading_steps >= _SLOW_STEPS_TO_WARN // 2:
            return f", and runs each step in pieces, because {self._describe_reads()}"
        if fallbacks := self._cpu_fallbacks():
            return (
                f" and goes on compiling, because each use of {', '.join(fallbacks)} gathers its inputs and falls back "
                "to the CPU. Write that part with operators that XLA has."
            )
        return (
            " and goes on compiling, though the batch shapes repeat. The step's own "
            "shapes change, as with boolean indexing or slicing by a length. Use masks and torch.where."
        )

    def _describe_reads(self) -> str:
        where, remedy = "", "Leave values as tensors; Out and run.log take them as they are."
        if self._locator.location is not None:
            where = f" at {self._locator.location}"
        if "transformers" in where and "mask" in where:
            remedy = HUGGING_FACE_MASK_ADVICE
        return f"the step reads a value from the device{where}: .item(), float() or an if on a tensor. {remedy}"


class UnevenBatchMonitor:
    """Warns if most batch sizes are not a multiple of the device count.

    Such a batch is replicated instead of sharded. That gives the right result, and costs little if it is rare.
    """

    def __init__(self, devices: int, warn: Callable[[str, str], None]) -> None:
        self._devices = devices
        self._warn = warn
        self._steps = 0
        self._rows = 0
        self._uneven_sizes: set[int] = set()
        self._repeats = 0
        """How many steps had an uneven size that had been seen before."""

    def count_step(self, shapes: _Shapes) -> None:
        """Count a training step. Its batch size is taken from its largest tensor."""
        largest = max(filter(None, shapes), key=math.prod, default=None)
        if largest is None:
            return
        rows = largest[0]
        self._steps += 1
        self._rows += rows
        if rows % self._devices == 0:
            return
        self._repeats += rows in self._uneven_sizes
        self._uneven_sizes.add(rows)
        if 2 * self._repeats > self._steps and self._rows > _MIN_ROWS_TO_WARN:
            self._warn(
                "uneven batches",
                f"Most batches do not divide among the {self._devices} devices: this one has {counted(rows, 'row')}. "
                f"Every device computes all of such a batch, which is right, but up to {self._devices} times slower. "
                f"Make the batch size a multiple of {self._devices}.",
            )
