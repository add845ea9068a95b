"""A config's `model` may be a LightningModule, and its `dataset` a DataModule."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import xltrain as xt

pytestmark = pytest.mark.slow

EXPERIMENT = """\
# @package _global_
model: {_target_: lit.Net, lr: 0.1}
dataset: {_target_: lit.Points, batch_size: 4}
engine: {max_epochs: 3}
"""


@pytest.fixture
def project(toy_project, request):
    namespace = getattr(request, "param", "lightning.pytorch")
    pytest.importorskip(namespace)
    source = Path(__file__).with_name("lightning_project.py").read_text()
    toy_project.write("lit.py", source.replace("NAMESPACE", namespace))
    toy_project.write("conf/experiment/lit.yaml", EXPERIMENT)
    sys.path.insert(0, str(toy_project.root))
    toy_project.lit = importlib.import_module("lit")
    yield toy_project
    del sys.modules["lit"]


def by_lightning(lit, kind, datamodule=None):
    """The module as Lightning trains it, and the trainer."""
    torch.manual_seed(0)
    module = kind()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lit.pl.Trainer(accelerator="cpu", max_epochs=3, enable_model_summary=False, **quiet)
    trainer.fit(module, datamodule=datamodule)
    return module, trainer


def assert_close(weights, expected, tolerance=1e-6):
    torch.testing.assert_close(dict(weights), dict(expected), rtol=0, atol=tolerance)


@pytest.mark.parametrize("project", ["lightning.pytorch", "pytorch_lightning"], indirect=True)
def test_each_mode_gives_what_lightning_does(project):
    lit = project.lit
    module, trainer = by_lightning(lit, lit.Net, lit.Points())
    assert "test/loss" in project.run("experiment=lit hydra.run.dir=run").out
    assert_close(project.weights("run"), module.state_dict())
    for mode, name in (("validate", "val"), ("test", "test")):
        project.run(f"resume=run mode={mode} checkpoint=last")
        expected = getattr(trainer, mode)(module, lit.Points(), verbose=False)[0][f"{name}_loss"]
        assert project.json("run/summary.json")["metrics"][f"{name}/loss"] == pytest.approx(expected, abs=1e-6)
    project.run("resume=run mode=predict checkpoint=last")
    for index, expected in enumerate(trainer.predict(module, lit.Points())):
        torch.testing.assert_close(torch.load(f"run/predictions/{index}/rank0.pt")["outputs"], expected)
    assert "predict/1" in project.run("experiment=lit mode=check").out
    project.run("resume=run mode=export checkpoint=last")
    opened = lit.Net.load_from_checkpoint("run/export/model.ckpt")
    assert opened.hparams == module.hparams and torch.load("run/export/model.ckpt")["global_step"] == 18
    given = lit.Net()
    assert xt.load("run/export/model.ckpt", task=given) is given
    for loaded in (opened, given, xt.load("run", "last")):
        assert type(loaded) is lit.Net
        assert_close(loaded.state_dict(), module.state_dict())


def test_a_resumed_run_equals_the_unbroken_one(project):
    command = "experiment=lit ~dataset.batch_size dataset._target_=lit.RandomSplit"
    project.run(f"{command} hydra.run.dir=whole")
    project.run(f"{command} hydra.run.dir=broken engine.max_steps=6")
    project.run("resume=broken engine.max_steps=null")
    assert_close(project.weights("broken"), project.weights("whole"), 0)
    assert Path("split-fit-0").read_text() == Path("split-test-0").read_text()


def test_a_ckpt_as_init_and_checkpoint_but_not_as_resume(project):
    module, trainer = by_lightning(project.lit, project.lit.Net, project.lit.Points())
    trainer.save_checkpoint("a.ckpt")
    project.run("experiment=lit init=a.ckpt model.lr=0.0 hydra.run.dir=run")
    assert_close(project.weights("run"), module.state_dict(), 0)
    project.run("experiment=lit mode=test checkpoint=a.ckpt hydra.run.dir=tested")
    assert project.json("tested/summary.json")["metrics"]["test/loss"] == pytest.approx(
        trainer.test(module, project.lit.Points(), verbose=False)[0]["test_loss"], abs=1e-6
    )
    assert "init" in project.refusal("resume=a.ckpt")
    assert "Use init in place of resume" in project.refusal("experiment=lit resume=a.ckpt")


def test_other_pairs_of_model_and_data(project):
    lit = project.lit
    project.write("conf/experiment/own.yaml", EXPERIMENT.replace("{_target_: lit.Points, batch_size: 4}", "${model}"))
    project.run("experiment=own model._target_=lit.OwnData hydra.run.dir=own")
    assert_close(project.weights("own"), by_lightning(lit, lit.OwnData)[0].state_dict())
    project.run("experiment=own model._target_=lit.OwnData mode=check")
    answer = project.run("experiment=lit model._target_=lit.Trains dataset._target_=lit.Scaled hydra.run.dir=scaled")
    assert "val_dataloader is not read" in answer.out
    assert_close(project.weights("scaled"), by_lightning(lit, lit.Trains, lit.Scaled())[0].state_dict())
    splits = "{train: {_target_: lit.points}, test: {_target_: lit.points}}\nloader: {batch_size: 4, shuffle: false}"
    project.write("conf/experiment/splits.yaml", EXPERIMENT.replace("{_target_: lit.Points, batch_size: 4}", splits))
    project.run("experiment=splits hydra.run.dir=splits")
    assert_close(project.weights("splits"), project.weights("own"))
    assert "has no test_step" in project.refusal("experiment=splits model._target_=lit.Trains")
    project.write(
        "plain.py",
        "import torch, xltrain\nclass Task(xltrain.Task):\n"
        "    def __init__(self, lr): super().__init__(); self.net = torch.nn.Linear(2, 1)\n"
        "    def step(self, batch): return (self.net(batch[0]) - batch[1]).square().mean()\n",
    )
    assert "test/loss" in project.run("experiment=lit model._target_=plain.Task optim.lr=0.1").out
    message = project.refusal("experiment=lit model._target_=plain.Task dataset._target_=lit.Scaled")
    assert "defines on_after_batch_transfer" in message
    del sys.modules["plain"]


def test_layers_that_setup_builds_are_loaded(project):
    project.run("experiment=lit model._target_=lit.LateLayers hydra.run.dir=run")
    project.run("resume=run mode=export checkpoint=last")
    loaded = xt.load("run", "last")
    assert_close(loaded.state_dict(), project.weights("run"), 0)
    assert project.lit.pl.Trainer(logger=False).test(loaded, project.lit.Points())[0]["test_loss"] > 0
    assert_close(torch.load("run/export/model.ckpt")["state_dict"], project.weights("run"), 0)


def test_what_a_module_saves_beside_its_weights_comes_back(project):
    project.run("experiment=lit model._target_=lit.Shifted hydra.run.dir=run")
    project.run("resume=run mode=test checkpoint=last")
    project.run("resume=run mode=export checkpoint=last")
    assert project.json("run/summary.json")["metrics"]["test/shift"] == xt.load("run", "last").shift == 3
    assert project.lit.Shifted.load_from_checkpoint("run/export/model.ckpt").shift == 3


@pytest.mark.parametrize("checkpoint", ["average", "ema"])
def test_derived_weights_come_with_what_the_module_saved(project, checkpoint):
    project.run("experiment=lit model._target_=lit.Shifted +callbacks.ema.decay=0.5 hydra.run.dir=run")
    project.run(f"resume=run mode=test checkpoint={checkpoint}")
    assert project.json("run/summary.json")["metrics"]["test/shift"] == xt.load("run", checkpoint).shift > 0


def test_a_schedule_of_the_estimated_steps(project):
    project.run("experiment=lit model._target_=lit.Planned hydra.run.dir=run")
    module, _ = by_lightning(project.lit, project.lit.Planned, project.lit.Points())
    assert_close(project.weights("run"), module.state_dict())
    assert (
        "in Planned.configure_optimizers()"
        in project.run("experiment=lit model._target_=lit.Planned mode=find_lr dataset.batch_size=24").out
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("optim.lr=0.5", "optim.lr has no effect as Net.configure_optimizers()"),
        ("optim=adam", "has no effect as Net.configure_optimizers()"),
        ("schedule=cosine", "beside the scheduler of Net.configure_optimizers()"),
        ("loader.batch_size=8", "loader.batch_size has no effect as lit.Points makes its own loaders"),
        ("loader.val.num_workers=2 mode=check", "loader.val.num_workers has no effect"),
        ("+dataset.size=3", "dataset.size is not an argument of lit.Points"),
        ("~dataset.batch_size dataset._target_=lit.points", "Move it to dataset.train"),
        ("~dataset.batch_size dataset._target_=lit.Empty", "Return a loader from its train_dataloader"),
        ("model._target_=lit.Trains checkpoint=last", "checkpoint has no effect"),
    ],
)
def test_keys_without_effect_are_refused(project, arguments, message):
    assert message in project.refusal(f"experiment=lit {arguments}")


def test_an_optim_key_may_be_passed_on(project):
    project.run("experiment=lit 'model.lr=${optim.lr}' optim.lr=0.1 loader.reload=true hydra.run.dir=run")
    assert_close(
        project.weights("run"), by_lightning(project.lit, project.lit.Net, project.lit.Points())[0].state_dict()
    )


def test_an_engine_names_the_way(project):
    with pytest.raises(xt.ConfigError, match=r"LightningTask\(module\)"):
        xt.Engine(accel="cpu", max_steps=1).fit(project.lit.Net(), project.lit.Points())


def test_a_sweep_on_two_processes(project):
    arguments = "-m experiment=lit ~dataset.batch_size dataset._target_=lit.RandomSplit model.lr=0.1 accel=cpu"
    command = [sys.executable, "-m", "xltrain", *arguments.split(), "accel.processes=2", "hydra.sweep.dir=sweep"]
    subprocess.run(command, check=True, timeout=120)
    summary = project.json("sweep/0/summary.json")
    assert summary["steps"] == 6 and "test/loss" in summary["metrics"]
    splits = [path.read_text() for path in Path().glob("split-*")]
    assert len(splits) == 4 and len(set(splits)) == 1
