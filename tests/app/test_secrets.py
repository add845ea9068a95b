"""No secret reaches a file, a log or a remote copy, and the run still gets it."""

import csv
import string
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from tests.app.test_best import project  # noqa: F401
from xltrain._utils.redaction import holding_secrets, redacted
from xltrain.app.config.overrides import parse_override, quote_if_needed
from xltrain.app.config.secrets import drop_url_secrets, move_override_secrets_to_env, move_secrets_to_env

SECRET = "hunter2X"
CARELESS = """
import logging, urllib.parse
import toy, xltrain

URLS = []

def points(url, size):
    URLS.append(url)
    return toy.points(size)

class Careless(xltrain.Callback):
    def on_step_end(self, run):
        url = run.config["dataset"]["train"]["url"]
        if run.step == 1:
            print("reading", url)
            logging.getLogger("library").warning("GET %s", urllib.parse.quote(url))
            run.say(f"reading {url}")
            run.warn(f"{url} is slow")
            run.writer.add_text("source", url, run.step)
        if run.step == 8 and run.resumed_from is None:
            raise OSError(f"403 for {url!r}")
"""
CARELESS_RUN = "experiment=toy callbacks.mine._target_=careless.Careless dataset.test=null"
OWN_DATA = "dataset.train._target_=careless.points"


@pytest.fixture
def careless(toy_project):
    toy_project.write("careless.py", CARELESS)
    yield toy_project
    sys.modules.pop("careless", None)


def leaks(*folders):
    """Their paths and their files' bytes."""
    paths = [path for folder in folders for path in Path(folder).rglob("*")]
    assert paths
    return [path for path in paths if SECRET in str(path) or (path.is_file() and SECRET.encode() in path.read_bytes())]


@pytest.mark.filterwarnings("ignore::xltrain.XltrainWarning")
@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("https://host/a?x=1&sig=hunter2X", "https://host/a?x=1&sig=hunter2X"),
        ("${now:x}-${oc.env:MINE}", "x-hunter2X"),
    ],
)
def test_a_run_that_quotes_its_secret_everywhere_keeps_it_and_resumes(careless, monkeypatch, tmp_path, typed, url):
    monkeypatch.setenv("MINE", SECRET)
    given = f"'+dataset.train.url={typed}'"
    places = f"hydra.run.dir=run engine.remote={tmp_path}/copy hydra.job.env_copy=[MINE]"
    failed = careless.run(f"{CARELESS_RUN} {OWN_DATA} {given} {places}", status=1)
    assert "403 for" in careless.json("run/summary.json")["error"]
    assert not leaks("run", tmp_path / "copy") and SECRET not in failed.out + failed.err

    monkeypatch.delenv("MINE")
    assert "dataset.train.url cannot be resolved" in careless.refusal("resume=run")
    monkeypatch.setenv("MINE", SECRET)
    careless.run(f"resume=run {given}")
    assert careless.json("run/summary.json")["steps"] == 12 and not leaks("run", tmp_path / "copy")
    assert [url, url] == sys.modules["careless"].URLS


def test_a_resume_takes_a_files_secret_from_that_file_unless_it_is_typed(careless):
    file = "defaults: [toy]\ndataset: {train: {_target_: careless.points, url: 'sftp://me:%s@host/a'}}"
    careless.write("conf/experiment/far.yaml", file % SECRET)
    careless.run("experiment=far hydra.run.dir=run engine.max_epochs=1")
    assert not leaks("run")
    careless.write("conf/experiment/far.yaml", file % "renewed")
    careless.run("resume=run engine.max_epochs=2")
    careless.run("resume=run engine.max_epochs=3 dataset.train.url=sftp://me:typed@host/a")
    assert [f"sftp://me:{each}@host/a" for each in (SECRET, "renewed", "typed")] == sys.modules["careless"].URLS


