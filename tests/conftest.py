import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import xltrain as xt
from tests import ranks

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("xla") and importlib.util.find_spec("torch_xla") is None:
        pytest.skip("needs torch_xla: run `make test-xla`")
    if item.get_closest_marker("xla"):
        xt.Engine(accel="xla_cpu")  # Autograd takes no new device after its first use, which may be on the CPU.
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("xla") and os.environ.get("XLTRAIN_REQUIRE_XLA") == "1":
        report.outcome, report.longrepr = "failed", f"An XLA test was skipped: {report.longrepr}"
    return report


@pytest.fixture(
    params=["cpu", pytest.param("xla_cpu", marks=pytest.mark.xla), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def accel(request):
    """Runs a test on each runtime."""
    return request.param


@pytest.fixture(autouse=True)
def _no_process_left():
    yield
    ranks.end_all()
