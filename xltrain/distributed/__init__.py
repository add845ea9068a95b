"""Training on several processes or devices: how they communicate, and how they share a model.

`mesh` finds the processes and gives the communicators of `comm`. `factory` picks a `Strategy`: `ddp`, `fsdp`, or
`spmd` on XLA. This file imports nothing, as the command line uses `comm` before torch is imported.
"""
