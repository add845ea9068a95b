"""Decides whether two configs describe the same job, even if different releases composed them.

Sweeps use it to find the jobs that they have already run, and `compare` to find the keys in which runs differ.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from xltrain._utils.metric_direction import of_name
from xltrain.app.config import schema
from xltrain.app.config.keys import flatten
from xltrain.settings import Settings

# These change how a job is shown, monitored, stored or sped up, but not what it trains.
_IGNORED = (
    "objective",
    "direction",
    "tracker",
    *schema.FINDERS,
    "engine.capture",
    "engine.count_flops",
    "engine.peak_tflops",
    "engine.progress",
    "engine.remote",
    "engine.timeout",
)
# For these, 1 is one batch or step and 1.0 is all of them, though the two are equal in Python.
_COUNT_OR_FRACTION = ("engine.limit_", "engine.overfit_batches", "engine.val_check_interval")
_SCHEMAS = {
    "accel": schema.AccelConfig,
    "engine": Settings,
    "epoch": schema.EpochConfig,
    "loader": schema.LoaderKeys,
    "parallel": schema.ParallelConfig,
}
# A whole node that is left out equals `null`.
_TOP_LEVEL_DEFAULTS = {
    each.name: None if each.default is dataclasses.MISSING else each.default
    for each in dataclasses.fields(schema.Config)
}
_ABSENT = object()


def job_settings(unresolved: Mapping[str, Any]) -> dict[str, Any]:
    """The values that identify a job, as JSON types by dotted key. They are unresolved, as `${now:}` keeps changing."""
    return _without_ignored(json.loads(json.dumps(flatten(unresolved), default=str)))


def job_fingerprint(settings: Mapping[str, Any]) -> str:
    """A string that is equal for two `job_settings` if they describe the same job."""
    return json.dumps(_canonical(_without_ignored(settings)), sort_keys=True)


def differing_keys(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """The keys at which two flattened configs differ. A missing key equals its default."""
    one, other = _canonical(one), _canonical(other)
    return [key for key in {**one, **other} if one.get(key, _ABSENT) != other.get(key, _ABSENT)]


def _without_ignored(flat: Mapping[str, Any]) -> dict[str, Any]:
    below = tuple(f"{key}." for key in _IGNORED)
    return {key: value for key, value in flat.items() if key not in _IGNORED and not key.startswith(below)}


def _canonical(flat: Mapping[str, Any]) -> dict[str, Any]:
    """`flat` without the keys that are at their default, and with one form for equal numbers."""
    canonical: dict[str, Any] = {}
    for key, value in flat.items():
        if key.startswith("callbacks.") and key.count(".") > 1:
            # A callback whose keys are all at their defaults is still there.
            canonical[".".join(key.split(".")[:2])] = "on"
        if _is_implied_mode(key, flat):
            continue
        if _canonical_value(key, value) != _canonical_value(key, _default(key, flat)):
            canonical[key] = _canonical_value(key, value)
    return canonical


def _is_implied_mode(key: str, flat: Mapping[str, Any]) -> bool:
    """Whether `key` is the `mode` of a `monitor`, and is the one that the metric's name implies."""
    parent, _, name = key.rpartition(".")
    if name != "mode" or not parent.startswith(("callbacks.", "schedule")):
        return False
    return flat[key] in (None, of_name(str(flat.get(f"{parent}.monitor") or "loss")))


def _canonical_value(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_canonical_value(key, item) for item in value]
    if not isinstance(value, float) or not value.is_integer():
        return value
    if value == 1 and key.startswith(_COUNT_OR_FRACTION):
        return "all"
    return int(value)


def _default(key: str, flat: Mapping[str, Any]) -> Any:
    """What `key` means when it is left out, or `_ABSENT` if the schema does not say."""
    parent, _, name = key.rpartition(".")
    if not parent:
        return _TOP_LEVEL_DEFAULTS.get(name, _ABSENT)
    target = flat.get(f"{parent}._target_")
    if target is None and parent.startswith("callbacks."):
        target = schema.BUILT_IN_CALLBACKS.get(parent.removeprefix("callbacks."))
    keys = _SCHEMAS.get(parent) or schema.KNOWN_TARGETS.get(str(target))
    if keys is None or name.startswith("__"):
        return _ABSENT
    return getattr(keys, name, _ABSENT)
