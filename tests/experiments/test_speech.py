"""The speech recogniser and its bundled digits."""

import json
import os
import subprocess
import sys
from functools import cache, partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import xltrain as xt
from tests.support import CHECKOUT
from xltrain.data import source
from xltrain.experiments.speech import batches, short, text
from xltrain.experiments.speech.digits import digit_strings, utterance
from xltrain.experiments.speech.model import Recogniser

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def small_model():
    torch.manual_seed(0)
    return Recogniser(width=32, layers=2, dropout=0.0)


@quick
@given(st.text("abc", max_size=6), st.text("abc", max_size=6))
def test_edit_distance_matches_its_definition(said, heard):
    @cache
    def distance(one, other):
        if not one or not other:
            return len(one + other)
        changed = distance(one[1:], other[1:]) + (one[0] != other[0])
        return min(changed, distance(one[1:], other) + 1, distance(one, other[1:]) + 1)

    assert text.edit_distance(said, heard) == distance(said, heard)


@quick
@given(st.text(max_size=10))
def test_any_text_survives_its_tokens(said):
    tokens = text.encode(said)
    alignment = [each for token in tokens for each in (token, token, text.BLANK)]
    assert text.decode(text.collapse(alignment)) == said


@quick
@given(seed=st.integers(0, 999), outputs=st.integers(1, 12), width=st.integers(1, 4))
def test_the_tensor_forms_match_torchs_ctc_and_the_plain_edit_distance(seed, outputs, width):
    torch.manual_seed(seed)
    logits = (torch.randn(6, outputs, 4) * 5).requires_grad_()
    targets, target_lengths = torch.randint(1, 4, (6, width)), torch.randint(width + 1, (6,))
    lengths = torch.randint(outputs + 1, (6,))
    said = [row[:length] for row, length in zip(targets.tolist(), target_lengths, strict=True)]
    heard = [text.collapse(row[:length]) for row, length in zip(logits.argmax(-1).tolist(), lengths, strict=True)]
    distances = short.edit_distance(logits.argmax(-1), lengths, targets, target_lengths)
    assert distances.tolist() == list(map(text.edit_distance, said, heard))

    fits = torch.tensor([text.shortest_alignment(row) for row in said]) <= lengths
    scores, target_lengths = logits.log_softmax(-1), target_lengths * fits
    ours = short.ctc_loss(scores, lengths, targets, target_lengths)
    theirs = torch.nn.functional.ctc_loss(scores.transpose(0, 1), targets, lengths, target_lengths, reduction="none")
    gradients = [torch.autograd.grad(losses.sum(), logits, retain_graph=True) for losses in (ours, theirs)]
    torch.testing.assert_close((ours, gradients[0]), (theirs, gradients[1]), atol=1e-4, rtol=1e-4)


def test_padding_changes_neither_the_loss_nor_the_gradient():
    samples = [utterance("train", number) for number in range(3)]

    def loss_and_gradient(data):
        model = small_model()
        outs = [model.step(batch) for batch in data]
        loss = sum(out.loss * out.weight for out in outs) / sum(out.weight for out in outs)
        loss.backward()
        return loss.detach(), [parameter.grad for parameter in model.parameters()]

    alone = loss_and_gradient(source(samples).batch(1).pad())
    torch.testing.assert_close(
        loss_and_gradient(batches.batched(source(samples), 4800, [600])), alone, atol=1e-4, rtol=1e-4
    )


def test_the_error_rate_is_edits_over_characters_whatever_the_batches():
    model, samples = small_model().eval(), [utterance("val", number) for number in range(12)]
    heard = [model.predict_step(batch)[number] for number, batch in enumerate(source(samples).batch(1).pad())]
    said = [text.decode(sample["tokens"]) for sample in samples]
    metrics = xt.Engine(accel="cpu", progress=False).evaluate(model, digit_strings("val", 12))
    assert metrics["test/error_rate"] == pytest.approx(sum(map(text.edit_distance, said, heard)) / len("".join(said)))


@pytest.mark.slow
def test_it_learns_the_digits():
    torch.manual_seed(0)
    engine = xt.Engine(
        accel="cpu", optimizer=partial(torch.optim.AdamW, lr=5e-3), max_steps=200, gradient_clip_val=1.0, progress=False
    )
    model, samples = Recogniser(width=48, layers=2, dropout=0.0), [utterance("train", number) for number in range(200)]
    result = engine.fit(model, batches.batched(source(samples, shuffle=True), 1600, None))
    assert {(epoch["samples"], epoch["ended_by"]) for epoch in result.epochs[:-1]} == {(200, "exhausted")}
    assert engine.evaluate(model, digit_strings("val", 40))["test/error_rate"] < 0.10


def run_command(folder, *arguments):
    command = [sys.executable, "-m", "xltrain", "experiment=speech_dynamic", "hydra.run.dir=run", *arguments]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    finished = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=280)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return json.loads((folder / "run/summary.json").read_text())


@pytest.mark.slow
def test_the_command_trains_on_a_manifest_alone(tmp_path):
    folder = CHECKOUT / "experiments/speech/recordings"
    lines = [json.dumps({"wav": str(folder / f"{digit}.wav"), "txt": str(digit)}) for digit in range(10)]
    (tmp_path / "digits.jsonl").write_text("\n".join(lines))
    summary = run_command(tmp_path, "accel=cpu", "dataset=speech_manifest", "dataset.train.path=digits.jsonl")
    assert [(epoch["samples"], epoch["ended_by"]) for epoch in summary["epochs"]] == [(10, "exhausted")] * 3


@pytest.mark.xla
def test_xla_matches_the_cpu_and_compiles_nothing_new_once_each_bucket_has_been_seen():
    from torch_xla.debug import metrics

    class Counts(xt.Callback):
        compiles = []

        def on_epoch_end(self, run, ended_by):
            self.compiles.append(metrics.metric_data("CompileTime")[0])

    train, val = digit_strings("train", 20, buckets=(300, 600)), digit_strings("val", 5, buckets=(600,))

    def fit(accel, *callbacks):
        torch.manual_seed(0)
        model = Recogniser(width=8, layers=1)
        engine = xt.Engine(
            accel=accel, optimizer=partial(torch.optim.SGD, lr=0.01), max_epochs=3, callbacks=callbacks, progress=False
        )
        return engine.fit(model, train, val)

    on_xla, on_cpu = fit("xla_cpu", Counts()), fit("cpu")
    assert len(set(Counts.compiles[1:])) == 1
    assert on_xla.compile_report["cpu_fallbacks"] == {}
    for name in ("val/loss", "val/error_rate"):
        assert on_xla.metrics[name] == pytest.approx(on_cpu.metrics[name], rel=1e-4)
