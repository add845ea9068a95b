"""Who runs against whom, on what. Each workload returns lines of Markdown."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import tables
from benchmarks.harness import Contender, Host, Runs, race

_SMOKE_SIZE = 0.01
_FUSED = "plain loop, fused optimizer"
_UNFUSED = "xltrain without its fused Adam"
_PEERS = {"Ignite": "ignite", "Accelerate": "accelerate", "Lightning": "lightning", "Lightning, barebones": "lightning"}


@dataclass(frozen=True)
class Options:
    repeats: int
    smoke: bool
    only: str | None
    xla_python: Path

    @property
    def size(self) -> float:
        return _SMOKE_SIZE if self.smoke else 1.0


def loop_cost(options: Options) -> Iterator[str]:
    yield "### Loop cost\n\n`Linear(16, 4)`, 10,000 ready batches of 8, SGD, 1 thread.\n"
    runs = yield from _compare(
        options,
        _pass(options, "plain loop", "plain", "tiny"),
        _pass(options, "xltrain", "xltrain", "tiny"),
        _pass(options, _FUSED, "plain", "tiny", fused=True),
        _pass(options, "Ignite", "ignite", "tiny"),
        _pass(options, "Accelerate", "accelerate", "tiny"),
        _pass(options, "Lightning", "lightning", "tiny"),
        _pass(options, "Lightning, barebones", "barebones", "tiny"),
    )
    yield from _share(runs, "plain loop", _FUSED, "xltrain")


def mnist(options: Options) -> Iterator[str]:
    yield "### One pass of MNIST\n\n55,000 images, a 784-128-256-10 MLP, Adam, batch 64, no workers, 1 thread."
    yield "The first six read a per-sample stream in one order; the next two shuffle and fetch whole batches."
    yield "The last reuses one batch and updates nothing, so no trainer can beat it.\n"
    runs = yield from _compare(
        options,
        _pass(options, "plain loop", "plain", "mnist_stream"),
        _pass(options, "xltrain", "xltrain", "mnist_stream"),
        _pass(options, _FUSED, "plain", "mnist_stream", fused=True),
        _pass(options, "Ignite", "ignite", "mnist_stream"),
        _pass(options, "Accelerate", "accelerate", "mnist_stream"),
        _pass(options, "Lightning", "lightning", "mnist_stream"),
        _pass(options, "xltrain, as `experiment=mnist`", "experiment", "mnist_indexed"),
        _pass(options, "whole-batch indexing and fused Adam, by hand", "plain", "mnist_gathered", fused=True),
        _pass(options, "the floor: forward and backward alone", "gradients_only", "mnist_stream"),
    )
    yield from _share(runs, "plain loop", _FUSED, "xltrain", "On the stream, ")
    yield from _share(runs, "plain loop", _FUSED, "xltrain, as `experiment=mnist`", "As `experiment=mnist`, ")


def ddp(options: Options) -> Iterator[str]:
    yield "### Two processes\n\nThat pass of MNIST from a `TensorDataset`, batch 64 a process, over gloo.\n"
    pair = Host(processes=2)
    runs = yield from _compare(
        options,
        _pass(options, "hand-written DDP", "ddp", "mnist_indexed", pair),
        _pass(options, "xltrain", "xltrain", "mnist_indexed", pair),
        _pass(options, "hand-written DDP, fused optimizer", "ddp", "mnist_indexed", pair, fused=True),
    )
    yield from _share(runs, "hand-written DDP", "hand-written DDP, fused optimizer", "xltrain")


def xla_step(options: Options) -> Iterator[str]:
    yield "### The steady step on XLA:CPU\n\nThat MLP on 214 ready batches of 64; the first fifth is not timed."
    if absent := _without_xla(options):
        yield absent
        return
    size, warm_up = max(options.size / 4, _SMOKE_SIZE), {"size": _SMOKE_SIZE}
    for devices in (1, 8):
        yield ""
        names = {"plain": "plain loop with `MpDeviceLoader`", "xltrain": "xltrain", "unfused": _UNFUSED}
        yield from _compare(
            options,
            *(
                Contender(
                    f"{name}, {devices} device{'s' * (devices > 1)}",
                    "xla:steady",
                    {"loop": loop, "size": size},
                    _xla_host(options, loop, devices),
                    warm_up,
                )
                for loop, name in names.items()
            ),
        )


def xla_shapes(options: Options) -> Iterator[str]:
    yield "### Varying lengths on XLA:CPU\n\n200 batches of 16 sequences, 17 to 64 frames long, on 1 device,"
    yield "compiles included. Each run has a new process.\n"
    if absent := _without_xla(options):
        yield absent
        return
    host = _xla_host(options, "", 1, fresh=True)
    yield from _compare(
        options,
        Contender("plain loop, unpadded", "xla:varying", {"loop": "plain", "size": options.size}, host),
        Contender("xltrain, 3 buckets", "xla:varying", {"loop": "xltrain", "size": options.size}, host),
        Contender(_UNFUSED, "xla:varying", {"loop": "unfused", "size": options.size}, host),
    )


def startup(options: Options) -> Iterator[str]:
    def command(name: str, *arguments: str, status: int = 0) -> Contender:
        return Contender(name, "startup:command", {"arguments": arguments, "status": status})

    yield "### Start-up\n\nWhole commands, from the start of Python.\n"
    yield from _compare(
        options,
        command("`import torch`", "-c", "import os, torch; os._exit(0)"),
        command("`xltrain --help`", "-m", "xltrain", "--help"),
        command("xltrain, a mistyped key", "-m", "xltrain", "experiment=mnist", "engine.max_epoch=1", status=2),
    )
    yield "\nUp to the end of the first step, on the bundled MNIST. The command line also runs its sanity validation.\n"
    stop = "+callbacks.stop._target_=benchmarks.startup.stop_at_first_step"
    yield from _compare(
        options,
        command("plain script", "-m", "benchmarks.startup", "plain"),
        command("xltrain, from Python", "-m", "benchmarks.startup", "xltrain"),
        command("`xltrain experiment=mnist`", "-m", "xltrain", "experiment=mnist", "accel=cpu", stop),
    )


def scaling(options: Options) -> Iterator[str]:
    yield "### Ten times as long\n\n`Linear(16, 4)`. The epochs have 20 steps, a worker, a validation and a checkpoint."
    yield "Left over: the most threads, child processes and file descriptors that a run added to its process.\n"
    rows = []
    for what, noun, amount in (("steps", "steps", 1500), ("epochs", "epochs", 5), ("stream", "stream batches", 1500)):
        few = max(1, round(amount * options.size))
        # Ten short runs take as long as the long one, so that a machine's slow spells weigh on both alike.
        sizes = [{"what": what, "amount": few, "runs": 10}, {"what": what, "amount": 10 * few, "runs": 1}]
        contenders = [
            Contender(f"{size['amount']:,} {noun}", "scaling:grow", size, Host(str(size)), {"amount": 2, "runs": 1})
            for size in sizes
        ]
        short, long = race(contenders, options.repeats)
        rows += [_scaling_row(short, short), _scaling_row(long, short)]
    yield from tables.table(["", "a step", "spread", "ratio", "peak memory", "ratio", "left over"], rows)


def resume(options: Options) -> Iterator[str]:
    late = round(100_000 * options.size)
    yield "### Resuming map-style data\n\n`fit(resume=...)`, one more step, and the checkpoint after it.\n"
    yield from _compare(
        options,
        *(
            Contender(f"xltrain, at batch {at:,}", "scaling:resume", {"batch": at, "batches": late + 1000}, warm_up={})
            for at in (10, late)
        ),
    )


def gpu(options: Options) -> Iterator[str]:
    yield "### GPU\n"
    present = _succeeds(sys.executable, "import sys, torch; sys.exit(not torch.cuda.is_available())")
    if not present and not options.smoke:
        yield "Skipped: this machine has no CUDA device."
        return
    if not present:
        yield "This machine has no CUDA device, so the smoke run uses the CPU and compiles nothing.\n"
    device, host = ("cuda", Host()) if present else ("cpu", Host(environment=(("TORCHDYNAMO_DISABLE", "1"),)))
    # The transformer's settings are equal, so there the others get the optimizer that xltrain chooses.
    for title, work, fused in (("That MLP", "mnist_indexed", False), ("A transformer in bf16", "language", True)):
        for how, mode in (("eager", None), ("compiled with CUDA graphs", "reduce-overhead")):
            yield f"{title}, {how}:\n"
            settings = {"device": device, "compile": mode}
            yield from _compare(
                options,
                _pass(options, "plain loop", "plain_on_device", work, host, fused=fused, **settings),
                _pass(options, "xltrain", "xltrain", work, host, **settings),
                _pass(options, "Lightning", "lightning", work, host, fused=fused, **settings),
            )
            yield ""


def _pass(options: Options, name: str, loop: str, work: str, host: Host | None = None, **more: Any) -> Contender:
    arguments = {"loop": loop, "work": work, "size": options.size, **more}
    # Compiled code depends on the shapes, so there the warm-up is a whole run.
    warm_up = None if options.smoke else {} if more.get("compile") else {"size": _SMOKE_SIZE}
    return Contender(name, "loops:timed", arguments, host or Host(), warm_up)


def _compare(options: Options, baseline: Contender, *others: Contender) -> Any:
    """Yields the table, and returns the runs by name."""
    wanted = [each for each in others if options.only is None or options.only.lower() in each.name.lower()]
    absent = [each.name for each in wanted if each.name in _PEERS and not importlib.util.find_spec(_PEERS[each.name])]
    runs = race([baseline, *(each for each in wanted if each.name not in absent)], options.repeats)
    yield from tables.comparison(runs)
    if absent:
        yield f"\nNot installed: {'; '.join(absent)}. The extra `bench` has them."
    return {each.name: each for each in runs}


def _share(runs: dict[str, Runs], plain: str, fused: str, ours: str, prefix: str = "") -> Iterator[str]:
    if {plain, fused, ours} <= runs.keys():
        yield "\n" + prefix + tables.optimizer_share(runs[plain], runs[fused], runs[ours])


def _scaling_row(runs: Runs, short: Runs) -> Sequence[str]:
    counted = [name for name in ("threads", "processes", "files") if name in runs.results[0]]
    return [
        runs.name,
        tables.duration(runs.median("step_seconds")),
        tables.spread(runs),
        f"{runs.median('step_seconds') / short.median('step_seconds'):.2f}",
        f"{max(runs.values('peak')) / 2**20:.0f} MiB",
        f"{max(runs.values('peak')) / max(short.values('peak')):.2f}",
        ", ".join(f"{max(runs.values(name)):.0f}" for name in counted) or "not counted",
    ]


def _xla_host(options: Options, name: str, devices: int, fresh: bool = False) -> Host:
    environment = (("PJRT_DEVICE", "CPU"), ("CPU_NUM_DEVICES", str(devices)))
    return Host(name, str(options.xla_python), environment, fresh=fresh)


def _without_xla(options: Options) -> str | None:
    look = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch_xla'))"
    if options.xla_python.exists() and _succeeds(str(options.xla_python), look):
        return None
    return "Skipped: no Python with torch_xla was found. Run `make test-xla` once, or pass --xla-python."


def _succeeds(python: str, code: str) -> bool:
    return subprocess.run([python, "-c", code], capture_output=True, timeout=300).returncode == 0


WORKLOADS: dict[str, Callable[[Options], Iterator[str]]] = {
    "loop": loop_cost,
    "mnist": mnist,
    "xla-step": xla_step,
    "xla-shapes": xla_shapes,
    "ddp": ddp,
    "startup": startup,
    "scaling": scaling,
    "resume": resume,
    "gpu": gpu,
}
