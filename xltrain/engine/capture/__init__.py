"""`engine.capture`: records a step once and replays it without its Python, as a CUDA graph or a compiled XLA graph.

A step runs in one of three ways. A *traced* step runs its Python while the device's `StepRecorder` notes what it does.
Two traces in a row that agree make a recording, and later steps of the same shapes are *replayed*. A step with an
*obstacle*, such as an `.item()`, can't be recorded, and runs *unrecorded*, as it would without the setting.

A replay is *stale* if the step's Python would by then have done something else. `guards.py` prevents that where it can
see the change. `capture.py` catches the rest by tracing again, before any weights or metrics leave the run.
"""
