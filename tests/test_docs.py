"""Runs the manual's examples, and checks its links.

A `python` or `bash` block that follows a line `<!-- tested -->` is run. One that follows `<!-- file: PATH -->` is saved
under that name. A page's blocks are taken in order, in one scratch folder: Python blocks share their names, and `cd`
lasts for the rest of the page.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.ranks import exit_code_of

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
OTHER_PAGES = [ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("experiments/*/README.md"))]
MARK = re.compile(r"^<!-- (?:tested|file: (?P<file>\S+)) -->$", re.MULTILINE)
BLOCK = re.compile(MARK.pattern + r"\s*^```(?P<language>\w+)\n(?P<code>.*?)^```$", re.MULTILINE | re.DOTALL)
PRELUDE = """
def _bash(code):
    import os, subprocess, sys, tempfile
    with tempfile.NamedTemporaryFile("r") as place:
        sys.stdout.flush()
        subprocess.run(["bash", "-euo", "pipefail", "-c", code + '\\npwd > "$0"', place.name], check=True)
        os.chdir(place.read().removesuffix("\\n"))

def _save(name, text):
    import pathlib
    pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
    pathlib.Path(name).write_text(text)
"""


def program(page):
    """The page's blocks as one Python program."""
    text = page.read_text(encoding="utf-8")
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == len(MARK.findall(text)), "a mark has no block after it"
    lines = [PRELUDE]
    for block in blocks:
        if block["file"]:
            lines.append(f"_save({block['file']!r}, {block['code']!r})")
        elif block["language"] == "python":
            # Blank lines in front make a traceback give the page's own line numbers.
            code = "\n" * text.count("\n", 0, block.start("code")) + block["code"]
            lines.append(f"exec(compile({code!r}, {str(page)!r}, 'exec'))")
        else:
            assert block["language"] == "bash", "only python and bash blocks can be run"
            lines.append(f"_bash({block['code']!r})")
    return "\n".join(lines)


def _run(code, folder, environment, log):
    os.chdir(folder)
    os.environ.update(environment, PATH=f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}")
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.path.insert(0, "")
    exec(code, vars(sys.modules["__main__"]))


def run_page(page, folder):
    with tempfile.NamedTemporaryFile("r") as log:
        return exit_code_of(_run, program(page), folder, dict(os.environ), log.name), log.read()


@pytest.mark.slow
def test_the_readmes_example_runs_in_a_python_that_has_imported_nothing(tmp_path):
    subprocess.run([sys.executable, "-c", program(ROOT / "README.md")], cwd=tmp_path, check=True, timeout=280)


@pytest.mark.parametrize("page", [p for p in PAGES if MARK.search(p.read_text("utf-8"))], ids=lambda page: page.name)
@pytest.mark.slow
def test_the_examples_run(page, tmp_path):
    status, output = run_page(page, tmp_path)
    assert status == 0, output


@pytest.mark.parametrize("last", ["```bash\nfalse\ntrue\n```", "```python\nassert kept == 2\n```"])
def test_a_broken_example_is_noticed(tmp_path, last):
    blocks = [
        "```python\nkept = 1\n```",
        "```bash\nmkdir a\ncd a\n```",
        "```python\nprint(kept, file=open('b', 'w'))\n```",
    ]
    page = tmp_path / "page.md"
    page.write_text("".join(f"<!-- tested -->\n{block}\n" for block in [*blocks, last]))
    assert run_page(page, tmp_path)[0] != 0
    assert (tmp_path / "a/b").read_text() == "1\n"


@pytest.mark.parametrize("page", PAGES + OTHER_PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name} links to {path}"
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_code_map_names_files_that_exist():
    paths = re.findall(r"`([\w/]+/[\w/]*|[\w/]+\.py)`", (ROOT / "docs/code-map.md").read_text(encoding="utf-8"))
    folders = ROOT, ROOT / "xltrain", ROOT / "xltrain/app"
    assert len(paths) > 50 and [path for path in paths if not any((each / path).exists() for each in folders)] == []
