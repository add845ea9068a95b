"""Runs a Hugging Face causal model on packed conversations, so that each has the loss that it would have alone.

Architectures differ in what they do with a mask, with positions and with their logits, and don't declare it. So each
shortcut is tried on a few tokens first, and is taken only if it gives the results of the model's own forward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig, AutoModelForCausalLM

import xltrain as xt
from xltrain.experiments.sft.loss import head_loss

_ATTENTION = "xltrain_packed"
_sdpa = AttentionInterface()["sdpa"]
_TRIAL_LENGTHS = [3, 5]
_UNSUPPORTED = (AssertionError, AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)
"""What models raise for arguments that they were not written for."""


def _packed_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Attention within each of the `packed_lengths`. Under a mask, its cost would be the square of their sum."""
    lengths = options.pop("packed_lengths", None)
    if lengths is None:
        return _sdpa(module, query, key, value, attention_mask, **options)
    parts = zip(query.split(lengths, 2), key.split(lengths, 2), value.split(lengths, 2), strict=True)
    return torch.cat([_sdpa(module, *part, None, **options)[0] for part in parts], 1), None


AttentionInterface.register(_ATTENTION, _packed_attention)
AttentionMaskInterface.register(_ATTENTION, AttentionMaskInterface()["sdpa"])


def load_without_dropout(name: str) -> Any:
    """The model in fp32 and in training mode, for methods that compare the probabilities of two forward passes."""
    config = AutoConfig.from_pretrained(name)
    text = config.get_text_config()
    rates = [
        key for key, value in text.to_dict().items() if type(value) is float and ("drop" in key or "jitter" in key)
    ]
    text.update(dict.fromkeys(rates, 0.0))
    return AutoModelForCausalLM.from_pretrained(name, config=config, dtype=torch.float32).train()


