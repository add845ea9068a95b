"""From corpora to packed batches: for `dataset=python_text` and `dataset=text`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch

import xltrain as xt
from xltrain.data import Packed, Stream, mix, records, source
from xltrain.experiments.lm import corpora, tokenizers

Files = str | Sequence[str]


def python_text(
    held_out: bool, length: int, batch_size: int, tokenizer: str | None, weights: Mapping[str, float] | None = None
) -> Stream:
    """Python's own code and prose: mixed by `weights` without end or, if `held_out`, once and corpus by corpus.

    A batch has `batch_size` rows of `length` tokens. `tokenizer` is a Hugging Face one's name, or None for bytes.
    """
    texts = {"code": corpora.code(held_out), "prose": corpora.prose(held_out)}
    parts = {name: source(documents, shuffle=not held_out, seek=True) for name, documents in texts.items()}
    if held_out:
        return _for_evaluation(parts, length, batch_size, tokenizer)
    return _for_training(parts, length, batch_size, tokenizer, weights, buffer=1)


def text_files(
    path: Files | Mapping[str, Files],
    held_out: bool,
    length: int,
    batch_size: int,
    tokenizer: str | None,
    weights: Mapping[str, float] | None = None,
    field: str = "text",
    buffer: int = 1000,
    on_error: Literal["raise", "skip"] = "raise",
    max_bad_share: float = 0.01,
    weights_by: Literal["documents", "tokens"] = "documents",
    stages: Sequence[Mapping[str, Any]] | None = None,
    format: str | None = None,
) -> Stream:
    """As `python_text`, from the files in `path`: a pattern, a list of them, or those for each corpus by name.

    A document is a line of text, or the `field` of a record. Training shuffles them in a `buffer` of that many.
    `format`, `on_error` and `max_bad_share` are those of `records`.

    `weights_by` says what the weights are shares of. Each of `stages` has other `weights`, which hold `from_tokens` on.
    """
    patterns = path if isinstance(path, Mapping) else {"": path}
    text_of = partial(_text_of, field=field)
    read = partial(records, shuffle=not held_out, format=format, on_error=on_error, max_bad_share=max_bad_share)
    parts = {name: read(each).map(text_of, random=False) for name, each in patterns.items()}
    if held_out:
        return _for_evaluation(parts, length, batch_size, tokenizer)
    if weights_by not in ("documents", "tokens"):
        raise xt.ConfigError(f"dataset.weights_by={weights_by} must be documents or tokens.")
    by: Literal["items", "tokens"] = "tokens" if weights_by == "tokens" else "items"
    return _for_training(parts, length, batch_size, tokenizer, weights, buffer, by, _by_first_token(stages or []))


def _by_first_token(stages: Sequence[Mapping[str, Any]]) -> dict[float, Mapping[str, float]]:
    is_well_formed = all(isinstance(stage, Mapping) and stage.keys() == {"from_tokens", "weights"} for stage in stages)
    if not is_well_formed or len({stage["from_tokens"] for stage in stages}) < len(stages):
        raise xt.ConfigError(
            f"dataset.stages={stages!r:.80} must list stages that begin at different counts of tokens, such as "
            "[{from_tokens: 8e8, weights: {code: 1, prose: 3}}]."
        )
    return {stage["from_tokens"]: stage["weights"] for stage in stages}


class _Encoder:
    """Tokenizes a document once, though `mix` counts its tokens and `map` then asks for them."""

    def __init__(self, encode: Callable[[str], Sequence[int]]) -> None:
        self._encode = encode
        self._counted: tuple[str | None, Sequence[int]] = None, ()

    def count(self, text: str) -> int:
        """Its tokens and the separator."""
        self._counted = text, self._encode(text)
        return len(self._counted[1]) + 1

    def encode(self, text: str) -> Sequence[int]:
        counted, tokens = self._counted
        return tokens if text is counted else self._encode(text)


def _for_training(
    parts: dict[str, Stream],
    length: int,
    batch_size: int,
    tokenizer_name: str | None,
    weights: Mapping[str, float] | None,
    buffer: int,
    by: Literal["items", "tokens"] = "items",
    stages: Mapping[float, Mapping[str, float]] | None = None,
) -> Stream:
    tokenizer = tokenizers.load(tokenizer_name)
    encoder = _Encoder(tokenizer.encode)
    endless = {name: part.shuffle(buffer).repeat() for name, part in parts.items()}
    texts = mix(endless, weights, by=by, stages=stages, length=encoder.count)
    rows = texts.map(encoder.encode, random=False).pack(length, tokenizer.end)
    # A long document fills many rows, which would otherwise make up whole batches.
    return rows.shuffle(16 * batch_size).batch(batch_size)


def _for_evaluation(parts: dict[str, Stream], length: int, batch_size: int, tokenizer_name: str | None) -> Stream:
    tokenizer = tokenizers.load(tokenizer_name)
    labelled = {}
    for name, part in parts.items():
        batches = part.map(tokenizer.encode, random=False).pack(length, tokenizer.end).batch(batch_size)
        labelled[name] = batches.map(partial(_labelled, corpus=name, names=list(parts)), random=False)
    return mix(labelled)


def _labelled(batch: Packed, corpus: str, names: list[str]) -> dict[str, Any]:
    """Each row's corpus is told by tensors, so that XLA compiles one program for all corpora."""
    flags = {name: torch.full((len(batch.tokens),), float(name == corpus)) for name in names if name}
    return {"tokens": batch.tokens, "segments": batch.segments, "positions": batch.positions, "corpora": flags}


def _text_of(record: str | dict[str, Any], field: str) -> str:
    if isinstance(record, str):
        return record
    if isinstance(record.get(field), bytes):  # A member of a tar, or a binary column.
        return record[field].decode()
    if not isinstance(record.get(field), str):
        raise xt.DataError(f"The record {record!r:.80} has no text in {field!r}. Name its field with dataset.field=...")
    return record[field]
