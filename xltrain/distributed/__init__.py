"""Training on several processes or devices: how they communicate, and how they share a model.

`mesh` finds the processes and gives the communicators of `comm`. `strategy_factory` picks a `Strategy`: `ddp`, `fsdp`,
or `spmd` on XLA. This file imports nothing, so that `comm` can be imported without torch.
"""
