import gc
from functools import lru_cache

import matplotlib
import numpy as np
import pandas as pd
import pytest
from hypothesis import settings
from threadpoolctl import ThreadpoolController

from linfer import runtime

matplotlib.use("agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def make_dataset(n=120, seed=0, levels=3):
    """Return `n` rows of simulated data.

    The columns are the continuous predictors x, z and age, the factors g (with `levels` levels) and h, weights w,
    exposure t, and the responses y (normal), k (count), b (0 or 1) and pos (positive).
    """
    return _simulate_dataset(n, seed, levels).copy()


@lru_cache(maxsize=8)
def _simulate_dataset(n, seed, levels):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=n), "z": rng.normal(size=n), "age": rng.integers(18, 80, n)})
    codes = rng.permutation(np.arange(n) % levels)
    data["g"] = np.array([chr(97 + i) if levels < 27 else f"g{i:04}" for i in range(levels)])[codes]
    data["h"] = rng.choice(["no", "yes"], n)
    data["w"], data["t"] = 1.0 * rng.integers(1, 5, n), rng.uniform(1, 5, n)
    eta = 0.5 * data.x - 0.2 * data.z + 0.3 * np.sin(codes)
    data["y"], data["k"] = 3 + eta + rng.normal(size=n), rng.poisson(np.exp(1 + eta))
    data["b"], data["pos"] = 1 * (rng.random(n) < 1 / (1 + np.exp(-eta))), rng.gamma(3, np.exp(eta) / 3)
    return data


def assert_fits_close(fit, expected, rtol=1e-6):
    np.testing.assert_allclose(fit.params, expected.params, rtol=rtol, atol=1e-10)
    np.testing.assert_allclose(fit.bse, expected.bse, rtol=rtol)


def pytest_collection_finish():
    """Exclude the imported modules and collected tests from later garbage collections."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def blas_controller():
    return ThreadpoolController().select(user_api="blas")


@pytest.fixture(autouse=True)
def limit_blas_threads(request, blas_controller):
    """Limit BLAS to one thread, unless the test has the marker `default_threads`.

    BLAS threads busy-wait, which makes some fits ten times slower when another process uses a core. linfer's thread
    pool would follow the BLAS limit, so it is fixed at its default size.
    """
    if request.node.get_closest_marker("default_threads"):
        yield
        return
    with runtime.settings(threads=runtime.get_thread_count()), blas_controller.limit(limits=1):
        yield


@pytest.fixture
def data():
    return make_dataset()


@pytest.fixture(autouse=True)
def close_figures():
    yield
    from matplotlib import pyplot

    pyplot.close("all")
