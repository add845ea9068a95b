"""The training loop and its parts. This package is private: users reach it through `xltrain.Engine`.

`fit.py` builds a run from the `RunContext` of `context.py`. `loop.py` is the loop, and `step.py` one step of it.
"""
