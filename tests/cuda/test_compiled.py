"""What NVRTC, ptxas and XLA's compiler for an H100 make of the CUDA kernels. Nothing is run."""

import contextlib
import functools
import pathlib
import re
import subprocess
import sys
from unittest import mock

import cases
import h100
import jax
import jax.numpy as jnp
import kernel_checks
import models
import pytest

import jaxops
from jaxops.backends.cuda import nvrtc, readiness, trial
from tests.helpers import MB, spec

pytestmark = [pytest.mark.h100, pytest.mark.usefixtures("standard_promotion")]

CASES = h100.every_case() | h100.mesh_cases()
MLPERF, WINDOW = "MLPerf's tables, `Trainer`", "`Trainer`, AdamW in a window of 4"
READY_ROWS, RAW_IDS = (f"Reference, `Trainer` on {x}" for x in ("ready rows", "raw ids"))
# The most temporaries, in MiB, and the most launches.
TARGETS = {
    "`lazy(adamw)`, one lookup": (10, 16),
    "Reference, `lazy(adam)`": (40, 10),
    "Reference, `exact(adamw)`": (40, 30),
    "Bags, `rowwise_adagrad`": (100, 16),
    "Bags, rounded bfloat16": (100, 18),
    "Bags, clipped `lazy(adamw)`": (100, 30),
    "Bags, `exact(adamw)`": (100, 38),
    "26 tables, `rowwise_adagrad`": (100, 50),
    MLPERF: (100, 35),
    "`accumulate_gradients(lazy(adamw), 4)`": (20, 60),
    WINDOW: (20, 60),
}
OTHERS = [
    "Bags, `Trainer`",
    RAW_IDS,
    "Raw ids with `min_count`, `exact(adamw)`",
    "Wide rows, `Trainer`",
    "float16, rounded `exact(adamw)`",
    "Ragged bags, `rowwise_adagrad`",
    "A stack of 8, `lazy(adamw)`",
    "`keep_sharded`, `lazy(adamw)`",
]


@contextlib.contextmanager
def collecting_ptx():
    found, to_ptx = set(), nvrtc.to_ptx

    def collect(source):
        found.add(to_ptx(source))
        return to_ptx(source)

    with (
        mock.patch.object(readiness, "IS_WANTED", True),
        mock.patch.object(nvrtc, "to_ptx", collect),
    ):
        yield found


@functools.cache
def compiled(name):
    with collecting_ptx() as ptx:
        return h100.compile_case(CASES[name]), ptx


@pytest.mark.parametrize("name", TARGETS)
def test_temporaries_and_launches(name):
    step, _ = compiled(name)
    assert step.temporaries <= TARGETS[name][0] * MB
    assert step.launches <= TARGETS[name][1]
    assert step.loops == step.count("conditional") == 0


@pytest.mark.parametrize(
    ("name", "launches", "loops"),
    [
        ("Bags on 8 replicas", 70, 0),
        ("Bags, split by rows", 70, 0),
        ("Bags, split by columns", 70, 0),
        ("131,072 ids, `keep_sharded`", 250, 4),
    ],
)
def test_what_each_device_of_a_mesh_needs(name, launches, loops):
    step, _ = compiled(name)
    assert step.temporaries <= 200 * MB
    assert step.launches <= launches
    assert step.loops <= loops
    assert step.largest_copy < CASES[name].num_rows // h100.NUM_DEVICES
    assert step.unordered_sums == 0


def results_of_launches(step):
    """Their types. XLA may list those of one fusion in any order."""
    launches = re.findall(r"= (.*?) (fusion|custom-call|copy|sort)\(", step.text)
    return sorted((kind, sorted(re.findall(r"\w+\[[\d,]*\]", x))) for x, kind in launches)


def test_a_mesh_of_one_device_gives_the_program_of_no_mesh():
    names = "Bags with no mesh", "Bags on a mesh of one device"
    (plain, own_kernels), (on_mesh, kernels) = map(compiled, names)
    assert results_of_launches(on_mesh) == results_of_launches(plain)
    assert kernels == own_kernels


def test_raw_ids_add_little_to_a_step():
    ready, raw = (compiled(x)[0] for x in (READY_ROWS, RAW_IDS))
    assert raw.temporaries <= ready.temporaries + 100 * MB
    assert raw.launches <= ready.launches + 30
    assert raw.loops == raw.count("conditional") == 0
    assert not re.search(rf"\[{CASES[RAW_IDS].ids[0]},(\d+,)*64[,\]]", raw.text)


@pytest.mark.parametrize(
    ("initializer", "dtype"),
    [(jax.nn.initializers.lecun_normal(), "float32"), (jax.nn.initializers.uniform(), "bfloat16")],
)
def test_no_row_is_drawn_for_a_key_that_is_not_new(initializer, dtype):
    """The average starts as a copy of the table, so two arrays need each draw."""
    options = {"average": 0.9, "raw_ids": jaxops.RawIds("ids", "table", initializer=initializer)}
    bags = cases.training(
        cases.ADAMW, None, (10**6, 128), ids=(65_536, 20), dtype=dtype, has_matrix=False
    )
    with collecting_ptx():
        step = h100.compile_case(cases.with_trainer(bags, models.bags, **options))
    assert step.temporaries < 200 * MB  # A row for each key would take 320 or 640.
    assert step.loops == 0


