"""A release of Hydra or OmegaConf without one of the private names costs that feature, and says so."""

import logging
import os
import sys

import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from omegaconf import Container, OmegaConf

from xltrain._compat import hydra as compat
from xltrain._compat.patches import PATCHES
from xltrain.app import main

PRINT_LR = "experiment=mnist optim=sgd optim.lr=${vars.lr} vars.lr=0.5 --cfg job --resolve --package optim.lr"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level

    def command(arguments):
        try:
            return main(arguments.split()), "".join(capsys.readouterr())
        finally:
            root.handlers[:] = handlers  # `--info` sets up logging.
            root.setLevel(level)

    return command


@pytest.mark.parametrize(
    "step", ["_parse_overrides_and_create_caching_repo", "_load_single_config", "_compose_config_from_defaults_list"]
)
def test_a_missing_step_of_the_loader_is_named(run, monkeypatch, step):
    monkeypatch.delattr(ConfigLoaderImpl, step)
    status, text = run(PRINT_LR)
    assert status == 2 and f"ConfigLoaderImpl.{step}, which hydra-core" in text


@pytest.mark.parametrize("caller", ["load_configuration", "_compose_config_from_defaults_list"])
def test_a_loader_that_bypasses_a_step_gives_no_other_config(run, monkeypatch, caller):
    monkeypatch.setattr(ConfigLoaderImpl, caller, lambda *args: OmegaConf.create({"optim": {"lr": 1}}))
    status, text = run("experiment=mnist --cfg job")
    assert status == 2 and "The command line relies on" in text


def test_a_missing_flag_costs_only_itself(run, monkeypatch):
    assert "experiment/mnist" in run("experiment=mnist --info defaults")[1]
    monkeypatch.delattr(Hydra, "show_info")
    status, text = run("--info defaults")
    assert status == 2 and "--info relies on" in text
    assert run(PRINT_LR) == (0, "0.5\n")


def test_without_the_patch_configs_resolve_with_a_warning(run, monkeypatch):
    monkeypatch.setitem(PATCHES, "omegaconf:Container.gone", PATCHES[compat._RESOLVE])
    monkeypatch.setattr(compat, "_RESOLVE", "omegaconf:Container.gone")
    with pytest.warns(UserWarning, match="The limit on interpolations relies on"):
        assert run(PRINT_LR) == (0, "0.5\n")


def test_the_patch_is_undone_when_a_limit_is_reached(run, monkeypatch):
    original = Container.resolve_parse_tree
    monkeypatch.setattr("xltrain.app.config.limits.INTERPOLATIONS", 0)
    status, text = run(PRINT_LR)
    assert status == 2 and "hydra.run.dir cannot be resolved" in text
    assert Container.resolve_parse_tree is original
