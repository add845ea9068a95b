"""What a batch counts for when the step doesn't say, and runs in which nothing counts."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

import xltrain as xt
from tests.ranks import on_ranks
from tests.support import SGD, Net, assert_same, batches, engine, plain_loop, quietly, weights


class Tagger(xt.Task):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = torch.nn.Embedding(8, 8)

    def loss(self, batch):
        return cross_entropy(self.table(batch["input_ids"]).movedim(-1, 1), batch["labels"])

    def step(self, batch):
        return self.loss({"input_ids": batch["input_ids"], "labels": batch.pop("labels")})


def labelled(seed, shape):
    draws = torch.Generator().manual_seed(seed)
    ids, labels = torch.randint(8, (2, *shape), generator=draws)
    labels[torch.rand(shape, generator=draws) < 0.5] = -100
    labels[:2], labels[-1] = -100, 1
    return {"input_ids": ids, "labels": labels}


def in_parts(whole):
    return [{name: value[at : at + 2] for name, value in whole.items()} for at in range(0, 8, 2)]


def one_big_step(task, whole):
    task.loss(whole).backward()
    SGD(task.parameters()).step()
    return task


def accumulated(task, whole, count=4, **options):
    run = engine(max_steps=1, optimizer=SGD, accumulate_grad_batches=count, **options)
    loss = run.fit(task, lambda: in_parts(whole), lambda: in_parts(whole)).metrics["val/loss"]
    return weights(task), loss


@settings(max_examples=10)
@given(st.integers(0, 99), st.sampled_from([(8, 1), (8, 5), (8, 3, 3)]))
def test_batches_with_labels_add_up_to_one_big_batch(seed, shape):
    whole = labelled(seed, shape)
    plain, (trained, loss) = one_big_step(Tagger(), whole), accumulated(Tagger(), whole)
    assert_same(trained, plain, 1e-6)
    assert loss == pytest.approx(plain.loss(whole).item(), 1e-5)


def test_on_each_device_and_the_run_says_so(accel, capsys):
    whole = labelled(0, (8, 5))
    assert_same(accumulated(Tagger(), whole, accel=accel)[0], one_big_step(Tagger(), whole), 1e-6)
    assert capsys.readouterr().out.count("labels other than -100") == 1


def tagged_on_ranks():
    return accumulated(Tagger(), labelled(0, (8, 5)), 2)[0]


def test_on_two_processes():
    for trained in on_ranks(2, tagged_on_ranks):
        assert_same(trained, one_big_step(Tagger(), labelled(0, (8, 5))), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["GPT2LMHeadModel", "LlamaForCausalLM", "BertForMaskedLM"])
def test_only_a_causal_language_model_leaves_its_first_labels_out(kind):
    import transformers

    class Wraps(xt.Task):
        def __init__(self):
            super().__init__()
            model = getattr(transformers, kind)
            sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
            self.model = model(model.config_class(vocab_size=8, **sizes)).eval()

        def loss(self, batch):
            return self.model(**batch).loss

        step = loss

    task, whole = Wraps(), labelled(1, (8, 5))
    plain = one_big_step(copy.deepcopy(task), whole)
    with quietly():
        assert_same(accumulated(task, whole)[0], plain, 1e-6)


@pytest.mark.parametrize(
    ("rest", "has_loss"),
    [
        (lambda at: {"labels": torch.tensor([-100 * at])}, True),
        (lambda at: {"labels": torch.full((1, 1 + 9 * at), -1)}, True),
        (lambda at: dict.fromkeys(["labels", "input_ids"], torch.ones(1, 1 + 9 * at).long()), False),
    ],
    ids=["a class for each sample", "padded boxes", "no loss"],
)
def test_other_labels_leave_the_size_as_the_weight(rest, has_loss):
    task = Net()
    task.eval_step = lambda batch: xt.Out(batch["x"].mean() if has_loss else None, metrics={"x": batch["x"].mean()})
    assert engine().evaluate(task, [{"x": torch.tensor([1.0 * at]), **rest(at)} for at in (0, 1)])["test/x"] == 0.5


class CountsFrom(Net):
    def __init__(self, first):
        super().__init__()
        self.first = first

    def step(self, batch):
        return xt.Out(self.loss(batch), (batch >= self.first).sum())


@pytest.mark.parametrize(
    ("count", "options", "steps"),
    [(5, {}, "5 steps"), (300, {"log_every_n_steps": 999}, "100 steps"), (9, {"max_steps": 3}, "3 steps")],
)
def test_a_run_in_which_nothing_counts_is_an_error(accel, count, options, steps):
    with pytest.raises(xt.DataError, match=f"first {steps} has weight 0"):
        engine(accel=accel, max_epochs=9, **options).fit(CountsFrom(999), batches(range(count)))


def test_a_late_first_label_is_no_error():
    task = CountsFrom(7)
    engine(optimizer=SGD, epoch=xt.Steps(2), max_epochs=4).fit(task, batches(range(8)))
    assert_same(task, plain_loop(batches([7])), 1e-6)


def test_validation_data_in_which_nothing_counts_is_an_error():
    with pytest.raises(xt.DataError, match="val data has weight 0"):
        engine(max_epochs=1).fit(CountsFrom(5), batches([5]), batches(range(4)))


def test_a_run_that_skips_every_step_is_an_error():
    with quietly(), pytest.raises(xt.NonFiniteError, match="Nothing was trained in 3 steps"):
        engine(max_epochs=9, nonfinite="skip").fit(Net(), [torch.full((2,), torch.nan)] * 3)
