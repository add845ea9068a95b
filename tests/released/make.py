"""Makes stored/ with release 0.1.0. From the repository's root:

    git worktree add ../released 4bf5b5e
    PYTHONPATH=../released:. .venv/bin/python tests/released/make.py [NAME ...]

Each archive holds run folders that the release left on a SIGTERM, and `unbroken`, its run with no stop.
"""

import json
import platform
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import xltrain as xt
from tests.released import interface, programs
from tests.test_docs import BLOCK

HERE = Path(__file__).absolute().parent
RELEASE = Path(xt.__file__).absolute().parents[1]
STORED = HERE / "stored"
TEXT = {".csv", ".json", ".jsonl", ".log", ".yaml"}


def make_runs(name, folder):
    programs.train(name, folder / "unbroken")
    for stop in programs.STOPS:
        programs.train(name, folder / f"stopped-{stop}", stop)


def make_command(name, folder):
    shutil.copytree(HERE / "project", folder, dirs_exist_ok=True)
    arguments = programs.COMMANDS[name]
    programs.command(arguments.format(stop=0) + " hydra.run.dir=unbroken", folder)
    programs.command(arguments.format(stop=programs.COMMAND_STOP) + " hydra.run.dir=stopped", folder, status=143)


def make_sweep(name, folder):
    shutil.copytree(HERE / "project", folder, dirs_exist_ok=True)
    programs.command(programs.SWEEP, folder, status=1)


def make_manual():
    (STORED / "manual").mkdir(exist_ok=True)
    for page in [RELEASE / "README.md", *RELEASE.glob("docs/*.md")]:
        blocks = [block[0] for block in BLOCK.finditer(page.read_text(encoding="utf-8"))]
        if blocks:
            # Not .md, whose code a formatter would rewrite.
            (STORED / "manual" / f"{page.stem}.txt").write_text("\n\n".join(blocks) + "\n", encoding="utf-8")


def make_interface():
    for name, described in {"python": interface.python_names(), "config": interface.config_keys()}.items():
        lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in described.items())
        (STORED / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


def anonymise(folder):
    """Take this machine's name and paths out of the text files and the file names."""
    changes = {
        str(folder): "/project",
        str(HERE.parents[1]): "/repository",
        str(RELEASE): "/xltrain",
        sys.prefix: "/venv",
        f'"host": "{platform.node()}"': '"host": "host"',
    }
    for file in sorted(folder.rglob("*")):
        if file.suffix in TEXT:
            text = file.read_text(encoding="utf-8")
            for old, new in changes.items():
                text = text.replace(old, new)
            file.write_text(text, encoding="utf-8")
        elif file.name.startswith("events."):
            file.rename(file.with_name(file.name.replace(platform.node(), "host")))


def ownerless(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


MAKERS = {
    **dict.fromkeys(programs.LOADERS, make_runs),
    **dict.fromkeys(programs.COMMANDS, make_command),
    "sweep": make_sweep,
}


def main(names):
    if HERE.is_relative_to(RELEASE):
        sys.exit(f"xltrain comes from {RELEASE}, but must come from a checkout of the release.\n\n{__doc__}")
    make_manual()
    make_interface()
    for name in names or MAKERS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            MAKERS[name](name, folder)
            anonymise(folder)
            with tarfile.open(STORED / f"{name}.tar.xz", "w:xz") as archive:
                for path in sorted(folder.iterdir()):
                    archive.add(path, path.name, filter=ownerless)


if __name__ == "__main__":
    main(sys.argv[1:])
