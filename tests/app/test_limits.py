"""Configs that loop or grow past the limits, and records that are damaged: each is refused, with its cause."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from xltrain.app.config import limits
from xltrain.app.config.run_record import read_run_record
from xltrain.app.config.yaml_files import parse_yaml
from xltrain.app.sweep.job_index import JobIndex
from xltrain.errors import ConfigError


def ladder(first, rung, count):
    """Keys under `vars`, each of which is `rung` of the one before."""
    rungs = [f"  k{n}: " + rung.replace("THIS", f"k{n}").replace("LAST", f"k{n - 1}") for n in range(1, count)]
    return "\n".join(["vars:", f"  k0: {first}", *rungs])


def nested(levels, inside="1"):
    return "{a: " * levels + inside + "}" * levels


@pytest.fixture
def low_limits(monkeypatch):
    """The same refusals, sooner."""
    monkeypatch.setattr(limits, "INTERPOLATIONS", 300)
    monkeypatch.setattr(limits, "VALUES", 3000)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("vars: &v {a: [*v]}", "*v lies inside &v"),
        ("vars: " + nested(5000), "nests deeper than the limit of 40"),
        ("vars: " + "[" * 100_000, "nests deeper"),
        (ladder("&k0 1", "&THIS " + nested(30, "*LAST"), 4), "nests deeper"),
        (ladder("&k0 [1]", "&THIS [*LAST, *LAST, *LAST]", 40), "keys and values"),
        (ladder("&k0 {a: 1}", "&THIS {<<: [*LAST, *LAST]}", 60), "keys and values"),
        (ladder("&k0 " + "x" * 20_000, "&THIS [*LAST, *LAST]", 12).replace("k11", "end"), "characters"),
        ("#" * 10_000_001, "bytes"),
        ("vars: '" + "${a:" * 400 + "1" + "}" * 400 + "'", "nests deeper"),
        ("vars: !!bool maybe", "not a valid config"),
        ("vars: {a: '\0'}", "control character"),
    ],
    ids=["loop", "deep", "open", "deep-alias", "aliases", "merges", "text", "bytes", "deep-call", "tag", "nul"],
)
def test_a_file_past_a_limit_is_named(toy_project, low_limits, text, cause):
    toy_project.write("conf/experiment/big.yaml", text)
    message = toy_project.refusal("experiment=big")
    assert "big.yaml" in message and cause in message and len(message) < 500


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("vars: {a: '${vars.b}', b: '${vars.a}'}", "Recursive interpolation"),
        ("vars: {a: {x: '${vars.b}'}, b: {y: '${vars.a}'}}", "cannot be resolved"),
        ("vars: {a: '${oc.select:vars.b,1}', b: '${oc.select:vars.a,1}'}", "loops back"),
        (ladder("x", "${vars.LAST}${vars.LAST}", 60), "interpolations"),
        (ladder("''", "${oc.select:vars.LAST,a}${oc.select:vars.LAST,b}", 30), "interpolations"),
        (ladder("[1]", "['${vars.LAST}', '${vars.LAST}']", 30), "expands past"),
        (ladder("x" * 100_000, "${vars.LAST}" * 12, 3), "characters"),
        (ladder("1", nested(30, "'${vars.LAST}'"), 3), "nests deeper"),
    ],
    ids=["loop", "loop-of-nodes", "loop-of-calls", "doubling", "doubling-calls", "lists", "text", "deep"],
)
def test_interpolation_that_loops_or_blows_up(toy_project, low_limits, text, cause):
    toy_project.write("conf/experiment/big.yaml", f"defaults: [toy]\n{text}")
    assert cause in toy_project.refusal("experiment=big")


@pytest.mark.parametrize("use", ["--cfg job --resolve", "-m engine.seed=0,1", "'hydra.run.dir=${vars.k19}'"])
def test_every_use_of_a_config_keeps_to_the_limits(toy_project, low_limits, use):
    toy_project.write("conf/experiment/big.yaml", "defaults: [toy]\n" + ladder("x", "${vars.LAST}${vars.LAST}", 20))
    assert "interpolations" in toy_project.refusal(f"experiment=big {use}")


def test_so_does_a_file_on_hydras_search_path(toy_project):
    toy_project.write("elsewhere/optim/plain.yaml", "_target_: torch.optim.SGD")
    toy_project.write("elsewhere/optim/big.yaml", ladder("&k0 [1]", "&THIS [*LAST, *LAST, *LAST]", 40))
    command = f"experiment=toy 'hydra.searchpath=[file://{toy_project.root}/elsewhere]' --cfg job"
    assert "torch.optim.SGD" in toy_project.run(f"optim=plain {command}").out
    assert "big.yaml expands past" in toy_project.refusal(f"optim=big {command}")


@pytest.mark.parametrize("flags", ["", "--info defaults"])
def test_files_that_include_each_other_are_named(toy_project, flags):
    for name, next_name in zip("abc", "bca", strict=True):
        toy_project.write(f"conf/experiment/{name}.yaml", f"defaults: [{next_name}]")
    message = toy_project.refusal(f"experiment=a {flags}")
    assert "experiment/a -> experiment/b -> experiment/c -> experiment/a" in message


@pytest.mark.slow
def test_includes_that_double_are_cut_off(toy_project):
    for level in range(40):
        toy_project.write(f"conf/experiment/f{level}.yaml", f"defaults: [f{level + 1}@a, f{level + 1}@b]")
    toy_project.write("conf/experiment/f40.yaml", "x: 1")
    assert "limit of 1,000 files" in toy_project.refusal("experiment=f0")


@pytest.mark.parametrize("override", ["vars.a=" + "[" * 3000 + "]" * 3000, "vars" + ".a" * 3000 + "=1"], ids=len)
def test_an_override_that_nests_too_deeply(toy_project, override):
    assert "nests deeper" in toy_project.refusal(f"experiment=toy {override}")


@pytest.mark.slow
def test_a_config_at_the_limit_of_nesting_runs_and_resumes(toy_project):
    toy_project.write("conf/experiment/deep.yaml", "defaults: [toy]\nvars: " + nested(limits.LEVELS - 1))
    toy_project.run("experiment=deep engine.max_epochs=1 hydra.run.dir=run")
    assert toy_project.run("resume=run --cfg job --package vars").out.count("a:") == limits.LEVELS - 1


def test_aliases_and_merges_within_the_limits_read_as_ever():
    text = "base: &base {lr: 1e-3, betas: &betas [0.9, 0.99]}\nother: {<<: *base, lr: 1, again: *betas}"
    assert parse_yaml(text, "text").other == {"lr": 1, "betas": [0.9, 0.99], "again": [0.9, 0.99]}


@pytest.mark.parametrize(
    ("space", "cause"),
    [
        ("'engine.seed=range(200)' 'engine.max_steps=range(200)'", "40,000 jobs"),
        ("'engine.seed=range(1000000000000)'", "limit of 10,000"),
        ("'optim.lr=range(0,1,1e-12)'", "limit of 10,000"),
        ("'engine.seed=range(0,inf)'", "never ends"),
        ("'engine.seed=range(0,5,0)'", "never ends"),
        ("'engine.seed=range(1000000000000)' 'optim.lr=range(0)'", "limit of 10,000"),
        ("hydra/sweeper=optuna hydra.sweeper.n_trials=100000000 'optim.lr=interval(0,1)'", "n_trials"),
        ("hydra/sweeper=optuna 'engine.seed=shuffle(range(1000000000000))'", "limit of 10,000"),
        ("hydra/sweeper=optuna hydra/sweeper/sampler=grid 'engine.seed=range(1000000000000)'", "limit of 10,000"),
    ],
)
def test_a_sweep_of_too_many_jobs(toy_project, space, cause):
    assert cause in toy_project.refusal(f"-m experiment=toy {space}")
    assert not (toy_project.root / "outputs").exists()


RECORD = {"format": 1, "config": "model: {_target_: toy.Line}", "choices": {}, "overrides": [], "starts": [{}]}
JOB = {"number": 0, "folder": "0", "overrides": ["optim.lr=1"], "settings": {"optim.lr": 1}}
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2) | st.floats() | st.text("a='[\0.", max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("a", max_size=1), inner, max_size=2),
    max_leaves=4,
)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"config": "[1, 2]"}, "not that of a run"),
        ({"config": ""}, "not that of a run"),
        ({"config": "a: &a [*a]"}, "loops"),
        ({"config": "a: ${"}, "its config"),
        ({"overrides": [3]}, "overrides[0] must be text"),
        ({"overrides": ["no equals sign"]}, "key=value"),
        ({"choices": []}, "choices must be"),
        ({"starts": None}, "starts must be a list"),
        ({"format": 2}, "Upgrade xltrain"),
        ("[" * 100_000, "nests too deeply"),
        (b"\xff\xfe\xfd", "cannot be read"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_a_damaged_record_of_a_run_is_named(toy_project, damage, cause):
    if isinstance(damage, dict):
        damage = json.dumps(RECORD | damage)
    toy_project.write("run/run.json", damage)
    message = toy_project.refusal("resume=run")
    assert "run.json" in message and cause in message


@settings(max_examples=50)
@given(st.sampled_from(list(RECORD)), json_values)
def test_a_record_of_any_shape_is_read_or_refused(tmp_path_factory, key, value):
    folder = tmp_path_factory.getbasetemp()
    (folder / "run.json").write_text(json.dumps(RECORD | {key: value}))
    try:
        record = read_run_record(folder)
    except ConfigError as error:
        assert "run.json" in str(error)
    else:
        assert record.base_config()["mode"] == "fit" and all("=" in line for line in record.overrides)


@settings(max_examples=80)
@given(st.sampled_from([*JOB, "seed", "jobs", "status", "metrics", "steps", "error"]), json_values)
def test_a_sweeps_records_of_any_shape_give_a_table_or_a_refusal(tmp_path_factory, key, value):
    from xltrain.app.sweep.objective import Objective
    from xltrain.app.sweep.table import print_table

    folder = tmp_path_factory.getbasetemp() / "sweep"
    (folder / "0").mkdir(parents=True, exist_ok=True)
    damage = {key: value}
    (folder / "jobs.json").write_text(json.dumps({"format": 1, "seed": 1, "jobs": [JOB | damage]} | damage))
    (folder / "0/result.json").write_text(json.dumps({"status": "completed", "metrics": {"a": 1.0}} | damage))
    try:
        index = JobIndex(folder)
    except ConfigError as error:
        assert "jobs.json" in str(error)
    else:
        print_table(index, Objective("a", maximize=False))
        assert all(entry.status in ("completed", "interrupted", "pending") for entry in index.jobs)
