import collections
import os

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile(
    "local",
    max_examples=30,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
    derandomize=bool(os.environ.get("CI")),
)
hypothesis.settings.register_profile(
    "thorough", hypothesis.settings.get_profile("local"), max_examples=600
)
hypothesis.settings.load_profile("local")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = collections.Counter()
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("sweep"):
            seen[item.function] += 1
            if seen[item.function] % 5 != 1:
                item.add_marker(pytest.mark.sweep)


@pytest.fixture
def standard_promotion():
    """For tests that run other libraries' code, which need not pass the strict settings."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="module")
def _free_executables():
    # Each executable maps memory of its own, and a process may hold only so many mappings.
    yield
    jax.clear_caches()
