"""What one process of a job does: builds the task, the data and the engine, and runs the mode. Start at `modes.py`."""
