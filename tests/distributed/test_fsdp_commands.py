"""`parallel=fsdp` from the command line, on the bundled language model and on a Hugging Face one."""

import json
import logging
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

import xltrain as xt
from tests.distributed.models import Deep
from tests.examples.test_finetune_lm import EXAMPLE, save_tiny_model
from tests.ranks import on_ranks
from tests.support import assert_same, summary
from xltrain.app import main

LM = "experiment=lm accel=cpu dataset.length=16 dataset.batch_size=8 model.width=16 model.layers=2"
LM += " callbacks.samples.tokens=2 engine.limit_val_batches=2 engine.max_tokens=null schedule=none"


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))


def commands(folder, *lines):
    os.chdir(folder)
    for line in lines:
        assert main(line.split()) == 0, line


def weights(run):
    return xt.load(run, "last")


@pytest.mark.slow
def test_the_language_model_trains_and_resumes_under_tensor_parallelism(tmp_path):
    plan = "parallel.plan={blocks.0.mlp_in:colwise,blocks.0.mlp_out:rowwise}"
    first = f"{LM} engine.max_steps=2 hydra.run.dir=split parallel=fsdp parallel.tensor=2"
    on_ranks(2, commands, tmp_path, first, f"resume=split engine.max_steps=4 {plan}")
    commands(tmp_path, f"{LM} engine.max_steps=4 hydra.run.dir=whole")
    assert_same(weights("split"), weights("whole"), 1e-4)
    log = Path("split/xltrain.log").read_text()
    assert "4 weights split over 2 devices" in log and "2 weights split over 2 devices" in log


@pytest.mark.slow
def test_the_language_model_trains_resumes_and_is_tested_as_if_it_were_whole(tmp_path):
    on_ranks(
        2,
        commands,
        tmp_path,
        f"{LM} engine.max_steps=4 hydra.run.dir=whole",
        f"{LM} engine.max_steps=2 hydra.run.dir=split parallel=fsdp engine.recompute=true",
        "resume=split/checkpoints/last engine.max_steps=4",
        "resume=split mode=test ++dataset.test=${dataset.val} engine.limit_test_batches=2",
    )
    assert_same(weights("split"), weights("whole"), 1e-4)
    found, expected = (summary(tmp_path / name)["metrics"] for name in ("split", "whole"))
    assert found["val/loss"] == pytest.approx(expected["val/loss"], abs=1e-5) and "test/loss" in found
    assert "parallel: fsdp, weights sharded over 2 devices; 2 blocks" in Path("split/xltrain.log").read_text()
    assert json.loads(Path("split/checkpoints/last/manifest.json").read_text())["step"] == 4


@pytest.mark.slow
def test_a_pretrained_model_with_tied_weights_and_a_cache_is_sharded_and_recomputed(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("outputs"))
    save_tiny_model("tiny")
    Path("text.txt").write_text("one two three four five\n" * 30)
    line = "experiment=finetune_lm model.name=tiny dataset.train.path=text.txt dataset.val.path=text.txt accel=cpu"
    line += " dataset.block=8 engine.max_steps=3"
    split = f"{line} parallel=fsdp engine.recompute=true hydra.run.dir=split"
    on_ranks(2, commands, tmp_path, f"{line} hydra.run.dir=whole", split)
    assert_same(weights("split"), weights("whole"), 1e-5)
    assert "; 1 block;" in Path("split/xltrain.log").read_text()


@pytest.mark.parametrize(
    ("overrides", "remedy"),
    [
        ("parallel=fsdp parallel.shards=0", "parallel.shards"),
        ("parallel=fsdp parallel.blocks=3", "parallel.blocks=auto"),
        ("+parallel.shards=2", "Add parallel=fsdp"),
    ],
)
def test_bad_settings_are_refused(overrides, remedy, capsys):
    assert main(f"{LM} engine.max_steps=1 {overrides}".split()) == 2
    assert remedy in capsys.readouterr().err


BUILT = {}


def large_model():
    """Notes what it sees while the command line builds the model."""
    task, values = Deep(512), torch.zeros(512, 1024)
    module = torch.nn.ParameterDict({"weight": torch.nn.Parameter(values)})
    values += 1
    BUILT.update(
        weights={name: value.clone() for name, value in task.state_dict().items()},
        shares_its_values=bool(module["weight"].all()),
        on_disk=bool(task.blocks[0].up.weight.untyped_storage().filename),
    )
    return task


@pytest.mark.parametrize("parallel", ["fsdp", "replicate"])
def test_a_model_is_built_on_disk_only_to_shard_it_and_has_the_same_weights(parallel):
    BUILT.clear()
    model = "+model._target_=tests.distributed.test_fsdp_commands.large_model"
    data = "+dataset.train._target_=tests.support.Ids +dataset.train.count=4"
    assert main(f"{model} {data} accel=cpu engine.max_steps=0 parallel={parallel}".split()) == 0
    assert BUILT["on_disk"] == (parallel == "fsdp") and BUILT["shares_its_values"]
    assert_same(BUILT.pop("weights"), Deep(512))
