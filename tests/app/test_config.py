"""Composing and validating a config: all that happens before torch is imported."""

import dataclasses
import itertools
import re
import subprocess
import sys

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from tests.support import CHECKOUT
from xltrain.app.config.compose import start_hydra
from xltrain.app.config.interpolation import literal
from xltrain.app.config.job import Job
from xltrain.app.config.keys import BUNDLED_EXPERIMENTS
from xltrain.app.config.overrides import parse_override, quote_if_needed
from xltrain.app.config.validate import validate
from xltrain.app.config.yaml_files import parse_yaml
from xltrain.errors import ConfigError
from xltrain.settings import Settings


def job(*overrides):
    return Job.from_config(start_hydra().load("config", overrides), "run")


def test_help_lists_own_and_bundled_experiments(toy_project):
    text = toy_project.run("").out
    assert text == toy_project.run("--help").out
    assert "A line through some points." in text
    for file in (CHECKOUT / "conf" / "experiment").glob("*.yaml"):
        assert f"\n  {file.stem} " in text


def test_help_and_config_errors_need_no_torch(toy_project):
    program = """
import sys
from xltrain.app import main
assert main(["--help"]) == 0 and "hydra" not in sys.modules
for wrong in ["engine.precision=8", "model.widht=3"]:
    assert main(["experiment=toy", wrong]) == 2
assert not {"torch", "numpy", "tensorboard"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("wrong", "remedy"),
    [
        ("experiment=mnist_itr", "experiment=mnist_iter"),
        ("experimnt=mnist", "Did you mean experiment?"),
        ("accel=cuda", "accel=gpu"),
        ("trainer.max_epochs=3", "engine.max_epochs"),
        ("+epoch.stepz=3", "epoch.steps"),
        ("model.widht=3", "model.width"),
        ("dataset.root=x", "dataset=mnist"),
        ("optim.lr=1,2", "--multirun"),
        ("optim.lr=${nope}", "'nope' not found"),
        ("+model.size=???", "model.size=..."),
        ("checkpoint=lsat", "checkpoint=last"),
        ("resume=auto", "hydra.run.dir"),
        ("resume=nowhere", "does not exist"),
        ("resume=conf", "not a run folder"),
        ("--epochs 3", "key=value"),
    ],
)
def test_a_mistake_is_refused_with_its_remedy_and_writes_nothing(toy_project, wrong, remedy):
    assert remedy in toy_project.refusal(f"experiment=toy {wrong}")
    assert not (toy_project.root / "outputs").exists()


VALID = """
model: {_target_: a.Model}
dataset: {train: {_target_: a.Data}}
optim: {_target_: torch.optim.AdamW}
engine: {max_epochs: 1}
"""


@pytest.mark.parametrize(
    ("wrong", "remedy"),
    [
        ("engine.max_epoch=3", "Did you mean engine.max_epochs?"),
        ("optim.weightdecay=0", "Did you mean optim.weight_decay?"),
        ("dataset.valid._target_=a.Data", "Did you mean dataset.val?"),
        ("dataset.val._target=a.Data", "dataset.val needs a _target_; it has _target"),
        ("loader.val.batchsize=3", "Did you mean loader.val.batch_size?"),
        ("callbacks.chekpoint.every=3", "Did you mean callbacks.checkpoint?"),
        ("foo=3", "vars.foo"),
        ("mode=tset", "Did you mean mode=test?"),
        ("loader.batch_size=2.5", "whole number"),
        ("loader.num_workers=true", "whole number"),
        ("optim.lr=-1", "0 or more"),
        ("optim.lr=nan", "0 or more"),
        ("optim.betas=[0.9]", "a list of 2"),
        ("engine.precision=bf17", "engine.precision=bf16"),
        ("engine.max_epochs=null", "engine.max_steps"),
        ("epoch.name=steps", "epoch.steps=1000"),
        ("schedule.warmup_steps=3", "schedule=cosine"),
        ("mode=test", "dataset.test=${dataset.train}"),
    ],
)
def test_the_schema_names_the_remedy(wrong, remedy):
    with pytest.raises(ConfigError, match=re.escape(remedy)):
        validate(OmegaConf.to_container(OmegaConf.merge(yaml.safe_load(VALID), OmegaConf.from_dotlist([wrong]))))


def test_the_engine_keys_in_the_config_are_the_engines_own():
    bundled = yaml.safe_load((CHECKOUT / "conf" / "config.yaml").read_text())
    assert bundled["engine"] == {field.name: field.default for field in dataclasses.fields(Settings)}


def test_every_option_can_replace_an_experiments(toy_project):
    toy_project.write(
        "conf/experiment/picky.yaml",
        """
