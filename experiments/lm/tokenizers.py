"""Text to token ids and back: as UTF-8 bytes, or with a Hugging Face tokenizer."""

from __future__ import annotations

from collections.abc import Sequence

import xltrain as xt


class Bytes:
    """Each byte is a token, and one more ends a document."""

    size = 257
    end = 256

    def encode(self, text: str) -> Sequence[int]:
        # JSON can spell half of a surrogate pair, which UTF-8 cannot.
        return text.encode(errors="replace")

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(token for token in tokens if token != self.end).decode(errors="replace")


class Pretrained:
    """The tokenizer with this `name` on the Hugging Face hub, or in that folder."""

    def __init__(self, name: str) -> None:
        try:
            from transformers import AutoTokenizer

            self._tokenizer = AutoTokenizer.from_pretrained(name)
        except (ImportError, OSError, ValueError) as error:
            raise xt.ConfigError(
                f"dataset.tokenizer={name} cannot be loaded: {error} It needs `pip install transformers`, and a "
                "folder or a name on the hub, such as openai-community/gpt2."
            ) from error
        ends = [each for each in (self._tokenizer.eos_token_id, self._tokenizer.sep_token_id) if each is not None]
        if not ends:
            raise xt.ConfigError(f"dataset.tokenizer={name} has no token to end a document with. Set its eos_token.")
        self.size, self.end = len(self._tokenizer), ends[0]

    def encode(self, text: str) -> Sequence[int]:
        whole = text.encode(errors="replace").decode()
        return self._tokenizer(whole, add_special_tokens=False, verbose=False)["input_ids"]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))


def load(name: str | None) -> Bytes | Pretrained:
    """The Hugging Face tokenizer of that `name`, or bytes for None."""
    if name is None:
        return Bytes()
    return Pretrained(name)
