"""Refuses keys that the user has set but that would have no effect, as far as the config alone shows.

`app/run/` makes the checks that need the built data or optimizer, with `no_effect` and `is_referred_to`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from xltrain.app.config.imports import is_bundled_code
from xltrain.app.config.job import Job
from xltrain.app.config.keys import flatten, walk
from xltrain.app.config.schema import FINDERS, READING_KEYS, SPLITS, TRAINING_ONLY
from xltrain.errors import ConfigError

_TRAINING_KEYS = (
    "optim",
    "schedule",
    "init_skip",
    "init_rename",
    "skip_batches",
    *(f"loader.{name}" for name in TRAINING_ONLY),
    *(f"engine.max_{unit}" for unit in ("epochs", "steps", "tokens", "time")),
    "engine.global_batch_size",
    "engine.accumulate_grad_batches",
    "engine.gradient_clip_val",
    "engine.gradient_clip_algorithm",
    "engine.limit_train_batches",
    "engine.val_check_interval",
    "engine.check_val_every_n_epoch",
    "engine.nonfinite",
    "engine.count_flops",
    "engine.peak_tflops",
)
_VALIDATION_KEYS = ("engine.limit_val_batches", "loader.val")
_NOT_IN_MODE = {
    "fit": ("predictions",),
    # A training command may be repeated with these, though they set its length and its schedule aside.
    **dict.fromkeys(FINDERS, ("predictions", "checkpoint", "skip_batches")),
    "validate": (*_TRAINING_KEYS, "engine.limit_test_batches", "loader.test", "loader.predict", "predictions"),
    "test": (*_TRAINING_KEYS, *_VALIDATION_KEYS, "loader.predict", "predictions"),
    "predict": (*_TRAINING_KEYS, *_VALIDATION_KEYS, "engine.limit_test_batches"),
    "export": (
        *_TRAINING_KEYS,
        *_VALIDATION_KEYS,
        "engine.limit_test_batches",
        "engine.precision",
        "loader",
        "predictions",
    ),
}
_SPLITS_READ = {"validate": ("val",), "test": ("test",), "predict": ("predict", "test")}
_SWEEPS_ONLY = ("hydra.sweep.", "hydra.launcher.", "hydra.sweeper.", "hydra/launcher", "hydra/sweeper")

_Findings = Iterator[tuple[str, str]]
"""Unused keys, each with the end of the sentence "It has no effect ..."."""


def refuse_unused_keys(jobs: Sequence[Job], repeated: Collection[str] = ()) -> None:
    """Raise for a key that none of the `jobs` uses. Keys `repeated` from the run's first command are let through."""
    for job in jobs:
        _refuse_inherited_splits(job)
        _refuse_batches_of_batches(job)
    found = [dict(_findings(job)) for job in jobs]
    for key, reason in found[0].items():
        if key not in repeated and all(key in each for each in found) and not is_referred_to(jobs[0], key):
            raise no_effect(jobs[0], key, reason)


def no_effect(job: Job, key: str, reason: str) -> ConfigError:
    """The error for an unused key, which names the file that sets it."""
    return ConfigError(f"{key}{job.origins.where(key)} has no effect {reason}")


def is_referred_to(job: Job, key: str) -> bool:
    """Whether some `${...}` refers to the key, or to a node that contains it."""
    parts = key.split(".")
    nodes = [re.escape(".".join(parts[:end])) for end in range(1, len(parts) + 1)]
    relative = [rf"\.+(?:\w+\.)*{re.escape(part)}" for part in parts[1:]]
    reference = re.compile(rf"[{{:,]\s*(?:{'|'.join([*nodes, *relative])})\s*[}},]|\{{{nodes[-1]}[.\[]")
    return any(isinstance(leaf, str) and "${" in leaf and reference.search(leaf) for _, leaf in walk(job.unresolved))


def refuse_unused_hydra_keys(overrides: Sequence[str], is_sweep: bool) -> None:
    """Refuse Hydra's keys for sweeps in a single run, and the other way round."""
    for line in overrides:
        key = line.lstrip("+").partition("=")[0]
        if is_sweep and key == "hydra.run.dir":
            raise ConfigError("hydra.run.dir has no effect on a sweep. Name its folder with hydra.sweep.dir.")
        if not is_sweep and key.startswith(_SWEEPS_ONLY):
            raise ConfigError(f"{key} has no effect on a single run. Add -m; one run's folder is hydra.run.dir.")


def _findings(job: Job) -> _Findings:
    yield from _unused_by_datamodule(job)
    if job.config.mode == "check":
        return
    for find in (_unused_in_mode, _unused_by_epoch_policy, _unused_in_fit, _unused_in_dataset):
        yield from find(job)


