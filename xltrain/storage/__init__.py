"""A run's files: its folder on disk, and its remote copy under a URL.

For xltrain's own use. Nothing here imports torch, so that the command line can inspect a run quickly.
"""
