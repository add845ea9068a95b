"""Batches, layers and optimizers that XLA would get wrong, or end the process on, without help."""

import contextlib
import functools
import inspect
from typing import NamedTuple

import pytest
import torch
from torch import nn

import xltrain as xt
from tests.support import SGD, At, Net, assert_same, batches, engine, quietly, told

pytestmark = pytest.mark.xla


class Applies(xt.Task):
    """Trains the layers that `make` builds, on the mean square of `compute(layers, batch)`."""

    def __init__(self, make, compute=lambda layers, batch: layers(batch)):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.compute = make(), compute

    def step(self, batch):
        return (self.compute(self.layers, batch) - 0.5).square().mean()


def equals_the_cpu(make_task, data, **settings):
    """Trains on both devices, compares, and gives the warnings on XLA."""
    settings = {"optimizer": SGD, "max_epochs": 2, **settings}
    found, expected = make_task(), make_task()
    result = engine(accel="xla_cpu", **settings).fit(found, data)
    on_cpu = engine(**settings).fit(expected, data)
    assert_same(found, expected, 1e-5)
    assert result.metrics == pytest.approx(on_cpu.metrics, abs=1e-5)
    return told(result)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


LOOKUPS = {
    "embedding": lambda table, ids: table(ids),
    "indexing": lambda table, ids: table.weight[ids],
    "gather": lambda table, ids: table.weight.gather(0, ids[:, None].expand(-1, 4)),
    "all rows but one, in 32 bits": lambda table, ids: table.weight[ids[1:].int()],
}


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_a_short_last_batch_goes_through_a_lookup(lookup):
    make = functools.partial(Applies, lambda: nn.Embedding(32, 4), LOOKUPS[lookup])
    assert equals_the_cpu(make, [torch.arange(rows) % 32 for rows in (64, 60)]) == []


def test_a_batch_may_hold_tensors_that_divide_and_ones_that_do_not():
    class Graph(NamedTuple):
        nodes: torch.Tensor
        edges: torch.Tensor
        num_samples: int = 1

    def compute(table, batch):
        return table(batch.nodes)[batch.edges]

    data = [Graph(torch.arange(16), torch.arange(5)), Graph(torch.arange(7), torch.arange(8) % 7)]
    equals_the_cpu(lambda: Applies(lambda: nn.Embedding(32, 4), compute), data)


def test_a_usual_batch_that_does_not_divide_gets_a_warning():
    with quietly():
        (warning,) = equals_the_cpu(Net, batches(range(60), 12), max_epochs=1)
    assert "12 rows" in warning and "multiple of 8" in warning


def first_output(layers, batch):
    return layers(batch)[0]


LAYERS = {
    "gru": (lambda: nn.GRU(4, 3, 1, True, True, 0.0, True), first_output),
    "lstm": (lambda: nn.LSTM(4, 3, batch_first=True, bidirectional=True), first_output),
    "attention": (lambda: nn.MultiheadAttention(4, 2, batch_first=True), lambda layer, x: layer(x, x, x)[0]),
    "convolution": (lambda: nn.Sequential(nn.Conv1d(2, 4, 3, groups=2), nn.ConvTranspose1d(4, 2, 2)),),
    "batch norm": (lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(2)),),
    "frozen batch norm": (lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(2).eval()),),
    "instance norm": (lambda: nn.InstanceNorm1d(2, affine=True, track_running_stats=True),),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_trains_as_on_the_cpu(kind):
    equals_the_cpu(lambda: Applies(*LAYERS[kind]), [noise(8, 2, 4)])


@pytest.mark.parametrize("subclassed", [False, True])
def test_a_gru_that_was_built_between_the_import_of_torch_xla_and_the_engine(subclassed):
    from torch_xla.experimental.gru import GRU

    class Own(GRU):
        def forward(self, inputs):
            return super().forward(inputs)

    forward, data = GRU.forward, [noise(8, 1, 4)]
    found, expected = (
        Applies(functools.partial(kind, 4, 3, batch_first=True), first_output)
        for kind in (Own if subclassed else GRU, nn.GRU)
    )
    for accel in ("xla_cpu", "xla_cpu", "cpu"):
        results = [
            engine(accel=each, optimizer=SGD, max_epochs=2).fit(task, data)
            for each, task in ((accel, found), ("cpu", expected))
        ]
        assert_same(found, expected, 1e-5)
        assert results[0].metrics == pytest.approx(results[1].metrics, abs=1e-5)
    assert GRU.forward is forward is not nn.GRU.forward and isinstance(found.layers, Own) == subclassed


def keeps_the_unbiased_variance():
    layer = nn.BatchNorm1d(1, momentum=1.0).to("xla")
    layer(torch.tensor([[0.0], [2.0]]).to("xla"))
    return layer.running_var.item() == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize("fails", [False, True])
def test_the_override_of_batch_norm_lasts_exactly_as_long_as_the_run(fails):
    def look(run):
        engine(accel="xla_cpu").validate(Net(), batches(range(8), 8))  # A run inside a run undoes nothing.
        seen.append(keeps_the_unbiased_variance())
        if fails:
            raise ZeroDivisionError

    seen, run = [], engine(accel="xla_cpu", optimizer=SGD, max_epochs=1, callbacks=[At(1, look)])
    assert not keeps_the_unbiased_variance()
    with pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext():
        run.fit(Net(), batches(range(8), 8))
    assert seen == [True] and not keeps_the_unbiased_variance()


