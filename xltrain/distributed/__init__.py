"""Multi-process training. This file imports nothing, as `comm` is used before torch is imported."""
