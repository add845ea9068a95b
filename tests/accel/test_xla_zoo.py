"""Tiny models of the common kinds, with a short last batch on 8 devices: against the CPU, and across a resume."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import xltrain as xt
from tests.support import At, assert_same, engine, stop_at, told

pytestmark = [pytest.mark.xla, pytest.mark.slow]

WORDS, WIDTH, LENGTH = 12, 8, 4


class Gather(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH, padding_idx=0), nn.Linear(WIDTH, WORDS)
        self.cost = nn.Parameter(torch.rand(WORDS))

    def forward(self, ids):
        scores = self.head(self.words(ids)).log_softmax(-1)
        return -(scores.gather(-1, ids.flip(1).unsqueeze(-1)).squeeze(-1) * self.cost[ids].exp()).mean()


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 4, 3, padding=1, bias=False),
            nn.BatchNorm2d(4),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(16, WORDS),
        )

    def forward(self, ids):
        images = (ids[:, None, :, None] * 1.7 + ids[:, None, None, :] * 0.9).sin()
        return cross_entropy(self.layers(images), ids[:, 0])


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.cells = getattr(nn, kind)(WIDTH, WIDTH, batch_first=True)

    def forward(self, ids):
        return cross_entropy(self.head(self.cells(self.words(ids))[0][:, -1]), ids[:, 0])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.layers = nn.Transformer(WIDTH, 2, 1, 1, 16, dropout=0.0, batch_first=True)
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(LENGTH))

    def forward(self, ids):
        words = self.words(ids)
        states = self.layers(words, words, tgt_mask=self.causal, tgt_is_causal=True)
        return cross_entropy(self.head(states).flatten(0, 1), ids.flip(1).flatten())


HUGGING_FACE = {
    "gpt2": (
        "AutoModelForCausalLM",
        {"n_embd": WIDTH, "n_layer": 1, "n_head": 2, "n_positions": LENGTH, "bos_token_id": 0, "eos_token_id": 0}
        | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    ),
    "bert": (
        "AutoModelForMaskedLM",
        {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        | {"max_position_embeddings": LENGTH, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    ),
    "t5": (
        "AutoModelForSeq2SeqLM",
        {"d_model": WIDTH, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
        | {"decoder_start_token_id": 0},
    ),
}


class HuggingFace(nn.Module):
    def __init__(self, kind):
        super().__init__()
        import transformers

        head, sizes = HUGGING_FACE[kind]
        config = transformers.AutoConfig.for_model(kind, vocab_size=WORDS, use_cache=False, **sizes)
        self.model = getattr(transformers, head).from_config(config)

    def forward(self, ids):
        return self.model(input_ids=ids, attention_mask=(ids != 0).long(), labels=ids).loss


ZOO = {
    "gather": Gather,
    "cnn": Cnn,
    "gru": functools.partial(Recurrent, "GRU"),
    "lstm": functools.partial(Recurrent, "LSTM"),
    "transformer": Transformer,
    **{kind: functools.partial(HuggingFace, kind) for kind in HUGGING_FACE},
}


class Trains(xt.Task):
    def __init__(self, name):
        super().__init__()
        torch.manual_seed(0)
        self.net = ZOO[name]()

    def step(self, batch):
        return self.net(batch)


def token_batches(*sizes):
    """Rows of tokens, of which every third ends in padding."""
    ids = torch.randint(1, WORDS, (sum(sizes), LENGTH), generator=torch.Generator().manual_seed(1))
    ids[::3, -1] = 0
    return list(ids.split(sizes))


def fit(name, accel, *callbacks, run_dir=None, resume=None):
    # With the usual `eps`, Adam turns the rounding errors of gradients that are zero into whole steps.
    optimizer = functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3)
    settings = {"max_epochs": 3, "optimizer": optimizer, "callbacks": callbacks, "run_dir": run_dir}
    task = Trains(name)
    return task, engine(accel=accel, **settings).fit(task, token_batches(16, 16, 13), token_batches(11), resume=resume)


@pytest.mark.parametrize("name", ZOO)
def test_it_equals_the_cpu_resumes_exactly_and_stops_compiling(name, tmp_path):
    from torch_xla.debug import metrics

    compiles = []
    count = At([4, 9], lambda run: compiles.append(metrics.metric_data("CompileTime")[0]))
    found, result = fit(name, "xla_cpu", count)
    expected, on_cpu = fit(name, "cpu")
    assert_same(found, expected, 1e-4)
    assert result.metrics == pytest.approx(on_cpu.metrics, abs=1e-4)
    assert compiles[0] == compiles[1]
    assert told(result) == [] and result.compile_report["cpu_fallbacks"] == {}

    fit(name, "xla_cpu", stop_at(5), run_dir=tmp_path)
    resumed, resumed_result = fit(name, "xla_cpu", run_dir=tmp_path, resume="auto")
    assert_same(resumed, found)
    assert resumed_result.metrics == result.metrics
