"""`compile` under `parallel=fsdp`, with a back end that traces both passes but generates no code."""

import functools

import pytest
import torch
from torch import nn

import xltrain as xt
from tests.distributed.models import UNEQUAL, Block, Deep, Routed, fit
from tests.ranks import on_ranks
from tests.support import SGD, assert_same

pytestmark = pytest.mark.slow


class Shifted(Block):
    """It reads a parameter that gets no gradient."""

    def forward(self, x):
        return super().forward(x) + self.shift.detach()


def shifted(kind=Deep):
    task = kind()
    for block in task.blocks:
        block.__class__, block.shift = Shifted, nn.Parameter(torch.ones(1, 5))
    return task


def compiled_beside_eager():
    graphs, aot_eager = [], torch._dynamo.lookup_backend("aot_eager")

    def backend(graph, inputs):
        graphs.append(graph)
        return aot_eager(graph, inputs)

    torch.compile = functools.partial(torch.compile, backend=backend)
    equal, counts = list(torch.arange(20).view(5, 4)), []
    cases = [
        (shifted, equal, {"precision": "bf16"}),
        (Deep, equal, {"parallel": xt.Fsdp(blocks=[])}),
        (functools.partial(shifted, Routed), UNEQUAL, {"optimizer": functools.partial(SGD, weight_decay=0.1)}),
        (Routed, UNEQUAL, {"recompute": True}),
        (Deep, [torch.arange(2 + at // 2) for at in range(16)], {"recompute": True, "accumulate_grad_batches": 2}),
    ]
    for make, data, settings in cases:
        torch.compiler.reset()
        graphs.clear()
        settings = {"parallel": "fsdp", "optimizer": SGD, "val": None, "max_epochs": 1, **settings}
        task, plain = make(), make()
        assert_same(fit(task, data, compile=True, **settings)[0], fit(plain, data, **settings)[0], 1e-5)
        counts.append(len(graphs))
    task(torch.arange(30))
    assert len(graphs) == counts[-1], "a call outside a step is not compiled"
    torch.compiler.reset()
    assert_same(fit(task, equal, compile=True, **settings)[0], fit(plain, equal, **settings)[0], 1e-5)
    assert len(graphs) == counts[-1] + 1, "a later run compiles too"
    return counts


def test_compiled_blocks_share_a_graph_and_train_as_eager_ones():
    for counts in on_ranks(2, compiled_beside_eager):
        assert counts[:2] == [1, 1] and all(counts)


def hooked_beside_eager():
    torch.compile = functools.partial(torch.compile, backend="eager")
    found = []
    for compile in (True, False):
        task = Deep()
        task.blocks[1].up.register_forward_hook(lambda module, args, output: 2 * output)
        found.append(fit(task, [torch.arange(4)] * 2, None, parallel="fsdp", optimizer=SGD, compile=compile)[0])
    assert_same(*found, 1e-5)


def test_a_block_with_a_hook_does_not_share_the_graph_of_one_without():
    on_ranks(2, hooked_beside_eager)
