"""What the CPU does by reading a value, and a device must do without: each against the CPU or a plain loop."""

import functools

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import xltrain as xt
from tests.ranks import on_ranks
from tests.support import SGD, Net, assert_same, engine, told, weights

DEVICES = [pytest.param("xla_cpu", marks=pytest.mark.xla), pytest.param("gpu", marks=pytest.mark.gpu)]
on_devices = pytest.mark.parametrize("device", DEVICES)


class CountsInGroups(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.3, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for param in group["params"]:
                param.sub_(param.grad * group["lr"] / group["count"])


OPTIMIZERS = {
    "adamw": functools.partial(optim.AdamW, lr=0.05, weight_decay=0.5),
    "sgd": functools.partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "dampened": functools.partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
    "nadam": functools.partial(optim.NAdam, lr=0.05),
    "adagrad": functools.partial(optim.Adagrad, lr=0.1, lr_decay=0.5),
    "own": CountsInGroups,
}


class Tagger(xt.Task):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Linear(4, 3)

    def step(self, batch):
        x, labels = batch
        mask = labels >= 0
        losses = nn.functional.cross_entropy(self.net(x), labels.clamp(min=0), reduction="none")
        # XLA would make `losses * mask` a selection, which keeps an empty batch's NaN out of the gradients.
        loss = (losses * (mask / mask.sum())).sum()
        return xt.Out(loss, weight=mask.sum(), metrics={"twice": 2 * loss})


def tagged(count, empty):
    generator = torch.Generator().manual_seed(0)
    made = [
        (torch.randn(8, 4, generator=generator), torch.randint(-1, 3, (8,), generator=generator)) for _ in range(count)
    ]
    return [(x, labels.fill_(-100) if at in empty else labels) for at, (x, labels) in enumerate(made)]


def plain_loop(make, batches, window):
    task = Tagger()
    optimizer = make(task.parameters())
    for at in range(0, len(batches), window):
        out = task.step([torch.cat(each) for each in zip(*batches[at : at + window], strict=True)])
        if out.weight:
            optimizer.zero_grad()
            out.loss.backward()
            nn.utils.clip_grad_norm_(task.parameters(), 0.5)
            optimizer.step()
    return task


@on_devices
@pytest.mark.parametrize(
    ("optimizer", "window", "settings"),
    [
        *((name, 1, {}) for name in OPTIMIZERS),
        ("adamw", 2, {"capture": True}),
        ("sgd", 1, {"capture": True}),
        ("sgd", 2, {"capture": True, "nonfinite": "skip"}),
        ("adamw", 1, {"nonfinite": "skip"}),
    ],
)
def test_batches_and_steps_of_weight_0_add_nothing(device, optimizer, window, settings):
    batches = tagged(8 * window, empty={0, 1, 4, 6, 7, 12, 13, 15} - {7 if window == 1 else None})

    def fit(accel):
        task = Tagger()
        options = {"optimizer": OPTIMIZERS[optimizer], "accumulate_grad_batches": window, "gradient_clip_val": 0.5}
        return task, engine(accel=accel, max_epochs=1, **options, **settings).fit(task, batches, batches)

    (task, result), (_, on_the_cpu) = fit(device), fit("cpu")
    assert_same(task, plain_loop(OPTIMIZERS[optimizer], batches, window), 1e-5)
    assert result.metrics == pytest.approx(on_the_cpu.metrics, abs=1e-5)
    assert result.skipped_steps == 0 and told(result) == []
    if "capture" in settings:
        assert result.capture["training"]["replayed"] >= 3


@on_devices
def test_a_nan_of_a_batch_that_has_weight_still_stops_the_run(device):
    batches = tagged(4, empty={2})
    batches[3][0].fill_(torch.nan)
    with pytest.raises(xt.NonFiniteError, match="At step 2, the loss"):
        engine(accel=device, max_epochs=1, accumulate_grad_batches=2).fit(Tagger(), batches)


@on_devices
def test_a_negative_weight_stops_the_run(device):
    task = Tagger()
    task.step = lambda batch: xt.Out(task.net(batch[0]).mean(), weight=-batch[1].abs().sum())
    with pytest.raises(xt.NonFiniteError, match="At step 1"):
        engine(accel=device, max_epochs=1).fit(task, tagged(2, ()))


def test_the_fused_adam_obeys_a_flag_without_reading_it():
    held, plain = Tagger(), Tagger()
    step, optimizer = xt.accel.Cpu().stepper(optim.AdamW(held.parameters()), False), optim.AdamW(plain.parameters())
    for batch, hold in zip(tagged(5, ()), [True, False, True, False, False], strict=True):
        for task in (held, plain):
            task.zero_grad()
            task.step(batch).loss.backward()
        step(torch.tensor(hold))
        if not hold:
            optimizer.step()
    assert_same(held, plain, 1e-6)


class Checkpointed(xt.Task):
    def __init__(self, call):
        super().__init__()
        self.stem, self.call = nn.Linear(4, 4), call
        self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(4, 4), nn.Dropout())])

    def step(self, x):
        return self.call(self.blocks[0], self.stem(x)).square().mean()


