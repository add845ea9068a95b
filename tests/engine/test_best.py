"""Which weights are reported and kept as the best: the final ones compete, in the right direction, on the same data."""

import functools
import os
import random
import signal

import pytest
import torch
import torchmetrics
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

import xltrain as xt
from tests.ranks import on_ranks
from tests.support import SGD, Ids, Replay, Validations, engine, logged, saved, stop_at, told
from xltrain.callbacks import Checkpoint, EarlyStopping

TRAIN = [torch.ones(2)] * 10


class Rises(xt.Task):
    """Its weight is 0.1 for each step so far, and its validation loss is the squared distance from the batch."""

    def __init__(self, name="score"):
        super().__init__()
        self.name, self.weight = name, torch.nn.Parameter(torch.zeros(()))

    def step(self, batch):
        return -self.weight

    def eval_step(self, batch):
        return xt.Out((self.weight - batch).square().mean(), metrics={self.name: self.weight})


def fit(task, val=None, **options):
    resume = "auto" if "run_dir" in options else None
    return engine(optimizer=SGD, **options).fit(task, TRAIN, [torch.full((2,), 9.0)] if val is None else val, resume)


@settings(max_examples=20)
@given(st.integers(1, 25), st.sampled_from([1, 3, 7, 1.0, 0.4, "1h"]), st.sampled_from(["steps", "epochs", "request"]))
def test_the_final_weights_are_validated_once_and_compete(tmp_path_factory, steps, interval, ending):
    folder, validations, task = tmp_path_factory.mktemp("run"), Validations(), Rises()
    options = {
        "steps": {"max_steps": steps, "callbacks": [validations]},
        "epochs": {"max_epochs": 1, "epoch": xt.Steps(steps + 2), "callbacks": [validations]},
        "request": {"max_epochs": 9, "callbacks": [validations, stop_at(steps)]},
    }[ending]
    interval = min(interval, steps) if isinstance(interval, int) else interval
    result = fit(task, val_check_interval=interval, run_dir=folder, **options)
    assert validations.steps.count(result.steps) == 1 and result.best["step"] == result.steps
    assert result.metrics["val/loss"] == pytest.approx((9 - 0.1 * result.steps) ** 2, rel=1e-5)
    assert xt.load(folder, task=Rises()).weight.equal(task.weight)


@pytest.mark.parametrize("steps", [9, 10])
def test_a_closing_validation_that_a_signal_broke_off_is_made_by_the_resumed_run(steps, tmp_path):
    class Signals(xt.Callback):
        def on_eval_start(self, run):
            if run.step == steps:
                os.kill(os.getpid(), signal.SIGTERM)

    options = {"max_steps": steps, "val_check_interval": 4, "run_dir": tmp_path}
    with pytest.raises(xt.Interrupted):
        fit(Rises(), callbacks=[Signals()], **options)
    assert [fit(Rises(), **options).best["step"] for _ in range(2)] == [steps, steps]
    assert [line["step"] for line in logged(tmp_path) if "val/loss" in line] == [4, 8, steps]


def test_the_closing_validation_leaves_the_budget_as_the_reason():
    result = fit(Rises(), [torch.zeros(2)], max_steps=5, val_check_interval=4, callbacks=[EarlyStopping(patience=1)])
    assert (result.steps, result.reason) == (5, "max_steps")


HIGHER = ["accuracy", "top5_acc", "top1", "MulticlassF1Score", "mAP", "mIoU", "rougeL", "recall@10", "mean_reward"]
HIGHER += ["error_detection_f1", "pose_error_auc", "acc_top1"]
LOWER = ["loss_bbox", "dice_loss", "top1_error", "error_rate", "perplexity", "WER", "cross_entropy", "MeanSquaredError"]
LOWER += ["loss_dice", "loss/total", "error_top1"]
UNKNOWN = ["score", "brier_score", "neg_mse", "accuracy_drop", "reward_std", "attention_map_entropy", "mine"]
UNKNOWN += ["fpr_at_95_recall", "depth_map_l1", "dice_ce", "reward_kl", "f0_distance", "top5_miss_rate"]


@pytest.mark.parametrize("name", HIGHER + LOWER)
def test_a_well_known_name_gives_the_direction(name, tmp_path):
    result = fit(Rises(name), max_epochs=2, run_dir=tmp_path, callbacks=[Checkpoint(monitor=f"val/{name}")])
    assert (result.best["step"], told(result)) == (20 if name in HIGHER else 10, [])


def watching(kind, monitor):
    if kind is ReduceLROnPlateau:
        return {"scheduler": xt.Schedule(functools.partial(kind, patience=0), "eval", monitor)}
    return {"callbacks": [kind(monitor=monitor)]}


