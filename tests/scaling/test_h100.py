"""What XLA's compiler for an H100 makes of whole donated steps in plain JAX. Nothing is run."""

import dataclasses
import functools
from unittest import mock

import cases
import h100
import jax.numpy as jnp
import pytest
from jax import lax

import jaxops
from jaxops.backends.cuda import readiness
from tests.helpers import MB, train_step

pytestmark = [pytest.mark.h100, pytest.mark.usefixtures("standard_promotion")]

CASES = cases.all_cases(h100.ROWS, h100.NUM_DEVICES)
OPTAX_BRANCH, MANY = "`apply_if_finite(rmsprop)`", "26 tables, `rowwise_adagrad`"


@pytest.fixture(autouse=True)
def _without_kernels():
    with mock.patch.object(readiness, "IS_WANTED", False):
        yield


@functools.cache
def compiled(name):
    return h100.compile_case(CASES[name])


def assert_in_place(step, rows=h100.ROWS):
    assert step.temporaries < 200 * MB
    assert step.largest_copy < rows  # The smallest slot has one value for each row.


@pytest.mark.parametrize("name", [x for x in CASES if x != OPTAX_BRANCH])
def test_a_step_copies_no_table_or_slot(name):
    shares = h100.NUM_DEVICES if "keep_sharded" in name else 1
    assert_in_place(compiled(name), CASES[name].num_rows // shares)


def test_the_branch_of_apply_if_finite_needs_the_option_that_the_manual_gives():
    assert compiled(OPTAX_BRANCH).largest_copy == h100.ROWS * cases.WIDTH
    options = {"xla_gpu_copy_insertion_use_region_analysis": True}
    assert_in_place(h100.compile_case(CASES[OPTAX_BRANCH], **options))


@pytest.mark.parametrize("name", [x for x in CASES if "keep_sharded" not in x])
def test_only_an_accumulator_or_a_trainers_new_rows_have_a_loop_and_then_just_one(name):
    words = "accumulator", "accumulate_gradients", "window", "on raw ids"
    assert compiled(name).loops == any(x in name for x in words)


@pytest.mark.parametrize("name", CASES)
def test_no_sum_is_left_to_the_order_of_threads(name):
    assert compiled(name).unordered_sums == 0


@pytest.mark.parametrize(
    ("name", "most"), [("`lazy(adamw)`, one lookup", 20), ("`lazy(adamw)`", 22), (MANY, 200)]
)
def test_launches(name, most):
    assert compiled(name).launches <= most


def test_rows_that_the_loss_only_reports_are_read_before_the_write():
    def loss(table, ids):
        return jnp.sum(table[ids] ** 2), (table[:8] + 1, jnp.sort(table[ids // 2] @ table[5]))

    tx = jaxops.lazy(cases.ADAMW)
    step = train_step(loss, tx, True, has_aux=True)

    def init():
        table = jnp.zeros((h100.ROWS, cases.WIDTH))
        return table, tx.init(table)

    case = cases.Case(init, lambda state, ids: step(*state, ids), (cases.NUM_IDS,), h100.ROWS)
    assert_in_place(h100.compile_case(case))


def test_the_measures_see_what_they_look_for():
    def wasteful(table, ids):
        table = lax.fori_loop(0, ids[0], lambda _, x: x.at[ids].add(x[0]), table)
        return lax.cond(ids[1] > 0, lambda: table.at[ids].set(1), lambda: table)

    step = h100.compile_case(dataclasses.replace(CASES["`accumulate_n`"], step=wasteful, ids=(64,)))
    assert (step.loops, step.largest_copy) == (1, h100.ROWS * cases.WIDTH)
    assert step.unordered_sums > 0
    assert step.temporaries > 2000 * MB
