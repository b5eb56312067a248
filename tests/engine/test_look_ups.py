"""Rules that keep an int32 for each row, and use it to pick values from a list."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.engine.rule import Change, Job
from jaxops.engine.update import update_table
from jaxops.rows.batch import Batch
from tests.back_ends import BackEnds, kernels_in, needs_kernels
from tests.helpers import assert_close, assert_identical, normal, sweep

ROWS, LENGTH = 90, 40
IDS = np.random.default_rng(0).permutation(ROWS)[:LENGTH].astype(np.int32)
KEYS = np.resize(np.int32([0, 3, -1, 4, 39, 40, 2**24 + 1, -(2**31), jaxops.PAD]), ROWS)


def clipped(values, keys):
    return values.at[keys].get(mode="clip", wrap_negative_indices=False)


PICKS = {
    "clipped": lambda keys: clipped(normal(2, 5), keys),
    "from a list as long as the batch": lambda keys: clipped(normal(2, LENGTH), keys),
    "from a list of one": lambda keys: clipped(normal(2, 1), keys),
    "wrapped": lambda keys: normal(2, 5)[keys],
    "filled": lambda keys: normal(2, 5).at[keys].get(mode="fill", fill_value=7),
    "at a computed key": lambda keys: clipped(normal(2, 5), keys % 3),
    "from a 16-bit list": lambda keys: clipped(normal(2, 5).astype("float16"), keys),
    "from a column": lambda keys: clipped(normal(2, 5, 2), keys)[:, 1],
    "the key itself": lambda keys: jnp.minimum(keys, 9),
}


def rule_of(name):
    def rule(grad, rows):
        factor = PICKS[name](rows["keys"]).astype(jnp.float32)[:, None]
        keys = jnp.full_like(rows["keys"], 2**24 + 3)
        return Change({"table": factor * rows["table"] + grad, "keys": keys})

    return rule


def stepped(name, grad, arrays):
    return update_table(rule_of(name), Job(Batch(jnp.asarray(IDS), grad), (ROWS,), arrays)).tables


# The first three run in the kernel, where the width chooses a path. XLA computes the others.
CASES = [f"{x}, {n}" for i, x in enumerate(PICKS) for n in ([1, 5, 32] if i < 3 else [32])]


@pytest.mark.parametrize("case", sweep(CASES, always=["clipped, 32", "filled, 32"]))
def test_the_result_is_that_of_plain_jax(case):
    name, width = case.split(", ")[0], int(case.split(", ")[1])
    grad, arrays = normal(0, LENGTH, width), {"table": normal(1, ROWS, width), "keys": KEYS}
    arrays = jax.tree.map(jnp.asarray, arrays)
    new = rule_of(name)(grad, {key: x[IDS] for key, x in arrays.items()}).rows
    for result in BackEnds(lambda *args: stepped(name, *args))(grad, arrays):
        assert_close(result["table"], arrays["table"].at[IDS].set(new["table"]))
        assert_identical(result["keys"], arrays["keys"].at[IDS].set(new["keys"]))


@needs_kernels
def test_a_clipped_look_up_runs_in_the_kernel():
    arrays = {"table": normal(1, ROWS, 32), "keys": KEYS}
    compiled = jax.jit(stepped, static_argnums=0).lower("clipped", normal(0, LENGTH, 32), arrays)
    assert kernels_in(compiled.compile()) == ["update_rows"]
