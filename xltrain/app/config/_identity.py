"""Tells whether two configs describe the same job, also when they come from different releases."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from xltrain._utils.metric_direction import of_name
from xltrain.app.config import _schema
from xltrain.app.config._keys import flatten
from xltrain.settings import Settings

# These change how a job is shown, watched, stored or sped up, and not what it trains.
_INCIDENTAL = (
    "objective",
    "direction",
    "tracker",
    "engine.capture",
    "engine.progress",
    "engine.remote",
    "engine.timeout",
)
# For these, 1 is one batch or step and 1.0 is all of them, though Python calls the two equal.
_COUNT_OR_FRACTION = ("engine.limit_", "engine.overfit_batches", "engine.val_check_interval")
_SCHEMAS = {
    "": _schema.Config,
    "accel": _schema.Accel,
    "engine": Settings,
    "epoch": _schema.Epoch,
    "loader": _schema.LoaderKeys,
    "parallel": _schema.Parallel,
}
_ABSENT = object()


def settings(written: Mapping[str, Any]) -> dict[str, Any]:
    """What makes a job this job, as JSON's values by dotted key. Unresolved, since `${now:}` differs each time."""
    return _essential(json.loads(json.dumps(flatten(written), default=str)))


def fingerprint(stored: Mapping[str, Any]) -> str:
    """A text that is equal for the `settings` of the same job."""
    return json.dumps(_telling(_essential(stored)), sort_keys=True)


def differences(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """The keys at which two flat configs differ. A missing key equals its default."""
    one, other = _telling(one), _telling(other)
    return [key for key in {**one, **other} if one.get(key, _ABSENT) != other.get(key, _ABSENT)]


def _essential(flat: Mapping[str, Any]) -> dict[str, Any]:
    below = tuple(f"{key}." for key in _INCIDENTAL)
    return {key: value for key, value in flat.items() if key not in _INCIDENTAL and not key.startswith(below)}


def _telling(flat: Mapping[str, Any]) -> dict[str, Any]:
    """`flat` without the keys that are at their default, and with one spelling for equal numbers."""
    telling: dict[str, Any] = {}
    for key, value in flat.items():
        if key.startswith("callbacks.") and key.count(".") > 1:
            # A callback whose keys are all at their defaults is still there.
            telling[".".join(key.split(".")[:2])] = "on"
        if _is_implied_mode(key, flat):
            continue
        if _spelled(key, value) != _spelled(key, _default(key, flat)):
            telling[key] = _spelled(key, value)
    return telling


def _is_implied_mode(key: str, flat: Mapping[str, Any]) -> bool:
    """Whether `key` is the `mode` of a `monitor`, and says no more than that metric's name."""
    parent, _, name = key.rpartition(".")
    if name != "mode" or not parent.startswith(("callbacks.", "schedule")):
        return False
    return flat[key] in (None, of_name(str(flat.get(f"{parent}.monitor") or "loss")))


def _spelled(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_spelled(key, item) for item in value]
    if not isinstance(value, float) or not value.is_integer():
        return value
    if value == 1 and key.startswith(_COUNT_OR_FRACTION):
        return "all"
    return int(value)


def _default(key: str, flat: Mapping[str, Any]) -> Any:
    """What `key` means when it is left out, as far as the schema says."""
    parent, _, name = key.rpartition(".")
    target = flat.get(f"{parent}._target_")
    if target is None and parent.startswith("callbacks."):
        target = _schema.BUILT_IN_CALLBACKS.get(parent.removeprefix("callbacks."))
    schema = _SCHEMAS.get(parent) or _schema.KNOWN_TARGETS.get(str(target))
    if schema is None or name.startswith("__"):
        return _ABSENT
    return getattr(schema, name, _ABSENT)
