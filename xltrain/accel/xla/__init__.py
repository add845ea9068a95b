"""XLA, on TPUs or on CPU devices. torch_xla is imported only when an engine starts one of them."""
