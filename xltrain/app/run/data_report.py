"""Prints the report of `mode=check`, a dry run of the loaders. `data/check.py` reads them and returns `Findings`.

A pass is one iteration over a loader, from start to end. A fault is a finding on which a real run would fail.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from xltrain._utils.console import counted, first_few, logger
from xltrain.data import Data
from xltrain.data.check import Findings, Pass, examine
from xltrain.distributed.comm import Communicator, LoaderWait, SyncedFlags
from xltrain.engine.signals import SignalGuard
from xltrain.epochs import Exhaust, Length, Steps
from xltrain.settings import Settings, parse_duration

_MANY_SHAPES = 8

_EpochPolicy = Length | Steps | Exhaust | None
"""The configured policy, or None for `epoch=auto`."""


def check_data(splits: Mapping[str, Data], settings: Settings, epoch: _EpochPolicy) -> int:
    """Print a report on each loader. Returns the exit status: 1 if a run on this data would fail."""
    loader_wait, timeout = LoaderWait(), parse_duration("timeout", settings.timeout)
    # Only its watchdog is used, which interrupts a loader that hangs.
    guard = SignalGuard(SyncedFlags(Communicator()), loader_wait, rank=0, timeout=timeout)
    faults = warnings = 0
    for name, data in splits.items():
        limit = getattr(settings, _limit_key(name), None)
        if limit == 0:
            logger.info(f"{name}: turned off by engine.{_limit_key(name)}=0\n")
            continue
        logger.info(f"{name}:")
        with guard.guarding(handles_signals=False):
            found = examine(data, name, settings.seed, limit, loader_wait)
        rows = [*_report_rows(found, epoch), *_nonfinite_rows(found, settings)]
        logger.info("".join(f"  {label:<13}{text}\n" for label, text in rows))
        faults += sum(label == "FAULT" for label, _ in rows)
        warnings += sum(label == "warning" for label, _ in rows)
    logger.info(f"check: {counted(faults, 'fault')}, {counted(warnings, 'warning')}; nothing was trained")
    return min(faults, 1)


def _report_rows(found: Findings, epoch: _EpochPolicy) -> Iterator[tuple[str, str]]:
    """The report's rows, as label and text."""
    if found.kind and found.map_style:
        yield "data", f"map-style ({found.kind})"
    elif found.kind:
        yield "data", f"a stream ({found.kind})"
    if found.first is not None:
        yield from _findings_rows(found, found.first)
        yield from _advice_rows(found, found.first, epoch)
    if found.fault is not None:
        yield "FAULT", found.fault


def _findings_rows(found: Findings, first: Pass) -> Iterator[tuple[str, str]]:
    if first.ended:
        yield "a pass", _describe_size(first)
    else:
        key = _limit_key(found.name)
        yield "a pass", f"more than {_describe_size(first)}; the check stopped there (engine.{key}=N reads up to N)"
    yield "length", _describe_length(found, first)
    if found.second is not None:
        works = "works" + " once the spent source is rebuilt" * found.rebuilt
        yield "second pass", f"{works}; {_compare_passes(first, found.second)}"
    if found.repeatable is not None:
        yield "same seed", {True: "gives the same batches", False: "gives other batches"}[found.repeatable]
    yield "workers", _describe_workers(found)
    yield "processes", _describe_processes(found)
    if found.name == "train":
        yield "resume", found.resume
    if first.corpora:
        yield "corpora", _describe_corpora(first, found.packed)
    yield "repeats", _describe_repeats(first)
    yield "shapes", _describe_shapes(first, found.second)
    if found.batches_per_second is not None:
        speed = _format_rate(found.batches_per_second)
        yield "speed", f"{speed} batches a second; the first takes {found.first_batch_seconds:.2f} s"


