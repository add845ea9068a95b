"""The arguments: help, `new`, Hydra's flags, and the way to one run or a sweep."""
