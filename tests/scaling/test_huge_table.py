import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from tests.back_ends import kernels_in
from tests.helpers import KERNELS_RUN, train_step


@pytest.mark.slow
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("length", [3, 3000])
@pytest.mark.parametrize(
    "tx",
    [
        jaxops.rmsprop(0.5, decay=0),
        jaxops.lazy(optax.lion(0.5, weight_decay=0, mu_dtype="float16")),
    ],
    ids=["rmsprop", "lazy"],
)
def test_the_last_rows_of_a_table_of_over_2_to_the_31_values(tx, length):
    tx, rows = jaxops.stochastic_rounding(tx), 2**25 + 8
    table = jnp.zeros((rows, 64), jnp.float16)
    assert table.size > 2**31
    step = jax.jit(train_step(lambda t, ids: t[ids].sum(), tx, True), donate_argnums=(0, 1))
    ids = np.resize([rows - 1, 2**25, 5], length)
    state = tx.init(table)
    assert ("update_rows" in kernels_in(step.lower(table, state, ids))) == KERNELS_RUN
    table, state, _ = step(table, state, ids)
    table, _, loss = step(table, state, ids)

    host = np.asarray(table).view(np.uint16)
    assert np.flatnonzero(host.max(axis=1)).tolist() == [5, 2**25, rows - 1]
    np.testing.assert_array_equal(host[ids[:3]].view(np.float16), -1)
    assert loss < 0
