"""Real signals to real processes, damaged files and numbers that are not finite."""

import errno
import functools
import math
import os
import re
import resource
import signal
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import xltrain as xt
from tests.engine.test_resume import DATA, Restless, cosine
from tests.ranks import Ranks, on_ranks, wait_for
from tests.support import (
    SGD,
    At,
    IdStream,
    Net,
    assert_same,
    batches,
    engine,
    logged,
    place,
    plain_loop,
    saved,
    summary,
    weights,
)
from xltrain.callbacks import Checkpoint

SETUPS = [("cpu", 1), pytest.param("cpu", 2, marks=pytest.mark.slow), pytest.param("xla_cpu", 1, marks=pytest.mark.xla)]
on_each_setup = pytest.mark.parametrize(("device", "world"), SETUPS)


def wrapped_workers():
    return (batch for batch in DATA["map, workers"]())


def job(folder, device, *callbacks, data=DATA["divided, workers"], task=Restless, **settings):
    options = {"epoch": xt.Steps(4), "max_epochs": 3, "scheduler": cosine, "log_every_n_steps": 1, **settings}
    run, task = engine(accel=device, run_dir=folder, callbacks=callbacks, **options), task()
    run.fit(task, data, DATA["map"], resume="auto")
    return weights(task)


def pause(gate, run):
    """Tell the test that the run has got this far, and wait until it has acted."""
    (gate.parent / f"{gate.name}-{run.rank}").touch()
    wait_for(gate.exists)


class PauseInValidation(xt.Callback):
    """It also changes the weights for the time of the validation, as a user's own averaging would."""

    def __init__(self, gate):
        self.gate = gate

    def on_eval_start(self, run):
        self.kept = run.task.net[0].bias.detach().clone()
        run.task.net[0].bias.data.zero_()
        if run.step == 8 and self.gate:
            pause(self.gate, run)

    def on_eval_end(self, run, metrics):
        run.task.net[0].bias.data.copy_(self.kept)


def has_pending_signal(process):
    """Whether the kernel still holds a signal for the process. Without /proc, it is taken to have arrived."""
    status = Path(f"/proc/{process.pid}/status")
    return status.exists() and any(int(mask, 16) for mask in re.findall(r"(?:Shd|Sig)Pnd:\s*(\w+)", status.read_text()))


def signalled(world, gate, send, *args, **kwargs):
    ranks = Ranks(world, job, *args, **kwargs)
    wait_for(lambda: len(list(gate.parent.glob(f"{gate.name}-*"))) == world, 120)
    send(ranks.processes)
    wait_for(lambda: not any(map(has_pending_signal, ranks.processes)))
    gate.touch()
    ranks.outcomes()
    assert ranks.left_nothing()
    return ranks.exit_codes


def to_groups(number):
    return lambda processes: [os.killpg(process.pid, number) for process in processes]


@on_each_setup
def test_a_signal_saves_at_an_agreed_step_and_the_run_resumes_exactly(device, world, tmp_path):
    whole = on_ranks(world, job, tmp_path / "whole", device)[0]
    folder = tmp_path / "run"
    senders = [
        (2, to_groups(signal.SIGTERM), signal.SIGTERM),
        (6, to_groups(signal.SIGINT), signal.SIGINT),
        (9, lambda processes: os.kill(processes[-1].pid, signal.SIGTERM), signal.SIGTERM),
    ]
    for step, send, number in senders:
        gate = tmp_path / f"gate{step}"
        assert (
            signalled(world, gate, send, folder, device, At(step, functools.partial(pause, gate)))
            == [128 + number] * world
        )
        assert [summary(folder)[key] for key in ("status", "reason")] == ["interrupted", number.name]
        assert saved(folder)["step"] == summary(folder)["steps"] == step + (world > 1)
    assert_same(on_ranks(world, job, folder, device)[0], whole)
    assert logged(folder) == logged(tmp_path / "whole")


def under_nohup(*args):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    return job(*args, At(2, lambda run: os.killpg(0, signal.SIGHUP)))


def test_under_nohup_a_closed_terminal_stops_nothing(tmp_path):
    on_ranks(1, under_nohup, tmp_path, "cpu")
    assert summary(tmp_path)["status"] == "completed"


