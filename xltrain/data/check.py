"""The work behind `mode=check`: reads data as a single-process run would, trains nothing, and reports what it finds."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from xltrain._utils.batches import ATOMS, is_external, shapes_of
from xltrain._utils.console import Console
from xltrain._utils.digests import digest, sample_digests
from xltrain._utils.object_graph import attributes
from xltrain._utils.tree import branches
from xltrain.data.feed import Feed, FeedFactory, closing
from xltrain.data.loader_copy import dataset_of, is_self_sharding
from xltrain.data.micro_batches import tokens_per_full_batch
from xltrain.data.scope import DataRank, DataScope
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
_SECOND_PASS_BATCHES = 100
_MAX_DEPTH = 8


@dataclass
class Pass:
    """What one pass delivered, to its end if `ended`. `samples` is None if a batch's size could not be told."""

    batches: int = 0
    samples: int | None = 0
    ended: bool = False
    fingerprints: list[int] = field(default_factory=list)
    shapes: Counter[tuple[tuple[int, ...], ...]] = field(default_factory=Counter)
    corpora: Counter[str] = field(default_factory=Counter)
    """How much each part of a mixture gave: in tokens if the data is `packed`, and else in samples."""
    nonfinite: dict[tuple[str, str], list[int]] = field(default_factory=dict)
    """By "NaN" or "infinity", and a field such as `batch['x']`: the batches that have it there, counted from 0."""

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
    """How a resumed run would find its position."""
    length: int | None = None
    no_length: str = ""
    slack: int = 0
    """By how many batches a pass can exceed a correct `len()`."""
    first: Pass | None = None
    second: Pass | None = None
    rebuilt: bool = False
    """Whether the source was spent after one pass, and its function was called again."""
    repeatable: bool | None = None
    """Whether a new run with the same seed begins with the same batches."""
    first_batch_seconds: float | None = None
    batches_per_second: float | None = None
    remarks: list[str] = field(default_factory=list)
    """What the engine said about the sharding."""
    warnings: list[str] = field(default_factory=list)
    fault: str | None = None


class _RecordingConsole(Console):
    """Records in `findings` what a run would print."""

    def __init__(self, findings: Findings) -> None:
        super().__init__()
        self._findings = findings

    def say(self, line: str) -> None:
        line = line.removeprefix(f"data: {self._findings.name}: ")
        if line not in self._findings.remarks:
            self._findings.remarks.append(line)

    def warn(self, text: str, *, cause: str) -> None:
        if cause not in self.warnings:
            self.warnings[cause] = text
            self._findings.warnings.append(text)


def examine(
    data: Data, name: str, seed: int = 0, limit: Limit = None, loader_wait: LoaderWait | None = None
) -> Findings:
    """Read two passes, then the start of the first again. `limit` replaces the bounds on a pass."""
    findings = Findings(name, data.shard)
    new_feed = partial(Feed, data, name, seed=seed, console=_RecordingConsole(findings), loader_wait=loader_wait)
    try:
        first_digests = _read_twice(new_feed, limit, findings)
        _read_in_new_run(new_feed, first_digests, findings)
    except (DataError, StallError) as error:
        findings.fault = str(error)
    return findings


def _has_impure_stage(feed: Feed, findings: Findings) -> bool:
    """Whether a stage's function has turned out to keep state, which this test of it may then have changed."""
    last = last_stage(feed.reader.source)
    if last is None or not last.seekable or is_stateful(last) or findings.name != "train":
        return False
    seed = feed.reader.seed
    with DataScope(seed, DataRank(seed=seed)):
        finding = find_impure_function(last)
    if finding is not None:
        findings.warnings.append(finding)
    return finding is not None


def _read_twice(new_feed: FeedFactory, limit: Limit, findings: Findings) -> list[int]:
    """Read two passes of one feed, and return the digests of its first few batches."""
    first_digests: list[int] = []
    feed = new_feed()
    if _has_impure_stage(feed, findings):
        feed = new_feed()
    with closing(feed):
        _describe(feed, findings)
        reader, (max_batches, seconds) = feed.reader, _bounds(limit, findings)
        findings.first = first = _read_pass(feed, max_batches, seconds, first_digests)
        if not first.ended:
            feed.rewind(1)
        # A pass that ended gets room to spare the second time, as passes differ in length and speed.
        bounds = (2 * max_batches, 2 * seconds) if first.ended else (min(first.batches, _SECOND_PASS_BATCHES), seconds)
        findings.second = _read_pass(feed, *bounds, [])
        findings.rebuilt = feed.reader is not reader and not feed.data.reload
    return first_digests


