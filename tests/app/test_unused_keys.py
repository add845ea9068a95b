"""A key that the user sets takes effect, or is refused before training."""

import sys

import pytest

STREAM = "dataset.train._target_=toy.stream"
READY = "dataset.train._target_=toy.ready"
OWN = "model._target_=toy.OwnOptimizer model.how="


@pytest.mark.parametrize(
    ("setting", "key"),
    [
        (STREAM, "loader.shuffle=true"),
        ("loader.sampler._target_=torch.utils.data.SequentialSampler", "loader.shuffle=true"),
        ("dataset.train._target_=toy.Spent loader=prebatched", "loader.drop_last=true"),
        (READY, "loader.batch_size=8"),
        (READY, "loader.shuffle=true"),
        (READY, "loader.collate_fn=toy.shifted"),
        ("dataset.val._target_=toy.ready engine.num_sanity_val_steps=1", "loader.val.batch_size=8"),
        ("dataset.val=null", "loader.val.batch_size=8"),
        (f"{OWN}own", "optim.weight_decay=0.5"),
        (f"{OWN}reads", "optim=adam"),
        (f"{OWN}changes", "optim.lr=0.5"),
        (f"{OWN}groups optim.no_decay=auto", "optim.lr=0.5"),
        (f"{OWN}phases", "schedule=cosine"),
        ("schedule=cosine schedule.warmup_ratio=0.1", "schedule.warmup_steps=3"),
        ("callbacks.mine._target_=xltrain.callbacks.Checkpoint", "callbacks.checkpoint.keep=5"),
        ("", "callbacks.checkpoint=null"),
        ("", "epoch.steps=3"),
        ("", "+dataset.size=3"),
        ("", "predictions=jsonl"),
        ("dataset.test=null", "checkpoint=last"),
        ("mode=test", "engine.limit_val_batches=1"),
        ("mode=export", "engine.precision=bf16"),
        ("", "hydra/launcher=submitit_local"),
        ("-m engine.seed=0,1", "hydra.run.dir=run"),
        ("-m epoch=auto,length", "epoch.steps=3"),
    ],
)
def test_a_typed_key_that_would_do_nothing_is_refused(toy_project, setting, key):
    if OWN in setting:  # The experiment's own rate would be refused first.
        setting += " optim.lr=0.01"
    message = toy_project.refusal(f"experiment=toy {setting} {key}")
    assert f"{key.lstrip('+').partition('=')[0]} has no effect" in message
    assert "toy" not in sys.modules or not toy_project.seen("train")


def test_whole_batches_are_not_batched_again(toy_project):
    assert "Set dataset.batch_size" in toy_project.refusal("experiment=lm loader.batch_size=8")


@pytest.mark.parametrize("seek", [False, True])
def test_nor_is_a_chain_of_batches_by_default(toy_project, seek):
    toy_project.write("conf/experiment/bare.yaml", "model: {_target_: toy.Line}\nengine: {max_epochs: 1}")
    command = f"experiment=bare dataset.train._target_=toy.chain +dataset.train.seek={seek} hydra.run.dir=run"
    assert "Add loader=prebatched" in toy_project.refusal(command)
    for remedy, steps in [("loader=prebatched", 6), ("+dataset.train.unbatch=true", 1)]:
        toy_project.run(f"{command} {remedy}")
        assert toy_project.json("run/summary.json")["steps"] == steps


def test_so_is_one_in_the_users_file(toy_project):
    toy_project.write("conf/experiment/mine.yaml", "defaults: [toy]\nloader: {shuffle: true}")
    assert "loader.shuffle, in experiment/mine, has no" in toy_project.refusal(f"experiment=mine {STREAM}")
    assert "optim.lr, in experiment/toy, has no" in toy_project.refusal(f"experiment=toy {OWN}own")
    alone = f"experiment=toy {READY} dataset.val=null dataset.test=null"
    assert "loader.batch_size, in experiment/toy, has no" in toy_project.refusal(alone)


@pytest.mark.parametrize(
    ("setting", "size"),
    [
        (f"{STREAM} loader.shuffle=false", 4),
        (READY, 6),
        (f"{READY} loader.batch_size=6 loader.shuffle=false", 6),
        (f"{READY} loader.batch_size=3 'dataset.train.batch_size=${{loader.batch_size}}'", 3),
        (f"{OWN}reads optim.lr=0.02", 4),
        (f"{OWN}scales optim.lr=0.02", 4),
        ("+dataset.size=2 'dataset.train.size=${..size}'", 2),
    ],
)
def test_one_that_holds_or_that_reaches_the_run_in_another_way_is_not(toy_project, setting, size):
    toy_project.run(f"experiment=toy engine.max_steps=1 {setting}")
    assert [len(batch) for batch in toy_project.seen("train")] == [size]


def test_a_refused_optimizer_key_leaves_the_run_as_it_was(toy_project):
    first = f"experiment=toy {OWN}own optim.lr=0.01 engine.max_steps=1 hydra.run.dir=run"
    toy_project.run(first)
    summary = toy_project.json("run/summary.json")
    for command in ("resume=run", first):
        assert "has no effect" in toy_project.refusal(f"{command} optim.weight_decay=0.5 engine.max_steps=2")
        assert toy_project.json("run/summary.json") == summary
    assert toy_project.weights("run") and not (toy_project.root / "run/previous").exists()


def test_a_runs_own_command_serves_for_its_other_modes(toy_project):
    first = "experiment=toy optim.lr=0.1 engine.max_steps=1 dataset.val.size=3 hydra.run.dir=run"
    for more in ("", "mode=test", "mode=test resume=run", "mode=test resume=auto"):
        toy_project.run(f"{first} {more}")
    for weights in ("checkpoint=run/checkpoints/last.pt", "init=run"):
        toy_project.run(f"experiment=toy optim.lr=0.1 mode=test {weights}")
    assert "optim.lr has no effect with mode=test" in toy_project.refusal("resume=run mode=test optim.lr=0.2")
    assert "reads dataset.test" in toy_project.refusal("resume=run mode=test dataset.val.size=5")


def test_bundled_data_is_not_inherited_beside_the_users_own(toy_project):
    toy_project.write("conf/experiment/mine.yaml", "defaults: [mnist]\ndataset: {train: {_target_: mine.digits}}")
    assert "dataset.val is still the bundled" in toy_project.refusal("experiment=mine resume=auto hydra.run.dir=run")
    typed = "experiment=mnist dataset.train._target_=mine.digits dataset.val=null"
    assert "dataset.test is still the bundled" in toy_project.refusal(typed)
    meant = f"{typed} dataset.test._target_=xltrain.experiments.mnist_data.sample"
    assert "there is no module mine" in toy_project.refusal(meant)
