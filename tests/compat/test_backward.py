"""Without torch's private names, the backward pass and the update take the public way to the same weights."""

import pytest
import torch
import torch._dynamo  # The first optimizer would import it, and it lists the names that the test removes.

from tests.support import SGD, Net, assert_same, batches, engine, plain_loop
from xltrain._compat import updates
from xltrain.engine import step


@pytest.mark.parametrize("change", ["renamed", "untested release"])
def test_a_private_name_that_is_gone_costs_only_its_shortcut(change, monkeypatch):
    if change == "renamed":
        monkeypatch.delattr("torch.autograd.graph._engine_run_backward")
    else:
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)("3.0.0"))
    for name, operator in (("divide_each", "div_"), ("multiply_each", "mul_")):
        monkeypatch.delattr(torch, f"_foreach_{operator}")
        monkeypatch.setattr(step, name, updates._foreach(f"torch:_foreach_{operator}", getattr(torch.Tensor, operator)))
    calls, backward = [], torch.Tensor.backward
    monkeypatch.setattr(torch.Tensor, "backward", lambda *args: calls.append(1) or backward(*args))
    data, task = batches(range(32), 8), Net()
    engine(optimizer=SGD, max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=0.1).fit(task, data)
    assert len(calls) == 4
    monkeypatch.undo()
    assert_same(task, plain_loop([data[:2], data[2:]], clip=0.1), 1e-6)
