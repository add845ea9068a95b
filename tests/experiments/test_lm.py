"""The language model, its corpora and its configs."""

import gzip
import json
import logging
import math
import subprocess
import sys

import pytest
import torch
import yaml
from torch.nn import functional as F

import xltrain as xt
from tests.support import CHECKOUT, curves, engine, summary
from xltrain.app import main
from xltrain.data import source
from xltrain.experiments.lm import batches, corpora
from xltrain.experiments.lm.task import LanguageModel

SMALL = ["dataset.length=16", "dataset.batch_size=8", "model.width=16", "model.layers=1", "callbacks.samples.tokens=4"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.root, "handlers", [])

    def run(*overrides):
        assert main(["experiment=lm", "accel=cpu", "hydra.run.dir=run", *SMALL, *overrides]) == 0
        return summary(tmp_path / "run")

    return run


def small_model():
    torch.manual_seed(0)
    return LanguageModel(width=16, layers=2, heads=2)


def loss_alone(task, document):
    """The summed loss of a document that has a row to itself."""
    tokens = torch.tensor([document])
    logits = task(tokens, torch.ones_like(tokens), torch.arange(len(document))[None])
    return F.cross_entropy(logits[0, :-1], tokens[0, 1:], reduction="sum").item()


def test_packing_does_not_change_a_documents_loss():
    task, documents = small_model(), [[5, 6, 7], [8, 9], [1, 2, 3, 4]]
    (batch,) = source(documents).pack(12).batch(2)
    out = task.step(batch)
    assert out.weight == 6
    assert out.loss.item() * 6 == pytest.approx(sum(loss_alone(task, each) for each in documents), rel=1e-5)


def test_a_token_does_not_see_later_ones():
    task, ones, places = small_model(), torch.ones(2, 4, dtype=torch.int64), torch.arange(4).expand(2, 4)
    first, second = task(torch.tensor([[1, 2, 3, 4], [1, 2, 9, 9]]), ones, places)
    assert torch.allclose(first[:2], second[:2], atol=1e-6) and not torch.allclose(first[2], second[2])


def test_each_corpus_and_the_whole_get_their_perplexity(tmp_path):
    texts, task = {"a": ["abc", "de"], "b": ["fghijklm"]}, small_model()
    for name, lines in texts.items():
        (tmp_path / name).write_text("\n".join(lines))
    data = batches.text_files({name: str(tmp_path / name) for name in texts}, True, 16, 2, None)
    metrics = engine().evaluate(task, data)
    sums = {name: sum(loss_alone(task, [*line.encode(), 256]) for line in lines) for name, lines in texts.items()}
    assert metrics["test/a/perplexity"] == pytest.approx(math.exp(sums["a"] / 5), rel=1e-4)
    assert metrics["test/b/bits_per_byte"] == pytest.approx(sums["b"] / 8 / math.log(2), rel=1e-4)
    assert metrics["test/perplexity"] == pytest.approx(math.exp(sum(sums.values()) / 13), rel=1e-4)


@pytest.mark.parametrize("corpus", [corpora.code, corpora.prose])
def test_held_out_text_is_not_trained_on(corpus):
    training, held_out = corpus(held_out=False), corpus(held_out=True)
    assert len(training) > 200 and len(held_out) > 10 and not set(training) & set(held_out)


def test_a_record_without_text_names_the_key(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"body": "words"}')
    with pytest.raises(xt.DataError, match=r"no text in 'text'.*dataset\.field"):
        list(batches.text_files(str(tmp_path / "a.jsonl"), True, 16, 2, None))


def test_the_largest_size_is_gpt2_small():
    config = yaml.safe_load((CHECKOUT / "conf/model/gpt2_small.yaml").read_text())
    with torch.device("meta"):
        task = LanguageModel(config["width"], config["layers"], config["heads"])
    weights = sum(each.numel() for each in task.parameters()) + (50_257 - 257) * config["width"]
    assert round(weights / 1e6) == 124


def test_the_experiment_trains_to_its_budget_and_shows_samples_and_shares(run, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = run("engine.max_tokens=2560", "engine.limit_val_batches=12", "schedule.warmup_steps=2")
    assert (result["steps"], result["reason"], result["metrics"]["train/tokens"]) == (20, "max_tokens", 2560)
    assert result["metrics"]["val/bits_per_byte"] < 7 and "val/prose/perplexity" in result["metrics"]
    assert {"data/share/code", "data/share/prose", "perf/tokens_per_second"} <= curves(tmp_path / "run").keys()
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert events.Tensors("samples/0/text_summary")[-1].tensor_proto.string_val[0].startswith(b"    def ")


@pytest.mark.slow
def test_the_experiment_as_it_comes_learns_both_corpora(tmp_path):
    command = [sys.executable, "-m", "xltrain", "experiment=lm", "accel=cpu", "hydra.run.dir=run"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=280)
    metrics = summary(tmp_path / "run")["metrics"]
    # Under one bit, the model would have seen the byte that it predicts.
    for name in ("val", "val/code", "val/prose"):
        assert 1 < metrics[f"{name}/bits_per_byte"] < 3.5


@pytest.mark.slow
def test_own_files_and_a_hugging_face_tokenizer(run, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"<end>": 0, "one": 1, "two": 2, "three": 3}, unk_token="<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained("words")
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress((json.dumps({"body": "one two three"}) + "\n").encode() * 50))
    (tmp_path / "b.txt").write_text("one two three\n" * 50)
    data = ["dataset=text", "dataset.train.path={a: a.jsonl.gz, b: '*.txt'}", "dataset.val.path=b.txt"]
    options = ["dataset.weights={a: 2, b: 1}", "dataset.field=body", "dataset.tokenizer=words", "optim.lr=0.03"]
    metrics = run(*data, *options, "engine.max_tokens=6000", "schedule.warmup_steps=2")["metrics"]
    assert metrics["val/perplexity"] < 1.2 and "val/bits_per_byte" not in metrics


@pytest.mark.xla
def test_nothing_compiles_after_the_first_validation(tmp_path):
    budget = ["engine.max_tokens=1536", "epoch.steps=4", "engine.limit_val_batches=6", "hydra.run.dir=run"]
    command = [sys.executable, "-m", "xltrain", "experiment=lm", "accel=xla_cpu", *SMALL, *budget]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=280)
    result = summary(tmp_path / "run")
    # The step, the evaluation and the sampling, all of which the first of the three validations has needed.
    assert (len(result["epochs"]), result["compiles"]) == (3, 3)
