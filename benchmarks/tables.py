"""Puts measurements into Markdown."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import median

from benchmarks.harness import Runs
from benchmarks.ratios import paired

_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "compiles": ("compiles", "{:.0f}".format),
    "steps": ("most steps", "{:.0f}".format),
    "bits": ("worst bits a byte", "{:.3f}".format),
    "loaded": ("samples loaded", "{:,.0f}".format),
    "peak": ("peak memory", lambda size: f"{size / 2**20:.0f} MiB"),
    "share": ("on one device", "{:.3f}".format),
    "reserved": ("reserved", lambda size: f"{size / 2**20:.0f} MiB"),
    "first_pause": ("the first pause", "{:.2f} s".format),
    "before_saving": ("longest step before it", "{:.2f} s".format),
    "sending": ("time spent sending", "{:.0%}".format),
    "collectives": ("collectives", "{:.0f}".format),
    "bytes": ("their bytes", "{:,.0f}".format),
    "round_trips": ("round trips between hosts", "{:.0f}".format),
    "left": ("left over", "{:.0f}".format),
}
"""For a figure that a turn may report, its title and form. The table has its greatest value."""


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    if seconds >= 0.0009995:
        return f"{seconds * 1e3:#.3g}".rstrip(".") + " ms"
    return f"{seconds * 1e6:.0f} µs"


def comparison(runs: Sequence[Runs], unit: str) -> list[str]:
    """A row for each contender, against the first: in time, or in bytes if they have counted those."""
    if "bytes" in runs[0].turns[0]:
        baseline = max(runs[0].values("bytes"))
        rows = [
            {"": each.name, "ratio": f"{max(each.values('bytes')) / baseline:.3f}", **_figures(each)} for each in runs
        ]
    else:
        rows = [_cells(each, unit, is_baseline=each is runs[0]) for each in runs]
    header = list(dict.fromkeys(title for row in rows for title in row))
    return table(header, ([row.get(title, "") for title in header] for row in rows))


def _cells(runs: Runs, unit: str, is_baseline: bool) -> dict[str, str]:
    ratio = paired(runs.values(), runs.baseline_seconds)
    cells = {"": runs.name, "ratio": f"{ratio.median:.2f}", "95% interval": "", "overall": f"{ratio.overall:.2f}"}
    if ratio.interval and not is_baseline:
        cells["95% interval"] = "{:.2f} to {:.2f}".format(*ratio.interval)
    cells[unit] = duration(median(runs.values()))
    if "host" in runs.turns[0]:
        cells["the host's time"] = duration(median(runs.values("host")))
    cells |= _figures(runs)
    for figures in (runs.warm_up, runs.turns[0]):
        if "loss" in figures:
            cells["loss"] = f"{figures['loss']:.4f}"
    return cells


def _figures(runs: Runs) -> dict[str, str]:
    return {title: form(max(runs.values(name))) for name, (title, form) in _COLUMNS.items() if name in runs.turns[0]}


def update(pages: Sequence[Path], name: str, text: str) -> None:
    """Put `text` between the lines `<!-- bench: name -->` and `<!-- end -->`, or else at the last page's end."""
    start, end = f"<!-- bench: {name} -->\n", "<!-- end -->\n"
    for page in pages:
        before, found, rest = page.read_text(encoding="utf-8").partition(start)
        if found or page == pages[-1]:
            gap = "" if found else "\n"
            page.write_text(f"{before}{gap}{start}{text}\n\n{end}{rest.partition(end)[2]}", encoding="utf-8")
            return