@on_each_setup
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 143), pytest.param(signal.SIGHUP, 129, marks=pytest.mark.slow)]
)
def test_a_signal_in_mid_validation_leaves_it_to_the_resumed_run(device, world, number, status, tmp_path):
    whole = on_ranks(world, job, tmp_path / "whole", device, PauseInValidation(None))[0]
    folder, gate = tmp_path / "run", tmp_path / "gate"
    assert signalled(world, gate, to_groups(number), folder, device, PauseInValidation(gate)) == [status] * world
    assert (saved(folder)["step"], [row["step"] for row in logged(folder) if "val/loss" in row]) == (8, [4])
    assert_same(on_ranks(world, job, folder, device, PauseInValidation(None))[0], whole)
    assert logged(folder) == logged(tmp_path / "whole")


@on_each_setup
def test_a_signal_spares_the_workers_of_a_loader_hidden_in_a_generator(device, world, tmp_path):
    gate, wait = tmp_path / "gate", At(1, functools.partial(pause, tmp_path / "gate"))
    codes = signalled(world, gate, to_groups(signal.SIGTERM), tmp_path / "run", device, wait, data=wrapped_workers)
    assert codes == [143] * world and saved(tmp_path / "run")["step"] == 1 + (world > 1)


class Starves(IterableDataset):
    """Blocks on the last rank, or kills its worker there, after a few items."""

    def __init__(self, how="block", marker=None):
        self.how, self.marker = how, marker

    def __iter__(self):
        rank, world = place()
        for at in range(1000):
            if at == 12 and rank == world - 1:
                if self.marker:
                    self.marker.touch()
                os.kill(os.getpid(), signal.SIGKILL) if self.how == "die" and get_worker_info() else time.sleep(600)
            yield at + 1000 * rank


def starving(workers, *args):
    return xt.Data(DataLoader(Starves(*args), 4, num_workers=workers), shard="self")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
@on_each_setup
def test_a_blocked_loader_ends_all_after_a_save(device, world, workers, tmp_path):
    ranks = Ranks(world, job, tmp_path, device, data=starving(workers), timeout="3s")
    *others, stuck = ranks.outcomes(90)
    assert stuck.kind == "StallError" and f"Rank {world - 1} waited" in stuck.text and "train data" in stuck.text
    assert all(
        other.kind == "PeerError" and "Rank 1 failed while reading the train data" in other.text for other in others
    )
    assert ranks.exit_codes == [1] * world and ranks.left_nothing()
    assert (saved(tmp_path)["step"], summary(tmp_path)["status"]) == (3, "failed")


@pytest.mark.slow
@on_each_setup
def test_a_signal_gets_through_to_a_starved_run(device, world, tmp_path):
    ranks = Ranks(world, job, tmp_path / "run", device, data=starving(1, "block", tmp_path / "blocked"))
    wait_for(lambda: (tmp_path / "run" / "metrics.jsonl").exists() and len(logged(tmp_path / "run")) == 2, 120)
    for process in ranks.processes:
        os.kill(process.pid, signal.SIGTERM)
    ranks.outcomes(60)
    assert ranks.exit_codes == [143] * world and ranks.left_nothing() and saved(tmp_path / "run")["step"] >= 2


@on_each_setup
def test_a_dead_worker_ends_all(device, world, tmp_path):
    ranks = Ranks(world, job, tmp_path, device, data=starving(1, "die"), timeout="60s")
    ranks.outcomes(90)
    assert ranks.exit_codes == [1] * world and ranks.left_nothing() and summary(tmp_path)["status"] == "failed"


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def freeze(gate, run):
    wait_for(gate.exists, 120)


@pytest.mark.parametrize("device", ["cpu", pytest.param("xla_cpu", marks=pytest.mark.xla)])
@pytest.mark.parametrize(
    ("fault", "kind"), [(die, "PeerError"), pytest.param(freeze, "StallError", marks=pytest.mark.slow)]
)
def test_a_dead_or_stuck_rank_ends_the_other(device, fault, kind, tmp_path):
    gate = tmp_path / "gate"
    ranks = Ranks(2, job, tmp_path / "run", device, At(5, functools.partial(fault, gate), rank=1), timeout="5s")
    wait_for(lambda: ranks.processes[0].exitcode is not None, 120)
    gate.touch()
    failure, _ = ranks.outcomes(60)
    assert failure.kind == kind and "Rank 0" in failure.text and "while training, after step 5" in failure.text
    assert 0 not in ranks.exit_codes and ranks.left_nothing()


class DiesWhileSaving(xt.Callback):
    def on_step_end(self, run):
        if run.step == 7:
            save = torch.save

            def save_half(state, file, **options):
                if not isinstance(state, dict):  # Pickling a tensor calls it too.
                    return save(state, file, **options)
                file.write(b"half a checkpoint")
                file.flush()
                die(run)

            torch.save = save_half


