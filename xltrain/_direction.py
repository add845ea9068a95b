"""Whether a metric's lowest or highest value is its best. Needs no torch."""

from __future__ import annotations

import re

from xltrain.errors import ConfigError

_HIGHER = re.compile(
    r"(acc|accuracy|ap|bleu|f|map|ndcg|precision|recall|top)\d+|acc|accuracy|ap|auc|auprc|auroc|bleu|chrf|dice|fbeta"
    r"|m?iou|jaccard|map|mcc|meteor|mrr|ndcg|precision|psnr|r2|recall|rewards?|rouge\w*|sacrebleu|ssim"
)
_LOWER = re.compile(r"bpb|bpc|cer|eer|fid|lpips|mae|mape|mse|nll|perplexity|ppl|rmse|wer")
_LOSS = re.compile(r"(err|error|loss)\d*|errors|losses")
# These turn a well-known metric into another quantity: `neg_mse`, `accuracy_drop`, `reward_std`.
_DERIVED = re.compile(
    r"change|delta|diff|difference|drop|entropy|free|gain|gap|improvement|inv|inverse|minus|neg|negative|reduction"
    r"|std|stderr|var|variance"
)


def of_name(name: str) -> str | None:
    """`"min"` or `"max"` if the last part of the name is well known, as `accuracy` and `MulticlassF1Score` are."""
    last = name.rpartition("/")[2]
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", " ", last)
    words = re.findall(r"[a-z0-9]+", f"{last} {spaced}".lower().replace("cross_entropy", "loss"))

    def has(pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.fullmatch, words))

    if has(_DERIVED) or last.startswith(("-", "1-")):
        return None
    if has(_LOSS):  # Also beside another word: `dice_loss`, `top5_error`.
        return "min"
    if has(_HIGHER) == has(_LOWER):
        return None
    return "max" if has(_HIGHER) else "min"


def required(direction: str | None, name: str, user: str) -> str:
    """The `direction` of the metric that `user` monitors, which was given no `mode`."""
    if direction is None:
        raise ConfigError(
            f"{user} monitors {name!r}, and neither that name nor a torchmetrics metric tells whether lower or higher "
            "is better. Give it mode=min or mode=max."
        )
    return direction


def doubt_about_mode(direction: str | None, name: str, mode: str, user: str) -> str | None:
    """A warning, if the `mode` that `user` was given takes the metric's worst value for the best."""
    if direction in (None, mode):
        return None
    extreme = {"min": "lowest", "max": "highest"}[mode]
    return (
        f"{user} has mode={mode}, so it takes the {extreme} {name} for the best. If that isn't meant, give it "
        f"mode={direction}."
    )
