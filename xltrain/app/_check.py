"""`mode=check`: examines each configured loader and puts the findings into words."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from xltrain import _durations
from xltrain._console import counted, logger
from xltrain._peers import Peers, Requests, Watch
from xltrain._settings import Settings
from xltrain.data import Data
from xltrain.data._check import Findings, Pass, examine
from xltrain.engine._faults import Guard
from xltrain.epochs import Length, Steps

_MANY_SHAPES = 8


def check(splits: Mapping[str, Data], engine_settings: Mapping[str, Any]) -> int:
    """Print a report on each loader. Returns the exit status: 1 if a run on this data would fail."""
    names = {field.name for field in fields(Settings)}
    settings = Settings(**{key: value for key, value in engine_settings.items() if key in names})
    watch, timeout = Watch(), _durations.parse("timeout", settings.timeout)
    guard = Guard(Requests(Peers()), watch, 0, timeout, give_up=lambda error: logger.error(str(error)))
    faults = warnings = 0
    for name, data in splits.items():
        limit = getattr(settings, _limit_key(name), None)
        if limit == 0:
            logger.info(f"{name}: turned off by engine.{_limit_key(name)}=0\n")
            continue
        logger.info(f"{name}:")
        with guard.guarding(stop_signals=False):
            found = examine(data, name, settings.seed, limit, watch)
        rows = list(report(found, engine_settings.get("epoch")))
        logger.info("".join(f"  {label:<13}{text}\n" for label, text in rows))
        faults += sum(label == "FAULT" for label, _ in rows)
        warnings += sum(label == "warning" for label, _ in rows)
    logger.info(f"check: {counted(faults, 'fault')}, {counted(warnings, 'warning')}; nothing was trained")
    return 1 if faults else 0


def report(found: Findings, epoch: object) -> Iterator[tuple[str, str]]:
    """The report's rows, as label and text. `epoch` is the configured policy."""
    if found.kind:
        yield "data", f"{'map-style' if found.map_style else 'a stream'} ({found.kind})"
    if (first := found.first) is not None:
        yield "a pass", _size(first) if first.ended else f"more than {_size(first)}; {_how_to_read_on(found)}"
        yield "length", _length(found, first)
        if found.second is not None:
            yield "second pass", _second_pass(found, first, found.second)
        if found.repeatable is not None:
            yield "same seed", "gives the same batches" if found.repeatable else "gives other batches"
        yield "workers", _workers(found)
        yield "processes", _processes(found)
        yield "repeats", _repeats(first)
        yield "shapes", _shapes(first, found.second)
        if found.batches_per_second is not None:
            rate = found.batches_per_second
            speed = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
            yield "speed", f"{speed} batches a second; the first takes {found.first_batch_seconds:.2f} s"
        if found.name == "train":
            policy = _policy(found, first)
            also_steps = isinstance(epoch, Steps) and "epoch=steps" not in policy
            yield "use", policy + "; the configured epoch=steps works too" * also_steps
        yield from (("warning", text) for text in _warnings(found, first, epoch))
        if found.name == "train" and isinstance(epoch, Length) and found.length is None:
            yield "FAULT", f"epoch=length needs a length, but {found.no_length}. Use epoch=exhaust or epoch=steps."
    if found.fault is not None:
        yield "FAULT", found.fault


def _limit_key(name: str) -> str:
    stage = name.partition("/")[0]
    return f"limit_{'test' if stage == 'predict' else stage}_batches"


def _how_to_read_on(found: Findings) -> str:
    return f"the check stopped there (engine.{_limit_key(found.name)}=N reads up to N)"


def _size(one: Pass) -> str:
    samples = "an unknown number of samples" if one.samples is None else counted(one.samples, "sample")
    return f"{counted(one.batches, 'batch')}, {samples}"


def _length_is_true(found: Findings, first: Pass) -> bool | None:
    """None if there is no length, or the check stopped before it could tell."""
    if found.length is None:
        return None
    if first.ended:
        return 0 <= first.batches - found.length <= found.slack
    return False if first.batches >= found.length + found.slack else None


def _length(found: Findings, first: Pass) -> str:
    if found.length is None:
        return f"none: {found.no_length}"
    stated, true = counted(found.length, "batch"), _length_is_true(found, first)
    if true is None:
        return f"says {stated}; not read to the end"
    if not true:
        return f"false: says {stated}, has {'' if first.ended else 'more than '}{first.batches:,}"
    return f"true: {stated}" + ("" if first.batches == found.length else ", plus the workers' short last ones")


