"""A BCOO or BCSR matrix times a table is a pooled lookup."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse

import jaxops
from tests.back_ends import needs_kernels
from tests.helpers import MB, assert_close, listed, normal, spec, step_temporary_bytes, sweep

pytestmark = pytest.mark.usefixtures("standard_promotion")

# With a repeat, a negative column, and the padding that BCOO uses.
ENTRIES = np.array([[0, 5], [2, 1], [0, 5], [2, -2], [3, 9], [0, 0]], np.int32)
COLUMNS = np.array([5, 5, 0, 1, 7, 7], np.int32)


def bcoo(data):
    return sparse.BCOO((data, ENTRIES), shape=(3, 9))


def by_rows(data):
    return sparse.BCOO((data.reshape(2, 3), COLUMNS.reshape(2, 3, 1)), shape=(2, 9))


PRODUCTS = {
    "bcoo": lambda t, x: bcoo(x) @ t,
    "bcsr": lambda t, x: sparse.BCSR((x, COLUMNS, jnp.array([0, 3, 3, 6])), shape=(3, 9)) @ t,
    "transposed": lambda t, x: sparse.BCOO((x, ENTRIES[:, ::-1]), shape=(9, 3)).T @ t,
    "vector": lambda t, x: sparse.BCOO((x, COLUMNS[:, None]), shape=(9,)) @ t,
    "one column": lambda t, x: bcoo(x) @ t[:, 0],
    "batch axis": lambda t, x: by_rows(x) @ t,
    "vmap": lambda t, x: jax.vmap(lambda row: row @ t)(by_rows(x)),
    "batched bcsr": lambda t, x: (
        sparse.BCSR(
            (x.reshape(2, 3), COLUMNS.reshape(2, 3), jnp.array([[0, 1, 3]] * 2)), shape=(2, 2, 9)
        )
        @ t
    ),
    "three axes": lambda t, x: (
        sparse.BCOO((x, np.c_[ENTRIES[:, 0] % 2, ENTRIES]), shape=(2, 3, 9)) @ t
    ),
    "sparsify": lambda t, x: sparse.sparsify(jnp.dot)(bcoo(x), t),
    "scaled table": lambda t, x: bcoo(x) @ (2 * t),
}


def loss_of(product):
    def loss(params):
        return jnp.sum(jnp.sin(product(*params)))

    return loss


def check(loss):
    params = normal(0, 9, 4), normal(1, 6)
    ours = jax.jit(jaxops.value_and_sparse_grad(loss, (True, False)))(params)
    assert_close(ours, jax.jit(jax.value_and_grad(loss))(params), atol=1e-5)
    assert listed(ours[1][0]) == {0, 1, 5, 7}


@pytest.mark.parametrize("name", sweep(PRODUCTS, always=["bcoo", "bcsr", "batch axis"]))
def test_the_gradients_of_the_table_and_of_the_matrix_equal_jax_grad(name):
    check(loss_of(PRODUCTS[name]))


@pytest.mark.parametrize(
    "name", sweep(["bcoo", "bcsr", "one column", "batch axis"], always=["bcoo"])
)
def test_a_loss_on_the_slope_for_the_matrix(name):
    check(
        lambda params: jnp.sum(
            jax.grad(lambda x: loss_of(PRODUCTS[name])((params[0], x)))(params[1]) ** 2
        )
    )


@pytest.mark.memory
@needs_kernels
@pytest.mark.parametrize("kind", ["bcoo", "bcsr"])
def test_no_row_is_made_for_each_entry(kind):
    def loss(table, parts):
        matrix = getattr(sparse, kind.upper())(parts, shape=(100, 10**5))
        return jnp.sum(jnp.sin(matrix @ table))

    ints = [(20_000, 2)] if kind == "bcoo" else [(20_000,), (101,)]
    parts = spec(20_000), *(spec(*shape, dtype="i4") for shape in ints)
    used = step_temporary_bytes(loss, jaxops.rowwise_adagrad(0.1), spec(10**5, 64), parts)
    # The update has room for a row for each entry, of which only the distinct ones are written.
    assert used < 20_000 * 64 * 4 + MB


def test_a_product_that_reads_the_whole_table_is_refused():
    matrix = sparse.BCOO((jnp.ones(2), np.array([[0, 1], [1, 3]])), shape=(2, 4))
    with pytest.raises(ValueError, match="used densely"):
        jaxops.sparse_grad(lambda t: (matrix @ t.T).sum(), True)(jnp.ones((9, 4)))
