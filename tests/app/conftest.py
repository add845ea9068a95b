import json
import logging
import os
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from xltrain.app import main

TOY_EXPERIMENT = """\
# @package _global_
# A line through some points.
model:
  _target_: toy.Line
  width: 4
dataset:
  train:
    _target_: toy.points
    size: 24
  val:
    _target_: toy.points
    size: 7
    first: 100
  test:
    _target_: toy.points
    size: 9
    first: 200
loader:
  batch_size: 4
optim:
  lr: 0.05
engine:
  max_epochs: 2
  num_sanity_val_steps: 0
"""


@dataclass
class Answer:
    status: int
    out: str
    err: str


class Project:
    """A user's folder with `toy.py` and `experiment=toy`, and the command line run there, in this process."""

    def __init__(self, root, capsys):
        self.root = root
        self._capsys = capsys

    def write(self, name, content):
        file = self.root / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())

    def run(self, arguments, status=0):
        self._capsys.readouterr()
        answer = Answer(main(shlex.split(arguments)), *self._capsys.readouterr())
        assert status in (None, answer.status), answer.out + answer.err
        return answer

    def refusal(self, arguments):
        message = self.run(arguments, status=2).err
        assert "Traceback" not in message
        return message

    def json(self, name):
        return json.loads((self.root / name).read_text())

    def weights(self, folder, which="last"):
        import torch

        return torch.load(self.root / folder / "checkpoints" / f"{which}.pt", weights_only=True)["model"]

    def seen(self, stage):
        """The batches of ids that reached `step` since this was last asked."""
        batches = sys.modules["toy"].SEEN[stage]
        found, batches[:] = list(batches), []
        return found


@pytest.fixture
def toy_project(tmp_path, monkeypatch, capsys):
    project = Project(tmp_path / "project", capsys)
    project.write("conf/experiment/toy.yaml", TOY_EXPERIMENT)
    shutil.copy(Path(__file__).with_name("toy_project.py"), project.root / "toy.py")
    monkeypatch.chdir(project.root)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    yield project
    sys.modules.pop("toy", None)
    for handler in set(root.handlers) - set(handlers):
        handler.close()
    root.handlers[:] = handlers
    root.setLevel(level)
