"""Metrics that are no single number, such as a confusion matrix: kept whole in a file, and drawn for the trackers."""

from __future__ import annotations

import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from xltrain.storage.files import atomic_write

_SIDE = 512
"""A small matrix is enlarged to about this many pixels."""
_DARKEST = np.array([8, 48, 107])


def _array(matrix: Tensor) -> np.ndarray:
    if matrix.is_floating_point() and matrix.element_size() < 4:  # NumPy has no bfloat16.
        matrix = matrix.float()
    return matrix.numpy(force=True)


def save(path: Path, matrices: Mapping[str, Tensor]) -> None:
    """Write them by name, for `numpy.load`."""
    path.parent.mkdir(exist_ok=True)
    with atomic_write(path) as file:
        np.savez_compressed(file, **{name: _array(each) for name, each in matrices.items()})  # type: ignore[arg-type]


def heat_map(matrix: Tensor) -> bytes:
    """A PNG with a row for each index of the first axis, white at 0 and darkest at the largest magnitude."""
    from PIL import Image

    values = np.abs(np.nan_to_num(_array(matrix).reshape(len(matrix), -1).astype(np.float32), posinf=0, neginf=0))
    shades = values[..., None] / (values.max() or 1)
    image = Image.fromarray((255 + shades * (_DARKEST - 255)).astype(np.uint8))
    width, height = (side * max(_SIDE // side, 1) for side in image.size)
    content = io.BytesIO()
    image.resize((width, height), Image.Resampling.NEAREST).save(content, "PNG")
    return content.getvalue()
