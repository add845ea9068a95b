"""Fine-tunes a Hugging Face causal language model on text files, which are streamed and never loaded whole."""

import glob
import math
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import xltrain as xt

IGNORED = -100


class LanguageModel(xt.Task):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        # from_pretrained returns a model in eval mode, which would train without dropout.
        self.model = AutoModelForCausalLM.from_pretrained(name).train()

    def step(self, batch: xt.data.Packed | Mapping[str, torch.Tensor]) -> xt.Out:
        if isinstance(batch, xt.data.Packed):
            targets = batch.tokens.masked_fill(batch.segments == 0, IGNORED)
            batch = {"inputs": batch.tokens[:, :-1], "targets": targets[:, 1:]}
        # Without a cache, the model reads its positions on the host, which makes a GPU or TPU wait in every step.
        # A row is one running text. To keep its documents apart, pass a 4-D attention mask made from batch.segments.
        logits = self.model(input_ids=batch["inputs"], use_cache=True).logits.float()
        targets = batch["targets"].flatten()
        total = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets, ignore_index=IGNORED, reduction="sum")
        count = (targets != IGNORED).sum()
        # Weighted by tokens, so that the result is the same however the blocks fall into batches.
        return xt.Out(total / count.clamp(min=1), weight=count)

    def finalize(self, metrics: dict[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(metrics["loss"])}

    def export(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        AutoTokenizer.from_pretrained(self.name).save_pretrained(folder)


def packed_text(path: str, tokenizer: str, block: int, shuffle: int = 0) -> xt.data.Stream:
    """Rows for `block` predictions from the files that match `path`, mixed in a buffer of `shuffle` rows.

    A text file's lines run on, without the blank ones. A record of JSON Lines or Parquet is a document in `text`.
    """
    tokenize = partial(_tokens_of, tokenizer=AutoTokenizer.from_pretrained(tokenizer))
    rows = xt.data.records(path, shuffle=shuffle > 0).map(tokenize, random=False).pack(block + 1)
    return rows.shuffle(shuffle) if shuffle else rows


def _tokens_of(record: str | dict[str, Any], tokenizer: Any) -> list[int]:
    encode = partial(tokenizer, add_special_tokens=False, verbose=False)
    if isinstance(record, str):
        return encode(record + "\n")["input_ids"]
    if not isinstance(record.get("text"), str):
        raise xt.DataError(f"The record {record!r:.80} has no field `text`. Rename its field, or change lm.py.")
    return [*encode(record["text"])["input_ids"], tokenizer.eos_token_id]


def text_blocks(path: str, tokenizer: str, block: int, shuffle: int = 0) -> xt.data.Stream:
    """Blocks of `block` tokens from the UTF-8 files that match `path`, mixed in a buffer of `shuffle` blocks.

    They overlap by a token. Stored runs name this function and need its order; new ones use `packed_text`.
    """
    files = sorted(glob.glob(path, recursive=True))
    if not files:
        raise xt.ConfigError(f"No file matches {path}. Give a text file, or a pattern such as 'corpus/*.txt'.")
    read = partial(_blocks_of, tokenizer=AutoTokenizer.from_pretrained(tokenizer), block=block)
    blocks = xt.data.source(files, shuffle=shuffle > 0).flat_map(read)
    return blocks.shuffle(shuffle) if shuffle else blocks


def _blocks_of(file: str, tokenizer: Any, block: int) -> Iterator[dict[str, torch.Tensor]]:
    """Every token of the file is a target once. The last block is padded, so that XLA sees one width."""
    end = tokenizer.eos_token_id
    tokens = [end]
    with open(file, encoding="utf-8-sig") as lines:
        for line in lines:
            tokens += tokenizer(line, add_special_tokens=False, verbose=False)["input_ids"]
            while len(tokens) > block:
                yield {"inputs": torch.tensor(tokens[:block]), "targets": torch.tensor(tokens[1 : block + 1])}
                del tokens[:block]
    spare = block - len(tokens)
    yield {
        "inputs": torch.tensor(tokens + [end] * spare),
        "targets": torch.tensor([*tokens[1:], end] + [IGNORED] * spare),
    }
