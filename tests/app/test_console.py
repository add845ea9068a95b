import os

import xltrain as xt
from tests.support import Net, batches, engine


def test_the_epochs_line_has_every_loader_or_says_what_it_leaves_out(capsys):
    class Many(Net):
        def eval_step(self, batch):
            return xt.Out(self.loss(batch), metrics={"a": 1, "b": 2})

    data, task = batches(range(2)), Many()
    task.net[0].requires_grad_(False)
    engine(max_epochs=1, progress=True).fit(task, data, dict.fromkeys("stuvwxyz", data))
    out = capsys.readouterr().out
    assert all(f"val/{name}/loss" in out for name in "stuvwxyz")
    assert "(and 16 more)" in out
    assert "parameters: 41 (9 trained, 32 frozen)" in out


def test_libraries_do_not_flood_the_console(toy_project):
    module = """
import logging, warnings, torch, toy
def points():
    logging.getLogger("httpx").info("HTTP Request")
    logging.getLogger("mine").info("my own line")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.utils.data.DataLoader([1], num_workers=%d)
    warnings.showwarning(caught[0].message, UserWarning, "dataloader.py", 1)
    return toy.points()
"""
    toy_project.write("talks.py", module % (os.cpu_count() + 1))
    answer = toy_project.run("experiment=toy dataset.train._target_=talks.points ~dataset.train.size")
    assert "my own line" in answer.out and "workers share" in answer.out
    assert "HTTP Request" not in answer.out and "UserWarning" not in answer.err
