"""Recorded steps on XLA.

A traced step is not synced. Its graph is taken out and run just as a replay runs it, so a shape compiles only once.
"""

from __future__ import annotations

import contextlib
import gc
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from xltrain.accel._places import ReadFinder
from xltrain.accel._recorder import GroupSettings, StepInputs, Work, state_slots
from xltrain.accel.xla._graphs import Graphs, next_seed, put, storage_of
from xltrain.accel.xla._rates import Rates
from xltrain.accel.xla._runtime import Runtime

_SEED, _CONSTANT = -1, -2


@dataclass
class XlaTrace:
    """A graph, with its inputs and outputs as places in a step's tensors: the batch's, the held, the optimizers'."""

    obstacle: str = ""
    key: Any = None
    """The graph's key, and all else that two steps must have in common for one recording to serve both."""
    sources: list[int] = field(default_factory=list)
    constants: dict[int, Tensor] = field(default_factory=dict)
    scalars: dict[int, Tensor] = field(default_factory=dict)
    """The constants with no dimensions, on the host."""
    settings: GroupSettings = field(default_factory=list)
    held: list[Tensor] = field(default_factory=list)
    slots: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    changed: list[Tensor] = field(default_factory=list)
    """The held tensors that the first outputs are for."""
    changed_slots: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    """Where the next ones go."""
    results: list[int] = field(default_factory=list)
    """The places of the work's results among the outputs."""


@dataclass(frozen=True)
class _Before:
    """A step's tensors before it was traced, by their `id`."""

    ids: dict[int, int]
    """XLA's own, which change when a tensor is written."""
    handles: dict[int, int]
    """Where their data lay."""
    tensors: list[Tensor]
    data: dict[int, list[Tensor]]
    """These two are kept alive, so that nothing new takes their place."""

    @classmethod
    def of(cls, graphs: Graphs, tensors: list[Tensor]) -> _Before:
        ids = {id(tensor): graphs.id_of(tensor) for tensor in tensors}
        data = {id(tensor): graphs.inputs_of([tensor])[1] for tensor in tensors}
        return cls(ids, {each: graphs.handles(own)[0] for each, own in data.items() if own}, tensors, data)


