"""The progress bar in a notebook, and the profiler's account of the loader."""

import json
import re
import sys
import types

from tests.support import Net, batches, engine
from xltrain.callbacks import Profiler, profiler, progress


def as_a_notebook_shows(text):
    """A carriage return moves to the start of the line, and erases nothing."""
    lines = []
    for line in text.split("\n"):
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        lines.append(shown.rstrip())
    return lines


def test_a_notebook_has_one_line_that_updates_and_leaves_nothing_behind(monkeypatch, capsys):
    def output(shell):
        monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
        engine(max_epochs=2, progress=True, val_check_interval=3).fit(Net(), batches(range(4)), batches([1]))
        return capsys.readouterr().out

    monkeypatch.setattr(progress, "_BAR_SECONDS", 0)
    monkeypatch.setattr(progress, "format_duration", lambda seconds: "1s")
    plain, notebook = output(None), output(types.SimpleNamespace(kernel=object()))
    assert "\repoch 2/2: [##########..........] 2/4" in notebook and "\x1b" not in notebook and "\r" not in plain
    assert as_a_notebook_shows(notebook) == plain.split("\n")


def test_the_profiler_shows_the_time_in_the_loader(tmp_path, monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(profiler, "monotonic", lambda: clock[0])

    def slow():
        for batch in batches(range(6)):
            clock[0] += 3 * bool(task.run.step)
            read.append(task.run.step)
            yield batch

    class Timed(Net):
        def step(self, batch):
            clock[0] += 1
            return self.loss(batch)

    task, read = Timed(), []
    engine(max_epochs=2, run_dir=tmp_path, callbacks=[Profiler(1, 1, 2)]).fit(task, slow)
    seconds = 3 * sum(map(bool, read))
    share, took = re.search(r"the loader took (\d+)% of 12 steps: ([\d.]+) s", capsys.readouterr().out).groups()
    assert float(took) == seconds > 0 and int(share) == round(100 * seconds / (seconds + 12))
    (trace,) = tmp_path.glob("tensorboard/profile/*.json")
    assert "loader" in {event.get("name") for event in json.loads(trace.read_text())["traceEvents"]}