defaults: [toy, override /accel: xla_cpu, override /epoch: steps, override /optim: sgd, override /schedule: cosine]
accel: {devices: 4}
epoch: {steps: 7}
optim: {momentum: 0.5, nesterov: true}
schedule: {warmup_steps: 3, final_ratio: 0.1}
""",
    )
    groups = ["accel", "epoch", "optim", "schedule", "loader", "callbacks", "debug"]
    options = [sorted(file.stem for file in (CHECKOUT / "conf" / group).glob("*.yaml")) for group in groups]
    for row in itertools.zip_longest(*options):
        chosen = {group: option for group, option in zip(groups, row, strict=True) if option}
        made = job("experiment=picky", *map("=".join, chosen.items()))
        assert chosen.items() <= made.choices.items()
        assert made.config.optim["lr"] == 0.05
        assert (made.config.accel.devices == 4) == (made.config.accel.name == "xla_cpu")
        assert (made.config.loader["val"]["batch_size"] is None) == ("prebatched" in row)


def test_a_model_or_dataset_from_the_command_line_replaces_an_inline_one(toy_project):
    made = job("experiment=toy", "model=cnn", "dataset=mnist_sample")
    assert made.resolved["model"] == yaml.safe_load((CHECKOUT / "conf/model/cnn.yaml").read_text())
    assert made.resolved["dataset"]["train"].keys() == {"_target_", "split", "stream"}
    assert job("experiment=mnist_iter", "dataset=mnist").config.dataset["train"]["stream"] is True


def test_files_on_hydras_search_path_compose_like_the_projects_own(toy_project):
    experiment = "# @package _global_\ndefaults: [toy]\noptim: {betas: [0.5, 0.9], weight_decay: 0.5}"
    toy_project.write("elsewhere/experiment/far.yaml", experiment)
    toy_project.write("elsewhere/extra/one.yaml", "# @package vars\nextra: 1")
    command = "experiment=far optim=sgd +extra=one 'hydra.searchpath=[file://elsewhere]' --cfg job"
    printed = yaml.safe_load(toy_project.run(command).out)
    assert printed["optim"]["weight_decay"] == 0.5 and "betas" not in printed["optim"]
    assert printed["vars"] == {"extra": 1}


def test_keys_that_the_schema_knows_need_no_plus(toy_project):
    made = job(
        "+experiment=toy",
        "loader.val.batch_size=1e3",
        "+loader.drop_last=true",
        "vars.width=8",
        "model.width=${vars.width}",
        "callbacks.ema.decay=0.9",
        "callbacks.slow._target_=toy.Announce",
    ).config
    assert made.model["width"] == 8
    assert [made.loader[split]["batch_size"] for split in ("train", "val", "test")] == [4, 1000, 4]
    assert made.loader["train"]["drop_last"] and "drop_last" not in made.loader["val"]
    assert list(made.callbacks) == ["checkpoint", "ema", "slow"]


def test_own_configs_win_over_bundled_ones(toy_project):
    toy_project.write("conf/optim/adamw.yaml", "_target_: torch.optim.RMSprop\nalpha: 0.5\n")
    assert job("experiment=toy").config.optim == {"_target_": "torch.optim.RMSprop", "alpha": 0.5, "lr": 0.05}


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace(": ", ":\xa0").replace("  ", "\xa0 ").replace("0.05", "'0.05'").encode(),
        lambda text: f"\n# Mine, café.\n---\n{text}\n\n".encode(),
        lambda text: text.partition("\n")[2].encode(),
    ],
    ids=["bom-crlf", "cr", "utf16", "from-a-web-page", "comment-before-header", "no-header"],
)
def test_a_config_reads_the_same_however_it_was_saved(toy_project, save):
    toy_project.write("conf/experiment/saved.yml", save((toy_project.root / "conf/experiment/toy.yaml").read_text()))
    config = job("experiment=saved").config
    assert (config.model, config.optim["lr"]) == ({"_target_": "toy.Line", "width": 4}, 0.05)


lines = st.lists(st.sampled_from(["Answer:", "-", "\xa0", " ", "é", "a", "#"]), max_size=5).map("".join)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sampled_from(["|\n    a{}", ">-\n    a{}", '"a{}"', "'a{}'"]), st.lists(lines, max_size=3))
def test_text_is_what_pyyaml_reads(style, rows):
    text = "vars:\n  prompt: " + style.format("".join(f"\n    {row}" for row in rows)) + "\n"
    assert OmegaConf.to_container(parse_yaml(text, "file")) == yaml.safe_load(text)


def test_text_keeps_its_spaces_in_a_file_that_is_laid_out_with_no_break_ones():
    text = "vars:\n\xa0 prompt:\xa0|\n\xa0 \xa0 Answer:\xa0deux\n\xa0 \xa0 -\xa0trois\n"
    assert parse_yaml(text, "file").vars.prompt == "Answer:\xa0deux\n-\xa0trois\n"


@pytest.mark.parametrize("suffix", ["YAML", "Yml"])
def test_a_suffix_may_have_capitals(toy_project, suffix):
    toy_project.write(f"conf/experiment/v1.5.{suffix}", "# Mine.\ndefaults: [toy]\noptim: {lr: 0.5}")
    assert job("experiment=v1.5").config.optim["lr"] == 0.5
    assert re.search(r"v1\.5 +Mine", toy_project.run("--help").out)


@pytest.mark.parametrize(
    ("experiment", "overrides", "capture"),
    [
        ("defaults: [mnist]", ["model=cnn"], "xla"),
        ("defaults: [mnist]\nmodel: {_target_: toy.Line}", [], False),
        ("defaults: [mnist_iter, override /model: line]", [], False),
        ("defaults: [speech_dynamic]", ["model._target_=toy.Line"], False),
        ("defaults: [mnist]", ["model=line"], False),
        ("defaults: [mnist]", ["model=line", "engine.capture=xla"], "xla"),
        ("defaults: [mnist]\nengine: {capture: xla}", ["model=line"], "xla"),
    ],
)
def test_a_model_of_ones_own_inherits_no_capture(toy_project, experiment, overrides, capture):
    toy_project.write("conf/experiment/mine.yaml", experiment)
    toy_project.write("conf/model/line.yaml", "_target_: toy.Line")
    made = job("experiment=mine", *overrides)
    assert made.config.engine.capture == made.unresolved["engine"]["capture"] == capture


def test_the_bundled_experiments_are_known_by_name():
    assert {file.stem for file in (CHECKOUT / "conf/experiment").iterdir()} == set(BUNDLED_EXPERIMENTS)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"optim:\n\tlr: 1\n", "bad.yaml, line 2"),
        (b"optim: {lr: 1}\n\noptim: {lr: 2}\n", "line 3: found duplicate key optim"),
        (b"optim: {}\nvars: {name: caf\xe9}\n", "line 2: the text is not UTF-8"),
        (b"defaults:\n  - override /optim: adm\n", "Did you mean optim=adam?"),
        ("defaults: [toy]\noptim:\n  lr:\xa01\n".encode(), "optim has a no-break space"),
        (b"defaults: [toy]\noptim: sgd\n", "override /optim: NAME"),
        (b"defaults: [toy]\nengin: {seed: 1}\n", "Did you mean engine?"),
    ],
)
def test_a_broken_file_is_named(toy_project, content, words):
    toy_project.write("conf/experiment/bad.yaml", content)
    assert words in toy_project.refusal("experiment=bad")


paths = st.text("ab/ =,()[]'\"\\é*:#~$%{}", min_size=1, max_size=8)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(paths.filter(lambda path: path[0] not in "[{'\"" and "${" not in path))
def test_a_path_stays_text(path):
    assert parse_override(quote_if_needed(f"resume={path}", sweep=False)).value() == path


def test_items_beyond_ascii_need_no_quotes():
    assert parse_override(quote_if_needed("key=[é, 1,[日本 語]]", sweep=False)).value() == ["é", 1, ["日本 語"]]
    assert list(parse_override(quote_if_needed("key=é,2,ü", sweep=True)).sweep_string_iterator()) == ["'é'", "2", "'ü'"]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text("a\\${}", max_size=8))
def test_a_literal_is_not_interpolated(text):
    assert OmegaConf.create({"key": literal(text)}).key == text


def test_a_variable_to_copy_must_be_set(toy_project, monkeypatch):
    monkeypatch.delenv("UNSET", raising=False)
    assert "variable UNSET, which is not set" in toy_project.refusal("experiment=toy hydra.job.env_copy=[UNSET]")

    toy_project.write("conf/experiment/copying.yaml", "defaults: [toy]\nhydra: {job: {env_copy: [UNSET]}}")
    monkeypatch.setenv("UNSET", "for now")
    toy_project.run("experiment=copying engine.max_epochs=0 hydra.run.dir=run")
    monkeypatch.delenv("UNSET")
    assert "variable UNSET, which is not set" in toy_project.refusal("resume=run")