class XlaRecorder:
    """`note_step` does the accelerator's bookkeeping for a step that has not been synced."""

    takes_host_batches = False
    refusal = ""

    def __init__(self, runtime: Runtime, flush: Callable[[], None], note_step: Callable[[bool, str], None]) -> None:
        self.runtime = runtime
        self.graphs = Graphs(runtime.xla)
        self._flush = flush
        self._note_step = note_step
        self._tensors_made = -1
        self._separated: dict[int, Tensor] = {}

    def trace(self, inputs: StepInputs, work: Work, locate: bool) -> tuple[list[Tensor], XlaTrace]:
        before, seed = self._prepare(inputs), self.runtime.generator.get_state()
        results, trace, outputs, given = self._trace(inputs, work, locate, before)
        del before
        if not outputs:
            self.runtime.sync()
            self._note_step(inputs.training, trace.obstacle)
            return results, trace
        values = self.run(trace, given, seed, inputs.training)
        # What stayed pending would be computed again by the next sync, from buffers that are gone.
        put(outputs[len(trace.changed) :], values[len(trace.changed) :])
        for (state, name), tensor in zip(trace.changed_slots, outputs[len(trace.changed) :], strict=False):
            state[name] = tensor
        return results, trace

    def dry_run(self, inputs: StepInputs, work: Work) -> XlaTrace:
        before, seed = self._prepare(inputs), self.runtime.generator.get_state()
        slots = state_slots(inputs.optimizers)
        state = _in_slots(slots)
        _, trace, _, given = self._trace(inputs, work, True, before)
        self.graphs.keep(given)
        written = [each for each in before.tensors if self._is_written(each, before)]
        put(written, [before.data[id(each)][0] for each in written])
        for (holder, name), tensor in zip(slots, state, strict=True):
            holder[name] = tensor
        self.runtime.generator.set_state(seed)
        return trace

    def _prepare(self, inputs: StepInputs) -> _Before:
        """Give each of the step's tensors a buffer of its own, with nothing pending."""
        self._flush()
        held, state = _without_views(inputs.held)[0], _in_slots(state_slots(inputs.optimizers))
        self._separate_numbers(held)
        self._separate_copies([*held, *state])
        return _Before.of(self.graphs, [*inputs.tensors, *held, *state])

    def _trace(
        self, inputs: StepInputs, work: Work, locate: bool, before: _Before
    ) -> tuple[list[Tensor], XlaTrace, list[Tensor], list[Tensor]]:
        """Run the Python of `work`. Gives its results, its trace, and the graph's outputs and inputs."""
        graphs, (held, viewed) = self.graphs, _without_views(inputs.held)
        reads, finder = graphs.host_reads(), ReadFinder(graphs.host_reads)
        with finder if locate else contextlib.nullcontext():
            results = work(inputs.batches)
        trace = XlaTrace(settings=inputs.settings, held=held, slots=state_slots(inputs.optimizers))
        tensors = [*inputs.tensors, *held, *_in_slots(trace.slots)]
        outputs = []
        if graphs.host_reads() > reads:
            trace.obstacle = "reads a tensor on the host" + (f" at {finder.place}" if finder.place else "")
        else:
            outputs = self._outputs(trace, tensors, before, results)
            if not self._are_all(outputs):
                trace.obstacle = "keeps a tensor outside the task, such as in a global or a cache"
        if trace.obstacle or not outputs:
            return results, trace, [], []
        # A lone number may lie in XLA's cache of constants, and a view would be left with a buffer that is gone.
        written = outputs[: len(trace.changed) + len(trace.changed_slots)]
        donatable = {id(tensor) for tensor in written if tensor.dim() and storage_of(tensor) not in viewed}
        return results, trace, outputs, self._compile(trace, outputs, tensors, before, donatable)

    def _is_written(self, tensor: Tensor, before: _Before) -> bool:
        return self.graphs.are_pending([tensor])[0] or self.graphs.id_of(tensor) != before.ids.get(id(tensor))

    def record(self, earlier: Any, later: Any) -> XlaRecording | None:
        if later.key is None or earlier.key != later.key or not self.have_same_arrays(earlier, later):
            return None
        rates = Rates.between((earlier.settings, later.settings), (earlier.scalars, later.scalars))
        return None if rates is None else XlaRecording(self, later, rates)

    def have_same_arrays(self, first: XlaTrace, second: XlaTrace) -> bool:
        """Whether the constants that have dimensions are equal."""
        for place in first.constants.keys() - first.scalars.keys():
            pair = [first.constants[place], second.constants[place]]
            if len(set(self.graphs.handles(pair))) > 1 and not torch.equal(*self.runtime.fetch(pair)):
                return False
        return True

    def settle(self, trace: XlaTrace, batch_tensors: int) -> None:
        """Compute what callbacks have traced since the last step, while the buffers that it starts from exist."""
        if self.graphs.tensors_made() != self._tensors_made + batch_tensors:
            self._flush()
            self._separate_copies([*trace.held, *_in_slots(trace.slots)])

    def run(self, trace: XlaTrace, given: list[Any], seed: int, training: bool) -> list[Tensor]:
        outputs = self.graphs.run(trace.key[0], given)
        self.runtime.generator.set_state(next_seed(seed))
        put(trace.changed, outputs[: len(trace.changed)])
        # An optimizer looks its state up anew in each step, so that can simply be replaced.
        for (state, name), value in zip(trace.changed_slots, outputs[len(trace.changed) :], strict=False):
            state[name] = value
        self._note_step(training, "")
        self._tensors_made = self.graphs.tensors_made()
        return outputs

    @torch.no_grad()
    def _separate_copies(self, tensors: list[Tensor]) -> None:
        """A copy may share its original's buffer, and then takes it over. Donating that would destroy the copy."""
        owners = set(self.graphs.inputs_of(tensors)[0])
        shared = [tensor for tensor in tensors if self.graphs.id_of(tensor) not in owners]
        for tensor in shared:
            tensor.add_(torch.zeros_like(tensor))
        if shared:
            self._flush()

    def _separate_numbers(self, held: list[Tensor]) -> None:
        """Equal numbers share one buffer on the device, so a graph could not tell a held one from a constant."""
        numbers = [tensor for tensor in held if not tensor.dim() and id(tensor) not in self._separated]
        values = [self.runtime.settle(self.runtime.send_whole(each)) for each in self.runtime.fetch(numbers)]
        put(numbers, values)
        self._separated |= {id(tensor): tensor for tensor in numbers}

    def _outputs(self, trace: XlaTrace, tensors: list[Tensor], before: _Before, results: list[Tensor]) -> list[Tensor]:
        """All that the step has computed: held tensors, the optimizers' state, the batch's tensors, the results."""
        graphs, first_slot = self.graphs, len(tensors) - len(trace.slots)
        batch_count = first_slot - len(trace.held)
        changed = [at for at, each in enumerate(tensors) if self._is_written(each, before)]
        trace.changed = [tensors[at] for at in changed if batch_count <= at < first_slot]
        trace.changed_slots = [trace.slots[at - first_slot] for at in changed if at >= first_slot]
        outputs = [tensors[at] for at in sorted(changed, key=lambda at: at < batch_count)]
        outputs += {id(result): result for result in results}.values()
        places = {id(output): place for place, output in enumerate(outputs)}
        trace.results = [places[id(result)] for result in results]
        with torch.no_grad():
            for output, is_pending in zip(outputs, graphs.are_pending(outputs), strict=True):
                if not is_pending:  # A plain copy of an input is no output of a graph.
                    output.add_(torch.zeros_like(output))
        return outputs

    def _are_all(self, outputs: list[Tensor]) -> bool:
        """Whether nothing else is waiting to be computed."""
        self.graphs.are_pending(outputs)  # This brings views up to date, which frees what they were before.
        if self.graphs.pending_anywhere() > len(outputs):
            gc.collect()
        return self.graphs.pending_anywhere() == len(outputs)

    def _compile(
        self, trace: XlaTrace, outputs: list[Tensor], tensors: list[Tensor], before: _Before, donatable: set[int]
    ) -> list[Tensor]:
        """Fill in the trace's graph, and give this step's inputs for it."""
        graphs = self.graphs
        places = {before.handles[id(tensor)]: at for at, tensor in enumerate(tensors) if id(tensor) in before.handles}
        input_ids, given = graphs.inputs_of(outputs)
        trace.sources = [
            _SEED if input_id == graphs.seed_id else places.get(handle, _CONSTANT)
            for input_id, handle in zip(input_ids, graphs.handles(given), strict=True)
        ]
        trace.constants = {place: given[place] for place, at in enumerate(trace.sources) if at == _CONSTANT}
        scalars = {place: constant for place, constant in trace.constants.items() if not constant.dim()}
        trace.scalars = dict(zip(scalars, self.runtime.fetch(list(scalars.values())), strict=True))
        sources = enumerate(trace.sources)
        donated = [given[place] for place, at in sources if at >= 0 and id(tensors[at]) in donatable]
        identities = list(map(id, trace.held)), [(id(state), name) for state, name in trace.slots]
        targets = list(map(id, trace.changed)), [(id(state), name) for state, name in trace.changed_slots]
        layouts = graphs.layouts(given)
        trace.key = graphs.compile(outputs, donated), trace.sources, trace.results, identities, targets, layouts
        return given


