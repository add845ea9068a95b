"""What the readers that run a copy of the user's DataLoader into a buffer have in common."""

from __future__ import annotations

from xltrain.data._buffer import Buffer
from xltrain.data._loaders import LoaderCopy
from xltrain.data.readers._base import Reader


class BufferedReader(Reader):
    """The buffer lasts for a pass. The copy may outlast it, for the sake of persistent workers."""

    _copy: LoaderCopy | None = None
    _buffer: Buffer | None = None

    def end(self) -> None:
        if self._buffer is not None:
            self._buffer.close()
        if self._copy is not None:
            self._copy.end_pass()

    def close(self, abruptly: bool = False) -> None:
        if self._copy is not None:
            self._copy.close(abruptly)
        if self._buffer is not None:
            self._buffer.close()

    def _refresh_workers(self) -> None:
        if self._copy is not None:
            self._copy.refresh_workers()
