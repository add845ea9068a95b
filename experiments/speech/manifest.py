"""`dataset=speech_manifest`: your own recordings, listed in a JSON Lines file as WeNet or NeMo write it."""

from __future__ import annotations

import codecs
import json
import math
import os
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xltrain as xt
from xltrain.data import Stream, source

from . import audio, batches

_AUDIO_KEYS = ("wav", "audio_filepath")
_TEXT_KEYS = ("txt", "text")
_EXAMPLE = '{"wav": "audio/1.wav", "txt": "hello"}'
_FAULTS_SHOWN = 10
# Manifests round durations, so one that ends this close to the end of its file means the whole rest.
_ROUNDING_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class Utterance:
    line: int
    path: Path
    text: str
    start: int
    samples: int
    rate: int

    @property
    def frames(self) -> int:
        return max(audio.frame_count(self.samples, self.rate), batches.frames_needed(self.text))


class _BadLine(Exception):
    """What is wrong with one line."""


def recordings(
    path: str | os.PathLike[str], shuffle: bool = False, frame_budget: int = 4800, buckets: int = 3
) -> Stream:
    """Batches of a manifest's recordings, in at most `buckets` shapes; with 0, sorted and of any shape."""
    batches.check_count("buckets", buckets, 0)
    manifest = Path(str(path)).expanduser()
    utterances = read_manifest(manifest)
    widths = bucket_widths([utterance.frames for utterance in utterances], buckets)
    return batches.batched(source(utterances, shuffle=shuffle).map(_Loader(manifest)), frame_budget, widths)


def read_manifest(path: Path) -> list[Utterance]:
    """Check all lines and the headers of their audio, so that a fault shows now and not hours into a run."""
    utterances, faults = [], []
    for number, line in enumerate(_lines(path), 1):
        try:
            entry = _entry(line)
            if entry is not None:
                utterances.append(_utterance(entry, number, path.parent))
        except _BadLine as fault:
            faults.append(f"{path}, line {number}: {fault}.")
    if len(faults) > _FAULTS_SHOWN:
        faults[_FAULTS_SHOWN:] = [f"And {len(faults) - _FAULTS_SHOWN:,} more."]
    if faults:
        raise xt.DataError("\n".join([*faults, f"Mend or remove each such line. A good one reads {_EXAMPLE}"]))
    if not utterances:
        raise xt.DataError(f"{path} lists no recordings. It needs a line like {_EXAMPLE} for each.")
    return utterances


def bucket_widths(lengths: list[int], buckets: int) -> list[int]:
    """Up to `buckets` widths that hold all `lengths`. Each is added where it saves the most padding."""
    ordered = sorted(lengths)
    widths = [ordered[-1]] if buckets else []
    for _ in range(buckets - 1):
        best, first = (0, 0), 0
        above = iter(widths)
        width = next(above)
        for position, length in enumerate(ordered):
            if length > width:
                width, first = next(above), position
            best = max(best, ((width - length) * (position - first + 1), length))
        if best[0]:
            widths = sorted([*widths, best[1]])
    return widths


@dataclass(frozen=True)
class _Loader:
    manifest: Path

    def __call__(self, utterance: Utterance) -> dict[str, Any]:
        try:
            sound = audio.read(utterance.path, utterance.start, utterance.samples)
            return batches.sample(sound, utterance.text, utterance.line)
        except (audio.AudioError, OSError) as error:
            fault = _audio_fault(utterance.path, error)
            raise xt.DataError(f"{self.manifest}, line {utterance.line}: {fault}. Mend or remove it.") from None


def _lines(path: Path) -> list[bytes]:
    try:
        raw = path.read_bytes()
        if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raw = raw.decode("utf-16").encode()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise xt.DataError(f"The manifest {str(path)!r} can't be read: {reason}. Give a JSON Lines file.") from None
    if raw.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
        raise xt.DataError(
            f"{path}, line 1: this begins a JSON array, but a manifest has one object a line. "
            "`jq -c '.[]'` converts the one to the other."
        )
    # Bytes split at CR and LF alone, whereas text would also split inside a transcript, at U+2028.
    return raw.splitlines()


