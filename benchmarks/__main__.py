"""Times xltrain against hand-written loops and other trainers, and prints Markdown tables."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import importlib.util
import math
import os
import platform
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from time import monotonic

from benchmarks import tables
from benchmarks.contenders import Comparison
from benchmarks.harness import race
from benchmarks.processes import ROOT, Failed
from benchmarks.ratios import FEWEST_ROUNDS
from benchmarks.workloads import GROUPS, SLOW, WORKLOADS, Options, Unavailable


def main(arguments: list[str] | None = None) -> int:
    given = _parse(arguments)
    options = Options(given.smoke, given.xla_python.absolute())
    _show("machine", _machine(given.smoke), given.update)
    status = 0
    for name in given.workloads:
        began = monotonic()
        try:
            parts = [part for comparison in WORKLOADS[name](options) for part in _measured(comparison, given)]
        except Unavailable as reason:
            print(f"{name}. Skipped: {reason}\n", flush=True)
        except Failed as failure:
            print(f"The workload {name} failed. {failure}\n", flush=True)
            status = 1
        else:
            _show(name, "\n\n".join(parts), given.update)
        print(f"[{name}: {monotonic() - began:.0f} s]", file=sys.stderr, flush=True)
    return status


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    names = ", ".join([*WORKLOADS, *GROUPS])
    add("workloads", nargs="*", help=f"all, or some of {names}; by default all but {', '.join(SLOW)}")
    add("--only", action="append", metavar="TEXT", help="the rows whose names hold TEXT, and their baselines")
    add("--seconds", type=float, default=4, help="the time to spend on each row (default: %(default)s)")
    add("--rounds", "--repeats", type=int, default=FEWEST_ROUNDS, help="the fewest rounds (default: %(default)s)")
    add("--smoke", action="store_true", help="one small round, to see that everything runs")
    add(
        "--update",
        type=Path,
        nargs="?",
        const=ROOT / "docs/performance.md",
        metavar="PAGE",
        help="also write each table to PAGE (docs/performance.md), or to benchmarks/README.md if PAGE doesn't have it",
    )
    add("--xla-python", type=Path, default=ROOT / ".venv-xla/bin/python", help="a Python that has torch_xla")
    given = parser.parse_args(arguments)
    if "all" in given.workloads:
        given.workloads = list(WORKLOADS)
    given.workloads = [member for name in given.workloads for member in GROUPS.get(name, [name])]
    given.workloads = given.workloads or [name for name in WORKLOADS if name not in SLOW]
    for name in given.workloads:
        if name not in WORKLOADS:
            parser.error(f"there is no workload {name!r}; choose from {', '.join(WORKLOADS)}")
    if given.rounds < 1 or not 0 <= given.seconds < math.inf:
        parser.error("--rounds must be 1 or more, and --seconds 0 or more")
    if given.update and (given.smoke or not given.update.is_file()):
        parser.error("--update needs a page that exists, and figures that are not a smoke run's")
    if given.smoke:
        given.rounds, given.seconds = 1, 0
    return given


def _measured(comparison: Comparison, given: argparse.Namespace) -> Iterator[str]:
    """The comparison's caption, table and notes; nothing if none of its rows is wanted."""
    baseline, *others = comparison.contenders
    wanted = [each for each in others if any(text.lower() in each.name.lower() for text in given.only or [""])]
    present = [each for each in wanted if each.needs is None or importlib.util.find_spec(each.needs)]
    if present:
        rounds = min(given.rounds, comparison.most_rounds)
        runs = race([baseline, *present], rounds, given.seconds * comparison.time_share * len(present))
        caption = f"{comparison.caption} Rounds: {max(len(each.turns) for each in runs[1:])}."
        yield from (textwrap.fill(paragraph, 120) for paragraph in caption.split("\n\n"))
        yield "\n".join(tables.comparison(runs, comparison.unit))
    if present != wanted:
        absent = "; ".join(each.name for each in wanted if each not in present)
        yield f"Not installed: {absent}. The extra `bench` has them."


def _show(name: str, text: str, page: Path | None) -> None:
    if not text:
        return
    print(f"{text}\n", flush=True)
    if page:
        tables.update([page, ROOT / "benchmarks/README.md"], name, text)


def _machine(smoke: bool) -> str:
    versions = [f"Python {platform.python_version()}"]
    for package in ("torch", "lightning", "accelerate", "pytorch-ignite"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    line = f"{_processor()}, {os.cpu_count()} cores; {', '.join(versions)}."
    if smoke:
        line += " A smoke run: its figures mean nothing."
    return line


def _processor() -> str:
    with contextlib.suppress(FileNotFoundError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(": ")[2]
    return platform.machine()


if __name__ == "__main__":
    sys.exit(main())
