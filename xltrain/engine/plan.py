"""Decides, before the first step, what an epoch is and how many steps it has, which schedules need to know."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader

from xltrain._utils.console import Console, counted
from xltrain.data.feed import Feed
from xltrain.data.global_batch import GlobalBatch
from xltrain.data.micro_batches import count_tokens, count_tokens_if_cheap, tokens_per_full_batch
from xltrain.data.spec import Data
from xltrain.engine.context import RunContext
from xltrain.epochs import Exhaust, Length, Policy, Steps, choose_policy
from xltrain.errors import ConfigError

_ENDLESS_ADVICE = "If it is, this epoch never ends: use epoch=steps epoch.steps=1000, or set max_steps."


@dataclass
class Plan:
    """Checkpoints store the fields from `basis` on, so that a resumed run keeps its schedule."""

    policy: Policy
    why_no_length: str
    """Why the data has no length, for error messages. Empty if it has one."""
    basis: str
    """The settings that the numbers below follow from."""
    epoch_steps: int | None = None
    """The steps of an epoch, if they are certain enough for a schedule."""
    stated_steps: int | None = None
    """The same, or else what a stream's `len` says, which may be wrong."""
    total_steps: int | None = None
    batches: int | None = None
    """The data's length, if that is the same in every pass."""

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("policy", "why_no_length")}


def training_feed(context: RunContext, data: Data, global_batch: GlobalBatch) -> Feed:
    """The feed of the training data, with the global batch, the limits and token counting applied."""
    settings = context.settings
    if settings.overfit_batches and isinstance(data.source, Iterator):
        # A generator can give the same batches again only if they are cached.
        (cached,) = itertools.tee(data.source, 1)
        data = replace(data, source=lambda: copy.copy(cached), reload=True)
    limit_name = "overfit_batches" if settings.overfit_batches else "limit_train_batches"
    feed = context.new_feed(data, "train", limit=settings.limit_train_batches, limit_name=limit_name)
    feed.global_batch = global_batch
    feed.repeats_first_pass = bool(settings.overfit_batches)
    feed.count_tokens = count_tokens_if_cheap
    if settings.max_tokens is not None:
        feed.count_tokens = count_tokens
    return feed


def tokens_per_step(feed: Feed) -> int | None:
    """The tokens of a step over all processes, if the batches are packed."""
    tokens = tokens_per_full_batch(feed.reader.source)
    return tokens and tokens * feed.assignment.batches


def make_plan(context: RunContext, feed: Feed, earlier: dict[str, Any] | None) -> Plan:
    """Measure the training data, choose the epoch policy, and print both. `earlier` is a resumed run's saved plan."""
    settings, console = context.settings, context.console
    policy = Exhaust() if settings.fast_dev_run else context.epoch_policy
    fractions = [
        each for each in (settings.val_check_interval, settings.limit_train_batches) if isinstance(each, float)
    ]
    needs_length = isinstance(policy, Length) or any(fraction < 1 for fraction in fractions)
    length, reader = feed.measure(exactly=needs_length), feed.reader
    no_length, stated = reader.no_length or "another process's data has no length", None
    if length:
        no_length, stated = "", length.steps
    policy, line = choose_policy(policy, reader.map_style, no_length)
    console.say(_describe_data(feed))
    console.say(line)
    if settings.limit_train_batches and not (reader.map_style or settings.overfit_batches or settings.fast_dev_run):
        console.warn(
            f"limit_train_batches={settings.limit_train_batches} cuts every pass short, and a stream starts over each "
            "time, so its later batches may never be trained on. For short epochs that carry on through the data, use "
            "epoch=steps.",
            cause="cut stream",
        )
    ends_by_epochs = settings.max_steps is settings.max_tokens is settings.max_time is None
    if isinstance(policy, Exhaust) and (policy.count or ends_by_epochs):
        feed.length.endless_advice = _ENDLESS_ADVICE
    # Checkpoints store `basis`, so its text must stay as it is.
    budgets: tuple[Any, ...] = settings.max_epochs, settings.max_steps, settings.limit_train_batches
    if settings.max_tokens is not None:
        budgets += (settings.max_tokens, tokens_per_full_batch(reader.source))
    # Map-style data that the engine shards makes the same steps on any number of ranks, and so keeps its plan.
    assignment, any_ranks = feed.assignment, reader.map_style and reader.engine_shards
    ranks = assignment.limit_ranks if any_ranks else assignment.ranks
    basis: tuple[Any, ...] = policy, budgets, settings.accumulate_grad_batches, ranks
    if (
        assignment.drop_last
        or assignment.batches != settings.accumulate_grad_batches * ranks
        or (assignment.refills and not any_ranks)
    ):
        basis += (assignment.batches, assignment.drop_last)
    plan = Plan(policy, no_length, repr(basis))
    if length and not feed.varies_by_pass():
        plan.batches = length.batches
    resized = earlier is not None and (feed.has_other_batch_size() or _differ(plan.batches, earlier.get("batches")))
    recount = feed.growth != 1 and isinstance(policy, Exhaust) and policy.count
    if earlier is not None and earlier["basis"] == plan.basis and not (resized or recount):
        return replace(plan, **earlier)  # Passes may differ in length, so measuring again could give another plan.
    plan.epoch_steps = _epoch_steps(context, feed, policy, stated, earlier)
    plan.stated_steps = plan.epoch_steps or stated
    return plan


def _epoch_steps(
    context: RunContext, feed: Feed, policy: Policy, stated: int | None, earlier: dict[str, Any] | None
) -> int | None:
    """The steps of an epoch, if they are certain. `stated` is what the data's length says, if it has one."""
    settings = context.settings
    if isinstance(policy, Steps):
        return None if policy.one_pass else policy.steps
    if isinstance(policy, Length) or (feed.reader.map_style and stated is not None):
        return stated
    if settings.fast_dev_run:
        return feed.assignment.steps([int(settings.fast_dev_run) * feed.assignment.ranks], engine_shards=True)
    if not policy.count:
        return None
    if earlier is None:
        return _count_steps(feed, context.console)
    # Counting again would lose the position. The result can be too high by the part that a short last step lacked.
    return earlier["epoch_steps"] and math.ceil(earlier["epoch_steps"] / feed.growth)  # type: ignore[no-any-return]


def _differ(one: int | None, other: int | None) -> bool:
    return None not in (one, other) and one != other


def _count_steps(feed: Feed, console: Console) -> int:
    if feed.is_one_shot():
        raise ConfigError(
            "epoch.count=true reads the data once beforehand, which would use up its generator. "
            "Pass a function that builds the data, or set max_steps instead."
        )
    steps = feed.count_steps()
    console.say(f"epoch: counted {counted(steps, 'step')} in a pass")
    return steps


def _describe_data(feed: Feed) -> str:
    source = feed.reader.source
    parts = [type(source).__name__, "no length"]
    if feed.stated_length:
        parts[1] = f"{counted(feed.stated_length.batches, 'batch')} a pass"
    if isinstance(source, DataLoader):
        parts[0] = type(source.dataset).__name__
        parts.append(counted(source.num_workers, "worker"))
    size = getattr(getattr(source, "batch_sampler", None), "batch_size", None)
    if size:
        parts.append(f"batch {size}, global batch {size * feed.assignment.batches}")
    else:
        parts.append(f"{counted(feed.assignment.batches, 'batch')} a step")
    return f"data: {', '.join(parts)}"
