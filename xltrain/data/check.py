"""Reads data as a run in one process would, trains nothing, and notes what it finds."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from time import monotonic

from torch.utils.data import DataLoader

from xltrain._utils.batches import shapes_of
from xltrain._utils.console import Console
from xltrain._utils.digests import digest, sample_digests
from xltrain.data._context import Context
from xltrain.data.feed import Feed, closing
from xltrain.data.scope import DataRank, Scope
from xltrain.data.spec import Data, is_function
from xltrain.data.stages.functions import is_stateful
from xltrain.data.stages.purity import find_impure_function
from xltrain.data.stages.stream import last_stage
from xltrain.distributed.comm import LoaderWait
from xltrain.errors import DataError, StallError
from xltrain.settings import Limit

MOST_BATCHES = 10_000
MOST_SECONDS = 20.0
_TIMED_SECONDS = 2.0
_COMPARED_BATCHES = 8
_SECOND_LOOK_BATCHES = 100


@dataclass
class Pass:
    """One reading, to its end if `ended`. `samples` is None if a batch's size could not be told."""

    batches: int = 0
    samples: int | None = 0
    ended: bool = False
    fingerprints: list[int] = field(default_factory=list)
    shapes: Counter[tuple[tuple[int, ...], ...]] = field(default_factory=Counter)
    corpora: Counter[str] = field(default_factory=Counter)
    """How much each part of a mixture gave: in tokens if the data is `packed`, and else in samples."""

    @property
    def repeats(self) -> int:
        return len(self.fingerprints) - len(set(self.fingerprints))


@dataclass
class Findings:
    """What was learnt of one loader. After a `fault`, the later fields keep their defaults."""

    name: str
    shard: str
    kind: str = ""
    map_style: bool = False
    workers: int = 0
    divides_itself: bool = False
    packed: bool = False
    resume: str = ""
    """How a resumed run would find its place."""
    length: int | None = None
    no_length: str = ""
    slack: int = 0
    """By how many batches a true length can be exceeded."""
    first: Pass | None = None
    second: Pass | None = None
    rebuilt: bool = False
    """Whether the source was spent after one pass, and its function was called again."""
    repeatable: bool | None = None
    """Whether a new run with the same seed begins with the same batches."""
    first_batch_seconds: float | None = None
    batches_per_second: float | None = None
    remarks: list[str] = field(default_factory=list)
    """What the engine said about the division."""
    warnings: list[str] = field(default_factory=list)
    fault: str | None = None


class _Notes(Console):
    """Keeps what a run would print."""

    def __init__(self, findings: Findings) -> None:
        super().__init__()
        self._findings = findings

    def say(self, line: str) -> None:
        line = line.removeprefix(f"data: {self._findings.name}: ")
        if line not in self._findings.remarks:
            self._findings.remarks.append(line)

    def warn(self, cause: str, text: str) -> None:
        if cause not in self.warnings:
            self.warnings[cause] = text
            self._findings.warnings.append(text)


def examine(
    data: Data, name: str, seed: int = 0, limit: Limit = None, loader_wait: LoaderWait | None = None
) -> Findings:
    """Read two passes, then the start of the first again. `limit` takes the place of the bounds on a pass."""
    findings = Findings(name, data.shard)
    context = Context(seed=seed, console=_Notes(findings), loader_wait=loader_wait or LoaderWait())
    try:
        opening = _read_twice(data, context, limit, findings)
        _read_anew(data, context, opening, findings)
    except (DataError, StallError) as error:
        findings.fault = str(error)
    return findings


def _test_stages(feed: Feed, context: Context, findings: Findings) -> bool:
    """Whether a stage has shown that it breaks its promise, and so may have been changed by the test."""
    last = last_stage(feed.reader.source)
    if last is None or not last.seekable or is_stateful(last) or findings.name != "train":
        return False
    with Scope(context.seed, DataRank(seed=context.seed)):
        finding = find_impure_function(last)
    if finding is not None:
        findings.warnings.append(finding)
    return finding is not None


