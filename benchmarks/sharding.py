"""`parallel=fsdp`: a step and its traffic beside hand-written FSDP2, memory beside `replicate`, and XLA's share."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import resource
import sys
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import xltrain as xt
from benchmarks.contenders import Figures
from benchmarks.turns import Stopwatch
from xltrain.distributed.model_init import parameters_on_disk

_ROWS = 32
_COUNTED_STEP = 10
"""A steady one: in the first eight, and in each whose number is a power of two, the ranks look for `run.gather`."""
_ADAMW = functools.partial(torch.optim.AdamW, lr=1e-4, fused=True)


class _Model(xt.Task):
    """Twelve residual MLPs: 101M parameters at a width of 1,024."""

    def __init__(self, width: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(12)
        )

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = x + block(x)
        return x.square().mean()

    def step(self, batch: Tensor) -> Tensor:
        return self(batch)


def _batches(width: int, count: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    return [torch.randn(_ROWS, width, generator=generator) for _ in range(count)]


class _After(xt.Callback):
    def __init__(self, action: Any) -> None:
        self._action = action

    def on_step_end(self, run: xt.Run) -> None:
        self._action(run)


def by_hand(stopwatch: Stopwatch, width: int) -> None:
    dist.init_process_group("gloo")
    model, mesh = _Model(width), dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = _ADAMW(model.parameters())
    for batch in itertools.cycle(_batches(width, 8)):
        model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        stopwatch.step()


def steady(stopwatch: Stopwatch, width: int) -> None:
    after = _After(lambda run: stopwatch.step())
    engine = xt.Engine(accel="cpu", parallel="fsdp", optimizer=_ADAMW, max_steps=10**9, callbacks=[after])
    engine.fit(_Model(width), xt.Data(_batches(width, 8), shard="self"))


class _Traffic(TorchDispatchMode):
    """Counts this thread's collectives: those on the group of the model's shards, and all others, between hosts."""

    def __init__(self) -> None:
        super().__init__()
        self.figures: Figures = {"seconds": 0, "collectives": 0, "bytes": 0, "round_trips": 0}
        self._device_group = ""

    def of(self, model: nn.Module) -> _Traffic:
        shard: Any = next(model.parameters())
        self._device_group = shard.device_mesh.get_group().group_name
        return self

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d":
            group = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
            if group.group_name == self._device_group:
                self.figures["collectives"] += 1
                self.figures["bytes"] += max(each.nbytes for each in tree_leaves(args) if isinstance(each, Tensor))
            else:
                self.figures["round_trips"] += 1
        return func(*args, **kwargs or {})


def traffic_by_hand(width: int, micro_batches: int) -> Figures:
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    model, mesh = _Model(width), dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32))
    optimizer, traffic = _ADAMW(model.parameters()), _Traffic()
    for counting in (contextlib.nullcontext(), traffic.of(model)):
        with counting:
            for batch in _batches(width, micro_batches):
                model(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    return traffic.figures


def traffic(width: int, micro_batches: int) -> Figures:
    counts, counting = _Traffic(), contextlib.ExitStack()

    def count(run: xt.Run) -> None:
        counting.close()
        if run.step == _COUNTED_STEP - 1:
            counting.enter_context(counts.of(run.task))

    steps = _COUNTED_STEP + 1
    engine = xt.Engine(
        accel="cpu",
        parallel="fsdp",
        precision="bf16",
        optimizer=_ADAMW,
        max_steps=steps,
        accumulate_grad_batches=micro_batches,
        callbacks=[_After(count)],
    )
    engine.fit(_Model(width), xt.Data(_batches(width, (steps + 1) * micro_batches), shard="self"))
    return counts.figures


def peak(width: int, parallel: str) -> Figures:
    """Builds, trains, saves while it trains on, and resumes, as the command line does."""
    began = perf_counter()
    for steps in (3, 4):
        gc.collect()
        saving = xt.callbacks.Checkpoint(every=2)
        engine = xt.Engine(accel="cpu", parallel=parallel, max_steps=steps, run_dir="run", callbacks=[saving])
        if parallel == "fsdp":
            with parameters_on_disk():
                task = _Model(width)
        else:
            task = _Model(width)
        engine.fit(task, xt.Data(_batches(width, 8), shard="self"), resume="auto")
        del task, engine, saving
    most = torch.tensor(peak_bytes())
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return {"seconds": perf_counter() - began, "peak": most.item()}


def peak_bytes() -> int:
    """The most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def on_xla(width: int, parallel: str) -> Figures:
    """How much of the weights and the optimizer's state the first device holds, by the size of its own buffers."""
    figures: Figures = {}

    def measure(run: xt.Run) -> None:
        from torch_xla.core.xla_model import wait_device_ops
        from torch_xla.distributed.spmd import XLAShardedTensor

        wait_device_ops()
        state = [value for entry in run.optimizers[0].state.values() for value in entry.values()]
        tensors = [*run.task.parameters(), *state]
        held = sum(XLAShardedTensor(each.detach()).local_shards[0].data.nbytes for each in tensors)
        figures["share"] = held / sum(each.numel() * each.element_size() for each in tensors)

    began = perf_counter()
    engine = xt.Engine(accel="xla_cpu", parallel=parallel, max_steps=2, callbacks=[_After(measure)])
    engine.fit(_Model(width), _batches(width, 2))
    return {"seconds": perf_counter() - began, **figures}
