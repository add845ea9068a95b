"""Sharded checkpoints: resuming on any layout, retention and damage."""

import errno
import json
import os
import shutil
import signal
import weakref
from pathlib import Path

import pytest
import torch

import xltrain as xt
from tests.distributed.models import ADAMW, UNEQUAL, Deep, Tied, fit, own, place
from tests.ranks import on_ranks
from tests.support import At, assert_same, engine, summary
from xltrain._utils.shards import ShardedTensor
from xltrain.callbacks import EMA, Checkpoint
from xltrain.checkpoint import retention, shard_writer, sharded
from xltrain.checkpoint.formats import read_checkpoint

slow = pytest.mark.slow
STORED = Path(__file__).parent / "format-2-run"
SIX = UNEQUAL[:6]


def job(folder, parallel, stop=None, kind=Tied, resume="auto", **settings):
    """Each step takes all six batches, on any number of processes."""
    callbacks = [EMA(0.5), Checkpoint(keep=2)] if folder else [EMA(0.5)]
    share = 6 // place()[1]
    settings = {"max_epochs": stop or 5, "accumulate_grad_batches": share, "callbacks": callbacks, **settings}
    weights, result = fit(kind(8), SIX, SIX, resume, parallel=parallel, run_dir=folder, **settings)
    return weights, result.metrics["val/loss"]


def names(folder):
    return {each.name: each.is_symlink() and os.readlink(each) for each in (folder / "checkpoints").iterdir()}


@pytest.fixture(scope="module")
def unbroken():
    return job(None, "replicate", resume=None)


def assert_carried_on(found, unbroken):
    assert_same(found[0], unbroken[0], 1e-5)
    assert found[1] == pytest.approx(unbroken[1], abs=1e-5)


@pytest.fixture
def stored(tmp_path):
    """Three steps of `job` on two processes, sharded."""
    return shutil.copytree(STORED, tmp_path / "run", symlinks=True)


@pytest.mark.parametrize("parallel", ["replicate", "fsdp"])
def test_the_stored_run_resumes_on_one_process(stored, parallel, accel, unbroken):
    assert_carried_on(job(stored, parallel, accel=accel), unbroken)
    kept = {"last.pt": False, "best.pt": False, "step-000000004.pt": False, "step-000000005.pt": False}
    if parallel == "fsdp":
        kept = {"last": "step-000000005", "step-000000004": False, "step-000000005": False}
        kept |= {"best": "best-at-000000005", "best-at-000000005": False}
    assert names(stored) == kept


def test_the_stored_run_names_its_state_and_serves_init_and_checkpoint(stored):
    manifest = json.loads((stored / "checkpoints/last/manifest.json").read_text())
    entry = next(each for each in manifest["tensors"] if each["name"].endswith("state/blocks.0.up.weight/exp_avg"))
    assert [(piece["file"], piece["offset"]) for piece in entry["pieces"]] == [
        ("pieces-0.bin", [0, 0]),
        ("pieces-1.bin", [8, 0]),
    ]
    weights, loss = job(None, "replicate", stop=3, resume=None)
    for source in (stored, stored / "checkpoints/last", stored / "checkpoints/step-000000003"):
        assert_same(fit(Tied(8), init=source, max_steps=0)[0], weights, 1e-5)
    assert engine(run_dir=stored).evaluate(Tied(8), SIX, "best")["test/loss"] == pytest.approx(loss, abs=1e-5)


def test_a_sharded_run_loads_one_tensor_at_a_time(stored, monkeypatch):
    read, pieces, held = sharded._read_shard, [], []

    def reading(files, entry):
        held.append(sum(piece() is not None for piece in pieces))
        values = read(files, entry)
        pieces.append(weakref.ref(values))
        return values

    made, whole = [], ShardedTensor.read_full

    def making_whole(self):
        held.append(sum(tensor() is not None for tensor in made))
        tensor = whole(self)
        made.append(weakref.ref(tensor))
        return tensor

    monkeypatch.setattr(sharded, "_read_shard", reading)
    monkeypatch.setattr(ShardedTensor, "read_full", making_whole)
    fit(Tied(8), init=stored, max_steps=0, parallel="fsdp")
    assert len(made) > 10 and max(held) <= 2


