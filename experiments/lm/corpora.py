"""Two corpora that come with Python: its library's source, and the prose of its language reference.

Both are read from the running Python, so they differ a little from one version of it to the next.
"""

from __future__ import annotations

import sysconfig
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import xltrain as xt

_DOCUMENT_CHARACTERS = 1000
_HELD_OUT_DOCUMENTS = 32


def code(held_out: bool) -> list[str]:
    """Stretches of the library's top-level modules. One module in 16 is `held_out`."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    if not paths:
        raise xt.DataError("This Python comes without its library's source. Use dataset=text with files of your own.")
    modules = [path.read_text("utf-8") for path in paths if _is_held_out(path.name) == held_out]
    return _kept([document for module in modules for document in _documents(module.split("\n\n"))], held_out)


def prose(held_out: bool) -> list[str]:
    """Stretches of the topics that `help()` shows. One stretch in 16 is `held_out`."""
    from pydoc_data.topics import topics

    # Topics quote each other at length, which would put held-out text into training.
    paragraphs = dict.fromkeys(paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    return _kept([document for document in _documents(paragraphs) if _is_held_out(document) == held_out], held_out)


def _documents(paragraphs: Iterable[str]) -> Iterator[str]:
    """Documents of about one size, so that a mixture's weights are roughly its shares of the tokens."""
    document = ""
    for paragraph in paragraphs:
        document += paragraph + "\n\n"
        if len(document) >= _DOCUMENT_CHARACTERS:
            yield document
            document = ""
    if document.strip():
        yield document


def _is_held_out(text: str) -> bool:
    return zlib.crc32(text.encode()) % 16 == 0


def _kept(documents: list[str], held_out: bool) -> list[str]:
    """A validation takes an even sample of what is held out, to stay short."""
    if not held_out:
        return documents
    return documents[:: max(1, len(documents) // _HELD_OUT_DOCUMENTS)][:_HELD_OUT_DOCUMENTS]
