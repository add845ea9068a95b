"""What an epoch is, and where in its epochs a run stands."""

from xltrain.epochs._policies import Exhaust, Length, Steps

__all__ = ["Exhaust", "Length", "Steps"]
