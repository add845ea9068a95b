"""`xt.load`, `mode=export`, `mode=validate` and `predictions=jsonl`."""

import importlib
import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import xltrain as xt
from tests.support import Net, assert_same, batches, engine

MODULE = """
import torch, toy

class Tied(toy.Line):
    def __init__(self, width):
        super().__init__(width)
        self.net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
        self.net[1].weight = self.net[0].weight

    def eval_step(self, batch):
        return self.step(batch) * (1 + 100 * (self.run.step > 6))

class Exports(toy.Line):
    def export(self, folder):
        (folder / "mine.txt").write_text(str(self.training))

class Predicts(toy.Line):
    def predict_step(self, batch):
        return OUTPUT(batch[0])

class Thaws(Tied):
    def __init__(self, width):
        super().__init__(width)
        self.net[0].requires_grad_(False)

    def step(self, batch):
        self.net[0].requires_grad_(self.run.step > 7)
        return super().step(batch)
"""


@pytest.fixture
def project(toy_project):
    toy_project.write("tasks.py", MODULE)
    yield toy_project
    sys.modules.pop("tasks", None)


def validation_loss(task):
    _, inputs, targets = sys.modules["toy"].points(7, 100).tensors
    return (task.net(inputs).squeeze(1) - targets).square().mean().item()


def test_the_loaded_task_and_the_exported_file_give_the_best_loss(project, accel, monkeypatch, tmp_path):
    project.run(f"experiment=toy model._target_=tasks.Tied accel={accel} callbacks.ema.decay=0.5 hydra.run.dir=run")
    best = project.json("run/summary.json")["best"]
    assert best["step"] == 6
    expected = pytest.approx(best["metrics"]["val/loss"], abs=1e-6)
    project.run("mode=export resume=run")
    assert project.json("run/summary.json")["best"] == best

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each != str(project.root)])
    del sys.modules["tasks"]
    generator = torch.get_rng_state()
    task = xt.load("project/run")
    assert validation_loss(task) == expected
    assert not task.training and task.net[1].weight is task.net[0].weight and torch.get_rng_state().equal(generator)
    assert_same(xt.load("project/run", "last"), project.weights("run"))
    assert_same(xt.load("project/run/checkpoints/last.pt"), project.weights("run"))
    fresh = type(task)(4)
    fresh.load_state_dict(load_file("project/run/export/model.safetensors"))
    assert validation_loss(fresh) == expected


@pytest.mark.slow
def test_a_sharded_run_loads_and_exports_too(project):
    split = "parallel=fsdp accel=cpu accel.processes=2 optim.no_decay=auto"
    project.run(f"experiment=toy model._target_=tasks.Tied {split} callbacks.ema.decay=0.5 hydra.run.dir=run")
    project.run("mode=export resume=run")
    expected = pytest.approx(project.json("run/summary.json")["best"]["metrics"]["val/loss"], abs=1e-6)
    task = xt.load("run")
    assert validation_loss(task) == expected
    assert_same(task, load_file("run/export/model.safetensors"))


def test_a_tasks_own_export_takes_the_place_of_the_file_and_no_export_is_lost(project):
    project.run("experiment=toy callbacks.checkpoint.keep_best=2 hydra.run.dir=run")
    project.run("mode=export resume=run checkpoint=average")
    assert Path("run/export/model.safetensors").stat().st_mode == Path("run/summary.json").stat().st_mode
    first, second = (project.weights("run", f"top-{step:09}") for step in (6, 12))
    project.run("mode=export resume=run model._target_=tasks.Exports")
    assert {file.name: file.read_text() for file in Path("run/export").iterdir()} == {"mine.txt": "False"}
    mean = {name: (first[name] + second[name]) / 2 for name in first}
    assert_same(load_file("run/previous/1/export/model.safetensors"), mean, 1e-6)
    assert "resume=FOLDER" in project.refusal("mode=export experiment=toy")


def test_validating_gives_the_best_loss_and_saves_nothing(project):
    project.run("experiment=toy callbacks=early_stopping optim.lr=0.5 hydra.run.dir=run")
    files = {file: file.read_bytes() for file in Path("run/checkpoints").iterdir()}
    for which in ("best", "last"):
        project.run(f"mode=validate resume=run checkpoint={which}")
        logged = torch.load(f"run/checkpoints/{which}.pt")["metrics"]["val/loss"]
        assert project.json("run/summary.json")["metrics"]["val/loss"] == pytest.approx(logged, abs=1e-6)
    assert {file: file.read_bytes() for file in Path("run/checkpoints").iterdir()} == files


@pytest.mark.slow
def test_the_best_is_tested_although_a_layer_that_it_leaves_out_has_thawed(project):
    for name, saves in (("lean", "false"), ("full", "true")):
        thaws = "experiment=toy model._target_=tasks.Thaws"
        project.run(f"{thaws} callbacks.checkpoint.save_frozen={saves} hydra.run.dir={name}")
    assert "net.0.bias" not in project.weights("lean", "best") and "net.0.bias" in project.weights("lean")
    assert project.json("lean/summary.json")["metrics"] == project.json("full/summary.json")["metrics"]
    assert (
        "but for net.2.weight"
        in project.run("experiment=toy model._target_=tasks.Tied init=full init_skip=[net.2]").out
    )


