"""Settles, before the first step, what an epoch is and how long the run will be; and says so."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader

from xltrain._console import counted
from xltrain.data._feed import Feed
from xltrain.data._source import Data
from xltrain.engine._session import Session
from xltrain.epochs import _policies
from xltrain.epochs._policies import Exhaust, Length, Policy, Steps
from xltrain.errors import ConfigError

_ENDLESS_ADVICE = "If it is, this epoch never ends: use epoch=steps epoch.steps=1000, or set max_steps."


@dataclass
class Plan:
    policy: Policy
    no_length: str
    basis: str
    """The settings that the numbers below follow from."""
    epoch_steps: int | None = None
    """The steps of an epoch, if that is sure enough for a schedule."""
    stated_steps: int | None = None
    """The same, but also going by a stream's own word."""
    total_steps: int | None = None

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("policy", "no_length")}


def training_feed(session: Session, data: Data) -> Feed:
    settings = session.settings
    if settings.overfit_batches and isinstance(data.source, Iterator):
        # A generator gives the same batches again only from a recording.
        (recording,) = itertools.tee(data.source, 1)
        data = replace(data, source=lambda: copy.copy(recording), reload=True)
    limit_name = "overfit_batches" if settings.overfit_batches else "limit_train_batches"
    feed = Feed(
        data, "train", session.context, settings.accumulate_grad_batches, settings.limit_train_batches, limit_name
    )
    feed.frozen = bool(settings.overfit_batches)
    return feed


def make(session: Session, feed: Feed, policy: Policy | None, earlier: dict[str, Any] | None) -> Plan:
    """`earlier` is the plan of a run that is being resumed."""
    settings = session.settings
    extent, reader = feed.measure(), feed.reader
    no_length = "" if extent else reader.no_length or "another process's data has no length"
    policy, line = _policies.choose(Exhaust() if settings.fast_dev_run else policy, reader.map_style, no_length)
    session.console.say(_describe(session, feed))
    session.console.say(line)
    if settings.limit_train_batches and not (reader.map_style or settings.overfit_batches or settings.fast_dev_run):
        session.console.warn(
            "cut stream",
            f"limit_train_batches={settings.limit_train_batches} cuts every pass short, and a stream starts over each "
            "time, so its later batches may never be trained on. For short epochs that carry on through the data, use "
            "epoch=steps.",
        )
    if isinstance(policy, Exhaust) and (policy.count or settings.max_steps is settings.max_time is None):
        feed.length.endless_advice = _ENDLESS_ADVICE
    budgets = settings.max_epochs, settings.max_steps, settings.limit_train_batches
    plan = Plan(policy, no_length, repr((policy, budgets, settings.accumulate_grad_batches, session.run.world_size)))
    if earlier is not None and earlier["basis"] == plan.basis:
        return replace(plan, **earlier)  # Passes may differ in length, so measuring again could give another plan.
    stated = extent.steps if extent else None
    if isinstance(policy, Steps):
        plan.epoch_steps = policy.steps
    elif isinstance(policy, Length) or (reader.map_style and extent):
        plan.epoch_steps = stated
    elif settings.fast_dev_run:
        plan.epoch_steps = -(-int(settings.fast_dev_run) // settings.accumulate_grad_batches)
    elif policy.count:
        plan.epoch_steps = _count(session, feed) if earlier is None else earlier["epoch_steps"]
    plan.stated_steps = plan.epoch_steps or stated
    return plan


def _count(session: Session, feed: Feed) -> int:
    if feed.is_one_shot():
        raise ConfigError(
            "epoch.count=true reads the data once beforehand, which would use up its generator. "
            "Pass a function that builds the data, or set max_steps instead."
        )
    steps = sum(1 for _ in feed.one_pass())
    feed.rewind(0)
    feed.waited = 0.0
    session.console.say(f"epoch: counted {counted(steps, 'step')} in a pass")
    return steps


def _describe(session: Session, feed: Feed) -> str:
    source, world = feed.reader.source, session.run.world_size
    window = session.settings.accumulate_grad_batches
    parts = [type(source).__name__, f"{counted(feed.extent.batches, 'batch')} a pass" if feed.extent else "no length"]
    if isinstance(source, DataLoader):
        parts[0] = type(source.dataset).__name__
        parts.append(counted(source.num_workers, "worker"))
    if size := getattr(getattr(source, "batch_sampler", None), "batch_size", None):
        parts.append(f"batch {size}, global batch {size * world * window}")
    else:
        parts.append(f"{counted(world * window, 'batch')} a step")
    return f"data: {', '.join(parts)}"
