"""Hugging Face models for the tests of `parallel.tensor`, and the plain loop that they are checked against."""

import torch

import xltrain as xt
from tests.distributed.models import ADAMW, whole
from tests.support import engine, quietly

CLIP = 0.5
MODELS = {
    "tied Llama": {"kind": "Llama", "tie_word_embeddings": True},
    "Qwen3": {"kind": "Qwen3"},
    "uneven Llama": {
        "kind": "Llama",
        "tie_word_embeddings": True,
        "vocab_size": 61,
        "intermediate_size": 37,
        "pad_token_id": 40,
        "attention_bias": True,
        "mlp_bias": True,
    },
}


class Language(xt.Task):
    def __init__(self, kind="Llama", dropout=0.0, **changes):
        import transformers

        super().__init__()
        sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
        config = getattr(transformers, f"{kind}Config")(**{"tie_word_embeddings": False, **sizes, **changes})
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.lm = transformers.AutoModelForCausalLM.from_config(config).train()
        for layer in self.lm.model.layers if dropout else ():
            layer.mlp.register_forward_hook(lambda mlp, _, out: torch.dropout(out, dropout, mlp.training))

    def step(self, batch):
        logits = self.lm(input_ids=batch).logits
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), batch[:, 1:].flatten())


def batches(sizes=(3, 2, 4, 4, 1, 3, 2)):
    """In steps of two, the last step has only one."""
    return list(torch.randint(61, (sum(sizes), 12), generator=torch.Generator().manual_seed(0)).split(sizes))


def plain_loop(task, data, per_step=2, optimizer=ADAMW):
    """The weights after one pass on one process, and the last gradient's norm."""
    optimizer = optimizer([param for param in task.parameters() if param.requires_grad])
    for start in range(0, len(data), per_step):
        optimizer.zero_grad()
        task.step(torch.cat(data[start : start + per_step])).backward()
        norm = torch.nn.utils.clip_grad_norm_(task.parameters(), CLIP)
        optimizer.step()
    return whole(task), float(norm)


def fit(task, data, val=None, resume=None, **settings):
    with quietly():
        run = engine(**{"optimizer": ADAMW, "max_epochs": 1, "gradient_clip_val": CLIP, **settings})
        result = run.fit(task, data, val, resume=resume)
    return whole(task), result
