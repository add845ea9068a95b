"""xltrain's promises hold for a LightningModule: exact resume, streams, several processes, XLA and a plain Engine."""

import copy
import functools
import importlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import xltrain as xt
from tests.lightning_adapter.modules import Stream, classes, loader, samples
from tests.lightning_adapter.test_against_lightning import QUIET, largest_gap
from tests.ranks import on_ranks
from xltrain.lightning import LightningTask, Trainer, dataloaders

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def with_dropout(pl):
    module = classes(pl).Metrics()
    module.net.insert(1, nn.Dropout(0.3))
    return module


def shuffled_run(pl, folder, path=None, saving=None, **settings):
    module, logger = with_dropout(pl), classes(pl).Recorder()
    saver = pl.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **(saving or {}))
    stopper = pl.callbacks.EarlyStopping("val_loss", 5.0, patience=99)
    pl.seed_everything(1 if path is None else 2, verbose=False)
    trainer = Trainer(**{**QUIET, "max_epochs": 3, **settings}, logger=logger, callbacks=[saver, stopper])
    trainer.fit(module, DataLoader(samples(37, 0), 8, shuffle=True), loader(19, 1), ckpt_path=path)
    return module.state_dict(), dict(trainer.callback_metrics), stopper.wait_count, logger.rows


def resumes_exactly(saving, settings):
    pl = importlib.import_module("lightning.pytorch")
    *whole, rows = shuffled_run(pl, "whole", saving=saving, **settings)
    paths = sorted(Path("whole").iterdir())
    assert len(paths) >= 3
    for path in paths[:4]:
        *resumed, later_rows = shuffled_run(pl, f"from-{path.stem}", path, saving, **settings)
        assert largest_gap(resumed, whole) == 0
        assert later_rows == rows[len(rows) - len(later_rows) :]


@pytest.mark.parametrize(
    ("saving", "settings"),
    [({"every_n_train_steps": 2}, {"val_check_interval": 2}), ({}, {"accumulate_grad_batches": 2})],
)
def test_a_fit_resumes_exactly_from_each_checkpoint(saving, settings):
    resumes_exactly(saving, settings)


def in_folder(folder, function, *args):
    os.chdir(folder)
    return function(*args)


def test_two_processes_resume_exactly(tmp_path):
    on_ranks(2, in_folder, tmp_path, resumes_exactly, {"every_n_train_steps": 2}, {"devices": 2})


def test_a_fit_that_max_steps_ended_in_mid_epoch_carries_on(pl):
    def fit(steps, path=None):
        module, trainer = classes(pl).Levels(), Trainer(**QUIET, max_steps=steps, logger=False)
        trainer.fit(module, loader(), loader(19, 1), ckpt_path=path)
        return module, trainer

    whole, whole_trainer = fit(13)
    _, first = fit(7)
    first.save_checkpoint("afterwards.ckpt")
    for path in (first.checkpoint_callback.best_model_path, "afterwards.ckpt"):
        module, trainer = fit(13, path)
        assert largest_gap(module.state_dict(), whole.state_dict()) == 0
        assert trainer.callback_metrics == whole_trainer.callback_metrics


def test_a_signal_leaves_a_checkpoint_that_resumes(pl):
    def fit(*callbacks, path=None):
        module, saver = (
            classes(pl).Levels(),
            pl.callbacks.ModelCheckpoint("run", save_last=True, save_on_exception=True),
        )
        Trainer(**QUIET, max_epochs=2, callbacks=[saver, *callbacks]).fit(module, loader(), loader(), ckpt_path=path)
        return module.state_dict()

    def kill(trainer, *_):
        if trainer.global_step == 7:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(xt.Interrupted):
        fit(pl.callbacks.LambdaCallback(on_train_batch_end=kill), path="last")
    assert torch.load("run/last.ckpt")["global_step"] >= 7
    assert largest_gap(fit(path="last"), fit()) == 0


def engine_run(parallel):
    task = LightningTask(classes(importlib.import_module("lightning.pytorch")).Metrics())
    engine = xt.Engine(accel="cpu", parallel=parallel, max_epochs=2, global_batch_size=16, run_dir=parallel)
    metrics = engine.fit(task, loader(), loader(19, 1)).metrics
    xt.Fsdp.gather(task)
    return dict(task.state_dict()), [metrics[name] for name in ("val_loss", "acc_epoch", "MulticlassAUROC")]


def test_a_plain_engine_shards_a_module(tmp_path):
    largest_gap(on_ranks(2, in_folder, tmp_path, engine_run, "fsdp")[0], engine_run("replicate"))