def _entry(line: bytes) -> dict[str, Any] | None:
    try:
        # Files that were joined with `cat` have a byte order mark in the middle.
        content = line.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise _BadLine("this is not UTF-8; save the file in that encoding") from None
    if not content or content.startswith(("#", "//", "```")):
        return None
    try:
        entry = json.loads(content.removesuffix(","), strict=False)
    except json.JSONDecodeError as error:
        raise _BadLine(f"this is not one whole JSON object ({error.msg} at column {error.colno})") from None
    if not isinstance(entry, dict):
        raise _BadLine(f"this is a JSON {type(entry).__name__}, but each line must be one object")
    return entry


def _utterance(entry: dict[str, Any], line: int, folder: Path) -> Utterance:
    name, text = _string(entry, _AUDIO_KEYS), _string(entry, _TEXT_KEYS)
    try:
        path = _find(name, folder)
        total, rate = audio.header(path)
    except (audio.AudioError, OSError) as error:
        raise _BadLine(_audio_fault(name, error)) from None
    if total == 0 or rate < 1000:
        raise _BadLine(f"the audio {name!r} holds {total} samples at {rate} Hz, which is no speech")
    start, samples = _segment(entry, total, rate)
    return Utterance(line, path, " ".join(unicodedata.normalize("NFC", text).split()), start, samples, rate)


def _string(entry: dict[str, Any], keys: tuple[str, str]) -> str:
    values = [entry[key] for key in keys if entry.get(key) is not None]
    if not values:
        given = [key for key, value in entry.items() if value is not None]
        raise _BadLine(f'it has neither "{keys[0]}" nor "{keys[1]}", only {json.dumps(given)}')
    if values[0] != values[-1]:
        raise _BadLine(f'"{keys[0]}" and "{keys[1]}" differ; keep one')
    if not isinstance(values[0], str):
        raise _BadLine(f"{json.dumps(values[0])} must be text, in double quotes")
    if any("\ud800" <= character <= "\udfff" for character in values[0]):
        raise _BadLine(f"{json.dumps(values[0])} holds half of a Unicode surrogate pair")
    return values[0]


def _find(name: str, folder: Path) -> Path:
    for spelling in (name, name.strip().replace("\\", "/")):
        given = Path(os.path.expanduser(spelling))
        for path in (folder / given, given):
            if path.is_file():
                return path.absolute()
    where = "" if given.is_absolute() else ", neither beside the manifest nor in the working folder"
    raise _BadLine(f"the audio {name!r} doesn't exist{where}")


def _segment(entry: dict[str, Any], total: int, rate: int) -> tuple[int, int]:
    """NeMo marks a part of a file by `offset` and `duration`, WeNet by `start` and `end`."""
    offset, duration, start, end = (_seconds(entry, key) for key in ("offset", "duration", "start", "end"))
    if offset is not None:
        start, end = offset, offset + duration if duration else None
    start, whole = start or 0.0, total / rate
    if end is None or abs(end - whole) <= _ROUNDING_SECONDS:
        end = whole
    first, last = round(start * rate), round(end * rate)
    if not first < last <= total:
        raise _BadLine(f"the part from {start:g} s to {end:g} s doesn't lie in the audio, which lasts {whole:g} s")
    return first, last - first


def _seconds(entry: dict[str, Any], key: str) -> float | None:
    # A duration without an offset only repeats what the file's header says.
    if entry.get(key) is None or (key == "duration" and entry.get("offset") is None):
        return None
    try:
        seconds = float(entry[key])
    except (TypeError, ValueError):
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise _BadLine(f'"{key}" is {json.dumps(entry[key])}, but must be a number of seconds')
    return seconds


def _audio_fault(path: object, error: Exception) -> str:
    reason = f"can't be read ({error.strerror})" if isinstance(error, OSError) else error
    return f"the audio {str(path)!r} {reason}"
