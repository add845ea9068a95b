"""`engine.capture`: decides which steps the device may replay, and checks that they depend on tensors alone."""
