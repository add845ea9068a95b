"""Parses the command line, and decides whether it is one run, a sweep, or another command. Start at `main.py`."""
