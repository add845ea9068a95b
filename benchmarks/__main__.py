"""Times xltrain against hand-written loops and other trainers, and prints Markdown tables."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import sys
from pathlib import Path
from time import monotonic

from benchmarks.harness import ROOT, Failed
from benchmarks.workloads import WORKLOADS, Options


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--repeats", type=int, help="timed runs of each contender (default: 5, or 1 with --smoke)")
    parser.add_argument("--only", metavar="TEXT", help="run the baselines, and the contenders whose names hold TEXT")
    parser.add_argument("--smoke", action="store_true", help="a hundredth of the work, to see that everything runs")
    parser.add_argument(
        "--xla-python", type=Path, default=ROOT / ".venv-xla/bin/python", help="a Python that has torch_xla"
    )
    given = parser.parse_args(arguments)
    if unknown := [name for name in given.workloads if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    repeats = given.repeats if given.repeats is not None else 1 if given.smoke else 5
    if repeats < 1:
        parser.error(f"--repeats {repeats} must be 1 or more")
    options = Options(repeats, given.smoke, given.only, given.xla_python.absolute())
    print(_machine(options), flush=True)
    status = 0
    for name in given.workloads or WORKLOADS:
        began = monotonic()
        try:
            print("\n" + "\n".join(WORKLOADS[name](options)), flush=True)
        except Failed as failure:
            print(f"\nThe workload {name} failed. {failure}", flush=True)
            status = 1
        print(f"[{name}: {monotonic() - began:.0f} s]", file=sys.stderr, flush=True)
    return status


def _machine(options: Options) -> str:
    processor, versions = platform.machine(), [f"Python {platform.python_version()}"]
    if (cpuinfo := Path("/proc/cpuinfo")).exists():
        names = [line.partition(": ")[2] for line in cpuinfo.read_text().splitlines() if line.startswith("model name")]
        processor = names[0] if names else processor
    for package in ("torch", "lightning", "accelerate", "pytorch-ignite"):
        try:
            versions.append(f"{package} {importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            versions.append(f"no {package}")
    runs = "A smoke run: its figures mean nothing." if options.smoke else f"Medians of {options.repeats} runs."
    return f"{processor}, {os.cpu_count()} cores; {', '.join(versions)}. {runs}"


if __name__ == "__main__":
    sys.exit(main())
