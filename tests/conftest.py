import gc
import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import xltrain as xt
from tests import ranks

# Libraries that would otherwise reach out by themselves. The processes that tests start inherit these.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    LITDATA_DISABLE_VERSION_CHECK="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would go through all that has been imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("xla") and importlib.util.find_spec("torch_xla") is None:
        pytest.skip("needs torch_xla: run `make test-xla`")
    if item.get_closest_marker("xla"):
        xt.Engine(accel="xla_cpu")  # Autograd takes no new device after its first use, which may be on the CPU.
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def required(tool):
    return os.environ.get(f"XLTRAIN_REQUIRE_{tool}") == "1"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped:
        lacks_xla = required("XLA") and item.get_closest_marker("xla")
        lacks_library = required("LIBRARIES") and "could not import" in str(report.longrepr)
        if lacks_xla or lacks_library:
            report.outcome, report.longrepr = "failed", f"A required test was skipped: {report.longrepr}"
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
