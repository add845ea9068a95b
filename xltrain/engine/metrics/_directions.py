"""Which way each of a run's metrics improves."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from xltrain._utils import metric_direction
from xltrain.distributed.comm import Communicator


class Directions:
    """torchmetrics' `higher_is_better` decides for the metrics that an `eval_step` has returned; else the name does."""

    def __init__(self, comm: Communicator) -> None:
        self.declared: dict[str, str] = {}
        self._comm = comm

    def learn(self, objects: Mapping[str, Any]) -> None:
        """Note what torchmetrics' metrics and collections declare. All processes must call this."""
        metrics = dict(objects)
        for name, metric in objects.items():
            if hasattr(metric, "items"):
                metrics |= {f"{name}/{key}": member for key, member in metric.items()}
        flags = {name: getattr(metric, "higher_is_better", None) for name, metric in metrics.items()}
        # A process that had no batch has met none of them.
        for view in self._comm.all_gather(flags):
            self.declared |= {name: "max" if higher else "min" for name, higher in view.items() if higher is not None}

    def of(self, name: str) -> str | None:
        # A metric with a value for each class logs `name/0`, `name/1` and so on.
        return self.declared.get(name) or self.declared.get(name.rpartition("/")[0]) or metric_direction.of_name(name)
