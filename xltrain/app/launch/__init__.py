"""Starts a job's processes, or joins those that torchrun or Slurm has started. Start at `start.py`."""
