import contextlib
import gc
import os
from unittest import mock

import hypothesis
import jax
import pytest

from jaxops.backends.cuda import readiness
from jaxops.training import dense_step
from tests.cuda import emulator

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share a GPU.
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


def pytest_addoption(parser):
    parser.addoption(
        "--xla-defaults",
        action="store_true",
        help="compile every test as a user's program is compiled, which takes up to twice as long",
    )
    parser.addoption(
        "--dense-step",
        action="store_true",
        help="have every table of a Trainer take the dense step if it can, and not the sparse one",
    )


def pytest_configure(config):
    """Compiling is most of the tests' time, so compilations are cheap, and are shared."""
    if not config.getoption("--xla-defaults"):
        _start_with_a_quick_compiler()
    if jax.default_backend() == "cpu":
        # A test that only lowers for a GPU would look for NVRTC, and a failure to find it would
        # also turn the emulated kernels off for all later tests.
        readiness.IS_WANTED = False
    else:
        # The references are in float64, and a GPU's float32 product by default keeps only 10 bits.
        jax.config.update("jax_default_matmul_precision", "highest")
    if hasattr(config, "cache"):
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        emulator.folder = config.cache.mkdir("cuda")


def _start_with_a_quick_compiler():
    """Has XLA spend little time on machine code, since most programs run once, on small arrays."""
    flags = [os.environ.get("XLA_FLAGS", ""), "--xla_cpu_parallel_codegen_split_count=1"]
    if jax.__version_info__ < (0, 11):  # Later versions have dropped the quicker emitters.
        flags.append("--xla_cpu_use_fusion_emitters=false")
    # XLA reads its flags once, when it starts. The tests' subprocesses must not inherit them.
    with mock.patch.dict(os.environ, XLA_FLAGS=" ".join(flags).strip()):
        jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    jax.config.update("jax_traceback_in_locations_limit", 0)


def pytest_runtest_setup(item):
    from tests.helpers import IS_EMULATING  # Importing it starts JAX's back ends.

    if IS_EMULATING and item.get_closest_marker("memory"):
        pytest.skip("the CPU's compiler does not show the memory of a GPU's forms")


def pytest_collection_finish():
    gc.freeze()  # The collector would scan the imported modules again and again.


@pytest.fixture
def fast_machine_code():
    """For tests that spend longer on running their programs than on compiling them."""
    was_disabled = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", was_disabled)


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


@pytest.fixture(autouse=True, scope="session")
def _forced_step(request):
    """The tests' tables are small, so left to choose, they would never reach a ring or a kernel."""
    with mock.patch.object(dense_step, "FORCED", request.config.getoption("--dense-step")):
        yield


@pytest.fixture(params=["sparse", "dense"])
def either_step(request, monkeypatch):
    monkeypatch.setattr(dense_step, "FORCED", request.param == "dense")


@pytest.fixture
def sparse_step(monkeypatch):
    monkeypatch.setattr(dense_step, "FORCED", False)


@pytest.fixture
def chosen_step(monkeypatch):
    monkeypatch.setattr(dense_step, "FORCED", None)


@pytest.fixture(autouse=True, scope="module")
def _free_executables():
    # Each executable maps memory of its own, and a process may hold only so many mappings.
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True, scope="session")
def _cuda_kernels_everywhere():
    """With `JAXOPS_KERNELS=cuda` and no GPU, every test runs on the emulated kernels."""
    from tests.back_ends import with_cuda_kernels
    from tests.helpers import IS_EMULATING

    with contextlib.ExitStack() as stack:
        if IS_EMULATING:
            stack.enter_context(with_cuda_kernels())
            stack.enter_context(emulator.with_a_gpus_branches())
        yield
