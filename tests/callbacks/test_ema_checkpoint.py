"""`checkpoint="ema"`: the averages at a run's last step."""

import pytest
import torch

import xltrain as xt
from tests.ranks import on_ranks
from tests.released import programs_477ae4a
from tests.released.test_stored_477ae4a import stored
from tests.released.test_stored_runs import unpack
from tests.support import SGD, Net, assert_same, batches, engine, saved, weights
from xltrain.callbacks import EMA, Checkpoint

DATA = batches(range(24), 4)


def new_task(frozen=False):
    task = Net()
    task.net[0].requires_grad_(not frozen)
    return task


def averaged_by_a_plain_loop(data, frozen=False):
    task, average = new_task(frozen), new_task(frozen)
    optimizer = SGD(task.parameters())
    for batch in data:
        optimizer.zero_grad()
        task.loss(batch).backward()
        optimizer.step()
        for mean, weight in zip(average.parameters(), task.parameters(), strict=True):
            mean.data = 0.6 * mean.data + 0.4 * weight.data
    return average


@pytest.mark.parametrize("frozen", [False, True])
def test_it_is_the_average_of_a_plain_loop(tmp_path, frozen):
    run = engine(optimizer=SGD, max_epochs=1, run_dir=tmp_path, callbacks=[EMA(0.6), Checkpoint(save_frozen=False)])
    run.fit(new_task(frozen), DATA)
    expected, ids = averaged_by_a_plain_loop(DATA, frozen), torch.arange(9)
    assert_same(xt.load(tmp_path, "ema", new_task(frozen)), expected, 1e-6)
    assert run.evaluate(new_task(frozen), [ids], "ema")["test/loss"] == pytest.approx(expected.loss(ids).item())


def test_a_run_without_ema_is_refused(tmp_path):
    engine(max_steps=1, run_dir=tmp_path).fit(Net(), DATA)
    with pytest.raises(xt.ConfigError, match="holds no averages"):
        xt.load(tmp_path, "ema", Net())


def sharded(folder):
    options = {"parallel": "fsdp", "remote": f"file://{folder}/copy"}
    engine(optimizer=SGD, max_epochs=1, run_dir=folder / "run", callbacks=[EMA(0.6)], **options).fit(Net(), DATA)
    return [
        engine(run_dir=folder / name, **options).evaluate(Net(), DATA, "ema")["test/loss"] for name in ("run", "empty")
    ]


@pytest.mark.slow
def test_from_shards_and_from_their_remote_copy(tmp_path):
    expected = averaged_by_a_plain_loop(batches(range(24), 8))
    for losses in on_ranks(2, sharded, tmp_path):
        assert losses == pytest.approx([expected.loss(torch.arange(24)).item()] * 2, abs=1e-5)
    for run in (tmp_path / "run", f"file://{tmp_path}/copy"):
        assert_same(xt.load(run, "ema", Net()), expected, 1e-5)


def test_from_the_runs_of_earlier_releases(tmp_path):
    _, run = stored("averaged", tmp_path / "newer")
    loaded = weights(xt.load(run, "ema", programs_477ae4a.Layers(norm=True)))
    averages = saved(run)["callbacks"]["EMA"]["averages"]
    assert_same({name: loaded[name] for name in averages}, averages)

    unpack("stream-all-options", tmp_path / "older")
    run = tmp_path / "older/unbroken"
    task = xt.Task()
    for name, value in saved(run)["model"].items():
        *path, last = name.split(".")
        module = task
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, torch.nn.Module())
            module = getattr(module, part)
        module.register_buffer(last, torch.zeros_like(value))
    loaded, averages = weights(xt.load(run, "ema", task)), saved(run)["callbacks"]["EMA"]["averages"]
    assert_same({name: loaded[name] for name in averages}, averages)