def _typed_under(job: Job, *nodes: str) -> list[str]:
    """The keys that were given on the command line. A file may serve several modes and datasets, so it is exempt."""
    return [key for node in nodes for key in job.origins.under(node) if job.origins.is_typed(key)]


def _unused_in_mode(job: Job) -> _Findings:
    mode = job.config.mode
    for key in _typed_under(job, *_NOT_IN_MODE[mode], *(each for each in FINDERS if each != mode)):
        yield key, f"with mode={mode}. Leave it out, or change the mode."
    # Without a saved config, the other splits may need a value before the config is complete.
    if job.config.resume not in (None, "auto") and mode in _SPLITS_READ and not job.has_datamodule:
        read = next(split for split in _SPLITS_READ[mode] if split in job.config.dataset)
        unresolved = flatten(job.unresolved)
        for key in _typed_under(job, *(f"dataset.{split}" for split in SPLITS if split != read)):
            if unresolved.get(key) is not None and "${oc.env:" not in str(unresolved[key]):
                yield key, f"with mode={mode}, which reads dataset.{read}. Set it there."


def _unused_by_epoch_policy(job: Job) -> _Findings:
    epoch = job.config.epoch
    for key, value, policy in (("epoch.steps", epoch.steps, "steps"), ("epoch.count", epoch.count, "exhaust")):
        # An experiment may choose another policy than the one that it inherits from, and leave that one's keys unused.
        is_last = job.origins.by_key.get(key) == f"experiment/{job.choices.get('experiment')}"
        is_meant = job.origins.is_typed(key) or (is_last and not job.choices.get("debug"))
        if is_meant and value and epoch.name != policy:
            yield key, f"under epoch={epoch.name}. Choose epoch={policy}."


def _unused_in_fit(job: Job) -> _Findings:
    config = job.config
    if config.mode != "fit":
        return
    for split in ("val", "test"):
        if split not in config.dataset:
            for key in _typed_under(job, f"loader.{split}"):
                yield key, f"without a dataset.{split}. Add one, or leave the key out."
    if "test" not in config.dataset and config.checkpoint is not None:
        for key in _typed_under(job, "checkpoint"):
            yield (
                key,
                "here: it chooses the weights to test, and there is no dataset.test. Did you mean resume or init?",
            )
    schedule = config.schedule
    if str(schedule.get("_target_")).startswith("xltrain.") and schedule.get("warmup_ratio") is not None:
        for key in _typed_under(job, "schedule.warmup_steps") if schedule.get("warmup_steps") else ():
            yield key, "beside schedule.warmup_ratio. Add schedule.warmup_ratio=null."


def _unused_by_datamodule(job: Job) -> _Findings:
    for key in job.origins.under("loader") if job.has_datamodule else ():
        if key.rpartition(".")[2] not in READING_KEYS:
            target = job.resolved["dataset"]["_target_"]
            yield key, f"as {target} makes its own loaders. Set its arguments under dataset, or drop the key."


def _unused_in_dataset(job: Job) -> _Findings:
    for key in () if job.has_datamodule else _typed_under(job, "dataset"):
        name = key.partition(".")[2]
        if name and name.partition(".")[0] not in SPLITS:
            yield key, f"as no ${{{key}}} reads it. For an argument of the data, write +dataset.train.{name}=..."


def _refuse_batches_of_batches(job: Job) -> None:
    key, size = "loader.batch_size", job.config.loader["train"].get("batch_size")
    if job.choices.get("loader") == "prebatched" and size is not None and job.origins.under(key):
        own = next((name for name in ("batch_size", "frame_budget") if name in job.resolved["dataset"]), None)
        remedy = f"Set dataset.{own} instead." if own else f"Set {key}=null, or choose loader=default."
        raise ConfigError(
            f"{key}={size}{job.origins.where(key)} has no place under loader=prebatched, where the dataset makes the "
            f"batches. {remedy}"
        )


def _refuse_inherited_splits(job: Job) -> None:
    """An experiment that inherits from a bundled one would be validated and tested on the bundled data."""
    dataset = job.config.dataset
    # A saved config has no origins, and its run continues as it began.
    is_new = job.config.resume is None or job.origins.under("dataset.train")
    if "train" not in dataset or not is_new:
        return
    train = dataset["train"]
    for split in SPLITS[1:]:
        node: Any = dataset.get(split, {})
        if not is_bundled_code(node) or node.get("_target_") in (None, train["_target_"]):
            continue
        if not job.origins.under(f"dataset.{split}"):
            raise ConfigError(
                f"dataset.train is {train['_target_']}, but dataset.{split} is still the bundled {node['_target_']}. "
                f"Give dataset.{split} your own data, or set dataset.{split}=null. If the bundled data is meant, say "
                f"so: dataset.{split}._target_={node['_target_']}."
            )
