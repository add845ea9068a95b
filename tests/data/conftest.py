import pytest


@pytest.fixture(autouse=True)
def properties_resume_without_a_fork(request, monkeypatch):
    """They resume thousands of times, and each search for hidden state would fork this large process."""
    if request.node.get_closest_marker("hypothesis") or "seed" in request.fixturenames:
        monkeypatch.setattr("xltrain.data.stages.purity.run_in_fork", lambda action: None)