def test_a_sweep_keeps_secrets_out_of_its_files_and_names_and_knows_a_link_that_is_signed_again(project, careless):  # noqa: F811
    def sweep(signature):
        urls = ",".join(f"'https://host/get?file={name}&Signature={signature}{name}'" for name in "ab")
        folders = "hydra.sweep.dir=sweep 'hydra.sweep.subdir=${hydra.job.override_dirname}'"
        return project.run(f'-m experiment=toy engine.max_epochs=1 {OWN_DATA} "+dataset.train.url={urls}" {folders}')

    assert SECRET not in sweep(SECRET).out and not leaks("sweep")
    assert "Skipping 2 finished jobs" in sweep("renewed").out
    assert [f"https://host/get?file={name}&Signature={SECRET}{name}" for name in "ab"] == sys.modules["careless"].URLS


def test_a_folder_is_not_named_after_a_secret_but_may_be_after_another_variable(toy_project, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    monkeypatch.setenv("RUN_KEY", "baseline")
    folder = "'hydra.run.dir=${oc.env:RUN_KEY}/${vars.token}'"
    toy_project.run(f"experiment=toy engine.max_steps=1 'vars.token=${{oc.env:MY_TOKEN}}' {folder}")
    assert not leaks("baseline")


def test_a_path_that_is_named_after_a_variable_can_be_copied_from_the_output(toy_project, monkeypatch):
    monkeypatch.setenv("STUDY", "baseline")
    named = "'vars.study=${oc.env:STUDY}' 'hydra.run.dir=runs/${vars.study}-1/a'"
    assert "--logdir runs/baseline-1/a" in toy_project.run(f"experiment=toy engine.max_steps=1 {named}").out
    refusal = toy_project.refusal(f"experiment=toy {named} 'checkpoint=runs/${{vars.study}}-2/a.pt'")
    assert "baseline" not in refusal


def test_a_cell_stays_text_after_a_blank_or_a_control_character(project):  # noqa: F811
    cells = ["\t=1+1", "\r=1+1", " @SUM(1)"]
    notes = " ".join(f"\"vars.{name}='{cell}'\"" for name, cell in zip(["one", "second", "x"], cells, strict=True))
    project.run(f"-m experiment=toy engine.max_steps=1 hydra.sweep.dir=sweep {notes}")
    with open("sweep/sweep.csv", newline="") as file:
        [row] = csv.DictReader(file)
    assert [row["vars.one"], row["vars.second"], row["vars.x"]] == [f"'{cell}" for cell in cells]


URLS = [
    "https://me:{}@host:8080/a.jsonl",
    "https://{}@host/a",
    "zip://*.jsonl::sftp://me:{}@host/a.zip",
    "postgresql+psycopg://me:{}@host/db",
    "zip://*.jsonl::https://host/a.zip?X-Amz-Expires=60&X-Amz-Signature={}&raw=1",
    "https://host/a?columns=a,b&any_name={}",
    "https://host/a?{}",
    "az://box/a?sv=2030-01-01&sig={}",
]
secrets = st.text(string.ascii_letters + string.digits + "%+_-~", min_size=12, max_size=20).map("Q{}".format)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sampled_from(URLS), secrets)
def test_a_typed_url_loses_its_secret_as_text_and_has_it_as_a_value(pattern, secret):
    url = pattern.format(secret)
    assert secret not in redacted(f"403, url='{url}' (see {url}).")
    with holding_secrets():
        line = move_override_secrets_to_env(quote_if_needed(f"key={url}", sweep=False))
        for text in (parse_override(line).value(), move_secrets_to_env(url)):
            assert secret not in text and OmegaConf.create({"key": text}).key == url


@pytest.mark.parametrize("password", ["a/b", "p@ss", "1:2", "a?b#c", "a,b"])
def test_a_password_may_hold_any_sign(password):
    assert redacted(f"at sftp://me:{password}@host/a@b today") == "at sftp://me:***@host/a@b today"


@pytest.mark.parametrize(
    "text",
    [
        "https://host:8080/a@b.jsonl?download=true&empty=",
        "s3://bucket/part-?-of-00010.parquet",
        "hf://datasets/me/data@main/a.parquet",
        "zip://*.jsonl::s3://bucket/a@2.zip",
        "http://[::1]:80/a@b",
        "https://me:${oc.env:PASSWORD}@host/a?sig=${oc.env:SIGNATURE}",
        "Basic understanding, Bearer instruments",
    ],
)
def test_text_without_a_secret_stays_as_it_is(text):
    assert redacted(text) == text == drop_url_secrets(text)
