"""Data for the engine: `Data` says how to read it, and the stream stages build it."""

from xltrain.data.spec import Data
from xltrain.data.stages.constructors import mix, records, source, stream
from xltrain.data.stages.packing import Packed
from xltrain.data.stages.padding import Padded
from xltrain.data.stages.stream import SeekingStream, Stream

__all__ = ["Data", "Packed", "Padded", "SeekingStream", "Stream", "mix", "records", "source", "stream"]
