"""A backward pass that calls the autograd engine directly, without the Python wrappers of `Tensor.backward`."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from xltrain._compat.private import shortcut


def make_backward() -> Callable[[Tensor, list[Tensor] | None], None]:
    """A function `backward(loss, inputs)` that does what `loss.backward(inputs=inputs)` does, but skips frozen inputs.

    The shortcut only buys speed. On an untested release of torch, the function calls `Tensor.backward`.
    """
    run_backward = shortcut("torch.autograd.graph:_engine_run_backward")
    # That wrapper hands the Python context to a device's autograd thread, and the CPU's backward pass has none.
    run_on_this_thread = shortcut("torch.autograd:Variable._execution_engine.run_backward")
    if shortcut("torch:Tensor._version") is None:
        run_on_this_thread = None
    one = torch.ones((), dtype=torch.float32, device="cpu")

    def backward(loss: Tensor, inputs: list[Tensor] | None) -> None:
        if inputs is not None:
            loss.backward(inputs=[param for param in inputs if param.requires_grad])
        elif run_backward and type(loss) is Tensor and loss.requires_grad and loss.is_floating_point():
            run, grad = run_on_this_thread, one
            # `one` is reused, unless a custom backward function has changed it in place.
            if not (run and loss.is_cpu and loss.dtype is grad.dtype and not loss.ndim) or grad._version:
                run, grad = run_backward, torch.ones_like(loss)
            run((loss,), (grad,), False, False, (), True, True)
        else:
            loss.backward()

    return backward
