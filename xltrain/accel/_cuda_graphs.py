"""Recorded steps on a GPU: the whole step as one CUDA graph.

A graph has no text that two steps could be compared by, so a traced step lists its calls of torch instead.
"""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer
from torch.overrides import TorchFunctionMode

from xltrain._utils.batches import ATOMS, map_tensors
from xltrain._utils.tree import map_leaves
from xltrain.accel._places import users_place
from xltrain.accel._recorder import GroupSettings, StepInputs, Work, state_slots

_READ_WARNING = "called a synchronizing"
_SMALL_POOL_BYTES = 64 << 20


class _Calls(TorchFunctionMode):
    """Lists the calls of torch, with their shapes and Python values."""

    def __init__(self) -> None:
        super().__init__()
        self.listed: list[Any] = []
        self.host_tensor = ""
        """Where a tensor was sent from the host, which a replay would not do again."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        values: list[Any] = []
        on_host: list[Tensor] = []

        def note(leaf: Any) -> None:
            if isinstance(leaf, Tensor):
                values.append((leaf.dtype, leaf.item() if leaf.is_cpu and not leaf.dim() else leaf.shape))
                if leaf.is_cpu and leaf.dim():
                    on_host.append(leaf)
            elif isinstance(leaf, (*ATOMS, slice, torch.dtype)):
                values.append(repr(leaf) if not isinstance(leaf, slice) else _bounds(leaf))

        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name != "__get__":
            map_leaves(note, [list(args), list((kwargs or {}).values())], (Tensor, torch.Size))
            self.listed.append((name, values))
        if on_host and isinstance(result, Tensor) and result.is_cuda:
            self.host_tensor = self.host_tensor or users_place()
        return result


def _bounds(part: slice) -> tuple[Any, ...]:
    return tuple(bound for bound in (part.start, part.stop, part.step) if not isinstance(bound, Tensor))


@dataclass
class CudaTrace:
    obstacle: str = ""
    calls: list[Any] = field(default_factory=list)
    settings: GroupSettings = field(default_factory=list)
    """Without the rates that are tensors in the step."""
    addresses: list[int] = field(default_factory=list)
    held: list[Tensor] = field(default_factory=list)
    slots: list[tuple[dict[str, Any], str]] = field(default_factory=list)

    def present_addresses(self) -> list[int]:
        return [*map(Tensor.data_ptr, self.held), *[state[name].data_ptr() for state, name in self.slots]]

    def matches(self, other: CudaTrace) -> bool:
        return (self.calls, self.settings, self.addresses) == (other.calls, other.settings, other.addresses)


class CudaRecorder:
    """`compiled` is `engine.compile`. The functions are the accelerator's."""

    takes_host_batches = True

    def __init__(
        self,
        device: torch.device,
        compiled: bool | str,
        *,
        send: Callable[[list[Any]], list[Any]],
        send_into: Callable[[Tensor, Tensor], None],
        finish: Callable[[bool], None],
    ) -> None:
        self.refusal = ""
        if compiled in ("reduce-overhead", "max-autotune"):
            self.refusal = f"compile={compiled} makes graphs of its own; use compile=true with capture"
        self.send = send
        self.send_into = send_into
        self._finish = finish
        self._device = device
        self._compiled = bool(compiled)
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._pool_bytes = 0
        self._captured: weakref.WeakSet[CudaRecording] = weakref.WeakSet()
        self._rates: dict[int, list[Any]] = {}
        """For the id of each parameter group, its rate on the GPU and that one's value."""

    def trace(self, inputs: StepInputs, work: Work, locate: bool) -> tuple[list[Tensor], CudaTrace]:
        self.make_room()
        batches, calls = self.send(inputs.batches), _Calls()
        reads: list[str] = []
        # torch.compile would compile the listing too. Its own guards compare the steps.
        listing = contextlib.nullcontext() if self._compiled else calls
        with self._rates_on_device(inputs.optimizers), _noting_reads(reads.append), listing:
            results = work(batches)
        self._finish(inputs.training)
        trace = CudaTrace(
            "", calls.listed, self.fixed_settings(inputs), [], inputs.held, state_slots(inputs.optimizers)
        )
        trace.addresses = trace.present_addresses()
        if calls.host_tensor:
            trace.obstacle = f"sends a tensor from the host at {calls.host_tensor}"
        elif reads:
            trace.obstacle = f"reads a tensor on the host at {reads[0]}"
        return results, trace

    def dry_run(self, inputs: StepInputs, work: Work) -> CudaTrace:
        """A GPU computes what it is told at once, so the step is made and undone, from copies on the host."""
        tensors = [*inputs.held, *(state[name] for state, name in state_slots(inputs.optimizers))]
        copies = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
        batches = [map_tensors(torch.clone, batch) for batch in inputs.batches]
        with torch.random.fork_rng([self._device]):
            _, trace = self.trace(replace(inputs, batches=batches), work, locate=True)
        for tensor, copy in zip(tensors, copies, strict=True):
            if not torch.equal(
                tensor.detach().cpu(), copy
            ):  # A constant may be an expanded view, which can't be written.
                tensor.detach().copy_(copy)
        return trace

    def record(self, earlier: Any, later: Any) -> CudaRecording | None:
        return CudaRecording(self, later) if earlier.matches(later) else None

    def fixed_settings(self, inputs: StepInputs) -> GroupSettings:
        groups = [(optimizer, group) for optimizer in inputs.optimizers for group in optimizer.param_groups]
        return [
            dict(settings, lr=None, initial_lr=None) if _takes_tensor_rate(*pair) else settings
            for pair, settings in zip(groups, inputs.settings, strict=True)
        ]

    def send_rates(self, optimizers: Sequence[Optimizer]) -> None:
        """Bring the rates on the GPU up to date."""
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                rate = self._rates.get(id(group))
                if rate is not None and rate[1] != group["lr"]:
                    rate[1] = group["lr"]
                    rate[0].fill_(rate[1])

    def capture(self, recording: CudaRecording, inputs: StepInputs, work: Callable[[], Any]) -> Any:
        """The graph of `work`, and its result. Nothing is computed."""
        if not self._captured:  # A pool ends with its last graph.
            self._pool, self._pool_bytes = torch.cuda.graph_pool_handle(), 0
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()  # The pool takes over the memory that steps outside it have used.
        reserved, graph = torch.cuda.memory_reserved(self._device), torch.cuda.CUDAGraph()
        # A read that reached the device in mid-capture would spoil the process's generator for good.
        with self._rates_on_device(inputs.optimizers), torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                with _sync_debug_mode("error"):
                    result = work()
            finally:
                graph.capture_end()
        self._pool_bytes += torch.cuda.memory_reserved(self._device) - reserved
        self._captured.add(recording)
        return graph, result

    def make_room(self) -> None:
        """A step outside the graphs needs the memory of their pool once more. If that is much, they make way."""
        if self._pool_bytes > _SMALL_POOL_BYTES:
            torch.cuda.synchronize(self._device)
            for recording in self._captured:
                recording.drop_graph()
            self._captured.clear()
            self._pool_bytes = 0
            torch.cuda.empty_cache()

    @contextlib.contextmanager
    def _rates_on_device(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        """A rate that is a Python number would be frozen into the graph. Schedulers go on seeing numbers."""
        with contextlib.ExitStack() as stack:
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    if _takes_tensor_rate(optimizer, group):
                        self._rates.setdefault(id(group), [torch.zeros((), device=self._device), None, group])
                        self.send_rates([optimizer])
                        _begin_momentum(optimizer, group)
                        changes = {"lr": self._rates[id(group)][0], "fused": True}
                        changes |= {"capturable": True} if "capturable" in group else {}
                        stack.callback(group.update, {name: group[name] for name in changes})
                        group.update(changes)
            yield


def _takes_tensor_rate(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Whether the group's step is a fused kernel, or may be made one."""
    if isinstance(group.get("lr"), Tensor):
        return False
    open_sgd = type(optimizer) is SGD and group["fused"] is None and group["foreach"] is None
    return bool(group.get("fused")) or (open_sgd and not group["differentiable"] and not group["dampening"])


def _begin_momentum(optimizer: Optimizer, group: dict[str, Any]) -> None:
    """Fused SGD takes either all of a group's buffers to be new, or none. Without dampening, zeros are as good."""
    if type(optimizer) is SGD and group["momentum"] and not group["dampening"]:
        for param in group["params"]:
            if param.requires_grad and optimizer.state[param].get("momentum_buffer") is None:
                optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)


class CudaRecording:
    """Its graph is captured at the first replay, and again after it has made way."""

    def __init__(self, recorder: CudaRecorder, trace: CudaTrace) -> None:
        self._recorder = recorder
        self._trace = trace
        self._settings: GroupSettings | None = None
        self.drop_graph()

    def drop_graph(self) -> None:
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self._results: Any = None

    def accepts(self, inputs: StepInputs) -> bool:
        if inputs.settings != self._settings:
            if self._recorder.fixed_settings(inputs) != self._trace.settings:
                return False
            self._settings = inputs.settings
        return self._trace.present_addresses() == self._trace.addresses

    def agrees_with(self, trace: Any) -> bool:
        return self._trace.matches(trace)

    def replay(self, inputs: StepInputs, work: Work) -> list[Tensor] | None:
        if self._graph is not None:
            for static, tensor in zip(self._inputs, inputs.tensors, strict=True):
                self._recorder.send_into(static, tensor)
        elif not self._capture(inputs, work):
            return None
        assert self._graph is not None
        self._recorder.send_rates(inputs.optimizers)
        self._graph.replay()
        numbers, arrays = self._results
        results = list(numbers.clone().unbind())
        for at, array in arrays.items():
            results.insert(at, array.clone())
        return results

    def _capture(self, inputs: StepInputs, work: Work) -> bool:
        statics: list[Tensor] = []

        def static(tensor: Tensor) -> Tensor:
            statics.append(tensor.clone())  # The batch may be the user's own, on the GPU already.
            return statics[-1]

        batches = [map_tensors(static, batch) for batch in self._recorder.send(inputs.batches)]

        def stacked() -> tuple[Tensor, dict[int, Tensor]]:
            """The results with no dimensions as one tensor, which one call copies; and the others by their place."""
            results = work(batches)
            numbers = [result for result in results if not result.dim()]
            if len({number.dtype for number in numbers}) > 1:
                numbers = [number.double() for number in numbers]
            arrays = {at: result for at, result in enumerate(results) if result.dim()}
            return torch.stack(numbers) if numbers else torch.zeros(0, device="cuda"), arrays

        try:
            self._graph, self._results = self._recorder.capture(self, inputs, stacked)
        except RuntimeError:
            for tensor in inputs.held:
                tensor.grad = None
            return False
        self._inputs = statics
        return True


@contextlib.contextmanager
def _sync_debug_mode(mode: str) -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch says that the mode is a prototype.
        torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextlib.contextmanager
def _noting_reads(note: Callable[[str], None]) -> Iterator[None]:
    """Give `note` the place of each call that waits for the GPU."""
    with _sync_debug_mode("warn"), warnings.catch_warnings():
        show_others = warnings.showwarning

        def show(message: Any, *details: Any) -> None:
            if _READ_WARNING in str(message):
                note(users_place())
            else:
                show_others(message, *details)

        warnings.filterwarnings("always", _READ_WARNING)
        warnings.showwarning = show  # type: ignore[assignment]
        yield
