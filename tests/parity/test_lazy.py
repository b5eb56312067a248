import numpy as np
import optax

import jaxops
from tests.helpers import assert_close, normal, run


def test_lazy_adagrad_agrees_with_tensorflows_sparse_adagrad(tf):
    rng, table = np.random.default_rng(0), normal(0, 20, 3)
    variable, optimizer = tf.Variable(np.asarray(table)), tf.compat.v1.train.AdagradOptimizer(0.1)
    gradients = [
        jaxops.RowSparse(rng.integers(20, size=8), normal(i, 8, 3), (20, 3)) for i in range(100)
    ]
    for rows in gradients:
        slices = tf.IndexedSlices(
            *(tf.constant(np.asarray(x)) for x in (rows.values, rows.indices))
        )
        optimizer.apply_gradients([(slices, variable)])
    assert_close(run(jaxops.lazy(optax.adagrad(0.1, eps=0)), table, gradients)[0], variable.numpy())
