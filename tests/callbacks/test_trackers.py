import functools
import io
import json
import resource
import uuid

import pytest
import torch
from PIL import Image

import xltrain as xt
from tests.engine.test_faults import limit_files
from tests.ranks import on_ranks
from tests.support import At, Net, assert_same, batches, curves, engine, logged, told

DATA = batches(range(32), 8)


class Listens(xt.Tracker):
    def __init__(self):
        self.starts, self.curves, self.other, self.statuses = [], {}, {}, []

    def start(self, run, run_id):
        self.starts.append((run.stage, run_id))
        self.id = run_id or uuid.uuid4().hex
        return self.id

    def log_config(self, config):
        self.other["config"] = config

    def log_scalars(self, scalars, step):
        for name, value in scalars.items():
            self.curves.setdefault(name, []).append((step, pytest.approx(value)))

    def log_text(self, name, text, step):
        self.other[name] = text, step

    def log_image(self, name, image, step):
        self.other[name] = Image.open(io.BytesIO(image)).getpixel((2, 1)), step

    def finish(self, status):
        self.statuses.append(status)


def write_some(run):
    run.writer.add_scalar("mine", 0.5, run.step)
    run.writer.add_scalar("newer", 2.5, run.step, new_style=True)
    run.writer.add_text("note", "<b>déjà</b>", run.step)
    run.writer.add_image("picture", torch.ones(3, 2, 3), run.step)
    run.writer.add_histogram("spread", torch.arange(9.0), run.step)
    run.writer.add_scalars("several", {"a": 1}, run.step)


@pytest.mark.parametrize("has_folder", [True, False])
def test_a_tracker_gets_all_that_tensorboard_gets(has_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tracker, configs = Listens(), []
    callbacks = [At(2, write_some), At(1, lambda run: configs.append(run.config))]
    run = engine(
        max_epochs=2, run_dir="run" if has_folder else None, trackers=[tracker], callbacks=callbacks, config={"a": 1}
    )
    result = run.fit(Net(), DATA, DATA)
    assert "net.0" in tracker.other.pop("model_summary")[0]
    assert tracker.other == {"config": {"a": 1}, "note": ("<b>déjà</b>", 2), "picture": ((255, 255, 255), 2)}
    assert (tracker.statuses, configs, told(result)) == (["completed"], [{"a": 1}], [])
    assert tracker.curves.pop("newer") == [(2, 2.5)]
    assert {"perf/samples_per_second", "epoch/samples", "val/loss", "mine"} <= tracker.curves.keys()
    assert not any(name.startswith(("perf/", "epoch/")) for name in result.metrics)
    if has_folder:
        assert curves(tmp_path / "run") == tracker.curves
    else:
        assert list(tmp_path.iterdir()) == []


def test_a_tracker_gets_no_password():
    url, tracker = "https://me:hunter22@127.0.0.1/data", Listens()
    note = At(1, lambda run: run.writer.add_text("note", f"from {run.config['data']['urls'][0]}", run.step))
    engine(max_steps=1, trackers=[tracker], callbacks=[note], config={"data": {"urls": [url]}}).fit(Net(), DATA)
    masked = "https://me:***@127.0.0.1/data"
    assert (tracker.other["config"], tracker.other["note"]) == ({"data": {"urls": [masked]}}, (f"from {masked}", 1))


def test_a_tracker_keeps_its_id_across_a_resume_and_a_test(tmp_path):
    def fail(run):
        raise KeyError

    def run(folder, *callbacks):
        return engine(max_epochs=2, run_dir=tmp_path / folder, trackers=[tracker], callbacks=callbacks)

    tracker = Listens()
    with pytest.raises(KeyError):
        run("a", At(6, fail)).fit(Net(), DATA, resume="auto")
    first = tracker.id
    run("a").fit(Net(), DATA, resume="auto")
    run("a").evaluate(Net(), DATA, "best")
    run("branch").fit(Net(), DATA, resume=tmp_path / "a")
    with pytest.warns(xt.XltrainWarning, match="earlier run"):
        run("a").fit(Net(), DATA)
    assert tracker.starts == [("train", None), ("train", first), ("test", first), ("train", None), ("train", None)]
    assert tracker.statuses == ["failed", *["completed"] * 4] and "test/loss" in tracker.curves


@pytest.mark.parametrize("method", ["start", "log_scalars", "flush"])
def test_a_tracker_that_fails_is_a_warning(method, tmp_path):
    broken, working = Listens(), Listens()
    setattr(broken, method, lambda *args: 1 / 0)
    result = engine(max_epochs=2, run_dir=tmp_path, trackers=[broken, working]).fit(task := Net(), DATA)
    engine(max_epochs=2).fit(plain := Net(), DATA)
    assert_same(task, plain)
    assert ["Listens failed: ZeroDivisionError" in text for text in told(result)] == [True]
    assert len(working.curves["train/loss"]) == 2


def tracked():
    engine(max_epochs=1, trackers=[tracker := Listens()]).fit(Net(), DATA)
    return tracker.statuses


def test_only_rank_0_tracks():
    assert on_ranks(2, tracked) == [["completed"], []]


def with_a_full_disk(folder, limit):
    full, free = (functools.partial(limit_files, size) for size in (limit, resource.RLIM_INFINITY))
    texts = At(range(99), lambda run: run.writer.add_text("note", "text", run.step))
    run = engine(max_epochs=1, run_dir=folder, log_every_n_steps=1, callbacks=[At(1, full), At(20, free), texts])
    return told(run.fit(Net(), batches(range(30))))


@pytest.mark.parametrize("limit", [10, 700])
def test_the_record_goes_on_after_a_disk_that_was_full_for_a_while(limit, tmp_path):
    ((warning,),) = on_ranks(1, with_a_full_disk, tmp_path, limit)
    assert "gaps in its record" in warning
    assert all(json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines())
    for steps in ([row["step"] for row in logged(tmp_path)], [step for step, _ in curves(tmp_path)["train/loss"]]):
        assert steps[-11:] == [*range(20, 31)] and 19 not in steps