CALLS = {
    "non-reentrant": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "reentrant, without the generator": functools.partial(checkpoint, use_reentrant=True, preserve_rng_state=False),
    "without arguments": lambda block, x: checkpoint(lambda: block(x), use_reentrant=False),
}


@pytest.mark.xla
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_torchs_checkpoint_is_refused_before_the_first_update(call, recompute):
    task = Checkpointed(CALLS[call])
    before = task.stem.weight.detach().clone()
    with pytest.raises(xt.ConfigError, match=r"engine\.recompute"):
        engine(accel="xla_cpu", max_epochs=1, recompute=recompute).fit(task, [torch.ones(8, 4)])
    assert torch.equal(task.stem.weight.cpu(), before)


class Llama(xt.Task):
    def __init__(self):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        torch.manual_seed(0)
        self.model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=16, initializer_range=0.3, **sizes)
        )

    def logits(self, batch):
        same_document = batch.segments[:, None, :, None] == batch.segments[:, None, None, :]
        mask = torch.where(same_document.tril(), 0.0, torch.finfo(torch.float32).min)
        return self.model(batch.tokens, attention_mask=mask, position_ids=batch.positions, use_cache=False).logits

    def step(self, batch):
        return self.logits(batch).square().mean()


def packed():
    return xt.data.source([[1, 2, 3], [4, 5, 6, 7, 8]] * 8).pack(8).batch(1)


@pytest.mark.xla
def test_hugging_faces_gradient_checkpointing_is_refused():
    task = Llama()
    task.model.gradient_checkpointing_enable()
    with pytest.raises(xt.ConfigError, match=r"engine\.recompute"):
        engine(accel="xla_cpu", max_epochs=1).fit(task, packed())


@pytest.mark.xla
def test_the_advised_mask_keeps_packed_documents_apart_and_is_replayed():
    task, row = Llama(), next(iter(packed()))
    torch.testing.assert_close(task.logits(row)[:, 3:], task.model(row.tokens[:, 3:]).logits)
    result = engine(accel="xla_cpu", max_epochs=1, capture=True).fit(task, packed())
    assert result.capture["training"]["replayed"] >= 5 and told(result) == []


class Unreading(xt.accel.Accelerator):
    """Keeps figures as tensors, as a GPU does."""

    def keep(self, value):
        return value.detach().reshape(()).clone()

    def norm(self, tensors):
        return nn.utils.get_total_norm(tensors)


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_weight_0_adds_nothing_on_an_eager_device(window, precision):
    batches, tasks = tagged(24, empty={0, 1, 4, 6, 7, 18, 19, 21}), [Tagger(), Tagger()]
    options = {"optimizer": OPTIMIZERS["sgd"], "accumulate_grad_batches": window, "gradient_clip_val": 0.5}
    for accel, task in zip((Unreading(), "cpu"), tasks, strict=True):
        engine(accel=accel, max_epochs=1, precision=precision, **options).fit(task, batches)
    assert_same(*tasks, 1e-3)
    assert not torch.equal(tasks[0].net.bias, Tagger().net.bias)


def fit_with_empty_batches():
    task, options = Tagger(), {"optimizer": OPTIMIZERS["sgd"], "gradient_clip_val": 0.5}
    engine(accel=Unreading(), max_epochs=1, **options).fit(task, tagged(12, empty={0, 1, 4, 6, 7, 11}))
    return weights(task)


@pytest.mark.slow
def test_weight_0_adds_nothing_across_processes():
    expected = plain_loop(OPTIMIZERS["sgd"], tagged(12, empty={0, 1, 4, 6, 7, 11}), 2)
    for found in on_ranks(2, fit_with_empty_batches):
        assert_same(found, expected, 1e-5)


class NotesFlags(Unreading):
    flags = []

    def stepper(self, optimizer, must_hold, fuse=True):
        step = super().stepper(optimizer, must_hold, fuse)
        return lambda hold: (self.flags.append(hold), step(hold))


def fit_with_plain_weights():
    task = Net()
    engine(accel=NotesFlags(), max_epochs=1, optimizer=SGD).fit(task, [torch.arange(4) + at for at in range(4)])
    return NotesFlags.flags


@pytest.mark.slow
def test_processes_that_know_their_weights_wait_for_no_flag():
    assert on_ranks(2, fit_with_plain_weights) == [[None, None]] * 2