def _advice_rows(found: Findings, first: Pass, epoch: _EpochPolicy) -> Iterator[tuple[str, str]]:
    if found.name == "train":
        policy = _recommended_policy(found, first)
        if isinstance(epoch, Steps) and "epoch=steps" not in policy:
            policy += "; the configured epoch=steps works too"
        yield "use", policy
    yield from (("warning", text) for text in _warnings(found, first, epoch))
    if found.name == "train" and isinstance(epoch, Length) and found.length is None:
        yield "FAULT", f"epoch=length needs a length, but {found.no_length}. Use epoch=exhaust or epoch=steps."


def _nonfinite_rows(found: Findings, settings: Settings) -> Iterator[tuple[str, str]]:
    """NaN is a fault, unless the run would skip it. Infinity is often meant, as in an attention mask."""
    for kind, label, advice in (
        ("NaN", "FAULT" if settings.nonfinite == "stop" else "warning", "Repair or drop those samples."),
        ("infinity", "warning", "Unless it is a mask's, repair or drop those samples."),
    ):
        for which, data_pass in (("first", found.first), ("second", found.second)):
            places = [
                f"{name} ({counted(len(batches), 'batch')}, from batch {batches[0]:,})"
                for (each, name), batches in (data_pass or Pass()).nonfinite.items()
                if each == kind
            ]
            if places:
                yield label, f"The {which} pass of {found.name} has {kind} in {first_few(places)}. {advice}"
                break


def _format_rate(rate: float) -> str:
    if rate >= 10:
        return f"{rate:,.0f}"
    return f"{rate:.2g}"


def _limit_key(name: str) -> str:
    """The `engine` key that limits the batches of the loader `name`, such as "train" or "val/wiki"."""
    stage = name.partition("/")[0].replace("predict", "test")
    return f"limit_{stage}_batches"


def _describe_size(data_pass: Pass) -> str:
    if data_pass.samples is None:
        return f"{counted(data_pass.batches, 'batch')}, an unknown number of samples"
    return f"{counted(data_pass.batches, 'batch')}, {counted(data_pass.samples, 'sample')}"


def _length_is_correct(found: Findings, first: Pass) -> bool | None:
    """Whether `len(loader)` matches the pass. None if there is no length, or the check stopped before it could tell."""
    if found.length is None:
        return None
    if first.ended:
        return 0 <= first.batches - found.length <= found.slack
    if first.batches >= found.length + found.slack:
        return False
    return None


def _describe_length(found: Findings, first: Pass) -> str:
    if found.length is None:
        return f"none: {found.no_length}"
    stated, is_correct = counted(found.length, "batch"), _length_is_correct(found, first)
    if is_correct is None:
        return f"says {stated}; not read to the end"
    if not first.ended:
        return f"false: says {stated}, has more than {first.batches:,}"
    if not is_correct:
        return f"false: says {stated}, has {first.batches:,}"
    if first.batches != found.length:
        return f"true: {stated}, plus the workers' short last ones"
    return f"true: {stated}"


def _same_order(first: Pass, second: Pass) -> bool:
    return all(one == other for one, other in zip(first.fingerprints, second.fingerprints, strict=False))


def _compare_passes(first: Pass, second: Pass) -> str:
    if not (first.ended and second.ended):
        if _same_order(first, second):
            return "begins in the same order"
        return "begins differently"
    if first.fingerprints == second.fingerprints:
        return "in the same order"
    if sorted(first.fingerprints) == sorted(second.fingerprints):
        if first.batches != second.batches:
            return f"reshuffled, in {counted(second.batches, 'batch')}"
        return "reshuffled"
    if first.samples != second.samples:
        return f"has another size: {_describe_size(second)}"
    return "its samples differ, as under random transforms, so their order can't be compared"


def _describe_workers(found: Findings) -> str:
    """How the data is sharded among the DataLoader's workers."""
    if found.workers == 0:
        return "none"
    if found.workers == 1:
        return "1, which reads it all"
    if found.map_style:
        return f"{found.workers}; the DataLoader divides the indices among them"
    if found.shard == "split":
        return f"{found.workers}; with shard=split, 1 of them reads it all"
    if found.remarks:
        return f"{found.workers}; it {'; '.join(found.remarks)}"
    return f"{found.workers}; it divides itself among them" + (", says shard=self" * (found.shard == "self"))