def test_what_cannot_be_loaded_is_refused_with_the_remedy(tmp_path):
    engine(max_steps=1, run_dir=tmp_path / "run").fit(Net(), batches(range(2)))
    (tmp_path / "empty").mkdir()
    for path, words in {"run": "pass task=", "empty": "no run", ".": "such as .*run", "gone": "not exist"}.items():
        with pytest.raises(xt.ConfigError, match=words):
            xt.load(tmp_path / path)


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_predictions_have_a_line_a_sample_in_the_datas_order(project, processes):
    project.run("experiment=toy hydra.run.dir=run")
    project.run(f"mode=predict resume=run predictions=jsonl loader.batch_size=2 accel=cpu accel.processes={processes}")
    lines = list(map(json.loads, Path("run/predictions/predictions.jsonl").read_text().splitlines()))
    ids, inputs, _ = sys.modules["toy"].points(9, 200).tensors
    assert [line[0] for line in lines] == ids.tolist()
    assert [line[1] for line in lines] == pytest.approx(xt.load("run").net(inputs).squeeze(1).tolist(), abs=1e-6)


@pytest.fixture
def predict(project, monkeypatch):
    """Runs `predictions=jsonl` on the ids up to `size`, in batches of 2, where `predict_step` gives `output(ids)`."""
    monkeypatch.syspath_prepend(project.root)

    def run(output, size, status=0):
        importlib.import_module("tasks").OUTPUT = output
        data = f"dataset.test.first=0 dataset.test.size={size} loader.batch_size=2"
        task = "experiment=toy model._target_=tasks.Predicts accel=cpu"
        return project.run(f"{task} {data} mode=predict predictions=jsonl hydra.run.dir=run", status)

    return run


@pytest.mark.parametrize(
    ("output", "line"),
    [
        (lambda ids: [ids, ids * 2], lambda n: [n, n * 2]),
        (lambda ids: [torch.arange(n) for n in ids], lambda n: list(range(n))),
        (
            lambda ids: {"text": [f'é"\n{n}' for n in ids.tolist()], "x": ids / 0},
            lambda n: {"text": f'é"\n{n}', "x": None},
        ),
        (lambda ids: dict.fromkeys(ids.tolist(), "heard"), lambda n: {str(n): "heard"}),
        (lambda ids: [{"id": n} for n in ids], lambda n: {"id": n}),
    ],
)
def test_each_kind_of_output_is_split_into_samples(predict, output, line):
    predict(output, 5)
    lines = Path("run/predictions/predictions.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == list(map(line, range(5)))


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ([torch.ones(2), torch.ones(2)], "samples or fields"),
        ({"states": torch.ones(7, 2)}, "['states'] is a Tensor with 7 entries for a batch of 2"),
    ],
)
def test_an_output_whose_samples_cannot_be_told_is_refused(predict, output, words):
    assert words in predict(lambda ids: output, 2, status=2).err


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    "output",
    [
        {"pred": torch.tensor([1, 2]), "loss": torch.tensor(0.5)},
        {"inner": {"pred": torch.tensor([1, 2])}, "loss": 0.5},
        (torch.tensor([1, 2]), None),
        [torch.tensor([1, 2]), None],
        (torch.tensor(0.5), torch.tensor(1.0)),
    ],
)
def test_two_fields_are_not_taken_for_a_batch_of_two(predict, output, count):
    assert "safe in the .pt files" in predict(lambda ids: output, 2 * count, status=2).err


@pytest.mark.slow
def test_every_mode_takes_emas_last_averages(toy_project):
    from safetensors.torch import load_file

    copy = f"file://{toy_project.root}/copy"
    assert "callbacks=ema" in toy_project.refusal("experiment=toy checkpoint=ema")
    toy_project.run(f"experiment=toy callbacks=ema callbacks.ema.decay=0.5 hydra.run.dir=ema engine.remote={copy}")
    averages = torch.load("ema/checkpoints/last.pt", weights_only=True)["callbacks"]["EMA"]["averages"]
    validated = toy_project.json("ema/summary.json")["metrics"]["val/loss"]
    for number, source in enumerate(["resume=ema", "experiment=toy init=ema", f"resume={copy}"]):
        toy_project.run(f"{source} checkpoint=ema mode=validate hydra.run.dir=out{number}")
        assert toy_project.json(f"out{number}/summary.json")["metrics"]["val/loss"] == pytest.approx(validated)
    for mode in ("test", "predict", "export"):
        toy_project.run(f"resume=ema checkpoint=ema mode={mode}")
    assert all(value.equal(averages[name]) for name, value in load_file("ema/export/model.safetensors").items())