def test_the_best_checkpoint_opens_in_lightning_and_in_test(pl):
    kind = classes(pl).Plain
    module, saver = kind(width=5), pl.callbacks.ModelCheckpoint(monitor="val_loss", mode="max", save_last=True)
    trainer = Trainer(**QUIET, max_epochs=3, callbacks=saver)
    trainer.fit(module, loader(), loader(19, 1))
    assert Path(saver.best_model_path).relative_to(Path.cwd()).parts[:3] == (
        "lightning_logs",
        "version_0",
        "checkpoints",
    )
    best = kind.load_from_checkpoint(saver.best_model_path)
    assert best.hparams.width == 5
    assert not best.scale.equal(module.scale)
    (result,) = trainer.test(dataloaders=loader(19, 1), ckpt_path="best")
    assert result["test_loss"] == pytest.approx(saver.best_model_score.item())
    assert best.scale.equal(module.scale)


def test_epochs_go_on_through_a_stream(pl):
    seen = []
    note = pl.callbacks.LambdaCallback(on_train_batch_start=lambda t, m, batch, index: seen.append((index, batch[0])))
    trainer = Trainer(**QUIET, max_epochs=3, limit_train_batches=3, callbacks=note)
    trainer.fit(classes(pl).Metrics(), DataLoader(Stream(), 4))
    assert [index for index, _ in seen] == [0, 1, 2] * 3
    assert torch.cat([inputs for _, inputs in seen]).equal(samples(37, 0).tensors[0][:36])


@pytest.mark.parametrize("limit", [10, 11, 100])
def test_a_stream_shorter_than_the_limit_is_one_pass_an_epoch_as_in_lightning(pl, limit):
    def fit(kind):
        module, trainer = classes(pl).Metrics(), kind(**QUIET, max_epochs=2, limit_train_batches=limit, logger=False)
        trainer.fit(module, DataLoader(Stream(37), 4))
        return module.state_dict(), trainer.global_step

    (ours, steps), (theirs, expected) = fit(Trainer), fit(pl.Trainer)
    assert steps == expected == 20 and largest_gap(ours, theirs) <= 1e-6


def counted_epoch(path=None):
    """Its weights stand still, so the epoch's metrics are the same on any number of processes."""
    pl = importlib.import_module("lightning.pytorch")

    class Counts(classes(pl).Metrics):
        def training_step(self, batch, batch_idx):
            self.log("rows", float(len(batch[0])), on_step=False, on_epoch=True, reduce_fx="sum")
            self.log("mean", batch[0].mean(), on_step=False, on_epoch=True)
            return super().training_step(batch, batch_idx)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    saver = pl.callbacks.ModelCheckpoint("later" if path else "first", "{step}", save_top_k=-1, every_n_train_steps=2)
    trainer = Trainer(**{**QUIET, "devices": "auto"}, max_epochs=1, callbacks=[saver], logger=False)
    trainer.fit(Counts(), DataLoader(samples(37, 0), 4), ckpt_path=path)
    return [trainer.callback_metrics[name].item() for name in ("rows", "mean", "acc_epoch")]


def test_an_epochs_metrics_survive_a_resume_on_another_number_of_processes(tmp_path):
    whole, *_ = on_ranks(3, in_folder, tmp_path, counted_epoch)
    assert whole[0] == 37
    assert counted_epoch("first/step=2.ckpt") == pytest.approx(whole)
    assert on_ranks(2, in_folder, tmp_path, counted_epoch, "first/step=2.ckpt") == [pytest.approx(whole)] * 2


def test_an_engine_evaluates_a_checkpoint_with_what_the_module_saved_beside_it(pl):
    class Thresholded(classes(pl).Plain):
        threshold = 0.0

        def on_save_checkpoint(self, checkpoint):
            checkpoint["threshold"] = 0.7

        def on_load_checkpoint(self, checkpoint):
            self.threshold = checkpoint["threshold"]

        def test_step(self, batch, batch_idx):
            self.log("threshold", self.threshold)

    engine = xt.Engine(accel="cpu", max_steps=1, run_dir="run", progress=False)
    engine.fit(LightningTask(Thresholded()), loader())
    assert engine.evaluate(LightningTask(Thresholded()), loader(), "last")["threshold"] == pytest.approx(0.7)