def _same_order(first: Pass, second: Pass) -> bool:
    return all(one == other for one, other in zip(first.fingerprints, second.fingerprints, strict=False))


def _second_pass(found: Findings, first: Pass, second: Pass) -> str:
    works = "works once the spent source is rebuilt" if found.rebuilt else "works"
    if not (first.ended and second.ended):
        return f"{works}; begins {'in the same order' if _same_order(first, second) else 'differently'}"
    if first.fingerprints == second.fingerprints:
        return f"{works}; in the same order"
    if sorted(first.fingerprints) == sorted(second.fingerprints):
        return f"{works}; reshuffled" + (f", in {counted(second.batches, 'batch')}" * (first.batches != second.batches))
    if first.samples != second.samples:
        return f"{works}; has another size: {_size(second)}"
    return f"{works}; its samples differ, as under random transforms, so their order can't be compared"


def _workers(found: Findings) -> str:
    if found.workers < 2:
        return "1, which reads it all" if found.workers else "none"
    if found.map_style:
        return f"{found.workers}; the DataLoader deals the indices to them"
    if found.shard == "split":
        return f"{found.workers}; with shard=split, 1 of them reads it all"
    if found.remarks:
        return f"{found.workers}; it {'; '.join(found.remarks)}"
    return f"{found.workers}; it divides itself among them" + (", says shard=self" * (found.shard == "self"))


def _processes(found: Findings) -> str:
    if found.shard == "self":
        return "it divides itself among them, says shard=self"
    if found.shard == "split":
        return "the engine deals the batches to them (shard=split)"
    if found.divides_itself:
        return "it divides itself among them"
    if found.repeatable is False:
        return "unless it divides itself by rank, set loader.shard=split: the engine can't compare unseeded orders"
    return "the engine divides it, unless a run on several finds that it divides itself"


def _repeats(first: Pass) -> str:
    if not first.repeats:
        return "none"
    return f"{first.repeats:,} of {len(first.fingerprints):,} samples equal an earlier one of the pass"


def _distinct_shapes(first: Pass, second: Pass | None) -> list[tuple[tuple[int, ...], ...]]:
    return [shapes for shapes, _ in (first.shapes + (second or Pass()).shapes).most_common()]


def _shapes(first: Pass, second: Pass | None) -> str:
    distinct = _distinct_shapes(first, second)
    if distinct == [()]:
        return "none: the batches hold no tensors"
    largest = [max(shapes, key=len, default=()) for shapes in distinct]
    shown = ", ".join("x".join(map(str, shape)) or "scalar" for shape in largest[:4]) + ", ..." * (len(distinct) > 4)
    text = f"{len(distinct):,} ({shown}), so XLA compiles the step at least {counted(len(distinct), 'time')}"
    return text + "; batch(buckets=...) and pad() of xltrain.data make them few" * (len(distinct) > _MANY_SHAPES)


def _policy(found: Findings, first: Pass) -> str:
    true = _length_is_true(found, first)
    if found.map_style and found.length is not None and true is not False:
        return "epoch=length (which epoch=auto chooses)"
    if first.ended:
        return "epoch=exhaust (an epoch is one pass)" + "; epoch=length works too" * bool(true)
    if found.length is not None and true is None:
        return "epoch=exhaust (an epoch is one pass), or epoch=steps epoch.steps=1000 for shorter epochs"
    return "epoch=steps epoch.steps=1000, since a pass is long or endless"


def _warnings(found: Findings, first: Pass, epoch: object) -> Iterator[str]:
    yield from found.warnings
    training, second = found.name == "train", found.second
    if not first.ended and not found.map_style and (found.length is None or _length_is_true(found, first) is False):
        if not training:
            yield f"If it is endless, evaluation never ends. Set engine.{_limit_key(found.name)}."
        elif not isinstance(epoch, Steps):
            yield "If it is endless, the first epoch never ends. Use epoch=steps."
    if first.repeats * 10 > len(first.fingerprints):
        yield "Many samples repeat. If the data holds no such copies, look at its sampler and at loader.shard."
    if training and second is not None and len(set(first.fingerprints)) > 4 and _same_order(first, second):
        remedy = "Set loader.shuffle=true." if found.map_style else "Shuffle it, seeded by set_epoch or globally."
        yield f"Training sees the same order in every pass. {remedy}"
    if found.repeatable is False:
        yield "It has a random generator that is not seeded, so a resumed run would differ from an unbroken one."
    if first.samples is None:
        yield "The size of its batches can't be told, so step must return Out(loss, weight=...)."
