"""Makes a release's part of stored/, in a checkout of that release. From the repository's root:

    git worktree add ../released 477ae4a
    cp -r tests/released ../released/tests/
    (cd ../released && python -m tests.released.make 477ae4a [NAME ...])
    cp -r ../released/tests/released/stored tests/released/

Each archive holds run folders that the release left on a SIGTERM, and `unbroken`, its run with no stop.
The latest release also gives the manual's examples and the public interface.
"""

import json
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import xltrain as xt
from tests.released import interface, programs, programs_477ae4a
from tests.test_docs import BLOCK

HERE = Path(__file__).absolute().parent
RELEASE = Path(xt.__file__).absolute().parents[1]
STORED = HERE / "stored"
TEXT = {".csv", ".json", ".jsonl", ".log", ".yaml"}


def make_runs(name, folder):
    programs.train(name, folder / "unbroken")
    for stop in programs.STOPS:
        programs.train(name, folder / f"stopped-{stop}", stop)


def make_later_runs(name, folder):
    if name.startswith("chain"):
        programs_477ae4a.write_corpus(folder / "corpus")
    programs_477ae4a.train(name, folder / "unbroken")
    programs_477ae4a.train(name, folder / "stopped", programs_477ae4a.RUNS[name][-1])
    if name.startswith("remote"):
        shutil.rmtree(folder / "stopped")
        shutil.rmtree(folder / "unbroken-copy")


def make_command(name, folder):
    shutil.copytree(HERE / "project", folder, dirs_exist_ok=True)
    arguments = (programs.COMMANDS | programs_477ae4a.COMMANDS)[name]
    programs.command(arguments.format(stop=0) + " hydra.run.dir=unbroken", folder)
    programs.command(arguments.format(stop=programs.COMMAND_STOP) + " hydra.run.dir=stopped", folder, status=143)


def make_sweep(name, folder):
    shutil.copytree(HERE / "project", folder, dirs_exist_ok=True)
    programs.command(programs.SWEEP, folder, status=1)


def make_manual():
    shutil.rmtree(STORED / "manual")
    (STORED / "manual").mkdir()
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
        str(RELEASE): "/xltrain",
        sys.prefix: "/venv",
        f'"host": "{platform.node()}"': '"host": "host"',
    }
    for file in sorted(folder.rglob("*")):
        if file.suffix in TEXT and file.name != "manifest.json":
            text = file.read_text(encoding="utf-8")
            for old, new in changes.items():
                text = text.replace(old, new)
            file.write_text(text, encoding="utf-8")
        elif file.name.startswith("events."):
            file.rename(file.with_name(file.name.replace(platform.node(), "host")))
    for file in filter(Path.is_file, folder.rglob("*")):
        assert not [text for text in changes if text.encode() in file.read_bytes()], f"{file} names this machine"


def ownerless(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


MAKERS = {
    "4bf5b5e": {
        **dict.fromkeys(programs.LOADERS, make_runs),
        **dict.fromkeys(programs.COMMANDS, make_command),
        "sweep": make_sweep,
    },
    "477ae4a": {
        **dict.fromkeys(programs_477ae4a.RUNS, make_later_runs),
        **dict.fromkeys(["command", *programs_477ae4a.COMMANDS], make_command),
        "sweep": make_sweep,
    },
}
LATEST = "477ae4a"


def main(release, *names):
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=RELEASE, text=True)
    if not commit.startswith(release):
        sys.exit(f"xltrain comes from {RELEASE}, which is no checkout of {release}.\n\n{__doc__}")
    archives = STORED
    if release == LATEST:
        make_manual()
        make_interface()
        archives = STORED / release
        archives.mkdir(exist_ok=True)
    for name in names or MAKERS[release]:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            MAKERS[release][name](name, folder)
            anonymise(folder)
            with tarfile.open(archives / f"{name}.tar.xz", "w:xz") as archive:
                for path in sorted(folder.iterdir()):
                    archive.add(path, path.name, filter=ownerless)


if __name__ == "__main__":
    main(*sys.argv[1:])