def _describe_processes(found: Findings) -> str:
    """How the data would be sharded among the ranks of a distributed run."""
    if found.shard == "self":
        return "it divides itself among them, says shard=self"
    if found.shard == "split":
        return "the engine scatters the batches to them (shard=split)"
    if found.divides_itself:
        return "it divides itself among them"
    if found.repeatable is False and not found.map_style:
        return "a run on several may be refused, as it is not seeded; loader.shard=split reads it once"
    return "the engine divides it, unless a run on several finds that it divides itself"


def _describe_corpora(first: Pass, packed: bool) -> str:
    """How much of a mixture came from each of its datasets."""
    shares = ", ".join(f"{name} {amount / first.corpora.total():.1%}" for name, amount in first.corpora.most_common())
    return f"{shares} of the {'tokens' if packed else 'samples'}"


def _describe_repeats(first: Pass) -> str:
    if not first.repeats:
        return "none"
    return f"{first.repeats:,} of {len(first.fingerprints):,} samples equal an earlier one of the pass"


def _distinct_shapes(first: Pass, second: Pass | None) -> list[tuple[tuple[int, ...], ...]]:
    """Each combination of tensor shapes that a batch has had, the most frequent first."""
    return [shapes for shapes, _ in (first.shapes + (second or Pass()).shapes).most_common()]


def _describe_shapes(first: Pass, second: Pass | None) -> str:
    distinct = _distinct_shapes(first, second)
    if distinct == [()]:
        return "none: the batches hold no tensors"
    highest_ndim = [max(shapes, key=len, default=()) for shapes in distinct]
    shown = ", ".join("x".join(map(str, shape)) or "scalar" for shape in highest_ndim[:4]) + ", ..." * (
        len(distinct) > 4
    )
    text = f"{len(distinct):,} ({shown}), so XLA compiles the step at least {counted(len(distinct), 'time')}"
    return text + "; batch(buckets=...) and pad() of xltrain.data make them few" * (len(distinct) > _MANY_SHAPES)


def _recommended_policy(found: Findings, first: Pass) -> str:
    is_correct = _length_is_correct(found, first)
    if found.map_style and found.length is not None and is_correct is not False:
        return "epoch=length (which epoch=auto chooses)"
    if first.ended:
        return "epoch=exhaust (an epoch is one pass)" + "; epoch=length works too" * bool(is_correct)
    if found.length is not None and is_correct is None:
        return "epoch=exhaust (an epoch is one pass), or epoch=steps epoch.steps=1000 for shorter epochs"
    return "epoch=steps epoch.steps=1000, since a pass is long or endless"


def _warnings(found: Findings, first: Pass, epoch: _EpochPolicy) -> Iterator[str]:
    yield from found.warnings
    training, second = found.name == "train", found.second
    if not first.ended and not found.map_style and (found.length is None or _length_is_correct(found, first) is False):
        if not training:
            yield f"If it is endless, evaluation never ends. Set engine.{_limit_key(found.name)}."
        elif not isinstance(epoch, Steps):
            yield "If it is endless, the first epoch never ends. Use epoch=steps."
    if first.repeats * 10 > len(first.fingerprints):
        yield "Many samples repeat. If the data holds no such copies, look at its sampler and at loader.shard."
    if training and second is not None and len(set(first.fingerprints)) > 4 and _same_order(first, second):
        remedy = "Shuffle it, seeded by set_epoch or globally."
        if found.map_style:
            remedy = "Set loader.shuffle=true."
        yield f"Training sees the same order in every pass. {remedy}"
    if found.repeatable is False:
        yield (
            "It has a random generator that is not seeded, so a resumed run would differ from an unbroken one. If that "
            "generator decides the order, a resume in mid-pass is refused."
        )
    if first.samples is None:
        yield "The size of its batches can't be told, so step must return Out(loss, weight=...)."
