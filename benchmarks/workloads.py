"""Who runs against whom, on what. A workload yields a `Comparison` for each of its tables.

A row is one more `Contender`, and a workload one more function in `WORKLOADS`. Let a turn take about a tenth of a
second, and hold each of a trainer's regular costs, such as logging or reading ahead, a whole number of times or often.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from benchmarks.contenders import Comparison, Contender, Host
from benchmarks.gpu_tables import Tables

_FUSED = "plain loop, fused optimizer"
_UNFUSED = "xltrain without its fused Adam"
_ADAPTER = "the same module, with xltrain's `Trainer`"
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PACKAGES = {
    "ignite": "ignite",
    "accelerate": "accelerate",
    "lightning": "lightning",
    "barebones": "lightning",
    "adapter": "lightning",
}


class Unavailable(Exception):
    """This machine lacks what a workload needs."""


@dataclass(frozen=True)
class Options:
    smoke: bool
    xla_python: Path

    @property
    def size(self) -> float:
        return 0.01 if self.smoke else 1.0


def loop_cost(options: Options) -> Iterator[Comparison]:
    row = partial(_steady, options, work="tiny", steps=256)
    yield Comparison(
        "### Loop cost\n\n`Linear(16, 4)`, ready batches of 8, SGD. The second plain loop shows the method's error.",
        [
            row("plain loop", "plain"),
            row("plain loop, again", "plain"),
            row("xltrain", "xltrain"),
            row(_FUSED, "plain", fused=True),
            row("Ignite", "ignite"),
            row("Accelerate", "accelerate", steps=128),
            row("Lightning", "lightning", steps=50),
            row(_ADAPTER, "adapter", steps=50),
            row("Lightning, barebones", "barebones", steps=100),
        ],
    )


def mnist(options: Options) -> Iterator[Comparison]:
    row = partial(_steady, options, work="mnist_stream", steps=64)
    yield Comparison(
        "### MNIST\n\nPasses of 55,000 images, a 784-128-256-10 MLP, Adam, batch 64, no workers. The first seven rows "
        "read a per-sample stream in one order; the next two shuffle and fetch whole batches. The last reuses one "
        "batch and updates nothing, so no trainer can beat it.",
        [
            row("plain loop", "plain"),
            row("xltrain", "xltrain"),
            row(_FUSED, "plain", fused=True),
            row("Ignite", "ignite"),
            row("Accelerate", "accelerate"),
            row("Lightning", "lightning", steps=50),
            row(_ADAPTER, "adapter", steps=50),
            row("xltrain, as `experiment=mnist`", "experiment", work="mnist_indexed"),
            row("whole-batch indexing and fused Adam, by hand", "plain", work="mnist_gathered", fused=True),
            row("the floor: forward and backward alone", "gradients_only"),
        ],
    )


def whole_call(options: Options) -> Iterator[Comparison]:
    def row(name: str, loop: str) -> Contender:
        arguments = {"loop": loop, "work": "mnist_stream", "size": min(options.size, 0.1)}
        return Contender(name, "loops:timed", arguments, needs=_PACKAGES.get(loop))

    yield Comparison(
        "### A short run, whole\n\n86 steps of that MNIST stream, with the set-up and any saving at the end.",
        [row("plain loop", "plain"), row("xltrain", "xltrain"), row("Lightning", "lightning")],
        unit="a run",
    )


def ddp(options: Options) -> Iterator[Comparison]:
    row = partial(_steady, options, work="mnist_indexed", steps=32)
    rows = [
        row("hand-written DDP, fused optimizer", "ddp", fused=True),
        row("xltrain", "xltrain"),
        row("hand-written DDP", "ddp"),
    ]
    yield Comparison(
        "### Two processes\n\nThat MLP on MNIST from a `TensorDataset`, batch 64 a process, over gloo.",
        [replace(each, processes=2) for each in rows],
    )


def lm(options: Options) -> Iterator[Comparison]:
    def row(name: str, trainer: str, first_guess: int) -> Contender:
        search = {"bits": 100, "first_guess": 1} if options.smoke else {"bits": 2.62, "first_guess": first_guess}
        return Contender(name, "pretraining:time_to_loss", {"trainer": trainer, **search}, steps=1)

    yield Comparison(
        "### Pre-training to a loss\n\nThe shortest run that brings the model of `experiment=lm` to 2.62 bits a byte, "
        "with its set-up and one validation. Each round has another of 3 seeds.",
        [row("hand-written loop, tuned fused AdamW", "by_hand", 408), row("`experiment=lm`", "experiment", 240)],
        unit="a run",
        time_share=0,
        most_rounds=3,
    )


def sft(options: Options) -> Iterator[Comparison]:
    if not _succeeds(sys.executable, f"from transformers import AutoTokenizer as a; a.from_pretrained({_TOKENIZER!r})"):
        raise Unavailable(f"it needs the extra `bench`, and the tokenizer of {_TOKENIZER} from the Hugging Face hub.")
    host = Host(environment=(("HF_HUB_DISABLE_TELEMETRY", "1"), ("TOKENIZERS_PARALLELISM", "false")))
    heading = "### Chat fine-tuning\n\nThe loss is on held-out chats, after the pass. TRL runs in one round only.\n\n"
    for width, chats in [(16, 8)] if options.smoke else [(128, 96), (512, 48)]:
        row = partial(Contender, function="finetuning:one_pass", host=host)
        work = {"tokenizer": _TOKENIZER, "width": width, "chats": chats}
        yield Comparison(
            f"{heading}A Llama of width {width}, with 4 layers and SmolLM2's 49,152 tokens, on {chats} chats.",
            [
                row("hand-written loop: padded, logits for labelled tokens", arguments={"trainer": "by_hand", **work}),
                row("`experiment=sft`", arguments={"trainer": "experiment", **work}),
                row("TRL's `SFTTrainer`", arguments={"trainer": "trl", **work}, needs="trl", most_rounds=1),
            ],
            unit="a pass",
            time_share=0,
            most_rounds=3,
        )
        heading = ""


def fsdp(options: Options) -> Iterator[Comparison]:
    size = {"width": 32 if options.smoke else 1024}
    names = {"hand-written FSDP2": "sharding:by_hand", "xltrain": "sharding:steady"}
    keeping = Host(
        environment=(("MALLOC_MMAP_MAX_", "0"), ("MALLOC_TRIM_THRESHOLD_", str(1 << 34)), ("MALLOC_ARENA_MAX", "1"))
    )
    hosts = {
        "### FSDP\n\nTwelve residual MLPs with 101M parameters, fused AdamW, batch 32 on each of 2 CPU processes. "
        "Both rows use FSDP2's own collectives, over gloo. Page faults take up to half of the time, and their number "
        "depends on which freed buffers glibc happens to keep.": Host(),
        "The same with glibc keeping all freed memory, as CUDA's allocator does: `MALLOC_MMAP_MAX_=0`, "
        "`MALLOC_ARENA_MAX=1` and a `MALLOC_TRIM_THRESHOLD_` of 16 GiB.": keeping,
    }
    for title, host in hosts.items():
        row = partial(Contender, arguments=size, host=host, steps=1, warm_up_steps=3, processes=2)
        yield Comparison(title, [row(name, function) for name, function in names.items()])
    host, both = Host(environment=(("MALLOC_MMAP_THRESHOLD_", "65536"),)), ("replicate", "fsdp")
    yield Comparison(
        "Building it, three steps with two saves, a resume and a step. The peak is that of the larger process. "
        "`MALLOC_MMAP_THRESHOLD_=65536` makes glibc give freed memory back.",
        [
            Contender(
                f"xltrain, `parallel={each}`", "sharding:peak", {**size, "parallel": each}, host=host, processes=2
            )
            for each in both
        ],
        unit="a run",
        time_share=0,
        most_rounds=1,
    )


def fsdp_traffic(options: Options) -> Iterator[Comparison]:
    names = {"hand-written FSDP2": "sharding:traffic_by_hand", "xltrain": "sharding:traffic"}
    captions = {
        1: "### What an FSDP step sends\n\nA steady step of twelve residual MLPs of width 32 on 2 processes, with "
        "all-gathers in bf16 and reductions in fp32. The collectives are those on the device's group, each with the "
        "bytes of its whole tensor, and the ratio is of those bytes. In a round trip, the hosts wait for each other.",
        4: "With 4 micro-batches. Both reduce-scatter after each, so that the gradients stay sharded.",
    }
    for count, caption in captions.items():
        size = {"width": 32, "micro_batches": count}
        rows = [Contender(name, function, size, processes=2) for name, function in names.items()]
        yield Comparison(caption, rows, time_share=0, most_rounds=1)


def fsdp_on_xla(options: Options) -> Iterator[Comparison]:
    host, size = _xla_host(options, devices=8), {"width": 32 if options.smoke else 256}
    yield Comparison(
        "### Sharding on XLA:CPU\n\nTwo steps of twelve residual MLPs with 6M parameters, on 8 XLA devices; and the "
        "share of the weights and the optimizer's state that one of them holds.",
        [
            Contender(f"xltrain, `parallel={each}`", "sharding:on_xla", {**size, "parallel": each}, host=host)
            for each in ("replicate", "fsdp")
        ],
        unit="a run",
        time_share=0,
        most_rounds=1,
    )


def xla_step(options: Options) -> Iterator[Comparison]:
    lead = "### The steady step on XLA:CPU\n\nA turn with `capture` is 200 steps, one of which is traced as a check. "
    yield _xla_table(options, lead + "The MNIST MLP on ready batches of 64, on 1 device.", "mnist_ready", 1, 32)
    yield _xla_table(options, "On 8 devices.", "mnist_ready", 8, 16)


def xla_layers(options: Options) -> Iterator[Comparison]:
    yield _xla_table(options, "6 transformer layers of width 32, AdamW, on 1 device.", "small_layers", 1, 6)


def xla_gpt2(options: Options) -> Iterator[Comparison]:
    caption = "### More steps on XLA:CPU\n\nHugging Face's GPT-2, with 2 layers of width 32, on 1 device."
    yield _xla_table(options, caption, "tiny_gpt2", 1, 8)


def xla_memory(options: Options) -> Iterator[Comparison]:
    host, names = _xla_host(options, devices=1), {"xltrain": "xltrain", "capture": "xltrain with `capture`"}
    rows = [Contender(names[loop], "xla:memory", {"loop": loop, "size": options.size}, host=host) for loop in names]
    caption = "The memory of 8 steps of 34M parameters with AdamW, whose state is 384 MiB, on 1 device."
    yield Comparison(caption, rows, unit="a run", time_share=0, most_rounds=1)


def _xla_table(options: Options, caption: str, work: str, devices: int, steps: int) -> Comparison:
    names = {"plain": "plain loop with `MpDeviceLoader`", "xltrain": "xltrain", "capture": "xltrain with `capture`"}
    if work == "mnist_ready":
        names["unfused"] = _UNFUSED
    rows = [_steady(options, name, loop, work, 200 if loop == "capture" else steps) for loop, name in names.items()]
    host = _xla_host(options, devices)
    return Comparison(caption, [replace(each, function="xla:steady", host=host, warm_up_steps=8) for each in rows])


def xla_shapes(options: Options) -> Iterator[Comparison]:
    host = _xla_host(options, devices=1)
    names = {"plain": "plain loop, unpadded", "xltrain": "xltrain, 3 buckets", "unfused": _UNFUSED}
    yield Comparison(
        "### Varying lengths on XLA:CPU\n\n100 batches of 16 sequences, in 12 lengths from 20 to 64 frames, on 1 "
        "device, compiles included.",
        [Contender(names[loop], "xla:varying", {"loop": loop, "size": options.size}, host=host) for loop in names],
        unit="a pass",
    )


def startup(options: Options) -> Iterator[Comparison]:
    def row(name: str, *arguments: str, status: int = 0) -> Contender:
        return Contender(name, "startup:command", {"arguments": arguments, "status": status})

    yield Comparison(
        "### Start-up\n\nWhole commands, from the start of Python.",
        [
            row("`import torch`", "-c", "import os, torch; os._exit(0)"),
            row("`xltrain --help`", "-m", "xltrain", "--help"),
            row("xltrain, a mistyped key", "-m", "xltrain", "experiment=mnist", "engine.max_epoch=1", status=2),
        ],
        unit="time",
    )
    stop = "+callbacks.stop._target_=benchmarks.startup.stop_at_first_step"
    yield Comparison(
        "Up to the end of the first step, on the bundled MNIST. The command line also runs its sanity validation.",
        [
            row("plain script", "-m", "benchmarks.startup", "plain"),
            row("xltrain, from Python", "-m", "benchmarks.startup", "xltrain"),
            row("`xltrain experiment=mnist`", "-m", "xltrain", "experiment=mnist", "accel=cpu", stop),
        ],
        unit="time",
    )


def scaling(options: Options) -> Iterator[Comparison]:
    kinds = {
        "steps": (
            1500,
            "### Ten times as long\n\n`Linear(16, 4)`: ten short runs against one long one, each with its set-up. "
            "Left over: the most threads, child processes and file descriptors that a turn added to its process.",
        ),
        "epochs": (5, "Epochs of 20 steps, each with a worker, a validation and a checkpoint."),
        "stream": (1500, "A shuffled stream, read to its end."),
    }
    for what, (amount, caption) in kinds.items():
        few, noun = max(1, round(amount * options.size)), what.replace("stream", "batches")
        sizes = [{"what": what, "amount": few, "runs": 10}, {"what": what, "amount": 10 * few, "runs": 1}]
        yield Comparison(
            caption, [Contender(f"xltrain, {size['amount']:,} {noun}", "scaling:grow", size) for size in sizes]
        )


def resume(options: Options) -> Iterator[Comparison]:
    late = round(20_000 * options.size)
    yield Comparison(
        "### Resuming map-style data\n\n`fit(resume=...)`, one more step, and the checkpoint after it.",
        [
            Contender(f"xltrain, at batch {at:,}", "scaling:resume", {"batch": at, "batches": late + 1000})
            for at in (10, late)
        ],
        unit="time",
    )


def remote(options: Options) -> Iterator[Comparison]:
    steps = round(300 * options.size)
    yield Comparison(
        "### A remote copy\n\nFive epochs, each with a checkpoint of 4 MB, from the first step until the last upload "
        "has ended. The storage is moto's S3 server on loopback, which shares the machine.",
        [
            Contender("xltrain", "remote:run", {"epoch_steps": steps, "uploads": False}),
            Contender("xltrain with `remote`", "remote:run", {"epoch_steps": steps, "uploads": True}, needs="moto"),
        ],
        unit="a run",
    )


def streams(options: Options) -> Iterator[Comparison]:
    from benchmarks.streams import write_shards

    def row(name: str, pipeline: str, needs: str | None = None) -> Contender:
        arguments, steps = {"pipeline": pipeline, "pattern": pattern}, 2 if options.smoke else 128
        return Contender(name, "streams:steady", arguments, steps=steps, warm_up_steps=steps, needs=needs)

    with tempfile.TemporaryDirectory(prefix="xltrain-shards-") as folder:
        pattern = write_shards(Path(folder, "shards"), 3 if options.smoke else 320)
        yield Comparison(
            "### Streams\n\nGzipped JSON Lines shards of 512 Python functions and classes become byte tokens, go "
            "through a buffer of 1,000 and are packed into batches of 16 rows of 1,024. xltrain also makes "
            "segments and positions, and decompresses with `isal`; the baseline and the peers do neither. "
            "Tokens a second are the inverse of the ratio.",
            [
                row("plain generator", "plain"),
                row("plain generator, with `isal`", "isal"),
                row("plain generator, with segments and positions", "segments"),
                row("xltrain", "xltrain"),
                row("xltrain, as the engine reads it, noting each position", "engine"),
                row("xltrain, without `random=False`", "seeded"),
                row("xltrain, without `random=False`, as the engine reads it", "engine_seeded"),
                row("datasets", "datasets", needs="datasets"),
                row("Grain", "grain", needs="grain"),
            ],
            unit="a batch",
        )


def streams_resume(options: Options) -> Iterator[Comparison]:
    from benchmarks.streams import write_shards

    with tempfile.TemporaryDirectory(prefix="xltrain-shards-") as folder:
        heading = "### Resuming a stream\n\n"
        ways = {
            "streams:resume_run": "Resuming a run on {} shards of the `streams` workload: `fit`, a step, a save.",
            "streams:resume": "The chain alone, on {} shards: from building it to its first batch.",
        }
        for count in [3] if options.smoke else [32, 320]:
            pattern = write_shards(Path(folder, str(count)), count)
            for function, caption in ways.items():
                rows = [
                    Contender(f"at {share:.0%} of the pass", function, {"pattern": pattern, "share": share})
                    for share in (0.1, 0.9)
                ]
                yield Comparison(heading + caption.format(count), rows, unit="time", time_share=3)
                heading = ""
    shards = 30 if options.smoke else 20_000
    rows = [
        Contender(name, "streams:resume_among_many", {"shards": shards, "changed": changed})
        for name, changed in (("no shard has changed", False), ("one shard has changed", True))
    ]
    caption = f"Resuming a run on {shards:,} small shards: `fit(resume=...)`, a step, and its checkpoint."
    yield Comparison(caption, rows, unit="time", time_share=3)


def gpu_step(model: str, options: Options) -> Iterator[Comparison]:
    yield _gpu_tables(options).step(model)


def gpu_compiled(model: str, options: Options) -> Iterator[Comparison]:
    if not _has_cuda():
        raise Unavailable("this machine has no CUDA device.")
    yield _gpu_tables(options).compiled(model)


def gpu_channels_last(options: Options) -> Iterator[Comparison]:
    yield _gpu_tables(options).channels_last()


def gpu_pause(options: Options) -> Iterator[Comparison]:
    yield _gpu_tables(options).pause()


def gpu_lightning(options: Options) -> Iterator[Comparison]:
    device, host, heading = "cuda", Host(), ""
    if not _has_cuda():
        if not options.smoke:
            raise Unavailable("this machine has no CUDA device.")
        device, host = "cpu", Host(environment=(("TORCHDYNAMO_DISABLE", "1"),))
        heading += "This machine has no CUDA device, so the smoke run uses the CPU and compiles nothing.\n\n"
    # The transformer's settings are equal, so there the others get the optimizer that xltrain chooses.
    for title, work, fused in (("That MLP", "mnist_indexed", False), ("A transformer in bf16", "language", True)):
        for how, mode in (("eager", None), ("compiled with CUDA graphs", "reduce-overhead")):
            row = partial(_steady, options, work=work, steps=64, device=device, compile=mode)
            rows = [
                row("plain loop", "plain_on_device", fused=fused),
                row("xltrain", "xltrain"),
                row("Lightning", "lightning", fused=fused),
            ]
            yield Comparison(f"{heading}{title}, {how}.", [replace(each, host=host) for each in rows])
            heading = ""


def _steady(options: Options, name: str, loop: str, work: str, steps: int, **changes: Any) -> Contender:
    arguments = {"loop": loop, "work": work, "size": options.size, **changes}
    contender = Contender(name, "loops:steady", arguments, steps, needs=_PACKAGES.get(loop))
    if options.smoke:
        return replace(contender, steps=5, warm_up_steps=4)
    return contender


@cache
def _has_cuda() -> bool:
    return _succeeds(sys.executable, "import sys, torch; sys.exit(not torch.cuda.is_available())")


def _gpu_tables(options: Options) -> Tables:
    if _has_cuda():
        return Tables("cuda", options.smoke)
    if options.smoke:
        return Tables("cpu", smoke=True)
    raise Unavailable("this machine has no CUDA device.")


def _xla_host(options: Options, devices: int) -> Host:
    look = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch_xla'))"
    if not options.xla_python.exists() or not _succeeds(str(options.xla_python), look):
        raise Unavailable("no Python with torch_xla was found. Run `make test-xla` once, or pass --xla-python.")
    return Host(str(options.xla_python), (("PJRT_DEVICE", "CPU"), ("CPU_NUM_DEVICES", str(devices))))


def _succeeds(python: str, code: str) -> bool:
    return subprocess.run([python, "-c", code], capture_output=True, timeout=300).returncode == 0


_GPU: dict[str, Callable[[Options], Iterator[Comparison]]] = {
    **{f"gpu-{model}": partial(gpu_step, model) for model in ("mlp", "resnet", "gpt", "bert")},
    "gpu-channels-last": gpu_channels_last,
    "gpu-pause": gpu_pause,
}
_GPU_COMPILED = {f"gpu-compiled-{model}": partial(gpu_compiled, model) for model in ("mlp", "resnet", "gpt")}

WORKLOADS: dict[str, Callable[[Options], Iterator[Comparison]]] = {
    "loop": loop_cost,
    "mnist": mnist,
    "call": whole_call,
    "ddp": ddp,
    "lm": lm,
    "sft": sft,
    "fsdp": fsdp,
    "fsdp-traffic": fsdp_traffic,
    "fsdp-xla": fsdp_on_xla,
    "xla-step": xla_step,
    "xla-layers": xla_layers,
    "xla-gpt2": xla_gpt2,
    "xla-memory": xla_memory,
    "resume": resume,
    "streams": streams,
    "streams-resume": streams_resume,
    **_GPU,
    **_GPU_COMPILED,
    "gpu-lightning": gpu_lightning,
    "xla-shapes": xla_shapes,
    "startup": startup,
    "scaling": scaling,
    "remote": remote,
}
GROUPS = {"gpu": list(_GPU), "gpu-compiled": list(_GPU_COMPILED)}
"""Names that stand for several workloads."""
SLOW = (*_GPU_COMPILED, "gpu-lightning", "xla-shapes", "startup", "scaling", "remote")
"""They compile, or their turns take seconds, so they run only when asked for."""