def uneven_run(workers):
    """Some process lacks the last training batch, and all of the validation's."""
    pl, seen = importlib.import_module("lightning.pytorch"), []

    class Gathers(classes(pl).Metrics):
        def training_step(self, batch, batch_idx):
            seen.extend(batch[0][:, 0].tolist())
            self.log("rows", float(len(batch[0])), on_step=False, on_epoch=True, reduce_fx="sum")
            self.log("ranks", self.all_gather(torch.ones(())).sum(), reduce_fx="max", on_epoch=True)
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.trainer.save_checkpoint(f"own-{self.global_step}.ckpt")

        def on_train_epoch_end(self):
            self.log("gathered", self.all_gather(len(seen)).sum().float())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    saver = pl.callbacks.ModelCheckpoint(monitor="val_loss", every_n_train_steps=1)
    trainer = Trainer(
        **QUIET, max_epochs=1, max_time="01:00:00:00", callbacks=[saver, pl.callbacks.EarlyStopping("rows")]
    )
    trainer.fit(Gathers(), DataLoader(Stream(37), 8, num_workers=workers), loader(7, 1))
    return seen, dict(trainer.callback_metrics), trainer.log_dir


@pytest.mark.parametrize("workers", [0, 2])
def test_uneven_processes_count_every_sample_once(tmp_path, workers):
    (first, metrics, folder), (second, others, same) = on_ranks(2, in_folder, tmp_path, uneven_run, workers)
    assert sorted(first + second) == sorted(samples(37, 0).tensors[0][:, 0].tolist())
    assert len(first) != len(second)
    assert "xltrain_run" in torch.load("own-3.ckpt")
    assert [str(each.resolve()) for each in Path("lightning_logs").iterdir()] == [folder] == [same]
    _, alone, _ = uneven_run(0)
    assert metrics["ranks_epoch"] == 2
    for name in ("rows", "gathered", "acc_epoch", "val_loss", "val_worst", "MulticlassAUROC"):
        assert metrics[name] == others[name] == pytest.approx(alone[name].item()), name


def synced_steps():
    made = classes(importlib.import_module("lightning.pytorch"))

    class Syncs(made.Plain):
        def training_step(self, batch, batch_idx):
            self.log("rows", float(len(batch[0])), sync_dist=True)
            return self.loss(batch)

    logger = made.Recorder()
    Trainer(**QUIET | {"log_every_n_steps": 1}, max_epochs=1, logger=logger).fit(Syncs(), loader(21))
    return [values["rows"] for _, values in logger.rows]


def test_a_process_without_a_batch_adds_nothing_to_a_steps_value(tmp_path):
    assert on_ranks(2, in_folder, tmp_path, synced_steps)[0] == [8, 5]


def test_an_epochs_line_shows_no_value_of_the_epoch_before(pl):
    class Logs(classes(pl).Plain):
        def on_train_epoch_end(self):
            self.log("number", float(self.current_epoch), prog_bar=True)

    trainer = Trainer(**QUIET, max_epochs=2)
    trainer.fit(Logs(), loader())
    assert "train/number" not in trainer.run.metrics


def test_a_plain_engine_trains_logs_resumes_and_exports(pl):
    made = classes(pl)

    def fit(folder, epochs, **options):
        data = made.Data()
        task = LightningTask(made.Collects(), data)
        engine = xt.Engine(accel="cpu", max_epochs=epochs, run_dir=folder, progress=False)
        return task, engine, data, engine.fit(task, dataloaders(data, "train"), dataloaders(data, "val"), **options)

    reference = made.Collects()
    trainer = pl.Trainer(**QUIET, max_epochs=4, logger=False)
    trainer.fit(reference, made.Data())
    task, engine, data, result = fit("whole", 4)
    assert data.calls == ["prepare_data", "setup fit", "teardown"]
    largest_gap(task.state_dict(), reference.state_dict())
    assert dict(task.named_parameters()).keys() == dict(reference.named_parameters()).keys()
    assert result.metrics["val_loss"] == pytest.approx(trainer.callback_metrics["val_loss"].item())
    fit("parts", 2)
    assert largest_gap(fit("parts", 4, resume="auto")[0].state_dict(), task.state_dict()) == 0
    metrics = engine.evaluate(task, loader())
    assert metrics["test_loss"] == metrics["test/loss"]
    assert len(list(engine.predict(task, loader()))) == 5
    task.export("exported")
    assert torch.load("exported/model.ckpt")["state_dict"].keys() == reference.state_dict().keys()


