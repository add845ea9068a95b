"""Whether a metric's lowest or highest value is its best. Needs no torch."""

from __future__ import annotations

import re

from xltrain.errors import ConfigError

_HIGHER = re.compile(
    r"(acc|accuracy|m?ap|bleu|ndcg|precision|recall)\d*|auc|auprc|auroc|chrf|dice|f[12]|fbeta|m?iou|jaccard|mcc|meteor"
    r"|mrr|psnr|r2|rewards?|rouge\w*|sacrebleu|ssim"
)
_LOWER = re.compile(
    r"(err|error|loss)\d*|errors|losses|bpb|bpc|cer|eer|fid|lpips|mae|mape|mse|nll|perplexity|ppl|rmse|wer"
)
_QUALIFIER = re.compile(r"\d+|top\d*|[kl]|avg|average|ema|epoch|index|macro|mean|micro|rate|score|total|weighted")
# These turn a well-known metric into another quantity: `neg_mse`, `loss_improvement`.
_DERIVED = re.compile(r"change|delta|diff|drop|free|gain|gap|improvement|inv|inverse|minus|neg|negative|reduction|std")


def of_name(name: str) -> str | None:
    """`"min"` or `"max"` if the name's last word, less qualifiers, is well known: `dice_loss`, `MulticlassF1Score`."""
    *folders, last = name.split("/")
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", last.replace("IoU", "Iou")).lower().replace("cross_entropy", "loss")
    words = re.findall(r"[a-z0-9]+", re.split(r"@|_at_", spaced)[0])  # `fpr_at_95_recall` is no recall.
    if any(map(_DERIVED.fullmatch, words)) or last.startswith(("-", "1-")):
        return None
    nouns = [word for word in words if not _QUALIFIER.fullmatch(word)]
    if not nouns and any(word.startswith("top") for word in words):
        return "max"
    if nouns and _HIGHER.fullmatch(nouns[-1]):
        return "min" if "loss" in (nouns[0], *folders) else "max"  # As in `loss_dice`.
    # A loss may also come first: `loss_bbox`, `loss/total`, `perplexity_wiki`.
    return "min" if any(map(_LOWER.fullmatch, nouns[:1] + nouns[-1:])) or "loss" in folders else None


def require_direction(direction: str | None, name: str, user: str) -> str:
    """`direction`, which must be known, since the callback or scheduler `user` monitors `name` without a `mode`."""
    if direction is None:
        raise ConfigError(
            f"{user} monitors {name!r}, and neither that name nor a torchmetrics metric of the sanity run tells "
            "whether lower or higher is better. Give it mode=min or mode=max."
        )
    return direction


def mode_conflict(direction: str | None, name: str, mode: str, user: str) -> str | None:
    """A warning's text if the `mode` that `user` was given is the opposite of the metric's `direction`, else None."""
    if direction in (None, mode):
        return None
    extreme = {"min": "lowest", "max": "highest"}[mode]
    return (
        f"{user} has mode={mode}, so it takes the {extreme} {name} for the best. If that isn't meant, give it "
        f"mode={direction}."
    )