def test_many_tables_share_each_kernel_and_only_the_model_joins_rows():
    step, _ = compiled(MLPERF)
    kernels = re.findall(r'\bname = \\?"jaxops_(\w+)_[0-9a-f]{16}', step.text)
    assert sorted(kernels) == ["block_sums", "block_sums", "pool", "update"]
    assert re.findall(r"= f32\[([\d,]+)\]\S* concatenate\(", step.text) == ["8192,3328"]


@pytest.mark.parametrize("name", [*TARGETS, *OTHERS])
def test_a_step_copies_no_table_and_leaves_no_sum_to_the_order_of_threads(name):
    step, _ = compiled(name)
    shares = h100.NUM_DEVICES if "keep_sharded" in name else 1
    assert step.temporaries < 100 * MB
    assert step.largest_copy < CASES[name].num_rows // shares
    assert step.unordered_sums == 0


def ragged_with_weights(params, ids):
    weights, bags = params["layer"][ids.ravel() % 128], ids.ravel() % len(ids)
    options = {"segment_ids": bags, "num_bags": len(ids)}
    return jnp.sum(jaxops.embedding_bag(params["table"], ids.ravel(), weights, **options) ** 2)


def stacked(params, ids):
    return jnp.sum(params["table"][ids[:, :1] % 8, ids].sum(1) ** 2)


@pytest.mark.parametrize(
    ("loss_fn", "shape"), [(ragged_with_weights, (10**6, 128)), (stacked, (8, 10**6, 128))]
)
def test_other_kinds_of_bags_make_no_row_for_each_id_either(loss_fn, shape):
    tx, options = jaxops.rowwise_adagrad(0.1), {"has_matrix": False, "row_axes": len(shape) - 1}
    with collecting_ptx():
        step = h100.compile_case(cases.training(tx, tx, shape, loss_fn, (65_536, 20), **options))
    assert step.temporaries < 100 * MB


def assert_assembles(kernels, folder):
    """XLA leaves PTX to the driver, so a fault in it would show only on a GPU."""
    ptxas = next(x for path in sys.path for x in pathlib.Path(path).glob("nvidia/*/bin/ptxas"))
    listed = subprocess.check_output([ptxas, "--help"], text=True)
    newest = max(map(int, re.findall(r"'sm_(\d+)'", listed)))
    assert kernels
    for ptx in kernels:
        # These would round in a way that the emulator does not.
        assert not re.search(
            r"\b(fma|mad)\.\S*f32|\.approx|\.ftz|div\.full|(add|sub|mul)\.f32", ptx
        )
        (folder / "kernel.ptx").write_text(ptx)
        for gpu in (nvrtc.oldest_gpu(), 90, newest):
            checks = "--warn-on-spills", "--warn-on-local-memory-usage", "--warning-as-error"
            subprocess.run(
                [ptxas, *checks, f"-arch=sm_{gpu}", "kernel.ptx"], cwd=folder, check=True
            )


@pytest.mark.parametrize("name", [*TARGETS, *OTHERS])
def test_a_steps_kernels_assemble_and_keep_their_values_in_registers(name, tmp_path):
    assert_assembles(compiled(name)[1], tmp_path)


@pytest.mark.parametrize("name", kernel_checks.emulated_digests())
def test_so_do_the_kernels_that_a_gpu_is_checked_with(name, tmp_path):
    fun, args = kernel_checks.all_checks()[name]
    with collecting_ptx() as kernels:
        jax.jit(lambda *args: fun(*args)).trace(*args).lower(lowering_platforms=("cuda",))
    assert_assembles(kernels, tmp_path)


def test_so_do_those_that_a_process_tries_first(tmp_path):
    with collecting_ptx() as kernels:
        ids = spec(300, dtype="int32")
        jax.eval_shape(trial.addition, ids, ids)
        jax.eval_shape(trial.update, spec(50, 16), spec(50), ids, spec(300, 16), spec())
    assert_assembles(kernels, tmp_path)


def test_source_that_does_not_compile_raises_with_the_compilers_words():
    with pytest.raises(RuntimeError, match=r"missing\.cuh"):
        nvrtc.to_ptx('#include "missing.cuh"')


def test_an_apply_does_no_work_in_proportion_to_what_is_held():
    def temporaries(capacity):
        case = cases.Case(
            lambda: jaxops.sparse_conditional_accumulator((10**8, 16), capacity=capacity),
            lambda held, ids: jaxops.sparse_accumulator_apply_gradient(
                held, 0, ids, jnp.sin(ids[:, None] + jnp.arange(16))
            ),
            (256,),
            10**8,
        )
        with collecting_ptx():
            return h100.compile_case(case).temporaries

    assert temporaries(2**14) == temporaries(2**22) < 2**16