def _read_twice(data: Data, context: Context, limit: Limit, findings: Findings) -> list[int]:
    """Returns the fingerprints of the first few batches."""
    opening: list[int] = []
    feed = Feed(data, findings.name, seed=context.seed, console=context.console, loader_wait=context.loader_wait)
    if _test_stages(feed, context, findings):
        feed = Feed(data, findings.name, seed=context.seed, console=context.console, loader_wait=context.loader_wait)
    with closing(feed):
        _describe(feed, findings)
        reader, (most, seconds) = feed.reader, _bounds(limit, findings)
        findings.first = first = _read_pass(feed, most, seconds, opening)
        if not first.ended:
            feed.rewind(1)
        # A pass that ended gets room to spare the second time, as passes differ in length and speed.
        bounds = (2 * most, 2 * seconds) if first.ended else (min(first.batches, _SECOND_LOOK_BATCHES), seconds)
        findings.second = _read_pass(feed, *bounds, [])
        findings.rebuilt = feed.reader is not reader and not data.reload
    return opening


def _describe(feed: Feed, findings: Findings) -> None:
    reader = feed.reader
    dataset = reader.source.dataset if isinstance(reader.source, DataLoader) else reader.source
    findings.kind, findings.map_style, findings.slack = type(dataset).__name__, reader.map_style, reader.slack
    findings.workers = reader.source.num_workers if isinstance(reader.source, DataLoader) else 0
    findings.divides_itself = bool(getattr(dataset, "_divides_itself", False))
    findings.length, findings.no_length = reader.length(), reader.no_length
    findings.packed = getattr(last_stage(reader.source), "tokens_per_item", None) is not None
    findings.resume = reader.way_to_resume()


def _bounds(limit: Limit, findings: Findings) -> tuple[int, float]:
    if isinstance(limit, int):
        return limit, math.inf
    return max(MOST_BATCHES, 2 * (findings.length or 0)), MOST_SECONDS


def _read_pass(feed: Feed, most: int, seconds: float, opening: list[int]) -> Pass:
    found, deadline = Pass(), math.inf
    feed.reader.corpora.clear()
    while not found.ended and found.batches < most and monotonic() < deadline:
        window = feed.next()
        found.ended = feed.mark_used(window)
        deadline = min(deadline, monotonic() + seconds)
        (batch,), (size,) = window.batches, window.sizes
        found.batches += 1
        found.samples = None if size is None or found.samples is None else found.samples + size
        found.shapes[shapes_of(batch)] += 1
        found.fingerprints += sample_digests(batch)
        if len(opening) < _COMPARED_BATCHES:
            opening.append(digest(batch))
    feed.check_sharding()
    found.corpora = feed.reader.corpora.copy()
    return found


def _read_anew(data: Data, context: Context, opening: list[int], findings: Findings) -> None:
    """Start over as a resumed run would. Nothing is computed between the batches, so this also gives the speed."""
    assert findings.first is not None
    if not is_function(data.source) and not findings.first.ended:
        return  # It may be a generator that has merely moved on.
    held: list[int] = []
    times: list[float] = []
    feed = Feed(
        data,
        findings.name,
        seed=context.seed,
        console=_Notes(Findings(findings.name, data.shard)),
        loader_wait=context.loader_wait,
    )
    with closing(feed):
        feed.measure()
        began, ended = monotonic(), False
        while not ended and len(times) < findings.first.batches:
            window = feed.next()
            ended = feed.mark_used(window)
            times.append(monotonic())
            if len(held) < len(opening):
                held.append(digest(window.batches[0]))
            elif times[-1] - times[0] > _TIMED_SECONDS:
                break
    findings.repeatable = held == opening
    findings.first_batch_seconds = times[0] - began
    # The feed reads ahead, so in a short pass the batches after the first would seem to take no time.
    steady = times[-1] - times[0] > _TIMED_SECONDS / 4
    count, seconds = (len(times) - 1, times[-1] - times[0]) if steady else (len(times), times[-1] - began)
    findings.batches_per_second = count / max(seconds, 1e-9)