@on_each_setup
def test_sigkill_in_a_step_or_a_save_loses_nothing(device, world, tmp_path):
    whole = on_ranks(world, job, tmp_path / "whole", device)[0]
    for fault in (At(2, die), DiesWhileSaving()):
        ranks = Ranks(world, job, tmp_path / "run", device, fault)
        ranks.outcomes()
        assert -signal.SIGKILL in ranks.exit_codes and ranks.left_nothing()
    assert saved(tmp_path / "run")["step"] == 4
    assert_same(on_ranks(world, job, tmp_path / "run", device)[0], whole)
    assert logged(tmp_path / "run") == logged(tmp_path / "whole")


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty"])
def test_a_damaged_checkpoint_gives_way_to_the_newest_whole_one(accel, damage, tmp_path):
    data, whole, task = batches(range(32), 8), Net(), Net()
    engine(accel=accel, max_epochs=3).fit(whole, data)
    engine(accel=accel, max_epochs=2, run_dir=tmp_path).fit(Net(), data)
    path = tmp_path / "checkpoints" / "last.pt"
    content = path.read_bytes()
    at = content.index(saved(tmp_path)["model"]["net.0.weight"].numpy().tobytes())
    path.write_bytes(
        {"cut": content[:-99], "flipped": content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :], "empty": b""}[
            damage
        ]
    )
    with pytest.warns(xt.XltrainWarning, match=r"last\.pt.*newest intact.*step-000000004\.pt"):
        engine(accel=accel, max_epochs=3, run_dir=tmp_path).fit(task, data, resume="auto")
    assert_same(task, whole)


