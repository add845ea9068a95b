"""What was written against release 477ae4a still works: its names, arguments, config keys and examples."""

import json
from pathlib import Path

import pytest

from tests.released import interface
from tests.support import At, Net, batches, engine
from tests.test_docs import run_page

STORED = Path(__file__).with_name("stored")
NEW_DEFAULTS = {
    ("xltrain.callbacks.Checkpoint", "mode"),
    ("xltrain.callbacks.EarlyStopping", "mode"),
    ("xltrain.callbacks.EMA", "buffers"),
}
"""Changed on purpose. CHANGELOG.md has an entry for each."""


def by_position(parameters):
    return [name for name, (kind, *_) in parameters.items() if kind.startswith("POSITIONAL")]


def test_every_public_name_takes_the_arguments_that_it_took():
    released, present = json.loads((STORED / "python.json").read_text()), interface.python_names()
    assert released.keys() - present.keys() == set()
    for name, before in released.items():
        now = present[name]
        assert by_position(now)[: len(by_position(before))] == by_position(before), name
        for parameter, (_, *default) in before.items():
            assert parameter in now, f"{name} has lost {parameter}"
            if default and (name, parameter) not in NEW_DEFAULTS:
                assert now[parameter][1:] == default, f"{name} has another default for {parameter}"
        if before:
            needed = [key for key, (kind, *default) in now.items() if not default and not kind.startswith("VAR")]
            assert set(needed) <= before.keys(), f"{name} needs a new argument"


def test_a_run_has_its_attributes():
    names = "device epoch loader optimizers rank run_dir stage step task total_steps world_size writer"
    missing = []
    look = At(1, lambda run: missing.append([name for name in names.split() if not hasattr(run, name)]))
    engine(max_steps=1, callbacks=[look]).fit(Net(), batches(range(2)))
    assert missing == [[]]


def test_every_config_file_has_the_keys_that_it_had():
    released, present = json.loads((STORED / "config.json").read_text()), interface.config_keys()
    assert released.keys() - present.keys() == set()
    assert [(file, key) for file, keys in released.items() for key in keys if key not in present[file]] == []


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(STORED.glob("manual/*.txt")), ids=lambda page: page.stem)
def test_the_released_manuals_examples_run(page, tmp_path):
    status, output = run_page(page, tmp_path)
    assert status == 0, output
