"""Data for the engine: `Data` says how to read it, and the stream stages build it."""

from xltrain.data._source import Data
from xltrain.data.stages._padding import Padded
from xltrain.data.stages._stream import Stream, source, stream

__all__ = ["Data", "Padded", "Stream", "source", "stream"]