def test_with_no_whole_checkpoint_the_run_is_refused_rather_than_restarted(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints" / "last.pt").write_text("notes")
    with pytest.raises(xt.ConfigError, match="no intact checkpoint"):
        engine(max_epochs=1, run_dir=tmp_path).fit(Net(), batches([1]), resume="auto")


def limit_files(size, run):
    """Makes writes fail in the kernel, as a full disk does."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


@on_each_setup
def test_a_full_disk_costs_no_good_checkpoint(device, world, tmp_path):
    full, free = (functools.partial(limit_files, size) for size in (9000, resource.RLIM_INFINITY))
    on_ranks(world, job, tmp_path / "freed", device, At(5, full), At(9, free), data=DATA["map"]())
    (warning,) = [each for each in summary(tmp_path / "freed")["warnings"] if "do not divide" not in each]
    assert os.strerror(errno.EFBIG) in warning and saved(tmp_path / "freed")["step"] == 12
    failure = Ranks(world, job, tmp_path / "full", device, At(5, full), data=DATA["map"]()).outcomes()[0]
    assert failure.kind == "CheckpointError" and summary(tmp_path / "full")["status"] == "failed"
    assert saved(tmp_path / "full")["step"] == 4 and not list((tmp_path / "full").rglob("*.partial"))


@pytest.mark.parametrize("name", ["init", "checkpoint"])
def test_older_weights_never_stand_in_for_damaged_ones(name, tmp_path):
    data = batches(range(4))
    engine(max_epochs=2, run_dir=tmp_path).fit(Net(), data)
    (tmp_path / "checkpoints/last.pt").write_text("damaged")
    with pytest.raises(xt.ConfigError, match=f"cannot be read: .*last.pt.* give {name}=.*step-000000004.pt"):
        if name == "init":
            engine(max_epochs=1).fit(Net(), data, init=tmp_path)
        else:
            engine(run_dir=tmp_path).evaluate(Net(), data, "last")


class Spoiled(Net):
    """Id 13 spoils the loss, or the gradient alone."""

    def __init__(self, what, **options):
        super().__init__(**options)
        self.what = what

    def step(self, batch):
        clean = (batch != 13).all().float()
        if self.what == "loss":
            return self.loss(batch) + 1 / clean - 1
        return (
            self.loss(batch) + 0 * (self.net[0].bias.sum() * 0 + clean).sqrt()
            if self.what == "gradient"
            else self.loss(batch / clean)
        )


def spoiled_run(folder, device, what, **settings):
    task = Spoiled(what, norm=what == "input")
    run = engine(accel=device, max_epochs=1, run_dir=folder, callbacks=[Checkpoint(every=1)], **settings)
    result = run.fit(task, batches(range(32), 4))
    return weights(task), result


@pytest.mark.parametrize("what", ["loss", "gradient"])
@on_each_setup
def test_a_value_that_is_not_finite_stops_the_run_and_is_never_saved(device, world, what, tmp_path):
    step = 4 // world
    for failure in Ranks(world, spoiled_run, tmp_path, device, what).outcomes():
        assert failure.kind == "NonFiniteError" and f"At step {step}," in failure.text and what in failure.text
    assert saved(tmp_path)["step"] == step - 1 and summary(tmp_path)["status"] == "failed"
    assert all(value.isfinite().all() for value in saved(tmp_path)["model"].values())


@pytest.mark.parametrize("what", ["loss", "gradient", "input"])
@on_each_setup
def test_a_skipped_step_changes_nothing_and_is_counted(device, world, what, tmp_path):
    optimizer = (
        functools.partial(SGD, momentum=0.9) if what == "input" else functools.partial(torch.optim.AdamW, lr=0.01)
    )
    found, result = on_ranks(world, spoiled_run, tmp_path, device, what, nonfinite="skip", optimizer=optimizer)[0]
    assert result.skipped_steps == result.metrics["train/skipped_steps"] == 1 and math.isfinite(
        result.metrics["train/loss"]
    )
    if what == "input" and world > 1:
        assert all(value.isfinite().all() for value in found.values())
    elif what == "input":
        # BatchNorm's running variance is not the same figure on XLA, so the answer comes from the same device.
        clean = [window for window in batches(range(32), 4) if 13 not in window]
        engine(accel=device, optimizer=optimizer, max_epochs=1).fit(expected := Net(norm=True), clean)
        assert_same(found, expected, 1e-5)
    else:
        clean = [window for window in batches(range(32), 4 * world) if 13 not in window]
        assert_same(found, plain_loop(clean, optimizer), 1e-5)


def test_weights_spoiled_by_the_update_itself_are_not_saved_but_masks_are(tmp_path):
    task = Net()
    task.register_buffer("mask", torch.tensor([0.0, -math.inf]))
    spoil = At(4, lambda run: run.task.net[0].bias.data.fill_(math.inf))
    with pytest.raises(xt.NonFiniteError, match=r"step 4, net\.0\.bias"):
        engine(max_epochs=3, run_dir=tmp_path, callbacks=[spoil]).fit(task, batches([1, 2]))
    assert saved(tmp_path)["step"] == 2


def test_a_folder_in_use_is_refused_and_left_alone(tmp_path):
    gate = tmp_path / "gate"
    first = Ranks(1, job, tmp_path / "run", "cpu", At(5, functools.partial(pause, gate)))
    wait_for((tmp_path / "gate-0").exists)
    for failure in Ranks(2, job, tmp_path / "run", "cpu").outcomes():
        assert failure.kind == "ConfigError" and f"in use by process {first.processes[0].pid}" in failure.text
    gate.touch()
    first.outcomes()
    assert (summary(tmp_path / "run")["status"], summary(tmp_path / "run")["steps"]) == ("completed", 12)


def test_a_fresh_run_moves_an_earlier_one_aside(tmp_path):
    engine(max_epochs=3, run_dir=tmp_path).fit(Net(), DataLoader(IdStream(4)))
    with pytest.warns(xt.XltrainWarning, match="earlier run"):
        engine(max_epochs=1, run_dir=tmp_path).fit(Net(), DataLoader(IdStream(4)))
    assert (saved(tmp_path / "previous" / "1")["step"], saved(tmp_path)["step"], len(logged(tmp_path))) == (12, 4, 1)


def killed_as_its_worker_starts():
    trainer = os.getpid()

    def kill_and_wait():
        os.kill(trainer, signal.SIGKILL)
        wait_for(lambda: os.getppid() != trainer)

    os.register_at_fork(after_in_child=kill_and_wait)
    engine(max_epochs=1).fit(Net(), DataLoader(IdStream(9), num_workers=1))


def test_a_worker_whose_trainer_dies_as_it_starts_exits():
    ranks = Ranks(1, killed_as_its_worker_starts)
    ranks.outcomes(60)
    assert ranks.exit_codes == [-signal.SIGKILL] and ranks.left_nothing()


def test_lightnings_name_for_autocast_is_translated_in_the_refusal():
    with pytest.raises(xt.ConfigError, match=r"Try precision=bf16\."):
        xt.Engine(precision="bf16-mixed")
