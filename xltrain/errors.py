"""The errors and the warning that xltrain raises."""

from __future__ import annotations

import signal


class XltrainError(Exception):
    """The base of xltrain's errors. Each gives the value, the rule and the remedy."""


class ConfigError(XltrainError, ValueError):
    """A setting or a request that cannot be carried out."""


class DataError(XltrainError, ValueError):
    """Data that cannot be read, or not as promised."""


class NonFiniteError(XltrainError):
    """A loss, a gradient or a weight is NaN or infinite. The text names the step, the tensor and the rank."""

    in_batch = False
    """Whether the step's batch held such values already."""


class StallError(XltrainError):
    """A loader or another process kept this one waiting for longer than `timeout`."""


class PeerError(XltrainError):
    """Another process of the run failed or went away."""


class CheckpointError(XltrainError):
    """A checkpoint could not be written, or uploaded at the run's end."""


class Interrupted(SystemExit):
    """SIGTERM, Ctrl-C, SIGHUP, SIGUSR1 or SIGUSR2 ended the run. Left uncaught, it exits with 128 plus its number.

    Args:
        signal_number: The signal, which is kept as `signal`.
    """

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.signal = signal.Signals(signal_number)


class XltrainWarning(UserWarning):
    """Something that the run survives but its owner should know. Given once per cause."""
