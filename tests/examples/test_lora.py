"""The LoRA example, with its own code and config: on a tiny GPT-2 that is made here, and on distilgpt2 if asked."""

import json
import logging
import os
import shutil
import sys
from pathlib import Path

import pytest

import xltrain as xt
from tests.examples.test_finetune_lm import EXAMPLE, save_tiny_model
from tests.support import assert_same, saved
from xltrain.app import main

STOP = """
import xltrain as xt

class Stop(xt.Callback):
    def on_step_end(self, run):
        if run.step == 3:
            run.request_stop()
"""
downloads = pytest.mark.skipif(not os.environ.get("XLTRAIN_DOWNLOAD_MODELS"), reason="set XLTRAIN_DOWNLOAD_MODELS=1")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiny", pytest.param("distilbert/distilgpt2", marks=downloads)])
def test_small_checkpoints_resume_exactly_and_export_what_from_pretrained_loads(name, tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("outputs"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    save_tiny_model("tiny")
    Path("stop.py").write_text(STOP)
    Path("train.txt").write_text("one two three four five\n" * 60)
    Path("val.txt").write_text("one two three four five")
    command = f"experiment=lora model.name={name} accel=cpu dataset.train.path=train.txt dataset.val.path=val.txt"
    short = [*command.split(), "dataset.block=8", "epoch.steps=2", "optim.lr=0.01"]
    assert main([*short, "hydra.run.dir=whole"]) == 0
    assert main([*short, "callbacks.stop._target_=stop.Stop", "hydra.run.dir=run"]) == 0
    assert main(["resume=run"]) == main(["resume=run", "mode=export"]) == 0
    assert_same(saved(Path("run"))["model"], saved(Path("whole"))["model"])
    assert all("lora_" in key for key in saved(Path("run"), "best")["model"])
    assert max(file.stat().st_size for file in Path("run/checkpoints").iterdir()) < 2_000_000

    tokenizer = AutoTokenizer.from_pretrained("run/export")
    tokens = tokenizer("one two three four five\n", add_special_tokens=False, return_tensors="pt")["input_ids"]
    best = json.loads(Path("run/summary.json").read_text())["best"]["metrics"]["val/loss"]
    base = AutoModelForCausalLM.from_pretrained(name)
    assert base(tokens, labels=tokens).loss.item() > best + 1e-4
    merged = AutoModelForCausalLM.from_pretrained("run/export")
    for model in (xt.load("run").model, merged, peft.PeftModel.from_pretrained(base, "run/export/adapter")):
        assert model(input_ids=tokens, labels=tokens).loss.item() == pytest.approx(best, abs=2e-5)
