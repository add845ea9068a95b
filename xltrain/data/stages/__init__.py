"""The stream stages: a data pipeline such as `records(...).map(f).shuffle(1000).pack(1024).batch(8)`.

A *chain* is such a pipeline, held by its last `Stage`. A *reader* is one DataLoader worker of one process, or a
process without workers; each runs the whole chain on its own shard of the data. A *pass* is one iteration.

Read `stream.py` for what users call, `stage.py` for what a stage is and how it resumes, and `position.py` for what a
checkpoint holds. `data/readers/seeking.py` runs a chain inside the engine.
"""
