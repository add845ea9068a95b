"""Which code, files and weights `xt.load` takes."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import xltrain as xt
from tests.support import Net, assert_same, batches, engine, saved

MODEL = """
import pathlib, toy
from parts.sign import SIGN

class Signed(toy.Line):
    def __init__(self, width):
        super().__init__(width)
        self.facts = SIGN, pathlib.Path("base.txt").read_text()

    def eval_step(self, batch):
        self.run.log("sign", SIGN)
        self.run.writer.add_scalar("mine", 1, self.run.step)
        return self.step(batch) + self.run.step
"""


def forget(*packages):
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]


@pytest.fixture
def trained(toy_project, monkeypatch, tmp_path):
    """A run in `project/outputs/run`, seen from outside by a process that has not imported its task."""
    files = {"signed.py": MODEL, "parts/__init__.py": "", "parts/sign.py": "SIGN = 1", "base.txt": "original"}
    for name, content in files.items():
        toy_project.write(name, content)
    toy_project.run("experiment=toy model._target_=signed.Signed dataset.test=null hydra.run.dir=outputs/run")
    monkeypatch.chdir(tmp_path)
    sys.path.remove(str(toy_project.root))
    forget("signed", "parts")
    yield toy_project
    forget("signed", "parts")


def test_a_copied_project_gives_its_own_code_and_files_and_a_namesake_is_refused(trained, tmp_path):
    Path("base.txt").write_text("the caller's")
    shutil.copytree("project", "copy", ignore=shutil.ignore_patterns("__pycache__"))
    Path("copy/base.txt").write_text("copied")
    assert xt.load("project/outputs/run").facts == (1, "original")
    assert xt.load("copy/outputs/run").facts == (1, "copied")
    assert Path.cwd() == tmp_path

    Path("copy/parts/sign.py").write_text("SIGN = -1")
    forget("signed")
    parts = sys.modules["parts"]
    with pytest.raises(xt.ConfigError, match="needs .*copy/parts/sign.py.*project/parts/sign.py"):
        xt.load("copy/outputs/run")
    assert sys.modules["parts"] is parts and Path.cwd() == tmp_path

    forget("signed", "parts")
    Path("project/signed.py").write_text("raise KeyError")
    record = json.loads(Path("copy/outputs/run/run.json").read_text())
    for key in ("mode", "run_dir"):  # The first release has neither.
        del record["starts"][0][key]
    Path("copy/outputs/run/run.json").write_text(json.dumps(record))
    with pytest.warns(xt.XltrainWarning, match="copy/signed.py.*differs from .*project/signed.py"):
        assert xt.load("copy/outputs/run").facts == (-1, "copied")


def test_a_run_that_was_copied_into_another_project_is_built_with_the_code_that_trained_it(trained):
    shutil.copytree("project", "other", ignore=shutil.ignore_patterns("__pycache__"))
    Path("other/signed.py").write_text(MODEL.replace("= SIGN,", "= -SIGN,"))
    assert xt.load("other/outputs/run").facts == (1, "original")
    Path("project/signed.py").write_text(MODEL + "\n")
    with pytest.raises(xt.ConfigError, match="neither is as it was"):
        xt.load("other/outputs/run")


def test_a_run_loads_by_url_and_from_an_archive_and_its_steps_work_without_an_engine(trained):
    best, last = (torch.load(f"project/outputs/run/checkpoints/{which}.pt") for which in ("best", "last"))
    url = f"file://{trained.root}/outputs/run"
    assert best["step"] < last["step"]
    assert_same(xt.load(url, "last"), last["model"])
    with pytest.raises(xt.ConfigError, match="needs the run on a disk"):
        xt.load(url, "average")
    shutil.copytree("project/outputs/run", "archive/checkpoints/run")
    for run in (url, "archive/checkpoints/run"):
        task = xt.load(run)
        assert_same(task, best["model"])
        loss = task.eval_step(sys.modules["toy"].points(7, 100).tensors)
        assert loss.item() == pytest.approx(best["metrics"]["val/loss"], abs=1e-5)
    with pytest.raises(xt.ConfigError, match="run.request_stop needs a run in progress"):
        task.run.request_stop()


def test_a_run_in_a_folder_called_checkpoints_is_no_checkpoint(tmp_path):
    class Worsens(Net):
        def eval_step(self, batch):
            return self.loss(batch) + self.run.step

    folder, data = tmp_path / "checkpoints" / "exp1", batches(range(4), 2)
    engine(max_epochs=2, run_dir=folder).fit(Worsens(), data, data)
    (folder.parent / "last").symlink_to(folder)
    assert saved(folder, "best")["step"] == 2
    for run in (folder, folder.parent / "last"):
        assert_same(xt.load(run, task=Net()), saved(folder, "best")["model"])
    assert engine(max_epochs=2).fit(Net(), data, resume=folder.parent / "last").steps == 4
