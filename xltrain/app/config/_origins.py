"""Which of a config's keys the user has set, and where. The others are bundled defaults, or a saved run's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf, open_dict

from xltrain._utils.bundled import bundled_root
from xltrain.app.config._keys import flatten, walk

TYPED = "the command line"
# In a clone, the user's own experiments may lie beside these.
BUNDLED_EXPERIMENTS = ("lm", "mnist", "mnist_gan", "mnist_iter", "speech_dynamic")
# A project's own files of these names hold its defaults, which need not suit each of its experiments.
_DEFAULTS = ("config", "loader/default", "loader/prebatched", "optim/adamw")


@dataclass(frozen=True)
class Origins:
    places: dict[str, str] = field(default_factory=dict)
    """For each of the user's dotted keys, `TYPED` or the file that sets it. A typed choice is under its group."""

    @classmethod
    def of(cls, hydra: DictConfig) -> Origins:
        return cls(dict(hydra.runtime.get("origins") or {}))

    def save_in(self, hydra: DictConfig) -> None:
        """Hydra's node travels with the config to wherever a launcher runs it."""
        with open_dict(hydra.runtime):
            hydra.runtime.origins = self.places

    def add_file(self, name: str, folder: str, values: Mapping[str, Any]) -> None:
        """Call it in the order in which files are merged."""
        keys = flatten(values)
        if _is_bundled(name, folder):
            for key in keys:
                self.places.pop(key, None)
        else:
            self.places.update(dict.fromkeys(keys, name))

    def add_typed(self, overrides: Iterable[Override]) -> None:
        for each in overrides:
            if not (each.is_delete() or each.is_sweep_override() or each.is_hydra_override()):
                self.places.update(dict.fromkeys(flatten({each.key_or_group: each.value()}), TYPED))

    def under(self, node: str) -> list[str]:
        """The keys at or below the dotted key `node` that the user has set for this run."""
        keys = [key for key, place in self.places.items() if place not in _DEFAULTS]
        return [key for key in keys if f"{key}.".startswith(f"{node}.")]

    def is_typed(self, key: str) -> bool:
        return self.places.get(key) == TYPED

    def where(self, key: str) -> str:
        """To follow the key in a message."""
        return "" if self.is_typed(key) else f", in {self.places[key]},"


def _is_bundled(name: str, folder: str) -> bool:
    group, _, option = name.partition("/")
    return folder.endswith(str(bundled_root() / "conf")) and (group != "experiment" or option in BUNDLED_EXPERIMENTS)


def is_bundled_code(node: Any) -> bool:
    """Whether all `_target_`s under a plain `node` are of the bundled experiments."""
    targets = [str(value) for key, value in walk({"": node}) if key.endswith("._target_")]
    return all(target.startswith("xltrain.experiments.") for target in targets)


def drop_inherited_capture(cfg: DictConfig, written: Any, origins: Origins, saved: Mapping[str, Any] | None) -> None:
    """`capture` is a promise about the step, which a bundled experiment can make only for the bundled models."""
    engine = written.get("engine")
    if not isinstance(engine, dict) or engine.get("capture") != "xla" or "engine.capture" in origins.places:
        return
    if not is_bundled_code(written.get("model")) and (saved is None or is_bundled_code(saved.get("model"))):
        OmegaConf.update(cfg, "engine.capture", False)
