"""The manifest that is saved with a position: the chain's stages and files, and how they pair up with today's."""

from __future__ import annotations

import base64
import json
import re
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

from xltrain.data.stages._functions import Filter
from xltrain.data.stages._mixing import Mix
from xltrain.data.stages._packing import Pack
from xltrain.data.stages._seekable import Records
from xltrain.data.stages._stage import Stage

Manifest = dict[str, Any]
"""One stage's kind, settings and seed, with the manifests of its `inputs`."""
Listing = Sequence[Any]
"""A file's name, size and format."""

NO_MANIFEST = (
    "The saved position lists no files, as none of an earlier release does, so a change of files can't be followed "
    'yet. Put them back as they were, resume for a step (on_error="skip" passes over a bad line) and save; from then '
    "on they may change"
)

_PASSWORD = re.compile(r"://[^/]*@")
_QUERY = re.compile(r"(https?://[^?]*)\?.*")


def manifest_of(stage: Stage) -> Manifest:
    manifest: Manifest = {"kind": type(stage).__name__, "settings": stage.describe(), "seed": stage.seed}
    if isinstance(stage, Records):
        manifest.update(files=listings_of(stage), aliases=stage.aliases, shuffle=stage.shuffle)
    elif isinstance(stage, Mix):
        manifest.update(names=stage.names, aliases=stage.aliases)
    elif isinstance(stage, Pack):
        manifest.update(length=stage.length, separator=stage.separator, batched=stage.rows is not None)
    elif isinstance(stage, Filter):
        manifest.update(label=stage.label)
    return {**manifest, "inputs": [manifest_of(each) for each in stage.inputs]}


def listings_of(stage: Records) -> list[Listing]:
    return [[_PASSWORD.sub("://", _QUERY.sub(r"\1", file.name)), file.size, file.format] for file in stage.files]


def encoded_manifest(last: Stage) -> str:
    """One compressed string, since every process saves the names of all files."""
    return base64.b64encode(zlib.compress(json.dumps(manifest_of(last)).encode(), 1)).decode()


def decoded(text: str) -> Manifest:
    return json.loads(zlib.decompress(base64.b64decode(text)))


def walk(manifest: Manifest) -> Iterator[Manifest]:
    for each in manifest["inputs"]:
        yield from walk(each)
    yield manifest


def file_names(manifest: Manifest) -> set[str]:
    return {listing[0] for stage in walk(manifest) for listing in stage.get("files", ())}


def pair_parts(saved: Manifest, now: Manifest) -> dict[int, int]:
    """Each part's number in a `mix`, by the number that it had.

    Its files count for more than its name, since the parts of a list are named by their places.
    """

    def traits(mix: Manifest) -> list[tuple[set[str], list[str], str, list[str]]]:
        return [
            (file_names(part), [stage["settings"] for stage in walk(part) if not stage["inputs"]], name, _kinds(part))
            for part, name in zip(mix["inputs"], mix["names"], strict=True)
        ]

    likeness = {}
    for (old, was), (new, is_now) in product(enumerate(traits(saved)), enumerate(traits(now))):
        same_name, same_data = was[2] == is_now[2], was[1] == is_now[1]
        # Two corpora may have files of the same names and sizes.
        is_listed = was[2] in ("", str(old)) or is_now[2] in ("", str(new))
        is_namesake = same_name and (not is_listed or was[3] == is_now[3])
        likeness[old, new] = (
            not was[0].isdisjoint(is_now[0]),
            same_data and (same_name or is_listed),
            is_namesake,
            same_data,
        )
    pairs: dict[int, int] = {}
    for old, new in sorted(likeness, key=likeness.__getitem__, reverse=True):
        if any(likeness[old, new]) and old not in pairs and new not in pairs.values():
            pairs[old] = new
    return pairs


def _kinds(manifest: Manifest) -> list[str]:
    return [stage["kind"] for stage in walk(manifest) if stage["kind"] != "Filter"]


def pair_files(saved: Sequence[Listing], now: Sequence[Listing]) -> dict[int, int]:
    """Each file's number, by the number that it had. A file is known by its name, also in a folder that has moved."""
    numbers = {listing[0]: number for number, listing in enumerate(now)}
    pairs = {old: numbers.pop(listing[0]) for old, listing in enumerate(saved) if listing[0] in numbers}
    if not numbers or len(pairs) == len(saved):
        return pairs
    lost = {old: (*_split(listing[0]), listing[1]) for old, listing in enumerate(saved) if old not in pairs}
    found = {new: (*_split(now[new][0]), now[new][1]) for new in numbers.values()}
    moves = _moved_folders(list(lost.values()), list(found.values()))
    by_place = {place[:2]: new for new, place in found.items()}
    for old, (folder, name, _) in lost.items():
        if folder in moves and (moves[folder], name) in by_place:
            pairs[old] = by_place[moves[folder], name]
    return pairs


_Place = tuple[tuple[str, ...], tuple[str, ...], int | None]
"""The folders and the names of a file and of the archives around it, and its size."""


def _split(name: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    folders, _, names = zip(*[part.rpartition("/") for part in name.split("::")], strict=True)
    return folders, names


def _moved_folders(lost: list[_Place], found: list[_Place]) -> dict[tuple[str, ...], tuple[str, ...]]:
    """A folder has moved to where one of its files turns up with the same size, best in a folder of the same name."""
    clues: list[Callable[[_Place], object]] = [
        lambda place: (place[0][-1].rpartition("/")[2], place[1:]),
        lambda place: place[1:],
    ]
    moves: dict[tuple[str, ...], tuple[str, ...]] = {}
    taken = set()
    for clue in clues:
        candidates: dict[object, deque[tuple[str, ...]]] = defaultdict(deque)
        for place in found:
            candidates[clue(place)].append(place[0])
        for place in lost:
            folders = candidates[clue(place)]
            while folders and place[0] not in moves:
                if (folder := folders.popleft()) not in taken:
                    moves[place[0]] = folder
                    taken.add(folder)
    return moves
