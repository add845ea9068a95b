"""XLA, on TPUs or on simulated CPU devices. Start reading at `accelerator.py`.

XLA tensors are lazy: an operation is only traced, and a sync compiles and runs all that is pending as one graph.
torch_xla is imported only when an engine starts one of these accelerators.
"""
