"""The same module under Lightning's Trainer and ours gives the same weights, logs, files and calls."""

import functools
import importlib
import inspect
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from tests.lightning_adapter.modules import Stream, classes, loader
from xltrain.lightning import Trainer
from xltrain.lightning.hooks import REFUSED_CALLBACKS, REFUSED_HOOKS

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 2}


def habit(pl, name):
    """A module, its trainer's arguments, and fit's."""
    made, built_in, two = classes(pl), pl.callbacks, (loader(), loader(19, 1))
    best = {"monitor": "val_loss", "save_top_k": 2, "save_last": True, "filename": "{step}-{val_loss:.3f}"}
    return {
        "plain": lambda: (made.Plain(), {}, two),
        "levels": lambda: (made.Levels(), {"callbacks": [built_in.LearningRateMonitor()]}, two),
        "torchmetrics": lambda: (made.Metrics(), {"callbacks": [built_in.ModelCheckpoint(**best)]}, two),
        "collects": lambda: (made.Collects(), {"max_epochs": 4}, two),
        "two loaders": lambda: (
            made.TwoLoaders(),
            {"check_val_every_n_epoch": 2},
            ({"a": loader(), "b": loader(16, 3)}, [loader(19, 1), loader(9, 2)]),
        ),
        "skips": lambda: (made.Skips(), {"gradient_clip_val": 0.2, "val_check_interval": 2}, two),
        "own data": lambda: (made.OwnData(), {"val_check_interval": 0.5, "limit_train_batches": 4}, ()),
        "closure": lambda: (made.Closure(), {"max_epochs": 1, "precision": 64}, two),
        "stream": lambda: (made.Plain(), {"max_steps": 12, "max_epochs": None}, (made.Data(),)),
        "accumulates": lambda: (
            made.Levels(),
            {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"},
            two,
        ),
        "stops": lambda: (
            made.Plain(),
            {"max_epochs": 9, "min_epochs": 3, "callbacks": [built_in.EarlyStopping("val_loss", 5.0, patience=1)]},
            two,
        ),
        "across epochs": lambda: (
            made.Plain(),
            {
                "val_check_interval": 7,
                "check_val_every_n_epoch": None,
                "callbacks": [built_in.ModelCheckpoint(every_n_train_steps=4, save_top_k=-1)],
            },
            two,
        ),
        "curriculum": lambda: (made.Curriculum(), {}, (None, loader(19, 1))),
        "reloads": lambda: (
            made.Reloads(),
            {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 5, "val_check_interval": 0.5},
            (),
        ),
        "fast_dev_run": lambda: (made.Plain(), {"fast_dev_run": 2}, two),
        "overfits": lambda: (made.Plain(), {"overfit_batches": 2}, two),
    }[name]()


def outcome(kind, pl, name, folder):
    module, settings, data = habit(pl, name)
    logger = classes(pl).Recorder()
    trainer = kind(**{"max_epochs": 3, **QUIET, **settings}, logger=logger, default_root_dir=folder)
    trainer.fit(module, *data)
    found = {
        "weights": module.state_dict(),
        "callback_metrics": dict(trainer.callback_metrics),
        "logged_metrics": dict(trainer.logged_metrics),
        "counters": [trainer.global_step, trainer.current_epoch],
        "validate": trainer.validate(module, data[-1] if data else None, verbose=False),
        "test": trainer.test(module, loader(21, 2), verbose=False),
        "predict": trainer.predict(module, [loader(9), loader(3)]),
        "logs": logger.rows,
        "hparams": logger.hparams,
    }
    return found, sorted(path.name for path in Path(folder).rglob("*.ckpt"))


def largest_gap(ours, theirs, where=""):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), where
        return max((largest_gap(ours[key], theirs[key], f"{where}/{key}") for key in theirs), default=0)
    if isinstance(theirs, (list, tuple)):
        assert len(ours) == len(theirs), (where, ours, theirs)
        return max(
            (largest_gap(*pair, f"{where}/{n}") for n, pair in enumerate(zip(ours, theirs, strict=True))), default=0
        )
    if theirs is None:
        assert ours is None
        return 0
    ours, theirs = (torch.as_tensor(each, dtype=torch.float64) for each in (ours, theirs))
    gap = float(((ours - theirs).abs() / theirs.abs().clamp(min=1)).max())
    assert gap <= 1e-6, (where, ours, theirs)
    return gap


