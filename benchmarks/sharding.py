"""`parallel=fsdp`: a step beside hand-written FSDP2, the peak of memory beside `replicate`, and XLA's share."""

from __future__ import annotations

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
from torch.distributed.fsdp import fully_shard

import xltrain as xt
from benchmarks.contenders import Figures
from benchmarks.turns import Stopwatch
from xltrain.distributed.model_init import parameters_on_disk

_ROWS = 32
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
