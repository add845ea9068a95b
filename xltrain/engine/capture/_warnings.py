"""What a run says when `engine.capture` cannot do all that it was asked."""

from __future__ import annotations

from xltrain.accel._places import HUGGING_FACE_READS

_REMEDIES = {
    "attention_mask|masking_utils|attn_mask": HUGGING_FACE_READS,
    "torchmetrics": "Make the metric with validate_args=False, and call its update().",
    "reads a tensor": "Leave values as tensors, and use torch.where in place of an if.",
    "sends a tensor": "Make it once, as a buffer of the task.",
    "keeps count": "Adam and AdamW with their default kernel, SGD, and optimizers with capturable=True don't.",
    "in its batch": "Leave only tensors in the batch.",
    "random generator": "Draw on the device, as in torch.rand((), device=self.run.device).",
    "on_before_update": "Use gradient_clip_val, or on_update.",
    "": "Keep what changes in a buffer of the task, and change that in place.",
}


def unrecorded(obstacle: str, training: bool) -> str:
    remedy = next(text for signs, text in _REMEDIES.items() if any(sign in obstacle for sign in signs.split("|")))
    step = "training step" if training else "evaluation step"
    return (
        f"capture=true, but the {step} {obstacle}, so it runs unrecorded, with the same results. {remedy} "
        "Or set capture=false."
    )


def changed_between_steps(name: str, step: int) -> str:
    return (
        f"capture=true, but {name} was changed after step {step:,}, in mid-epoch, so the step is traced again after "
        "each such change, with the same results. Keep what changes in a buffer of the task, and change that in place."
    )


def too_many_shapes(limit: int) -> str:
    return (
        f"capture=true has recorded {limit} shapes of batch, which is its limit, so further ones run unrecorded. Pad "
        "to fewer shapes, with the buckets of xltrain.data's batch and pad stages or in collate_fn."
    )


def stale(last_checked: int, step: int, training: bool, obstacle: str) -> str:
    cause = f"it now {obstacle}" if obstacle else "it depends on something that capture can't watch, such as a file"
    suspects = f"The evaluation at step {step:,} may have replayed stale steps, so its metrics were dropped"
    if training:
        suspects = f"Steps {last_checked + 1:,} to {step:,} may have been replayed stale, so the weights were not saved"
    return (
        f"capture=true, but the step no longer does what was recorded: {cause}. {suspects}. Resume from the last "
        "checkpoint with capture=false, or keep what changes in a buffer of the task."
    )
