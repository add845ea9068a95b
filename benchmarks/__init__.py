"""Times xltrain against hand-written loops and other trainers. Run `python -m benchmarks --help`."""
