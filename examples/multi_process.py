"""Trains a table whose rows are spread over several processes, with `jax.distributed`.

Start one copy for each process, here two on one machine:

    python examples/multi_process.py --processes 2 --index 0 &
    python examples/multi_process.py --processes 2 --index 1

Every number of processes gives the same result.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops

ROWS, WIDTH, BATCH, STEPS = 120_000, 16, 240, 100


def loss_fn(params: Any, ids: jax.Array) -> jax.Array:
    rows = params["embedding"].at[ids].get(out_sharding=P("devices"))
    return jnp.mean((rows @ params["weights"] - jnp.sin(ids)) ** 2)


def train(keep_sharded: bool) -> None:
    mesh = jax.make_mesh((jax.device_count(),), ("devices",))
    split = NamedSharding(mesh, P("devices"))

    # Each process makes only its own rows.
    @jax.jit
    def init() -> Any:
        table = 0.1 * jax.random.normal(jax.random.key(0), (ROWS, WIDTH), out_sharding=split)
        return {"embedding": table, "weights": jnp.full(WIDTH, 0.25)}

    trainer = jaxops.Trainer(loss_fn, optax.adam(0.02), "embedding", keep_sharded=keep_sharded)
    rng = np.random.default_rng(0)
    with jax.set_mesh(mesh):
        run = trainer.init(init())
        for i in range(STEPS + 1):
            batch = 200 * rng.integers(ROWS // 200, size=BATCH, dtype=np.int32)
            ids = jax.make_array_from_callback(batch.shape, split, batch.__getitem__)
            run, loss = trainer.step(run, ids)
            loss = float(loss)
            if i % 25 == 0 and jax.process_index() == 0:
                print(f"step {i}: loss {loss:.6e}")
        params = trainer.params(run)
    held = sum(len(shard.data) for shard in params["embedding"].addressable_shards)
    print(f"process {jax.process_index()} holds {held} of {ROWS} rows")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--index", type=int, default=0, help="of this process, from 0")
    parser.add_argument("--coordinator", default="127.0.0.1:12355", help="address of process 0")
    parser.add_argument(
        "--keep-sharded", action="store_true", help="send rows only to their owners"
    )
    args = parser.parse_args()
    if not 0 <= args.index < args.processes or BATCH % args.processes:
        parser.error(f"--processes must divide {BATCH}, and --index must be below it")
    if args.processes > 1:
        jax.distributed.initialize(
            args.coordinator, args.processes, args.index, coordinator_bind_address=args.coordinator
        )
    train(args.keep_sharded)


if __name__ == "__main__":
    main()