@pytest.mark.parametrize(
    ("kind", "name"), [*((Checkpoint, name) for name in UNKNOWN), (EarlyStopping, "mine"), (ReduceLROnPlateau, "mine")]
)
def test_any_other_name_is_refused_before_training(kind, name, tmp_path):
    task = Rises(name)
    with pytest.raises(xt.ConfigError, match=f"val/{name}.*mode=min or mode=max"):
        fit(task, max_epochs=2, run_dir=tmp_path, **watching(kind, f"val/{name}"))
    assert task.weight == 0


class Declares(Rises):
    """Two metrics that rise with the steps, under names that say nothing."""

    def __init__(self):
        super().__init__()
        self.up = torchmetrics.PeakSignalNoiseRatio(data_range=9.0)
        self.both = torchmetrics.MetricCollection({"a": self.up.clone(), "b": torchmetrics.MeanAbsoluteError()})

    def eval_step(self, batch):
        self.up.update(self.weight.expand(2), batch)
        self.both.update(self.weight.expand(2), batch)
        return xt.Out(None, metrics={"up": self.up, "both": self.both})


@pytest.mark.parametrize("kind", [Checkpoint, EarlyStopping, ReduceLROnPlateau])
@pytest.mark.parametrize("monitor", ["val/up", "val/both/a", "val/both/b"])
def test_torchmetrics_gives_the_direction_also_after_a_resume(kind, monitor, tmp_path):
    fit(Declares(), max_epochs=2, run_dir=tmp_path, **watching(kind, monitor))
    result = fit(Declares(), max_epochs=5, run_dir=tmp_path, **watching(kind, monitor))
    assert (result.steps, result.metrics["train/lr"], told(result)) == (50, 0.1, [])
    assert kind is not Checkpoint or result.best["step"] == 50


def test_a_plateau_schedule_that_would_go_wrong_or_never_advance_is_refused():
    by_default = xt.Schedule(lambda optimizer: ReduceLROnPlateau(optimizer), "eval", "val/accuracy")
    with pytest.raises(xt.ConfigError, match="mode=max"):
        fit(Rises("accuracy"), max_epochs=1, scheduler=by_default)
    with pytest.raises(xt.ConfigError, match="never change. Pass validation data"):
        engine(max_epochs=1, scheduler=xt.Schedule(ReduceLROnPlateau, "eval")).fit(Rises(), TRAIN)


def test_the_default_monitor_is_the_first_loss_that_exists(tmp_path):
    class Answers(Rises):
        def eval_step(self, batch):
            return xt.Out(None, metrics={"words": 3.0}) if self.run.loader == "answers" else super().eval_step(batch)

    val = {"answers": TRAIN[:1], "text": [torch.full((2,), 2.0)]}
    fit(Answers(), val, max_epochs=3, run_dir=tmp_path, callbacks=[EarlyStopping(patience=2)])
    result = fit(Answers(), val, max_epochs=9, run_dir=tmp_path, callbacks=[EarlyStopping(patience=2)])
    assert (result.best["step"], result.steps) == (20, 40)


def near(value, count=4, batch_size=2):
    return DataLoader(torch.full((count,), value) + torch.arange(count) / 1e4, batch_size)


@pytest.mark.parametrize("first_epochs", [1, 9], ids=["running", "stopped early"])
def test_other_validation_data_is_judged_afresh(first_epochs, tmp_path):
    def callbacks():
        return [EarlyStopping(patience=2), Checkpoint(keep_best=2)]

    fit(Rises(), near(1.0), max_epochs=first_epochs, run_dir=tmp_path, callbacks=callbacks())
    for epochs in (5, 6):
        result = fit(Rises(), near(9.0), max_epochs=epochs, run_dir=tmp_path, callbacks=callbacks())
        assert (result.steps, result.best["step"], saved(tmp_path, "best")["step"]) == (10 * epochs,) * 3
    assert torch.load(tmp_path / "previous/1/best.pt")["step"] == 10
    assert xt.load(tmp_path, "average", Rises()).weight.item() == pytest.approx(5.5, 1e-4)


def test_a_plateau_schedule_forgets_other_validation_data(tmp_path):
    options = {"run_dir": tmp_path, **watching(ReduceLROnPlateau, None)}
    fit(Rises(), near(1.0), max_epochs=1, **options)
    assert fit(Rises(), near(9.0), max_epochs=4, **options).metrics["train/lr"] == 0.1


class Unseeded(Ids):
    def __getitem__(self, index):
        return index + random.Random().random() / 9


def padded(rows):
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=1.0)


SAME_DATA = {
    "another batch size": lambda again: near(1.0, batch_size=2 + again),
    "a random transform": lambda again: DataLoader(Ids(3, noisy=True), 2),
    "an unseeded transform": lambda again: DataLoader(Unseeded(3), 2),
    "other padding": lambda again: DataLoader([torch.ones(1), torch.ones(3)], 1 + again, collate_fn=padded),
    "a stream": lambda again: Replay([torch.ones(2)] * 3),
    "one more loader": lambda again: {"old": near(1.0), **({"new": near(7.0)} if again else {})},
}