HABITS = (
    *("plain", "levels", "torchmetrics", "collects", "two loaders", "skips", "own data", "closure", "stream"),
    *("accumulates", "stops", "across epochs", "fast_dev_run", "overfits", "curriculum", "reloads"),
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "name"),
    [*(("lightning.pytorch", name) for name in HABITS), *(("pytorch_lightning", name) for name in HABITS[1:4])],
)
def test_a_module_gives_what_it_gives_in_lightning(package, name, record_property):
    pl = importlib.import_module(package)
    theirs, their_files = outcome(pl.Trainer, pl, name, "theirs")
    ours, our_files = outcome(Trainer, pl, name, "ours")
    record_property("gap", largest_gap(ours, theirs))
    assert our_files == their_files


@pytest.mark.slow
@settings(max_examples=30)
@given(
    st.fixed_dictionaries(
        {
            "accumulate_grad_batches": st.sampled_from([1, 1, 2]),
            "limit_train_batches": st.sampled_from([None, 4, 0.9, 50]),
            "limit_val_batches": st.sampled_from([None, 0, 1, 0.7]),
            "val_check_interval": st.sampled_from([None, 2, 4]),
            "check_val_every_n_epoch": st.sampled_from([1, 2]),
            "num_sanity_val_steps": st.sampled_from([0, 2, -1]),
            "max_steps": st.sampled_from([-1, 3, 10]),
            "log_every_n_steps": st.sampled_from([1, 3]),
        }
    ),
    st.sampled_from(["Levels", "Metrics", "Skips"]),
    st.booleans(),
)
def test_the_loops_settings_mean_the_same_in_any_combination(arguments, name, streams):
    pl, found = importlib.import_module("lightning.pytorch"), []
    streams = streams and arguments["limit_train_batches"] is None and name != "Metrics"
    for kind in (Trainer, pl.Trainer):
        module, logger = getattr(classes(pl), name)(), classes(pl).Recorder()
        trainer = kind(**QUIET | arguments, max_epochs=3, logger=logger, enable_checkpointing=False)
        trainer.fit(module, DataLoader(Stream(), 8) if streams else loader(), loader(19, 1))
        found.append([module.state_dict(), logger.rows, dict(trainer.callback_metrics), trainer.current_epoch])
    largest_gap(*found)


def in_both(pl, run):
    """`run` takes a function that makes a trainer, and must give the same with Lightning's and ours."""
    ours, theirs = (
        run(functools.partial(kind, **QUIET, max_epochs=1, logger=False, default_root_dir=kind.__module__))
        for kind in (Trainer, pl.Trainer)
    )
    assert ours == theirs
    return ours


@pytest.mark.parametrize("hook", ["model_eval", "start"])
def test_hooks_can_keep_dropout_on_in_an_evaluation(pl, hook):
    def run(make):
        seen, module = [], classes(pl).Plain()

        def note(*_):
            seen.append((module.net.training, module.net[0].training, torch.is_grad_enabled()))

        module.validation_step = module.test_step = module.predict_step = module.on_predict_epoch_end = note
        for loop in ("validation", "test", "predict"):
            setattr(module, f"on_{loop}_{hook}", module.net[0].train)
        trainer = make()
        trainer.fit(module, loader(8), loader(8))
        trainer.test(module, loader(8), verbose=False)
        trainer.predict(module, [loader(8), loader(8)])
        return seen, [layer.training for layer in module.modules()]

    assert set(in_both(pl, run)[0]) == {(hook == "model_eval", True, False)}


def test_a_call_uses_no_data_of_an_earlier_call(pl):
    class Doubles(classes(pl).Data):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] * 2, batch[1]

    def run(make):
        module, trainer = classes(pl).Reloads(), make()
        sources = Doubles(), None, loader(8), None
        return [round(trainer.validate(module, each, verbose=False)[0]["val_loss"], 4) for each in sources]

    assert len(set(in_both(pl, run))) == 3


