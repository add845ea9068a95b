"""A pass of chat fine-tuning: `experiment=sft`, a hand-written loop, and TRL.

Each goes from a model's folder and a file of chats to a saved model, in about as many steps of as many tokens.
"""

from __future__ import annotations

import itertools
import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

import xltrain as xt
from benchmarks.contenders import Figures
from benchmarks.sharding import peak_bytes
from xltrain.app import main
from xltrain.experiments.lm import corpora

Chat = dict[str, list[dict[str, str]]]

_MODEL, _CHATS = Path("model"), Path("chats.jsonl")
_CHATS_IN_STEP, _ROWS, _LENGTH = 8, 2, 640
"""The chats have 160 tokens on average, so both make the same batch."""
_LEARNING_RATE = 1e-3
_HELD_OUT = 16
_turns = itertools.count()


def one_pass(trainer: str, tokenizer: str, width: int, chats: int) -> Figures:
    """The time and the peak of memory for training on so many `chats`, and then the loss on others."""
    words = AutoTokenizer.from_pretrained(tokenizer)
    if next(_turns) == 0:  # It is untimed, and only has to import what the trainer needs.
        chats = 1
    held_out, train = _chats(_HELD_OUT, held_out=True), _chats(chats, held_out=False)
    _CHATS.write_text("".join(json.dumps(chat) + "\n" for chat in train), encoding="utf-8")
    _save_llama(words, width)
    began = perf_counter()
    trained = _TRAINERS[trainer]()
    figures = {"seconds": perf_counter() - began, "peak": peak_bytes()}
    model = trained().eval()
    with torch.no_grad():
        losses = [_summed_loss(model, [_encode(words, chat)]) for chat in held_out]
    return {**figures, "loss": float(sum(loss for loss, _ in losses) / sum(count for _, count in losses))}


def by_hand() -> Callable[[], Any]:
    """Padded batches, and logits for labelled tokens alone. Each trainer returns a function that gives its model."""
    tokenizer, model = AutoTokenizer.from_pretrained(_MODEL), AutoModelForCausalLM.from_pretrained(_MODEL).train()
    samples = [_encode(tokenizer, json.loads(line)) for line in _CHATS.read_text(encoding="utf-8").splitlines()]
    random.Random(0).shuffle(samples)
    optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, weight_decay=0.0, fused=True)
    for start in range(0, len(samples), _CHATS_IN_STEP):
        optimizer.zero_grad()
        loss, count = _summed_loss(model, samples[start : start + _CHATS_IN_STEP])
        (loss / count).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    model.save_pretrained("run")
    return lambda: model


def experiment() -> Callable[[], Any]:
    data = [f"dataset.train.path={_CHATS}", f"dataset.length={_LENGTH}", f"dataset.batch_size={_ROWS}"]
    rate = [f"optim.lr={_LEARNING_RATE}", "schedule.warmup_steps=0"]
    if main(["experiment=sft", "accel=cpu", f"model.name={_MODEL}", *data, *rate, "hydra.run.dir=run"]):
        raise RuntimeError("experiment=sft failed.")
    return lambda: xt.load("run", "last").model


def trl() -> Callable[[], Any]:
    """At its fastest on a CPU: fp32, no activation checkpointing, and no padding, which beat packing and grouping."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    config = SFTConfig(
        "run",
        num_train_epochs=1,
        per_device_train_batch_size=_CHATS_IN_STEP,
        max_length=None,
        padding_free=True,
        learning_rate=_LEARNING_RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        save_strategy="no",
        report_to="none",
    )
    chats = Dataset.from_list([json.loads(line) for line in _CHATS.read_text(encoding="utf-8").splitlines()])
    trainer = SFTTrainer(str(_MODEL), config, train_dataset=chats)
    trainer.train()
    trainer.save_model()
    return lambda: trainer.model


_TRAINERS: dict[str, Callable[[], Callable[[], Any]]] = {"by_hand": by_hand, "experiment": experiment, "trl": trl}


def _save_llama(tokenizer: Any, width: int) -> None:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=4,
        num_attention_heads=max(width // 64, 1),
        tie_word_embeddings=True,
    )
    LlamaForCausalLM(config).save_pretrained(_MODEL)
    tokenizer.save_pretrained(_MODEL)


def _chats(count: int, held_out: bool) -> list[Chat]:
    """Each asks for a stretch of Python's reference to be carried on. Both parts have 10 to 80 words."""
    chance = random.Random(0)
    words: Iterator[str] = itertools.cycle(" ".join(corpora.prose(held_out)).split())

    def message(role: str) -> list[dict[str, str]]:
        return [{"role": role, "content": " ".join(itertools.islice(words, chance.randint(10, 80)))}]

    return [{"prompt": message("user"), "completion": message("assistant")} for _ in range(count)]


def _encode(tokenizer: Any, chat: Chat) -> tuple[Tensor, Tensor]:
    """The inputs, and the labels that follow them: the answer up to its end-of-turn token."""
    prompt = tokenizer.apply_chat_template(chat["prompt"], add_generation_prompt=True, tokenize=False)
    whole = tokenizer.apply_chat_template(chat["prompt"] + chat["completion"], tokenize=False).rstrip()
    before, tokens = tokenizer([prompt, whole], add_special_tokens=False)["input_ids"]
    return torch.tensor(tokens[:-1]), torch.tensor([-100] * (len(before) - 1) + tokens[len(before) :])


def _summed_loss(model: Any, samples: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, int]:
    """Padding comes last, where causal attention needs no mask."""
    tokens = pad_sequence([inputs for inputs, _ in samples], batch_first=True)
    labels = pad_sequence([labels for _, labels in samples], batch_first=True, padding_value=-100)
    labelled = labels >= 0
    logits = model.lm_head(model.model(input_ids=tokens, use_cache=False).last_hidden_state[labelled])
    return F.cross_entropy(logits, labels[labelled], reduction="sum"), len(logits)
