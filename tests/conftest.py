import gc
import os

import pytest
from support.devices import device_named

from gemmsmith import runtime
from gemmsmith.collector import paused_collector
from gemmsmith.errors import DeviceError

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # For child processes: tests already run side by side.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or JAX takes most of the card from the others.


def has_gpu():
    try:
        return not runtime.open_device(device="cuda").is_emulated
    except DeviceError:
        return False


def pytest_collection_modifyitems(items):
    needing = [item for item in items if item.get_closest_marker("gpu")]
    if needing and not has_gpu():
        for item in needing:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports PyTorch and Dask. Searching their objects for cycles took a tenth of the whole run."""
    with paused_collector():
        result = yield
    gc.freeze()
    gc.set_threshold(20_000)
    return result


@pytest.fixture
def device(request):
    return device_named(getattr(request, "param", "gfx942"))


@pytest.fixture(scope="session", autouse=True)
def _private_settings(tmp_path_factory):
    """One empty kernel cache, which parallel workers share, and none of the developer's own libraries."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GEMMSMITH_CACHE", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "kernels"))
        for name in ("LIBRARY", "RECORD", "CACHE_MIB", "WORKSPACE_MIB"):
            patch.delenv(f"GEMMSMITH_{name}", raising=False)
        yield
