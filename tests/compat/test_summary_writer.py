"""The override of a private method of torch's `SummaryWriter`."""

import pytest
from torch.utils.tensorboard import SummaryWriter

import xltrain as xt
from xltrain._compat.summary_writer import RedirectedSummaryWriter


def test_events_are_redirected_also_after_a_close(tmp_path):
    events = []
    writer = RedirectedSummaryWriter(str(tmp_path), events.append)
    for step in (1, 2):
        writer.add_scalar("x", 0.5, step)
        writer.close()
    assert [(event.step, event.summary.value[0].simple_value) for event in events] == [(1, 0.5), (2, 0.5)]
    assert not any(tmp_path.iterdir())


def test_without_the_method_it_warns(tmp_path, monkeypatch):
    monkeypatch.delattr(SummaryWriter, "_get_file_writer")
    with pytest.warns(xt.XltrainWarning, match="run.writer to other trackers relies on .*_get_file_writer"):
        RedirectedSummaryWriter(str(tmp_path), print)