def _keep_head_whole(model: Any) -> None:
    """The chunked loss reads the head's weight, so `parallel.tensor` must not split it, nor a tied embedding."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    for name, module in model.named_modules():
        if module in ends:
            model.tp_plan.pop(name, None)


class PackedLoss:
    """The summed loss of `model` on a `Packed` batch. Make it while the model is on the CPU, in eval mode."""

    def __init__(self, model: Any) -> None:
        self._model, config = model, model.config.get_text_config()
        settings = config.to_dict()
        self._window = settings.get("sliding_window") or settings.get("attention_chunk_size")
        self._cap = settings.get("final_logit_softcapping") or settings.get("logits_soft_cap")
        self._scale = settings.get("logit_scale") or 1 / (settings.get("logits_scaling") or 1)
        tokens = torch.arange(10, 10 + sum(_TRIAL_LENGTHS)) % model.get_input_embeddings().weight.shape[0]
        self.chunks_logits = _holds(lambda: self._head_is_plain(tokens[None]))
        """If not, the model makes the logits of all tokens itself."""
        if self.chunks_logits and model.tp_plan:
            _keep_head_whole(model)
        with torch.no_grad():
            alone = torch.cat([self._states(part[None])[0] for part in tokens.split(_TRIAL_LENGTHS)])
        positions = torch.cat([torch.arange(length) for length in _TRIAL_LENGTHS])
        segments = (positions == 0).cumsum(0)
        self._takes_mask = self._keeps_apart(lambda: self._masked(tokens[None], segments[None], positions[None]), alone)
        self._takes_lengths = False
        if self._takes_mask and model.is_backend_compatible() and model.get_correct_attn_implementation(None) == "sdpa":
            model.set_attn_implementation(_ATTENTION)
            self._takes_lengths = self._keeps_apart(lambda: self._flat(tokens, positions, _TRIAL_LENGTHS), alone)
            if not self._takes_lengths:
                model.set_attn_implementation("sdpa")

    def __call__(self, batch: xt.data.Packed) -> Tensor:
        tokens, labels = batch.tokens["input_ids"], batch.tokens["labels"]
        if tokens.device.type in ("xla", "tpu"):  # Shapes must be static, so all tokens get logits.
            self._check_mask_suffices(tokens.shape[1])
            return self._loss(self._masked(tokens, batch.segments, batch.positions), labels)
        length = tokens.shape[1]
        if torch.compiler.is_compiling() and self._takes_mask and length <= (self._window or length):
            return self._labelled_loss(self._masked(tokens, batch.segments, batch.positions), labels)
        return self._unpadded_loss(batch)

    @torch.compiler.disable  # Each batch's lengths would compile it again.
    def _unpadded_loss(self, batch: xt.data.Packed) -> Tensor:
        is_token, fields = batch.segments > 0, batch.tokens
        tokens, labels, positions = fields["input_ids"][is_token], fields["labels"][is_token], batch.positions[is_token]
        starts = (positions == 0).nonzero()[:, 0].tolist()
        lengths = [end - start for start, end in zip(starts, [*starts[1:], len(tokens)], strict=True)]
        if self._takes_lengths and max(lengths) <= (self._window or len(tokens)):
            states = self._flat(tokens, positions, lengths)
        else:
            states = self._unpacked(tokens.split(lengths))
        return self._labelled_loss(states, labels)

    @torch.compiler.disable
    def _labelled_loss(self, states: Tensor, labels: Tensor) -> Tensor:
        labels = labels.flatten()
        labelled = (labels >= 0).nonzero()[:, 0]
        return self._loss(states.flatten(0, 1).index_select(0, labelled)[None], labels[None, labelled])

    def _loss(self, states: Tensor, labels: Tensor) -> Tensor:
        if self.chunks_logits:
            return head_loss(states, labels, self._model.get_output_embeddings(), self._scale, self._cap)
        targets = labels.flatten().clamp(min=-1)
        return F.cross_entropy(states.flatten(0, 1).float(), targets, ignore_index=-1, reduction="sum")

    def _states(self, tokens: Tensor, **inputs: Any) -> Tensor:
        """The last hidden states, or without `chunks_logits` the logits."""
        module = self._model.base_model if self.chunks_logits else self._model
        return module(input_ids=tokens, use_cache=False, **inputs)[0]

    def _masked(self, tokens: Tensor, segments: Tensor, positions: Tensor) -> Tensor:
        """The rows as they are, under a 4-D mask."""
        dtype, index = self._model.dtype, torch.arange(tokens.shape[1], device=tokens.device)
        visible = (segments[:, None, :, None] == segments[:, None, None, :]) & (index[:, None] >= index)
        mask = (~visible).to(dtype) * torch.finfo(dtype).min
        return self._states(tokens, attention_mask=mask, position_ids=positions)

    def _flat(self, tokens: Tensor, positions: Tensor, lengths: list[int]) -> Tensor:
        """All conversations in one row, without padding."""
        unused = tokens.new_ones((1, 1, 1, 1), dtype=torch.bool)  # Given a 4-D mask, the model builds none.
        return self._states(tokens[None], attention_mask=unused, position_ids=positions[None], packed_lengths=lengths)

    def _unpacked(self, conversations: Sequence[Tensor]) -> Tensor:
        """A padded row for each conversation, in groups of similar length. The result is as that of `_flat`."""
        groups: dict[int, list[int]] = {}
        for index, conversation in enumerate(conversations):
            groups.setdefault(len(conversation).bit_length(), []).append(index)
        states = {}
        for group in groups.values():
            rows = self._states(pad_sequence([conversations[index] for index in group], batch_first=True))
            states.update({index: row[: len(conversations[index])] for index, row in zip(group, rows, strict=True)})
        return torch.cat([states[index] for index in sorted(states)])[None]

    def _check_mask_suffices(self, length: int) -> None:
        name = type(self._model).__name__
        if not self._takes_mask:
            raise xt.ConfigError(
                f"A mask does not keep packed conversations apart in {name}, as with recurrent layers or ALiBi, and "
                "XLA needs packed rows for their fixed shape. Train it on a GPU or the CPU."
            )
        if self._window and length > self._window:
            raise xt.ConfigError(
                f"{name} attends within a window of {self._window} tokens, which the mask for packed rows of {length} "
                f"would override. Set dataset.length={self._window}, or train on a GPU or the CPU."
            )

    @torch.no_grad()
    def _head_is_plain(self, tokens: Tensor) -> bool:
        """Whether the logits are a linear layer's output for the last hidden states, with the known scale and cap."""
        head, seen = self._model.get_output_embeddings(), []

        def replace_output(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            large = torch.linspace(-100, 100, output.shape[-1]).to(output).expand_as(output)  # So that any cap shows.
            seen.extend([inputs[0], large.float()])
            return large.clone()

        with head.register_forward_hook(replace_output):
            logits = self._model(input_ids=tokens, use_cache=False).logits
        head_input, output = seen
        expected = self._cap * torch.tanh(output * self._scale / self._cap) if self._cap else output * self._scale
        hidden = self._model.base_model(input_ids=tokens, use_cache=False)[0]
        return type(head) is nn.Linear and self._close(head_input, hidden) and self._close(logits, expected)

    @torch.enable_grad()
    def _keeps_apart(self, run: Callable[[], Tensor], alone: Tensor) -> bool:
        """Whether two packed conversations give what they give `alone`, and the second has no gradient in the first."""
        embedded: list[Tensor] = []

        def track(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()

        def trial() -> bool:
            with self._model.get_input_embeddings().register_forward_hook(track):
                states, first = run()[0], _TRIAL_LENGTHS[0]
            (grad,) = torch.autograd.grad(states[first:, 0].sum(), embedded[0])
            return self._close(states, alone) and not grad.flatten(0, -2)[:first].any()

        return _holds(trial)

    def _close(self, found: Tensor, expected: Tensor) -> bool:
        tolerance = 1e-4 if self._model.dtype == torch.float32 else 5e-2
        return found.shape == expected.shape and bool((found - expected).norm() <= tolerance * expected.norm())


def _holds(trial: Callable[[], bool]) -> bool:
    try:
        return trial()
    except _UNSUPPORTED:
        return False
