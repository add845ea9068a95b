"""Puts measurements into Markdown."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from benchmarks.harness import Runs


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.0009995 else (1e6, "µs")
    return f"{seconds * scale:#.3g}".rstrip(".") + f" {unit}" if seconds < 999 else f"{seconds:.0f} s"


def spread(runs: Runs, figure: str = "seconds") -> str:
    """From the fastest run to the slowest, as a share of the median."""
    values = runs.values(figure)
    return f"{(max(values) - min(values)) / runs.median(figure):.0%}"


def comparison(runs: Sequence[Runs]) -> list[str]:
    """A row for each contender, against the first. A figure that all of them report gets a column."""
    shown = {
        "step_seconds": ("a step", duration),
        "compiles": ("compiles", "{:.0f}".format),
        "loaded": ("samples loaded", "{:,.0f}".format),
        "loss": ("loss after", "{:.4f}".format),
    }
    shown = {figure: column for figure, column in shown.items() if all(figure in each.results[0] for each in runs)}
    rows = [
        [
            each.name,
            duration(each.median()),
            spread(each),
            f"{each.median() / runs[0].median():.2f}",
            *(form(each.median(figure)) for figure, (_, form) in shown.items()),
        ]
        for each in runs
    ]
    return table(["", "median", "spread", "ratio", *(title for title, _ in shown.values())], rows)


def optimizer_share(plain: Runs, fused: Runs, ours: Runs) -> str:
    """Splits the gain on the plain loop into what that loop also gets from a fused optimizer, and the rest."""
    # Rounded first, so that the printed parts add up. Adding 0 turns -0.0 into 0.0.
    gain, optimizer = (round(1 - each.median() / plain.median(), 2) + 0 for each in (ours, fused))
    if gain <= 0:
        return f"xltrain gains nothing on the baseline here. A fused optimizer alone gains {optimizer:.2f}."
    return (
        f"xltrain gains {gain:.2f} on the baseline: {optimizer:.2f} through the fused optimizer, "
        f"and {gain - optimizer:.2f} through everything else."
    )