@pytest.mark.parametrize("val", SAME_DATA.values(), ids=SAME_DATA)
def test_the_same_validation_data_keeps_its_best(val, tmp_path):
    fit(Rises(), val(False), max_epochs=1, run_dir=tmp_path)
    assert fit(Rises(), val(True), max_epochs=3, run_dir=tmp_path).best["step"] == 10


class Contrasts(Rises):
    """As with a contrastive loss, its validation loss grows with the batch size."""

    def eval_step(self, batch):
        return (self.weight - batch).square().mean() + 100 * len(batch)


def distance(step, target, batch_size):
    return pytest.approx((step / 10 - target) ** 2 + 100 * batch_size, abs=0.01)


@pytest.mark.parametrize(("before", "after"), [(2, 4), (4, 2)])
@pytest.mark.parametrize(("target", "best", "end"), [(1.0, 10, 40), (4.0, 40, 70)])
def test_a_loss_that_depends_on_the_batch_size_is_compared_at_the_new_one(before, after, target, best, end, tmp_path):
    for epochs, size in ((2, before), (3, after), (9, after)):
        callbacks = [EarlyStopping(patience=3), Checkpoint(keep_best=2)]
        result = fit(Contrasts(), near(target, 4, size), max_epochs=epochs, run_dir=tmp_path, callbacks=callbacks)
        assert result.best["metrics"]["val/loss"] == distance(min(best, 10 * epochs), target, size)
    assert (result.steps, result.best["step"], saved(tmp_path, "best")["step"]) == (end, best, best)
    assert xt.load(tmp_path, "average", Rises()).weight.item() == pytest.approx(1.5 if best == 10 else 4.5, 1e-4)


def test_a_plateau_schedule_goes_by_the_new_batch_size(tmp_path):
    options = {"run_dir": tmp_path, **watching(ReduceLROnPlateau, None)}
    fit(Contrasts(), near(9.0, 4, 2), max_epochs=1, **options)
    assert fit(Contrasts(), near(9.0, 4, 4), max_epochs=4, **options).metrics["train/lr"] == 0.1


def test_other_samples_under_an_unseeded_transform_are_not_held_to_the_old_figure(tmp_path):
    def val(value):
        return DataLoader([value] * 3, 2, collate_fn=lambda rows: torch.tensor(rows) + random.Random().random() / 99)

    fit(Rises(), val(1.0), max_epochs=1, run_dir=tmp_path, callbacks=[EarlyStopping(patience=2)])
    result = fit(Rises(), val(9.0), max_epochs=5, run_dir=tmp_path, callbacks=[EarlyStopping(patience=2)])
    assert (result.steps, result.best["step"]) == (50, 50)


def test_a_checkpoint_without_a_fingerprint_is_validated_again(tmp_path):
    fit(Rises(), near(1.0), max_epochs=1, run_dir=tmp_path)
    for path in (tmp_path / "checkpoints").glob("*.pt"):
        torch.save({key: value for key, value in torch.load(path).items() if key != "validation_data"}, path)
    assert fit(Rises(), near(9.0), max_epochs=3, run_dir=tmp_path).best["step"] == 30


def test_validating_the_best_again_leaves_the_training_as_it_was(tmp_path):
    task = Contrasts()
    fit(Contrasts(), near(1.0, 4, 2), max_epochs=2, run_dir=tmp_path)
    result = fit(task, near(1.0, 4, 4), max_epochs=4, run_dir=tmp_path)
    assert (task.weight.item(), result.metrics["val/loss"]) == (pytest.approx(4.0), distance(40, 1.0, 4))


def test_the_folder_that_validation_files_are_in_is_no_change(tmp_path):
    class Named(Rises):
        def eval_step(self, batch):
            return super().eval_step(batch["x"])

    for epochs in (1, 3):
        val = [{"x": torch.ones(1), "path": [f"/scratch/{epochs}/a.wav"]}]
        assert fit(Named(), val, max_epochs=epochs, run_dir=tmp_path).best["step"] == 10


def test_other_data_is_noticed_after_a_closing_validation_alone(tmp_path):
    fit(Rises(), near(0.5), max_steps=5, run_dir=tmp_path)
    assert fit(Rises(), near(9.0), max_steps=20, run_dir=tmp_path).best["step"] == 20


def best_step(folder, epochs, value):
    return fit(Rises(), near(value, 5), epoch=xt.Steps(10), max_epochs=epochs, run_dir=folder).best["step"]


@pytest.mark.slow
def test_validation_data_is_recognised_on_other_processes(tmp_path):
    best_step(tmp_path, 1, 1.0)
    assert on_ranks(2, best_step, tmp_path, 2, 1.0) == [10, 10]
    assert on_ranks(2, best_step, tmp_path, 3, 9.0) == [30, 30]


def test_a_checkpoint_callback_without_a_folder_is_refused():
    task = Rises()
    with pytest.raises(xt.ConfigError, match="Checkpoint would save nothing.*run_dir"):
        engine(max_epochs=1, callbacks=[Checkpoint()]).fit(task, TRAIN)
    assert task.weight == 0
