"""`parallel=fsdp` on GPUs and the CPU, by torch's FSDP2. It is slow to import, so only a run that uses it does."""
