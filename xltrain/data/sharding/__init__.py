"""Finds out whether data shards itself among ranks and workers, so that a pass has every sample exactly once.

Under `shard="auto"` the readers call in here. Data that is the same everywhere is sharded by the engine, data that has
sharded itself is left alone, and where that stays unclear the run is refused with the setting that decides it.

| data | among ranks | among workers |
| --- | --- | --- |
| map-style | `samplers.py`, `datasets.py` | the DataLoader does it |
| streams | `stream_ranks.py`, by `stream_probe.py` | `stream_workers.py`, `hidden_workers.py` |

`duplicates.py` then checks the rest of the first pass. `rank_seeds.py` and `hidden_seeds.py` give the ranks of a
sharded stream different augmentations. "Group" always means the data-parallel group.
"""
