"""What the server of `ranks` imports once, so that the processes that it forks need not. It starts no device."""

import contextlib
import importlib
import os

for name in (
    "hypothesis.strategies",
    "numpy.random",
    "pytest",
    "tests.support",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.testing",
    "torch.utils.tensorboard",
    "xltrain.callbacks",
    "xltrain.engine.fit",
    "xltrain.engine.inference",
    "xltrain.trackers",
):
    importlib.import_module(name)

if os.environ.get("PJRT_DEVICE") == "CPU":
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("torch_xla.distributed.spmd")
