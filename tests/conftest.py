"""Settings that must be in place before Numba, JAX or a Hugging Face library is imported."""

import os
import threading
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(
    NUMBA_BOUNDSCHECK="1",
    # Numba's cache does not record whether bounds are checked, so checked kernels are kept apart.
    NUMBA_CACHE_DIR=str(Path(__file__).parents[1] / "build" / "checked-kernels"),
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="8",
    HF_HUB_DISABLE_TELEMETRY="1",
    OMP_NUM_THREADS="1",
)

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Give each test, and the processes it starts, an empty cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("INFEED_CACHE", str(folder))
    return folder


@pytest.fixture
def our_threads():
    """A function that lists the threads of this test's loaders. An earlier test may have left an iterator open."""
    before = set(threading.enumerate())
    return lambda: [thread for thread in threading.enumerate() if thread.name == "infeed" and thread not in before]


@pytest.fixture
def segment_calls(monkeypatch):
    """A list that grows whenever a model of Transformers attends by segment, other than on trial."""
    from infeed.integrations.transformers import attention, trial

    calls, plain = [], attention.attend
    monkeypatch.setattr(
        attention, "attend", lambda *given: calls.extend([1] * (not trial.ON_TRIAL.get())) or plain(*given)
    )
    return calls


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Under the oldest Transformers that the integrations take, a test ends where it feeds a trainer from a Loader."""
    try:
        return (yield)
    except ImportError as error:
        if "from a Loader needs transformers 5.25 or later, and this is 5.12" not in str(error):
            raise
        pytest.skip(str(error))
