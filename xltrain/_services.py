"""All that a `Run` asks of the engine, which it does not know otherwise."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class EpochProgress:
    """How far an epoch has come, over all processes.

    Attributes:
        steps: The steps that it has made.
        samples: The samples that those have trained on.
        expected_steps: The steps that it is likely to have in all, or None if nothing tells yet.
        ended_by: None until its last step; then `length`, `steps` or `exhausted`.
    """

    steps: int = 0
    samples: int = 0
    expected_steps: int | None = None
    ended_by: str | None = None


class Services(Protocol):
    """`Run` explains each of these under the same name."""

    def writer(self) -> Any: ...

    def log(self, name: str, value: Any) -> None: ...

    def read_metric(self, name: str, reader: str) -> float: ...

    def direction(self, name: str) -> str | None: ...

    def data_version(self, name: str) -> int | None: ...

    def revalidated(self, name: str) -> dict[int, dict[str, float]] | None: ...

    def epoch_progress(self) -> EpochProgress: ...

    def after_hooks(self, action: Callable[[], object]) -> None: ...

    def request_stop(self, reason: str) -> None: ...

    def request_checkpoint(self, agreed: bool) -> None: ...

    def broadcast(self, item: T) -> T: ...

    def say(self, line: str) -> None: ...

    def warn(self, cause: str, text: str) -> None: ...