class XlaRecording:
    def __init__(self, recorder: XlaRecorder, trace: XlaTrace, rates: Rates) -> None:
        self._recorder = recorder
        self._trace = trace
        self._rates = rates
        self._settings = trace.settings
        self._given: list[Any] = [trace.constants.get(place) for place in range(len(trace.sources))]
        self._from_step = [(place, at) for place, at in enumerate(trace.sources) if at >= 0]
        self._seed_places = [place for place, at in enumerate(trace.sources) if at == _SEED]
        self._moving: dict[int, float] = {}
        """The values that the next replay is to send."""

    def accepts(self, inputs: StepInputs) -> bool:
        if inputs.settings == self._settings:
            return True
        values = self._rates.values(inputs.settings)
        if values is not None:
            self._settings, self._moving = inputs.settings, values
        return values is not None

    def agrees_with(self, trace: Any) -> bool:
        if trace.key != self._trace.key or not self._recorder.have_same_arrays(self._trace, trace):
            return False
        return self._rates.explain(trace.settings, self._trace.scalars, trace.scalars)

    def replay(self, inputs: StepInputs, work: Work) -> list[Tensor]:
        recorder, trace = self._recorder, self._trace
        recorder.settle(trace, len(inputs.tensors))
        for place, value in self._moving.items():
            self._given[place] = recorder.runtime.send_whole(torch.tensor(value, dtype=trace.scalars[place].dtype))
        self._moving = {}
        given = self._given.copy()
        tensors = [*inputs.tensors, *trace.held, *_in_slots(trace.slots)]
        for place, at in self._from_step:
            given[place] = tensors[at]
        seed = recorder.runtime.generator.get_state()
        for place in self._seed_places:
            given[place] = recorder.graphs.seed()
        outputs = recorder.run(trace, given, seed, inputs.training)
        return [outputs[place] for place in trace.results]


def _in_slots(slots: list[tuple[dict[str, Any], str]]) -> list[Tensor]:
    return [state[name] for state, name in slots]


def _without_views(tensors: list[Tensor]) -> tuple[list[Tensor], set[int]]:
    """The first tensor of each storage, and the storages that have several."""
    storages = list(map(storage_of, tensors))
    firsts: dict[int, Tensor] = {}
    for storage, tensor in zip(storages, tensors, strict=True):
        firsts.setdefault(storage, tensor)
    return list(firsts.values()), {storage for storage, count in Counter(storages).items() if count > 1}
