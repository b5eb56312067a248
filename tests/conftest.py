import os

import hypothesis
import jax
import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share a GPU.
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
if jax.default_backend() != "cpu":
    # The references are in float64, and a GPU's float32 product by default keeps only 10 bits.
    jax.config.update("jax_default_matmul_precision", "highest")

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


def pytest_configure(config):
    """Modules, workers and later runs share their compilations, which are most of the time."""
    if hasattr(config, "cache"):
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture
def standard_promotion():
    """For tests that run other libraries' code, which need not pass the strict settings."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def subprocesses_on_cpus(monkeypatch):
    """Processes cannot share one GPU."""
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")


@pytest.fixture(autouse=True, scope="module")
def _free_executables():
    # Each executable maps memory of its own, and a process may hold only so many mappings.
    yield
    jax.clear_caches()