def test_a_disk_without_links_is_refused_before_the_first_step(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(os, "symlink", refuse)
    with pytest.raises(xt.ConfigError, match=r"cannot hold symbolic links .* another disk"):
        fit(Deep(), parallel="fsdp", run_dir=tmp_path, callbacks=[At(1, lambda run: pytest.fail("it has trained"))])


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("file", ["pieces-1.bin", "state.pt", "manifest.json"])
@pytest.mark.parametrize("damage", [flip, Path.unlink, lambda file: os.truncate(file, 100)])
def test_damage_falls_back_to_the_newest_whole_checkpoint(stored, file, damage):
    damage(stored / "checkpoints/last" / file)
    for parallel in ("replicate", "fsdp"):
        with pytest.raises(xt.ConfigError, match="give checkpoint=.*step-000000002"):
            engine(parallel=parallel).evaluate(Tied(8), SIX[:1], stored)
    with pytest.raises(xt.ConfigError, match="no intact checkpoint"):
        engine().evaluate(Tied(8), SIX, stored / "checkpoints/step-000000003")
    job(stored, "fsdp", stop=3)
    assert "Using the newest intact checkpoint" in summary(stored)["warnings"][0]


def terminate(run):
    os.kill(os.getpid(), signal.SIGTERM)


def broken_and_not(folder, shards):
    retention._BACKGROUND_BYTES = 0

    def run(name, *callbacks):
        settings = {"parallel": xt.Fsdp(shards), "run_dir": folder / name, "max_epochs": 2, "recompute": True}
        settings["callbacks"] = [EMA(0.5), Checkpoint(every=1), *callbacks]
        return fit(Deep(depth=1, dropout=0.2), val=UNEQUAL[:3], resume="auto", **settings)

    expected = run("whole")
    with pytest.raises(xt.Interrupted):
        run("broken", At(1, terminate, rank=1))
    found = run("broken")
    assert_same(found[0], expected[0])
    assert found[1].metrics == expected[1].metrics


@pytest.mark.slow
@pytest.mark.parametrize(("world", "shards"), [(2, None), (4, 2)])
def test_a_signal_and_a_resume_on_the_same_layout_change_no_bit(tmp_path, world, shards):
    on_ranks(world, broken_and_not, tmp_path, shards)
    found, expected = (read_checkpoint(tmp_path / name / "checkpoints/best") for name in ("broken", "whole"))
    assert_same(found["model"], expected["model"])
    assert names(tmp_path / "broken") == names(tmp_path / "whole")


def carry_on_each(folder):
    flipped = job(folder / "flipped", "fsdp")
    elsewhere = job(folder / "elsewhere", "fsdp", resume=STORED)
    task = Tied(8)
    tested = engine(parallel="fsdp", run_dir=folder / "elsewhere").evaluate(task, own(SIX), "best")
    assert tested["test/loss"] == pytest.approx(elsewhere[1], abs=1e-6)
    xt.Fsdp.gather(task)
    assert_same(task, Tied(8))
    return job(folder / "run", "fsdp"), job(folder / "one file", "fsdp"), flipped, elsewhere


@slow
def test_both_formats_resume_on_three_processes(stored, tmp_path, unbroken):
    job(tmp_path / "one file", "replicate", stop=3)
    flip(shutil.copytree(stored, tmp_path / "flipped", symlinks=True) / "checkpoints/last/pieces-0.bin")
    for found in on_ranks(3, carry_on_each, tmp_path)[2]:
        assert_carried_on(found, unbroken)
    assert names(tmp_path / "one file").keys() == names(stored).keys()


def with_several_best(folder, parallel):
    settings = {"parallel": parallel, "run_dir": folder, "accumulate_grad_batches": 6 // place()[1]}
    task = Tied(8)
    fit(
        task,
        SIX,
        SIX,
        init=folder.with_name("lean"),
        init_skip=["last.*"],
        max_epochs=3,
        **settings,
        callbacks=[Checkpoint(keep_best=2)],
    )
    return engine(**settings).evaluate(task, own(SIX), "average")


@slow
def test_the_best_few_their_average_and_a_lean_start_are_as_on_one_process(tmp_path):
    fit(Tied(8), SIX, None, run_dir=tmp_path / "lean", max_steps=1, callbacks=[Checkpoint(save_frozen=False)])
    found = on_ranks(2, with_several_best, tmp_path / "split", "fsdp")[1]
    assert found == pytest.approx(with_several_best(tmp_path / "whole", "replicate"), abs=1e-5)
    tops = [sorted(name[:13] for name in names(tmp_path / run) if "top" in name) for run in ("split", "whole")]
    assert tops[0] == tops[1] and len(tops[0]) == 2
    assert_same(*(xt.load(tmp_path / run, task=Tied(8)) for run in ("split", "whole")), 1e-5)


def with_a_full_disk(folder):
    write, state = shard_writer._write_shards, {"full": False}

    def failing(*args):
        if state["full"] and place()[0] == 1:
            raise OSError(28, "No space left on device")
        return write(*args)

    class Fills(xt.Callback):
        def on_step_end(self, run):
            state["full"] = run.step == 2

    shard_writer._write_shards = failing
    settings = {"accumulate_grad_batches": 3, "max_epochs": 3, "parallel": "fsdp", "run_dir": folder}
    task = Tied(8)
    task.finalize = lambda metrics: {"odd": float(task.run.step != 2)}
    return fit(
        task, SIX, SIX, callbacks=[Fills(), Checkpoint(monitor="val/odd", mode="min", save_frozen=False)], **settings
    )[1].warnings


@slow
def test_a_process_that_cannot_write_costs_one_checkpoint_and_not_the_best(tmp_path):
    warnings = " ".join(on_ranks(2, with_a_full_disk, tmp_path)[0])
    assert "No space left" in warnings and "saves its frozen weights too" in warnings
    assert names(tmp_path).keys() == {"last", "best", "step-000000001", "step-000000003", "best-at-000000002"}
    expected = fit(Tied(8), SIX, None, optimizer=ADAMW, accumulate_grad_batches=6)[0]
    assert_same(read_checkpoint(tmp_path / "checkpoints/best")["model"], expected, 1e-5)


def test_nothing_in_a_checkpoint_is_pickled_code(stored):
    assert torch.load(stored / "checkpoints/last/state.pt", weights_only=True)["format"] == 2
