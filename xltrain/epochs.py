"""The epoch policies, which say what ends an epoch. `engine/controller.py` applies them."""

from __future__ import annotations

from dataclasses import dataclass

from xltrain._utils.console import counted
from xltrain.errors import ConfigError
from xltrain.settings import checked_int

__all__ = ["Exhaust", "Length", "Steps"]


@dataclass(frozen=True)
class Length:
    """An epoch is as many batches as the data's length says. If that is wrong, the data carries on."""


class WholePass(Length):
    """The default for map-style data. If its length is wrong, the epoch still ends where the pass does."""

    def __repr__(self) -> str:
        return "Length()"  # Checkpoints store this text, and a resumed run compares it.


@dataclass(frozen=True)
class Steps:
    """An epoch is `steps` steps. The data carries on across epochs, and starts over when it ends.

    Args:
        steps: The steps of each epoch, 1 or more.
        one_pass: Whether an epoch also ends once it has read a whole pass, so that shorter data doesn't repeat in it.
    """

    steps: int
    one_pass: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", checked_int("epoch.steps", self.steps, 1))

    def __repr__(self) -> str:
        # Checkpoints store this text, and a resumed run compares it.
        return f"Steps(steps={self.steps}{', one_pass=True' if self.one_pass else ''})"


@dataclass(frozen=True)
class Exhaust:
    """An epoch is one pass, however long.

    Args:
        count: Whether to read the data once beforehand to learn its length, which a schedule may need.
    """

    count: bool = False


Policy = Length | Steps | Exhaust


def choose_policy(policy: Policy | None, map_style: bool, no_length: str | None) -> tuple[Policy, str]:
    """The policy to follow, and a console line that explains it. `no_length` says why the data has no length, if so."""
    why = ""
    if policy is None and not map_style:
        policy, why = Exhaust(), " (auto: the data is a stream)"
    elif policy is None and no_length:
        policy, why = Exhaust(), f" (auto: {no_length})"
    elif policy is None:
        policy, why = WholePass(), " (auto: the data is map-style)"
    if isinstance(policy, Steps):
        return policy, f"epoch: steps, {counted(policy.steps, 'step')} each; the data carries on from one to the next"
    if isinstance(policy, Exhaust):
        return policy, f"epoch: exhaust, one pass each, however long{why}"
    if no_length:
        raise ConfigError(
            f"epoch=length takes its epochs from len(loader), but {no_length}. Choose epoch=exhaust, which ends an "
            "epoch when the data ends, or epoch=steps epoch.steps=1000."
        )
    return policy, f"epoch: length, as many batches as the data's length says{why}"
