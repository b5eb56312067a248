"""How many rounds ids take to reach their owners. vmap stands in for 64 devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops.rows.routing import send_in_rounds
from jaxops.sharding.split import Split

DEVICES, LENGTH, SHARD = 64, 4096, 10**6


@jax.jit
def rounds(ids):
    split = Split(jax.sharding.AbstractMesh((DEVICES,), ("x",)), ("x",))

    def on_each_device(ids):
        def serve(round, counts):
            return counts[0] + 1, counts[1] + jnp.sum(round.send(ids, -1) >= 0)

        return send_in_rounds(split, ids, ids // SHARD, serve, (0, 0))

    return jax.vmap(on_each_device, axis_name="x")(ids)


@pytest.mark.parametrize(("num_rows", "low", "high"), [(DEVICES * SHARD, 1, 1), (SHARD, 32, 42)])
def test_spread_ids_take_one_round_and_one_shards_about_half_the_devices(num_rows, low, high):
    rng = np.random.default_rng(0)
    ids = np.stack([rng.choice(num_rows, LENGTH, replace=False) for _ in range(DEVICES)])
    counts, received = rounds(ids)
    assert low <= counts.min() == counts.max() <= high
    assert received.tolist() == np.bincount(ids.ravel() // SHARD, minlength=DEVICES).tolist()


@pytest.mark.sweep
def test_ids_picked_in_the_order_of_their_hash_stay_within_the_documented_bound():
    ids = np.random.default_rng(0).choice(DEVICES * SHARD, DEVICES * LENGTH, replace=False)
    in_order = ids[np.argsort(ids * 0x9E3779B1 % 2**31)].reshape(DEVICES, LENGTH)
    # Three of each device's owners get all of its ids, which keep their places in the order.
    crowded = np.stack([in_order[i][in_order[i] // SHARD % 21 == i % 21][:150] for i in range(64)])
    for batch in (in_order, crowded):
        counts, received = rounds(batch)
        assert counts.max() <= 1 + DEVICES**2 // 2
        assert received.sum() == batch.size
    assert counts.max() > DEVICES
