"""Other libraries' private names exist, a missing one is named, and patches are undone."""

import importlib.util
import json

import pytest
import torch

import xltrain as xt
from tests.compat import scan
from xltrain._compat import patches, private


def marked(name):
    return pytest.param(name, marks=[pytest.mark.xla] if name.startswith("torch_xla") else [])


@pytest.mark.parametrize("name", map(marked, scan.looked_up()))
def test_the_installed_release_has_each_name(name):
    package = name.replace(":", ".").partition(".")[0]
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    private.required(name, "This test")


def test_no_other_package_uses_a_private_name():
    assert scan.outside_compat() == []


def test_a_missing_name_costs_its_feature():
    assert private.optional("torch.nn:_gone") is private.shortcut("torch._gone:name") is None
    with pytest.raises(
        xt.ConfigError, match=r"^engine.capture relies on torch.nn._gone, which torch 2\.\d+.* Do without"
    ):
        private.required("torch.nn:_gone", "engine.capture")


def test_shortcuts_are_taken_on_tested_releases_alone(monkeypatch):
    assert private.shortcut("torch:_foreach_norm") is torch._foreach_norm
    monkeypatch.setattr(torch, "__version__", "3.0.0")
    assert private.shortcut("torch:_foreach_norm") is None


@pytest.mark.parametrize("name", ["json:dumps", "json:JSONEncoder.encode", "json:JSONEncoder.__repr__"])
def test_a_patch_is_undone_after_an_error(name, monkeypatch):
    monkeypatch.setitem(patches.PATCHES, name, "This test")
    before = dict(vars(json)), dict(vars(json.JSONEncoder))
    with pytest.raises(ZeroDivisionError), patches.patched(name, lambda original: "replaced"):
        assert private.optional(name) == "replaced"
        raise ZeroDivisionError
    assert (dict(vars(json)), dict(vars(json.JSONEncoder))) == before
