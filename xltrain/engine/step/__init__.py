"""One step. `_update` is its tensor work, and `_stepper` the host's bookkeeping around that."""
