"""`xltrain new`. That the project trains is tested from the wheel, and through docs/own-project.md."""

import shlex

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from xltrain.app import main


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_prints_commands_that_fit_what_it_wrote(tmp_path, capsys):
    folder = tmp_path / "deep/my $project's"
    assert main(["new", str(folder)]) == 0
    change, train = map(shlex.split, capsys.readouterr().out.splitlines()[-2:])
    assert change == ["cd", str(folder)]
    assert train[-1] == "experiment=my_project_s"
    assert (folder / "conf/experiment/my_project_s.yaml").exists()
    assert (folder / ".gitignore").exists()
    assert not any(b"NAME" in content for content in files(folder).values())


def test_it_overwrites_nothing(tmp_path, capsys):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/task.py").write_text("mine")
    before = files(tmp_path)
    assert main(["new", str(tmp_path)]) == 2
    assert "task.py" in capsys.readouterr().err
    assert files(tmp_path) == before


def test_it_fills_a_repository_that_has_only_a_readme(tmp_path, monkeypatch):
    (tmp_path / "README.md").write_text("mine")
    monkeypatch.chdir(tmp_path)
    assert main(["new", "."]) == 0
    assert (tmp_path / "README.md").read_text() == "mine"
    assert (tmp_path / f"conf/experiment/{tmp_path.name}.yaml").exists()


@pytest.mark.parametrize("args", [[], ["a", "b"], ["--force"], [""], ["file"]])
def test_bad_arguments_are_refused(tmp_path, monkeypatch, capsys, args):
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    assert main(["new", *args]) == 2
    assert "Traceback" not in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.text(st.characters(codec="utf-8", exclude_characters="/\0"), max_size=8))
@example("1e3")
@example("NULL")
def test_any_folder_name_gives_an_experiment_that_can_be_typed(tmp_path_factory, folder_name):
    assume(folder_name not in ("", ".", ".."))
    folder = tmp_path_factory.mktemp("new") / folder_name
    assert main(["new", str(folder)]) == 0
    [name] = [file.stem for file in (folder / "conf/experiment").iterdir()]
    assert shlex.quote(name) == name
    assert OverridesParser.create().parse_override(f"experiment={name}").value() == name
