"""Whole runs of a user's project, in this process."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

RUN = "experiment=toy hydra.run.dir=run"


def flat(batches):
    return [each for batch in batches for each in batch]


def test_a_run_equals_a_plain_loop(toy_project):
    toy_project.run(f"{RUN} engine.seed=3 loader.shuffle=false optim=sgd schedule=linear schedule.warmup_steps=2")

    toy = sys.modules["toy"]
    torch.manual_seed(3)
    plain = toy.Line()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.05, momentum=0.9)
    batches = list(torch.utils.data.DataLoader(toy.points(), batch_size=4)) * 2
    for factor, (_, inputs, targets) in zip([0.5, 1, *(n / 10 for n in range(10, 0, -1))], batches, strict=True):
        optimizer.param_groups[0]["lr"] = 0.05 * factor
        optimizer.zero_grad()
        (plain.net(inputs).squeeze(1) - targets).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(toy_project.weights("run"), dict(plain.state_dict()))


def test_a_run_leaves_its_folder_and_says_how_to_see_it(toy_project):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "toy.py"], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *command], check=True)
    toy_project.write("toy.py", Path("toy.py").read_text() + "\n")
    out = toy_project.run("experiment=toy 'vars.note=<b>bold</b>'").out

    [folder] = Path("outputs/toy").iterdir()
    summary = toy_project.json(folder / "summary.json")
    assert (summary["status"], summary["steps"]) == ("completed", 12)
    assert f"{summary['metrics']['test/loss']:.5g}" in out
    assert out.endswith(f"tensorboard --logdir {folder}\n")
    assert "test/loss" in (folder / "xltrain.log").read_text()
    assert "toy.Line" in (folder / ".hydra" / "config.yaml").read_text()

    [start] = toy_project.json(folder / "run.json")["starts"]
    assert start["versions"]["torch"] == torch.__version__
    assert start["git"]["commit"] == subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert start["git"]["dirty"]

    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    [text] = events.Tensors("config/text_summary")
    assert b"\n      note: <b>bold</b>\n" in text.tensor_proto.string_val[0]


def test_runs_of_the_same_second_get_folders_of_their_own(toy_project):
    for _ in range(2):
        toy_project.run("experiment=toy debug=fast 'hydra.run.dir=outputs/${now:same}'")
    assert sorted(folder.name for folder in Path("outputs").iterdir()) == ["same", "same_2"]


def test_only_training_is_shuffled_and_cut_to_whole_batches(toy_project):
    toy_project.run(f"{RUN} loader.batch_size=5 loader.drop_last=true loader.test.batch_size=8 engine.max_epochs=1")
    train = flat(toy_project.seen("train"))
    assert len(set(train)) == len(train) == 20 and train != sorted(train)
    assert flat(toy_project.seen("val")) == list(range(100, 107))
    assert toy_project.seen("test") == [list(range(200, 208)), [208]]


@pytest.mark.parametrize(
    "data",
    [
        "dataset.train._target_=toy.stream",
        "dataset.train._target_=toy.stream loader.num_workers=2 loader.val.num_workers=0 loader.test.num_workers=0",
        "dataset.train._target_=toy.Spent loader=prebatched dataset.val=null dataset.test=null",
        "loader.sampler._target_=torch.utils.data.RandomSampler loader.persistent_workers=true",
    ],
)
def test_every_epoch_has_every_sample_once(toy_project, data):
    toy_project.run(f"{RUN} {data}")
    ids = flat(toy_project.seen("train"))
    assert sorted(ids[:24]) == sorted(ids[24:]) == list(range(24))


@pytest.mark.slow
def test_spawned_workers_find_the_users_collate_function(toy_project):
    workers = "loader.val.num_workers=1 loader.multiprocessing_context=spawn engine.max_epochs=1"
    toy_project.run(
        f"{RUN} {workers} loader.collate_fn=toy.shifted 'loader.test.collate_fn={{_target_:toy.shifted,by:5}}'"
    )
    assert flat(toy_project.seen("val")) == list(range(1100, 1107))
    assert flat(toy_project.seen("test")) == list(range(205, 214))


def test_named_loaders_get_their_own_metrics(toy_project):
    named = "'+dataset.val={near:{_target_:toy.points},far:{_target_:toy.points,first:50}}'"
    toy_project.run(f"{RUN} ~dataset.val {named} schedule=plateau")
    assert {"val/near/loss", "val/far/loss"} <= toy_project.json("run/summary.json")["metrics"].keys()


@pytest.mark.parametrize(
    ("wrong", "remedy"),
    [
        ("model._target_=toy.Lime", "Did you mean toy.Line?"),
        ("+dataset.test.sise=3", "Did you mean dataset.test.size?"),
        ("~model.width model._target_=torch.nn.Tanh", "must make an xltrain.Task"),
        ("callbacks.mine._target_=toy.Signal", "+callbacks.mine.name="),
        ("optim._target_=torch.optim.RMSprop optim.alfa=0.9", "optim.alpha"),
        ("optim.betas=[1,1]", "Invalid beta"),
        ("schedule._target_=torch.optim.lr_scheduler.StepLR", "schedule.step_size="),
        ("dataset.train._target_=toy.stream epoch=length", "epoch=exhaust"),
    ],
)
def test_a_mistake_that_takes_imports_to_find_is_refused_before_training(toy_project, wrong, remedy):
    assert remedy in toy_project.refusal(f"experiment=toy {wrong}")
    assert not list(Path().glob("outputs/toy/*/checkpoints/*"))


def test_the_users_own_error_passes_through_and_fails_the_run(toy_project):
    err = toy_project.run(f"{RUN} ~dataset.test dataset.test._target_=toy.broken", status=1).err
    assert err.rstrip().endswith('KeyError: "the user\'s own"') and "InstantiationException" not in err
    summary = toy_project.json("run/summary.json")
    assert (summary["status"], summary["steps"]) == ("failed", 12)
    assert "the user's own" in summary["error"]


@pytest.mark.slow
def test_debug_presets(toy_project):
    toy_project.run("experiment=toy debug=fast hydra.run.dir=fast")
    assert [len(toy_project.seen(stage)) for stage in ("train", "val", "test")] == [1, 1, 1]
    assert not list(Path("fast").rglob("*.pt"))

    toy_project.run("experiment=toy debug=overfit hydra.run.dir=overfit")
    assert len(set(flat(toy_project.seen("train")))) == 8
    assert toy_project.json("overfit/summary.json")["metrics"]["train/loss"] < 1e-3

    toy_project.run("experiment=toy debug=profile hydra.run.dir=profile")
    assert list(Path("profile").rglob("*trace.json*"))

    with pytest.warns(UserWarning, match="Traceback of forward call"):
        assert "returned nan values" in toy_project.run("experiment=toy debug=anomaly +model.poison=true", status=1).err
    assert not torch.is_anomaly_enabled()


def test_the_printed_command_carries_on_to_the_unbroken_runs_weights(toy_project):
    settings = "experiment=toy +model.dropout=0.3 schedule=cosine optim.lr=0.02"
    toy_project.run(f"{settings} hydra.run.dir=whole")
    stop = "'callbacks.stop={_target_:toy.Signal,name:SIGTERM,step:8}'"
    out = toy_project.run(f'{settings} {stop} "hydra.run.dir=it\'s lr=0.1, (é)"', status=143).out
    folder = Path("it's lr=0.1, (é)")
    assert toy_project.json(folder / "summary.json")["status"] == "interrupted"

    Path("conf/experiment/toy.yaml").unlink()
    toy_project.seen("train")
    toy_project.run(shlex.join(shlex.split(out.splitlines()[-1])[-1:]))
    assert len(toy_project.seen("train")) == 4
    torch.testing.assert_close(toy_project.weights(folder), toy_project.weights("whole"), rtol=0, atol=0)
    assert len(toy_project.json(folder / "run.json")["starts"]) == 2


@pytest.mark.slow
def test_overrides_go_on_top_of_the_saved_config_and_stay(toy_project):
    first = "experiment=toy vars.size=8 'loader.batch_size=${vars.size}' +model.dropout=0.1 ~dataset.test"
    toy_project.run(f"{first} hydra.run.dir=run")
    toy_project.run(f"{first} resume=run engine.max_epochs=3 accel=cpu")
    assert toy_project.json("run/summary.json")["steps"] == 9

    def saved(key, more=""):
        return toy_project.run(f"resume=run/checkpoints/last.pt {more} --cfg job --resolve -p {key}").out.strip()

    assert saved("engine.max_epochs") == "3"
    assert saved("loader.batch_size", "vars.size=2") == "2"
    assert saved("accel", "accel=xla_cpu") == "name: xla_cpu\ndevices: 8"
    assert saved("engine.max_epochs", "debug=anomaly") == "3"
    assert saved("detect_anomaly", "debug=anomaly") == "True"


@pytest.mark.slow
def test_a_refused_resume_or_a_try_out_leaves_the_run_as_it_was(toy_project):
    toy_project.run(RUN)
    before = [toy_project.json(f"run/{name}.json") for name in ("run", "summary")]
    assert "net.0.weight" in toy_project.refusal("resume=run model.width=5 engine.max_epochs=3")
    toy_project.run("resume=run debug=fast mode=test")
    assert [toy_project.json(f"run/{name}.json") for name in ("run", "summary")] == before


@pytest.mark.slow
def test_a_resume_whose_data_cannot_be_read_keeps_the_saved_config(toy_project):
    toy_project.run(f"{RUN} dataset.train._target_=toy.stream")
    toy_project.run("resume=run engine.max_epochs=3 dataset.train.size=many", status=1)
    toy_project.run("resume=run engine.max_epochs=3")
    assert toy_project.json("run/summary.json")["steps"] == 18
    assert "max_epochs: 3" in toy_project.json("run/run.json")["config"]


def test_the_same_command_with_resume_auto_carries_on(toy_project):
    command = f"{RUN} resume=auto 'callbacks.stop={{_target_:toy.Signal,name:SIGINT,step:5}}'"
    toy_project.run(command, status=130)
    toy_project.write("conf/experiment/toy.yaml", Path("conf/experiment/toy.yaml").read_text().replace("0.05", "0.5"))
    assert "differs from the config files in optim.lr" in toy_project.run(command).err
    toy_project.run(command)
    ids = flat(toy_project.seen("train"))
    assert sorted(ids[:24]) == sorted(ids[24:]) == list(range(24))


def test_init_takes_the_weights_alone(toy_project):
    toy_project.run(RUN)
    toy_project.run("experiment=toy init=run hydra.run.dir=next optim.lr=0 engine.max_epochs=1")
    assert toy_project.json("next/summary.json")["steps"] == 6
    assert any(
        all(
            torch.equal(value, toy_project.weights("run", which)[key])
            for key, value in toy_project.weights("next").items()
        )
        for which in ("best", "last")
    )


def test_a_folder_in_use_is_refused_before_anything_is_written(toy_project):
    hold = (
        "import pathlib, xltrain.storage.run_folder as f\nwith f.lock(pathlib.Path('run')): print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert f"in use by process {holder.pid}" in toy_project.refusal(RUN)
        holder.communicate(b"\n", timeout=30)
    assert [entry.name for entry in Path("run").iterdir()] == [".lock"]


def test_test_and_predict_use_a_runs_weights_and_keep_its_config(toy_project):
    toy_project.run(f"{RUN} dataset.test.size=5")
    config = Path("run/.hydra/config.yaml").read_text(), toy_project.json("run/run.json")["config"]
    toy_project.seen("train")

    model = sys.modules["toy"].Line()
    model.load_state_dict(toy_project.weights("run"))
    ids, inputs, targets = sys.modules["toy"].points(10, 200).tensors
    expected = model.net(inputs).squeeze(1).detach()

    toy_project.run("mode=test resume=run checkpoint=last dataset.test.size=10")
    summary = toy_project.json("run/summary.json")
    assert summary["metrics"]["test/loss"] == pytest.approx((expected - targets).square().mean().item(), rel=1e-4)
    assert (summary["status"], summary["steps"]) == ("completed", 12)

    toy_project.run("mode=predict resume=run/checkpoints/last.pt dataset.test.size=10")
    saved = torch.load("run/predictions/rank0.pt", weights_only=True)
    assert saved["indices"] == [0, 1, 2]
    torch.testing.assert_close([torch.cat(column) for column in zip(*saved["outputs"], strict=True)], [ids, expected])

    assert not toy_project.seen("train")
    assert config == (Path("run/.hydra/config.yaml").read_text(), toy_project.json("run/run.json")["config"])


def test_check_builds_no_model_and_leaves_no_folder(toy_project):
    assert "24" in toy_project.run("experiment=toy mode=check model._target_=toy.broken").out
    assert not Path("outputs").exists()