def _describe(feed: Feed, findings: Findings) -> None:
    reader = feed.reader
    dataset = dataset_of(reader.source)
    findings.kind, findings.map_style, findings.slack = type(dataset).__name__, reader.map_style, reader.extra_batches
    findings.workers = reader.source.num_workers if isinstance(reader.source, DataLoader) else 0
    findings.divides_itself = is_self_sharding(dataset)
    findings.length, findings.no_length = reader.length(), reader.no_length
    findings.packed = tokens_per_full_batch(reader.source) is not None
    findings.resume = reader.resume_method()


def _bounds(limit: Limit, findings: Findings) -> tuple[int, float]:
    """The most batches, and seconds, for which a pass is read."""
    if isinstance(limit, int):
        return limit, math.inf
    return max(MOST_BATCHES, 2 * (findings.length or 0)), MOST_SECONDS


def _read_pass(feed: Feed, max_batches: int, seconds: float, first_digests: list[int]) -> Pass:
    found, deadline = Pass(), math.inf
    feed.reader.corpora.clear()
    while not found.ended and found.batches < max_batches and monotonic() < deadline:
        step = feed.next()
        found.ended = feed.mark_used(step)
        deadline = min(deadline, monotonic() + seconds)
        (batch,), (size,) = step.batches, step.sizes
        for kind_and_field in _nonfinite_fields(batch, "batch", 0):
            found.nonfinite.setdefault(kind_and_field, []).append(found.batches)
        found.batches += 1
        found.samples = None if size is None or found.samples is None else found.samples + size
        found.shapes[shapes_of(batch)] += 1
        found.fingerprints += sample_digests(batch)
        if len(first_digests) < _COMPARED_BATCHES:
            first_digests.append(digest(batch))
    feed.check_sharding()
    found.corpora = feed.reader.corpora.copy()
    return found


def _nonfinite_fields(part: Any, name: str, depth: int) -> Iterator[tuple[str, str]]:
    """Yield "NaN" or "infinity" with the name of each tensor, array or number in `part` that holds it."""
    if isinstance(part, torch.Tensor):
        if part.is_nested:
            part = torch.cat([each.flatten() for each in part.unbind()])
        elif part.layout != torch.strided:
            part = part.to_sparse_coo().coalesce().values()
        if not (part.is_floating_point() or part.is_complex()):
            return
        part = part.float() if part.itemsize == 1 else part  # float8 has no `isinf`.
        has_nan, has_infinity = part.isnan().any(), part.isinf().any()
    elif isinstance(part, (float, np.inexact)) or (isinstance(part, np.ndarray) and part.dtype.kind in "fc"):
        has_nan, has_infinity = np.isnan(part).any(), np.isinf(part).any()
    else:
        if depth < _MAX_DEPTH and not isinstance(part, (*ATOMS, np.ndarray)) and not is_external(part):
            children = branches(part)
            for key, child in (attributes(part) if children is None else children).items():
                is_item = isinstance(part, (list, tuple, Mapping))
                yield from _nonfinite_fields(child, f"{name}[{key!r}]" if is_item else f"{name}.{key}", depth + 1)
        return
    if has_nan:
        yield "NaN", name
    if has_infinity:
        yield "infinity", name


def _read_in_new_run(new_feed: FeedFactory, first_digests: list[int], findings: Findings) -> None:
    """Start over as a resumed run would. Nothing is computed between the batches, so this also gives the speed."""
    assert findings.first is not None
    feed = new_feed(console=_RecordingConsole(Findings(findings.name, findings.shard)))
    if not is_function(feed.data.source) and not findings.first.ended:
        return  # It may be a generator that has merely moved on.
    digests: list[int] = []
    times: list[float] = []
    with closing(feed):
        feed.measure()
        began, ended = monotonic(), False
        while not ended and len(times) < findings.first.batches:
            step = feed.next()
            ended = feed.mark_used(step)
            times.append(monotonic())
            if len(digests) < len(first_digests):
                digests.append(digest(step.batches[0]))
            elif times[-1] - times[0] > _TIMED_SECONDS:
                break
    findings.repeatable = digests == first_digests
    findings.first_batch_seconds = times[0] - began
    # The feed reads ahead, so in a short pass the batches after the first would seem to take no time.
    steady = times[-1] - times[0] > _TIMED_SECONDS / 4
    count, seconds = (len(times) - 1, times[-1] - times[0]) if steady else (len(times), times[-1] - began)
    findings.batches_per_second = count / max(seconds, 1e-9)
