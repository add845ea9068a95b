"""The Hugging Face example, offline: its own code and config on a tiny GPT-2 that is made here."""

import importlib.util
import json
import logging
import math
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from xltrain.app import main

EXAMPLE = Path(__file__).parents[2] / "examples/finetune_lm"
WORDS = ["<end>", "one", "two", "three", "four", "five"]


def save_tiny_model(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=len(WORDS), n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config)
    model.save_pretrained(folder)
    return model


@pytest.mark.slow
def test_it_learns_and_its_perplexity_is_that_of_the_packed_records(accel, tmp_path, monkeypatch):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("outputs"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    model = save_tiny_model("tiny")
    Path("train.txt").write_text("one two three four five\n" * 60)
    Path("val.jsonl").write_bytes(b"\xef\xbb\xbf" + b'{"text": "%s"}\r\n\r\n' % (b"one two three four five " * 7))
    data = ["dataset.train.path=train.txt", "dataset.val.path=val.jsonl", "dataset.block=8", f"accel={accel}"]
    assert main(["experiment=finetune_lm", "model.name=tiny", *data, "optim.lr=0.02", "hydra.run.dir=run"]) == 0

    weights = torch.load("run/checkpoints/last.pt")["model"]
    model.load_state_dict({name.removeprefix("model."): value for name, value in weights.items()})
    rows = torch.tensor([*[1, 2, 3, 4, 5] * 7, 0]).view(4, 9)
    expected = math.exp(model.eval()(rows, labels=rows).loss.item())
    assert json.loads(Path("run/summary.json").read_text())["metrics"]["val/perplexity"] == pytest.approx(
        expected, 1e-4
    )
    assert expected < 2
    assert not any("reads a value" in text for text in json.loads(Path("run/summary.json").read_text())["warnings"])


@pytest.mark.slow
def test_text_blocks_keeps_the_order_of_the_first_release(tmp_path):
    spec = importlib.util.spec_from_file_location("example", EXAMPLE / "lm.py")
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)

    def numbers(line, **options):
        return {"input_ids": [int(word) for word in line.split()]}

    numbers.eos_token_id = 0
    example.AutoTokenizer = SimpleNamespace(from_pretrained=lambda name: numbers)
    for name, text in {"a": "1 2 3\n\n4 5\n", "b": "5 4 3 2 1\n", "c": "2 2 4\n"}.items():
        (tmp_path / f"{name}.txt").write_text(text)
    blocks = example.text_blocks(f"{tmp_path}/?.txt", "numbers", 2, shuffle=3)
    blocks.set_epoch(1)
    order = [[2, 3], [4, 5], [2, 4], [0, 5], [0, 2], [2, 1], [4, 3], [0, 1]]
    assert [block["inputs"].tolist() for block in blocks] == order