@pytest.mark.slow
def test_a_test_restores_the_callbacks_of_its_checkpoint_and_no_counters(pl):
    def run(make):
        first, seen, module = make(callbacks=pl.callbacks.EarlyStopping("train_loss")), [], classes(pl).Plain()
        first.fit(module, loader())
        note = pl.callbacks.LambdaCallback(on_load_checkpoint=lambda *_: seen.append("loaded"))
        trainer = make(callbacks=[note, stopper := pl.callbacks.EarlyStopping("train_loss")])
        trainer.test(module, loader(8), ckpt_path=first.checkpoint_callback.best_model_path, verbose=False)
        return seen, round(float(stopper.best_score), 4), trainer.global_step

    assert in_both(pl, run)[0] == ["loaded"]


@pytest.mark.slow
def test_a_hook_can_turn_clipping_on(pl):
    def run(make):
        module = classes(pl).Plain()
        module.on_train_start = lambda: setattr(module.trainer, "gradient_clip_val", 0.01)
        make().fit(module, loader())
        return round(module.scale.item(), 5)

    in_both(pl, run)


def hook_names(kind):
    return {name for name, each in vars(kind).items() if inspect.isfunction(each) and not name.startswith("_")}


def traced(base, names, calls):
    def hook(name):
        def call(self, *args, **kwargs):
            calls.append((base.__name__, name))
            return getattr(base, name)(self, *args, **kwargs)

        return call

    return type(base.__name__, (base,), {name: hook(name) for name in names})


@pytest.mark.slow
def test_every_hook_is_called_in_lightnings_order_or_refused(pl):
    hooks, made = pl.core.hooks, classes(pl)
    of_module = hook_names(hooks.ModelHooks) | hook_names(hooks.DataHooks) | hook_names(hooks.CheckpointHooks)
    of_module |= {"configure_callbacks", "configure_optimizers", "configure_gradient_clipping", "lr_scheduler_step"}
    of_module -= {*REFUSED_HOOKS, *(name for name in of_module if name.endswith("_dataloader"))}
    of_data = {"prepare_data", "setup", "teardown", "on_exception"}
    of_callback = hook_names(pl.Callback) - {"state_dict", "load_state_dict"}
    moved = {"on_save_checkpoint"}  # The engine saves between steps.
    orders = []
    for kind in (pl.Trainer, Trainer):
        calls = []
        module, data = traced(made.Levels, of_module, calls)(), traced(made.Data, of_data, calls)()
        for epochs, path in ((1, None), (2, "last")):
            saver = pl.callbacks.ModelCheckpoint(kind.__module__, save_last=True)
            callbacks = [traced(pl.Callback, of_callback, calls)(), saver]
            trainer = kind(**QUIET, max_epochs=epochs, callbacks=callbacks, accumulate_grad_batches=2, logger=False)
            trainer.fit(module, data, ckpt_path=path)
            if path is None:
                trainer.test(module, data, verbose=False)
                trainer.predict(module, loader())
                orders.append([each for each in calls if each[1] not in moved])
        with pytest.raises(IndexError):
            trainer.test(module, DataLoader(torch.zeros(1, 4)))
    assert orders[1] == orders[0]
    assert set(calls) == {
        *(("Levels", name) for name in of_module),
        *(("Data", name) for name in of_data),
        *(("Callback", name) for name in of_callback),
    }


@pytest.mark.slow
def test_the_lists_of_arguments_and_callbacks_are_lightnings(pl):
    for name in ("__init__", "fit", "validate", "test", "predict", "save_checkpoint"):
        ours, theirs = (inspect.signature(getattr(kind, name)).parameters for kind in (Trainer, pl.Trainer))
        assert {key: each.default for key, each in ours.items()} == {key: each.default for key, each in theirs.items()}
        assert list(ours) == list(theirs)
    served = {
        *("Callback", "Checkpoint", "ModelCheckpoint", "OnExceptionCheckpoint", "EarlyStopping", "LambdaCallback"),
        *("LearningRateMonitor", "Timer", "ModelSummary", "RichModelSummary", "BaseFinetuning", "BackboneFinetuning"),
        *("ProgressBar", "TQDMProgressBar", "RichProgressBar"),
    }
    for name in set(pl.callbacks.__all__) - served:
        assert {kind.__name__ for kind in getattr(pl.callbacks, name).__mro__} & set(REFUSED_CALLBACKS), name
