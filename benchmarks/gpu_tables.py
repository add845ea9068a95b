"""The rows of the GPU workloads, whose contenders are in `gpu_loops`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from benchmarks.contenders import Comparison, Contender

_MODELS = {
    "mlp": ("That MLP in fp32, batch 64", 100),
    "resnet": ("ResNet-18 in bf16, 128 images of 32 pixels square", 25),
    "gpt": ("A GPT of 7M parameters in bf16, 32 sequences of 256 tokens, with clipping", 25),
    "bert": ("BERT-base from torch's layers in bf16, 32 sequences of 128 tokens, with clipping", 10),
}
"""For each, a caption and the steps of a turn."""

_FUSED = "plain loop, fused optimizer"
_WARM_UP_STEPS = 20


@dataclass(frozen=True)
class Tables:
    """`device` is `cuda`, or for a smoke run `cpu`, which leaves out the rows with graphs."""

    device: str
    smoke: bool

    def step(self, model: str) -> Comparison:
        caption, steps = _MODELS[model]
        rows = [
            self._row(_FUSED, "plain", model, steps, fused=True),
            self._row("plain loop", "plain", model, steps),
            self._row("xltrain", "xltrain", model, steps),
        ]
        if self.device == "cuda":
            rows.append(self._row("xltrain, `capture`", "xltrain", model, steps, settings={"capture": True}))
            rows.append(self._row("one graph by hand", "one_graph", model, steps))
        return Comparison(f"{caption}; ready batches, AdamW.", rows, time_share=0.5)

    def compiled(self, model: str) -> Comparison:
        caption, _ = _MODELS[model]
        settings = {"capture": True, "compile": True}
        rows = [
            self._row("one graph by hand, compiled", "one_graph", model, 100, compile=True),
            self._row("xltrain, `compile` and `capture`", "xltrain", model, 100, settings=settings),
        ]
        return Comparison(f"{caption}; compiled.", rows)

    def channels_last(self) -> Comparison:
        job: dict[str, Any] = {"job": "large_images", "steps": 10, "on_device": True}
        rows = [
            self._row("xltrain", "xltrain", **job),
            self._row("xltrain, `channels_last`", "xltrain", **job, settings={"channels_last": True}),
        ]
        return Comparison("ResNet-18 in bf16, 128 images of 224 pixels square, which are on the GPU already.", rows)

    def pause(self) -> Comparison:
        first_step = 5 if self.smoke else 600
        rows = [
            self._row("`.cpu()` of the state by hand, with nothing written", "copy_by_hand", "wide", 1),
            self._row("xltrain", "checkpoint", "wide", 1, first_step=first_step),
        ]
        caption = (
            "A checkpoint of 400M parameters and their Adam state: the longest time between two steps, until the file "
            f"is written. The first comes at step {first_step}, and memory is pinned before it."
        )
        return Comparison(caption, rows, unit="the pause", time_share=0, most_rounds=1)

    def _row(self, name: str, loop: str, job: str, steps: int, **more: Any) -> Contender:
        arguments = {"job": job, "device": self.device, "small": self.smoke, **more}
        contender = Contender(name, f"gpu_loops:{loop}", arguments, steps, _WARM_UP_STEPS)
        if self.smoke:
            return replace(contender, steps=2, warm_up_steps=5)
        return contender
