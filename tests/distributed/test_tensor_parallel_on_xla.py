"""`parallel.tensor` on XLA's eight CPU devices."""

import re

import pytest

import xltrain as xt
from tests.distributed.split_models import MODELS, Language, batches, fit, plain_loop
from tests.support import At, assert_same
from xltrain.callbacks import EMA

pytestmark = pytest.mark.xla
ONE_LAYER = {"num_hidden_layers": 1}


def split(**layout):
    return {"accel": "xla_cpu", "parallel": xt.Fsdp(tensor=2, **layout)}


def shard_shape(tensor):
    from torch_xla.core.xla_model import wait_device_ops
    from torch_xla.distributed.spmd import XLAShardedTensor

    wait_device_ops()
    return tuple(XLAShardedTensor(tensor.detach()).local_shards[0].data.shape)


@pytest.mark.parametrize(("name", "shards"), [("tied Llama", 4), ("Qwen3", 1), ("uneven Llama", 2)])
def test_llama_and_qwen3_equal_one_plain_process(name, shards):
    data, task, shapes = batches([8, 8, 8, 8, 3]), Language(**MODELS[name], **ONE_LAYER), []

    def note_shapes(run):
        attention = task.lm.model.layers[0].self_attn
        query, output = attention.q_proj.weight, attention.o_proj.weight
        shapes.extend(map(shard_shape, (query, run.optimizers[0].state[query]["exp_avg"], output)))

    settings = {"accumulate_grad_batches": 2, "callbacks": [At(3, note_shapes)], **split(shards=shards)}
    found, _ = fit(task, data, **settings)
    expected, _ = plain_loop(Language(**MODELS[name], **ONE_LAYER), data)
    assert_same(found, expected, 1e-5)
    assert shapes == [(16, 32 // shards), (16, 32 // shards), (32 // shards, 16)]


def test_with_dropout_a_resume_is_exact_and_the_cpu_takes_the_run_over(tmp_path):
    def train(name, steps, **layout):
        task = Language("Qwen3", dropout=0.2, attention_dropout=0.2, **ONE_LAYER)
        settings = {"run_dir": tmp_path / name, "max_steps": steps, "callbacks": [EMA(0.5)], **layout}
        return fit(task, batches([8] * 4), None, "auto", **settings)[0]

    expected = train("unbroken", 4, **split())
    train("broken", 2, **split())
    assert_same(train("broken", 4, **split()), expected)
    assert_same(train("broken", 4), expected)


def test_a_checkpoint_of_another_layout_resumes_and_steps_are_replayed(tmp_path):
    data, build = batches([8] * 8), lambda: Language(**MODELS["tied Llama"], **ONE_LAYER)
    fit(build(), data, run_dir=tmp_path, max_steps=1, parallel="fsdp")
    found, result = fit(build(), data, None, "auto", run_dir=tmp_path, capture=True, **split())
    assert_same(found, plain_loop(build(), data, per_step=1)[0], 1e-5)
    assert result.capture["training"]["replayed"] > 0


def test_the_split_layers_outputs_are_annotated_for_the_compiler():
    import torch_xla

    task, graphs = Language(**ONE_LAYER), []
    mlp = task.lm.model.layers[0].mlp
    for layer in (mlp.up_proj, mlp.down_proj):
        layer.register_forward_hook(lambda _, __, out: graphs.append(torch_xla._XLAC._get_xla_sharding_spec(out)))
    fit(task, batches([8]), capture=False, **split(shards=1))
    assert [re.search(r"devices=\[(.*?)\]", each)[1] for each in graphs] == ["4,1,2", "4,1,1,2"]
    assert "forward" not in vars(mlp.up_proj)