def test_the_engines_optimizer_and_callbacks_serve_a_module(pl):
    class Bare(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 3)

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("val_loss", self.training_step(batch))

    sgd, module = functools.partial(torch.optim.SGD, lr=0.5), Bare()
    engine = xt.Engine(accel="cpu", max_epochs=2, optimizer=sgd, callbacks=[xt.callbacks.EMA(0.9)], run_dir="run")
    task = LightningTask(module)
    assert engine.fit(task, loader(), loader()).best["metrics"]["val/loss"] > 0
    assert module.optimizers().defaults["lr"] == 0.5
    task.export("exported")
    assert Bare.load_from_checkpoint("exported/model.ckpt").layer.weight.equal(module.layer.weight)
    copied = copy.deepcopy(task)
    assert copied.lightning_module.layer.weight is not module.layer.weight
    assert engine.validate(copied, loader()) == engine.validate(task, loader())


@pytest.mark.parametrize("name", ["TQDMProgressBar", "RichProgressBar", "RichModelSummary", "BackboneFinetuning", ""])
def test_lightnings_own_callbacks_and_loggers_run(pl, name):
    pytest.importorskip("rich")
    module = classes(pl).Plain()
    module.example_input_array, module.backbone = torch.zeros(1, 4), nn.Linear(1, 1)
    callbacks = [getattr(pl.callbacks, name)()] if name else [xt.callbacks.GradientNorms()]
    trainer = Trainer(accelerator="cpu", max_epochs=2, callbacks=callbacks, logger=pl.loggers.CSVLogger("logs"))
    trainer.fit(module, loader(), loader())
    trainer.test(module, loader())
    trainer.predict(module, loader())
    assert "test_loss" in Path(trainer.log_dir, "metrics.csv").read_text()


@pytest.mark.parametrize(
    "arguments",
    [
        *({"strategy": "ddp"}, {"profiler": "simple"}, {"plugins": ["a plugin"]}, {"model_registry": "name"}),
        *({"max_steps": -2}, {"precision": "16-true"}, {"devices": 2}, {"devices": [1]}),
        *({"num_nodes": 2}, {"max_time": "1h"}, {"limit_val_batches": 1.5}, {"val_check_interval": 9}),
    ],
    ids=str,
)
def test_an_argument_that_is_not_served_is_refused_by_name(pl, arguments):
    with pytest.raises(xt.ConfigError, match=next(iter(arguments))):
        Trainer(**QUIET, max_epochs=1, **arguments).fit(classes(pl).Plain(), loader(), loader())


@pytest.mark.parametrize(
    "name", ["automatic_optimization", "optimizer_step", "backward", "validation_epoch_end", "log"]
)
def test_a_habit_that_is_not_served_is_refused_before_training(pl, name):
    member = False if name == "automatic_optimization" else lambda *args: None
    with pytest.raises(xt.ConfigError, match=name):
        Trainer(**QUIET).fit(type("Module", (classes(pl).Plain,), {name: member})(), loader())


@pytest.mark.parametrize("name", ["optimizers", "callbacks"])
def test_a_list_that_a_hook_changes_in_vain_is_refused(pl, name):
    def change(trainer, module, *_):
        new = module.configure_optimizers() if name == "optimizers" else pl.Callback()
        getattr(trainer, name)[0] = new

    trainer = Trainer(**QUIET, max_epochs=1, callbacks=pl.callbacks.LambdaCallback(on_train_batch_end=change))
    with pytest.raises(xt.ConfigError, match=rf"trainer\.{name}"):
        trainer.fit(classes(pl).Plain(), loader())


def test_other_refusals_say_what_is_missing(pl):
    with pytest.raises(xt.ConfigError, match="StochasticWeightAveraging"):
        Trainer(callbacks=pl.callbacks.StochasticWeightAveraging(0.1))
    with pytest.raises(AttributeError, match=r"doesn't serve trainer\.predict_loop"):
        _ = Trainer().predict_loop
    changes = pl.callbacks.LambdaCallback(on_train_start=lambda trainer, _: setattr(trainer, "max_epochs", 2))
    with pytest.raises(xt.ConfigError, match="max_epochs"):
        Trainer(**QUIET, callbacks=changes).fit(classes(pl).Plain(), loader())
    theirs = pl.Trainer(**QUIET, max_epochs=1)
    theirs.fit(classes(pl).Plain(), loader())
    with pytest.raises(xt.ConfigError, match="load_from_checkpoint"):
        Trainer(**QUIET).fit(classes(pl).Plain(), loader(), ckpt_path=theirs.checkpoint_callback.best_model_path)


def test_importing_xltrain_imports_no_lightning():
    code = "import sys, xltrain.lightning; assert not {'lightning', 'pytorch_lightning'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120, cwd=Path(xt.__file__).parents[1])
