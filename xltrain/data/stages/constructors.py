"""The four public functions that begin a chain: `records`, `source`, `stream` and `mix`. They check the arguments."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from operator import getitem
from typing import Any, Literal

from torch.utils.data import IterableDataset

from xltrain._utils.random_state import derive
from xltrain.data.stages.bad_records import SkipPolicy
from xltrain.data.stages.files import FORMAT_NAMES, Patterns, find_files
from xltrain.data.stages.functions import Lookup
from xltrain.data.stages.mixing import Mix, TokenCounting
from xltrain.data.stages.replayed import IterableSource, Replayed, SequenceSource
from xltrain.data.stages.sources import Indices, Records
from xltrain.data.stages.stream import Stream, make_stream
from xltrain.errors import ConfigError


def records(
    pattern_or_list: Patterns,
    shuffle: bool = False,
    seed: int = 0,
    *,
    format: str | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    max_bad_share: float = 0.01,
) -> Stream:
    """Begin a stream with the records of files: lines from text, and dicts from all other formats.

    `pattern_or_list` is a path, a URL that fsspec knows, a pattern such as `corpus/*.jsonl.gz`, or a list of those.
    A file's name gives its compression and, unless you state it, its `format`: "jsonl", "json", "csv", "tsv",
    "parquet", "arrow", "webdataset" or "text". Each worker of each process reads its own files, and files are split by
    record if there are too few. `shuffle` reorders the files in each pass. `seed` is mixed with the engine's, for
    this and all later stages.

    A bad record, or an error that a later `map`, `filter` or `flat_map` raises on one, is a `DataError` with its file
    and line. `on_error="skip"` logs and skips these, until they are more than `max_bad_share` of the records.
    """
    if format is not None and format not in FORMAT_NAMES:
        raise ConfigError(f"records(format={format!r}) must be one of {', '.join(FORMAT_NAMES)}, or None.")
    if on_error not in ("raise", "skip"):
        raise ConfigError(f'records(on_error={on_error!r}) must be "raise" or "skip".')
    if isinstance(max_bad_share, bool) or not isinstance(max_bad_share, Real) or not 0 <= float(max_bad_share) < 1:
        raise ConfigError(f"records(max_bad_share={max_bad_share!r}) must be at least 0 and below 1, such as 0.01.")
    files, skip_policy = find_files(pattern_or_list, format), None
    if on_error == "skip" and files:
        skip_policy = SkipPolicy(f"skipped {derive(files[0].name):08x}", float(max_bad_share))
    return make_stream(Records(files, bool(shuffle), seed, skip_policy))


def source(sequence: Any, *, shuffle: bool = False, seed: int = 0, seek: bool = False) -> Stream:
    """Begin a stream with a `sequence` of samples or files: a list, or anything that has a length and takes an index.

    Each worker of each process reads its own part, and nothing is repeated to even the parts out. `shuffle` reorders
    the items in each pass. `seed` is mixed with the engine's, for this and all later stages. With `seek`, the
    chain resumes by position instead of by a replay, so its functions must keep no state.
    """
    if isinstance(sequence, (str, bytes, os.PathLike)):
        raise ConfigError(
            f"source() needs a list, but got the one path {sequence!r}. "
            "Use source(sorted(glob(...))) for the files, or records(...) for what is in them."
        )
    indexed = hasattr(sequence, "__len__") and hasattr(sequence, "__getitem__")
    if not indexed or isinstance(sequence, (Mapping, IterableDataset)):
        raise ConfigError(
            f"source() needs a sequence, which is in the same order on all processes, but got a "
            f"{type(sequence).__name__}. Use source(sorted(...)), or stream(...) for what can only be iterated."
        )
    if not seek:
        return Stream(Replayed(SequenceSource(sequence, shuffle), seed))
    may_augment = type(sequence) not in (list, tuple, range)
    return make_stream(Lookup(Indices(sequence, bool(shuffle), seed), partial(getitem, sequence), random=may_augment))


def stream(iterable: Iterable[Any] | Callable[[], Iterable[Any]], *, seed: int = 0) -> Stream:
    """Begin a stream with your own `iterable`, or with a function that makes one for each pass. It is not divided.

    `seed` is mixed with the engine's, for all later stages.
    """
    if isinstance(iterable, (str, bytes)) or not (isinstance(iterable, Iterable) or callable(iterable)):
        raise ConfigError(
            f"stream() needs an iterable or a function that returns one, but got {iterable!r:.60}. "
            "For a list of files or a map-style dataset, use source(...)."
        )
    return Stream(Replayed(IterableSource(iterable), seed))


def mix(
    streams: Sequence[Stream] | Mapping[str, Stream],
    weights: Sequence[float] | Mapping[str, float] | None = None,
    seed: int = 0,
    *,
    by: Literal["items", "tokens"] = "items",
    stages: Mapping[float, Sequence[float] | Mapping[str, float]] | None = None,
    length: Callable[[Any], int] = len,
) -> Stream:
    """Draw each item from one of `streams` at random, until all of them that can end have ended.

    `streams` is a list, or a dict whose keys name the corpora in logs. `weights` is laid out likewise, and by default
    equal. A stream of weight 0 is not read. `seed` is mixed with those of the streams.

    `by` says whether the weights are shares of the items or of their tokens. `stages` has other weights for later, by
    the number of tokens from which they hold. For both, `length` counts an item's tokens.
    """
    parts = _by_name(streams)
    if not parts or not all(isinstance(part, Stream) for part in parts.values()):
        raise ConfigError(
            f"mix() needs a list or a dict of streams, but got {streams!r:.80}. "
            "Begin each with records(...), source(...) or stream(...)."
        )
    if by not in ("items", "tokens"):
        raise ConfigError(f'mix(by={by!r}) must be "items" or "tokens".')
    names, counting = list(parts), None
    if by == "tokens" or stages is not None:
        counting = TokenCounting(length, by == "tokens", _weight_schedule(names, stages or {}))
    return make_stream(
        Mix({name: part._last for name, part in parts.items()}, _checked_weights(names, weights), seed, counting)
    )


def _weight_schedule(names: list[str], given: Any) -> list[tuple[float, list[float]]]:
    if not isinstance(given, Mapping) or not all(isinstance(at, Real) and 1 < float(at) < math.inf for at in given):
        raise ConfigError(
            f"mix(stages={given!r:.80}) must map numbers of tokens above 1 to weights, such as {{8e8: {{'code': 1, "
            "'prose': 3}}."
        )
    return sorted((float(at), _checked_weights(names, weights)) for at, weights in given.items())


def _by_name(given: Any) -> dict[str, Any]:
    """A dict's values by key, or a list's by index. Empty for anything else."""
    if isinstance(given, Mapping):
        return {str(name): each for name, each in given.items()}
    if isinstance(given, Iterable) and not isinstance(given, (Stream, str, set, frozenset)):
        return {str(number): each for number, each in enumerate(given)}
    return {}


def _checked_weights(names: list[str], given: Any) -> list[float]:
    if given is None:
        return [1.0] * len(names)
    weights = _by_name(given)
    if not isinstance(given, Mapping) and len(weights) == len(names):
        weights = dict(zip(names, weights.values(), strict=True))
    if weights.keys() != set(names):
        raise ConfigError(f"mix(weights={given!r}) must have one weight for each of the streams {names}.")
    numbers = [weights[name] for name in names]
    if not all(isinstance(each, Real) and 0 <= float(each) < math.inf for each in numbers) or not any(numbers):
        raise ConfigError(f"mix(weights={given!r}) must be numbers of at least 0, and one of them above 0.")
    return [float(each) for each in numbers]
