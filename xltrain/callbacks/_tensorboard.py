"""TensorBoard as a callback, for a subclass that chooses which metrics it gets."""

from __future__ import annotations

from xltrain.hooks import Callback, Run


class TensorBoard(Callback):
    """Writes each metric to TensorBoard, in the place of `trackers.TensorBoard`, which goes on writing all else.

    A run with a folder needs neither to be listed. Subclass this one to filter or rename what TensorBoard shows.
    """

    def __init__(self) -> None:
        """It has no settings."""

    def on_log(self, run: Run, metrics: dict[str, float]) -> None:
        run.writer.add_metrics(metrics, run.step)

    def on_eval_end(self, run: Run, metrics: dict[str, float]) -> None:
        run.writer.add_metrics(metrics, run.step)
