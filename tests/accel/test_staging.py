"""The host memory that snapshots reuse. Here nothing is pinned; test_cuda.py does that."""

import contextlib
import io

import pytest
import torch

from xltrain.accel.cuda import StagingPool

KEEP = torch.preserve_format


@pytest.fixture
def pinned():
    return {}


@pytest.fixture
def staging(pinned):
    @contextlib.contextmanager
    def pin(address, size):
        pinned[address] = size
        yield
        del pinned[address]

    with contextlib.closing(StagingPool(pin)) as staging:
        yield staging
    assert not pinned


def test_memory_is_reused_but_never_while_a_copy_or_a_view_of_it_lives(staging, pinned):
    weight = torch.ones(100_001)
    staging.reserve([weight, weight, torch.ones(3)])
    held = staging.copy(weight, KEEP)[:5]
    assert pinned == {held.data_ptr(): weight.nbytes}
    other = staging.copy(weight.add_(1), KEEP)
    assert held.eq(1).all() and other.equal(weight) and other.data_ptr() not in pinned
    del held
    assert staging.copy(weight, KEEP).data_ptr() in pinned


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_a_copy_keeps_or_drops_the_layout_and_saves_its_own_bytes_only(staging, pinned, dtype):
    weight = torch.randn(65, 64, 8, 8).relu().to(dtype, memory_format=torch.channels_last)
    staging.reserve([weight, weight.clone()])
    kept, plain = staging.copy(weight, KEEP), staging.copy(weight, torch.contiguous_format)
    assert {kept.data_ptr(), plain.data_ptr()} == pinned.keys()
    assert kept.stride() == weight.stride() and kept.equal(weight) and plain.is_contiguous()
    torch.save(plain, file := io.BytesIO())
    assert file.tell() < weight.nbytes + 4096 and torch.load(io.BytesIO(file.getvalue())).equal(weight)
