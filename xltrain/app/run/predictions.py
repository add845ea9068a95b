"""Writes the outputs of `mode=predict`: a `.pt` file for each rank, and with `predictions=jsonl`, a line a sample."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from xltrain._utils.batch_size import GuessedSize, size_of
from xltrain._utils.console import counted, logger
from xltrain._utils.tree import branches
from xltrain.app.config.job import Job
from xltrain.app.run.output import display_path
from xltrain.errors import ConfigError
from xltrain.storage.files import atomic_write, to_json
from xltrain.storage.run_folder import RunFolder

_PredictedBatch = tuple[int, Any, int | None]
"""The batch's index in the loader, its output, and its number of samples if that is known."""
_ARRAYS = (torch.Tensor, np.ndarray)


def write_predictions(job: Job, loader: str, batches: list[_PredictedBatch], rank: int, world_size: int) -> None:
    """Write the outputs for one loader, in place of any earlier ones. All ranks must call this."""
    folder, name = RunFolder(job.folder), _as_file_name(loader)
    file, lines = folder.prediction_file(name, rank), folder.prediction_lines(name)
    file.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(file) as stream:
        torch.save({"indices": [each[0] for each in batches], "outputs": [each[1] for each in batches]}, stream)
    if rank == 0:
        _remove_files_of_ranks(folder, name, first=world_size)
        lines.unlink(missing_ok=True)
        others = ", and the other ranks theirs beside it" * (world_size > 1)
        logger.info(f"Wrote {counted(len(batches), 'batch')} to {display_path(job, file)}{others}.")
    if job.config.predictions == "jsonl":
        count = write_json_lines(lines, batches, rank, world_size)
        if rank == 0:
            logger.info(f"Wrote {counted(count, 'line')} to {display_path(job, lines)}.")


def write_json_lines(file: Path, batches: list[_PredictedBatch], rank: int, world_size: int) -> int:
    """Write the file on rank 0, and return its number of lines. All processes must call this."""
    by_rank: list[Any] = [batches]
    if world_size > 1:
        by_rank = [None] * world_size
        dist.gather_object(batches, by_rank if rank == 0 else None)
    if rank:
        return 0
    ordered = sorted((batch for own in by_rank for batch in own), key=lambda batch: batch[0])
    outputs = [output for _, output, _ in ordered]
    samples = _split_into_samples(
        outputs, [_batch_size(output, size) for _, output, size in ordered], "predict_step's output"
    )
    with atomic_write(file) as stream:
        for sample in samples:
            stream.write(to_json(json.loads(json.dumps(sample, default=_to_json_value))).encode() + b"\n")
    return len(samples)


def _as_file_name(name: str) -> str:
    """A loader's name, percent-escaped so that it is a single part of a path."""
    return re.sub(r"^\.|[/\\%\0]", lambda match: f"%{ord(match[0]):02X}", name)


def _remove_files_of_ranks(folder: RunFolder, loader: str, first: int) -> None:
    """Remove the files of the ranks from `first` on, which an earlier prediction on more ranks has left."""
    pattern = folder.prediction_file(loader, "*")
    for file in pattern.parent.glob(pattern.name):
        rank = file.stem.removeprefix(pattern.stem.rstrip("*"))
        if rank.isdigit() and int(rank) >= first:
            file.unlink(missing_ok=True)


def _batch_size(output: Any, size: int | None) -> int | None:
    """The loader's batch size where it is certain, and otherwise the size that the output suggests."""
    if size is None or isinstance(size, GuessedSize):
        return size_of(output) or size
    return size


def _split_into_samples(parts: list[Any], sizes: list[int | None], name: str) -> list[Any]:
    """One value for each sample. `parts` holds the same part of every batch's output, and `name` says which.

    All batches are judged together, since a list of two fields looks like the samples of a batch of two.
    """
    fits = all(_length(part) == size and size is not None for part, size in zip(parts, sizes, strict=True))
    if all(isinstance(part, _ARRAYS) for part in parts) and fits:
        return [row for part in parts for row in part]
    children = [branches(part) or {} for part in parts]
    same_fields = all(each and each.keys() == children[0].keys() for each in children)
    if same_fields and not (fits and _are_samples(parts, children, sizes, name)):
        columns = {
            key: _split_into_samples([each[key] for each in children], sizes, f"{name}[{key!r}]") for key in children[0]
        }
        rows = zip(*columns.values(), strict=True)
        if isinstance(parts[0], (list, tuple)):
            return list(map(list, rows))
        return [dict(zip(columns, row, strict=True)) for row in rows]
    if fits and all(isinstance(part, Mapping) for part in parts):
        return [{key: value} for part in parts for key, value in part.items()]
    if fits:
        return [item for part in parts for item in part]
    pairs = list(zip(parts, sizes, strict=True))
    part, size = next((pair for pair in pairs if _length(pair[0]) != pair[1]), pairs[0])
    raise ConfigError(
        f"predictions=jsonl needs an entry for each sample, but {name} is a {type(part).__name__} with "
        f"{_length(part) or 'no'} entries for a batch of {size}. Return tensors or lists with the batch first, or a "
        "dict of them. The outputs are safe in the .pt files."
    )


def _are_samples(parts: list[Any], children: list[dict[Any, Any]], sizes: list[int | None], name: str) -> bool:
    """Whether containers with as many entries as their batch has samples hold samples. They may hold fields."""
    columns = [
        key
        for key in children[0]
        if all(_length(each[key]) == size for each, size in zip(children, sizes, strict=True))
    ]
    if isinstance(parts[0], list):
        if sizes[0] != 1 and any(not isinstance(children[0][key], Mapping) for key in columns):
            raise ConfigError(
                f"predictions=jsonl cannot tell whether {name}, a list of {sizes[0]} with an entry of that length too, "
                "holds samples or fields. Return a tensor, a tuple of fields, or a list with a dict for each sample. "
                "The outputs are safe in the .pt files."
            )
        return True
    entries = [child for each in children for child in each.values()]
    if columns or any(isinstance(child, Mapping) for child in entries):
        return False
    if sizes[0] == 1:
        return True
    if isinstance(parts[0], tuple):  # A tensor of one number describes the whole batch, such as its loss.
        return not any(isinstance(child, _ARRAYS) and not child.ndim for child in entries)
    return len(parts) == 1  # Keys that come again in each batch name fields.


def _length(part: Any) -> int | None:
    if isinstance(part, (list, tuple, Mapping)) or (isinstance(part, _ARRAYS) and part.ndim):
        return len(part)
    return None


def _to_json_value(value: Any) -> Any:
    if isinstance(value, (*_ARRAYS, np.generic)):
        return value.tolist()
    if isinstance(value, Path):
        return str(value)
    fields = branches(value)
    if fields is None:
        raise ConfigError(
            f"predictions=jsonl cannot write a {type(value).__name__}. Return tensors, numbers and text from "
            "predict_step. The outputs are safe in the .pt files."
        )
    return fields