class MakesItsOptimizerEarly(Net):
    def __init__(self, kind):
        super().__init__()
        self.optimizer = kind(self.parameters(), lr=0.1)

    def optimizers(self, make):
        return self.optimizer


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.Adagrad])
def test_an_optimizer_that_was_made_in_init_trains(kind):
    equals_the_cpu(lambda: MakesItsOptimizerEarly(kind), batches(range(16), 8))


def test_lists_of_parameters_and_their_hooks_and_attributes_survive_the_move():
    class Holds(Net):
        def __init__(self):
            super().__init__()
            self.decayed = [self.net[0].weight]
            self.net[0].weight.strength = 0.3
            self.net[0].bias.register_hook(lambda grad: grad * 3)

        def step(self, batch):
            return self.loss(batch) + sum(each.strength * each.square().sum() for each in self.decayed)

    equals_the_cpu(Holds, batches(range(16), 8))


def test_a_task_goes_back_to_the_cpu_with_its_optimizer():
    data, (moved, expected) = batches(range(16), 8), (MakesItsOptimizerEarly(torch.optim.Adagrad) for _ in range(2))
    for task, first in ((moved, "xla_cpu"), (expected, "cpu")):
        for accel in (first, "cpu"):
            engine(accel=accel, max_epochs=1).fit(task, data)
    assert_same(moved, expected, 1e-5)


@pytest.mark.parametrize("fault", ["outside the task", "held by a view"])
def test_an_optimizer_whose_parameter_stays_on_the_host_is_refused(fault):
    task = MakesItsOptimizerEarly(torch.optim.SGD)
    if fault == "outside the task":
        task.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(()))]})
    else:
        task.views = [task.net[0].weight.t(), task.net[0].weight[0]]
    with pytest.raises(xt.ConfigError, match=r"would not be trained.*inside optimizers\(\)"):
        engine(accel="xla_cpu", max_epochs=1).fit(task, batches(range(8), 8))


def test_trained_parameters_that_share_memory_are_refused():
    task = Net(width=3)
    task.net[-1].weight.data = task.net[0].weight.data.t()[:1]
    with pytest.raises(xt.ConfigError, match=r"^net.0.weight and net.3.weight .* same memory"):
        engine(accel="xla_cpu", max_epochs=1).fit(task, batches(range(8), 8))


class SharesTables(Net):
    def __init__(self):
        super().__init__()
        vectors, levels = torch.linspace(0, 1, 32).view(16, 2), torch.linspace(1, 2, 9)
        self.source, self.target = (nn.Embedding.from_pretrained(vectors) for _ in range(2))
        self.register_buffer("levels", levels)
        self.register_buffer("next_levels", levels[1:].expand(2, 8), persistent=False)

    def step(self, batch):
        return self.loss(batch) * (self.source(batch) + self.target(batch)).mean() * self.next_levels.mean()


def test_constants_that_share_memory_train_as_on_the_cpu():
    tasks = {accel: SharesTables() for accel in ("cpu", "xla_cpu")}
    for accel, task in tasks.items():
        assert told(engine(accel=accel, max_epochs=1).fit(task, batches(range(16), 8))) == []
    assert_same(*tasks.values(), 1e-5)


@pytest.mark.parametrize("change", [lambda task: task.levels.mul_(2), lambda task: task.target.weight.data.zero_()])
def test_a_change_of_a_constant_that_shares_memory_is_never_saved(change, tmp_path):
    options = {"max_epochs": 2, "run_dir": tmp_path, "callbacks": [At(3, lambda run: change(run.task))]}
    with pytest.raises(xt.ConfigError, match="has changed.* same memory"):
        engine(accel="xla_cpu", **options).fit(SharesTables(), batches(range(16), 8))
    assert torch.load(tmp_path / "checkpoints" / "last.pt")["step"] == 2


def test_the_warning_about_reads_gives_file_and_line():
    class Reads(Net):
        def step(self, batch):
            loss = self.loss(batch)
            self.line, self.high = inspect.currentframe().f_lineno, bool(loss > 1)
            return loss

    task = Reads()
    with quietly():
        (warning,) = told(engine(accel="xla_cpu", optimizer=SGD, max_epochs=1).fit(task, batches(range(96), 8)))
    assert f"at {__file__}:{task.line}:" in warning


@pytest.mark.slow
def test_a_pretrained_hugging_face_model_trains_and_its_read_is_traced_to_the_step(tmp_path):
    from transformers import AutoModelForCausalLM, GPT2Config

    config = GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0, use_cache=False)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    task = Applies(
        lambda: AutoModelForCausalLM.from_pretrained(tmp_path).train(),
        lambda model, ids: model(ids, attention_mask=torch.ones_like(ids)).logits,
    )
    data = [torch.arange(16).reshape(8, 2) % 8]
    with quietly():
        (warning,) = told(engine(accel="xla_cpu", optimizer=SGD, max_epochs=1).fit(task, data * 10, data))
    assert "transformers" in warning and f"called from {__file__}:" in warning and "attention_mask" in warning
