"""What a sharded step costs each device, from compiling it for virtual devices. Nothing is run.

Each device has 1,000,000 x 64 values of the table, and 8,192 ids.
"""

import argparse
import math
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import models
import optax
from harness import Work, header, row
from jax.sharding import PartitionSpec as P

import jaxops

WORK = Work()
MIB = 2**20
_COLLECTIVE = r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\("


class Cost(NamedTuple):
    temporaries: int
    collectives: list[tuple[str, int]]
    """The kind of each, and the bytes of its result. One in a loop counts once."""

    @property
    def traffic(self) -> int:
        return sum(size for _, size in self.collectives)


def optimizer(name: str, devices: int) -> optax.GradientTransformation:
    adamw = optax.adamw(0.01)
    capacity = 4 * devices * WORK.ids
    return {
        "optax": adamw,
        "lazy": jaxops.lazy(adamw),
        "clipped": jaxops.lazy(optax.chain(optax.clip_by_global_norm(1.0), adamw)),
        "rmsprop": jaxops.rmsprop(0.01, momentum=0.9),
        "rowwise": jaxops.rowwise_adagrad(0.01),
        "accumulated": jaxops.accumulate_gradients(
            jaxops.lazy(adamw), 4, tables=True, capacity=capacity
        ),
    }[name]


def cost(name: str, devices: int, keep_sharded: bool = False, bag: int = 1) -> Cost:
    def loss(table: jax.Array, ids: jax.Array) -> jax.Array:
        return jnp.sin(table.at[ids].get(out_sharding=P("x")).sum(1)).sum()

    tx = optimizer(name, devices)
    step = models.make_step(tx, name != "optax", loss, tables=True, keep_sharded=keep_sharded)
    with jax.set_mesh(jax.make_mesh((devices,), ("x",), devices=jax.devices()[:devices])):
        table = jax.ShapeDtypeStruct((devices * WORK.rows, WORK.width), "float32", sharding=P("x"))
        ids = jax.ShapeDtypeStruct((devices * WORK.ids // bag, bag), "int32", sharding=P("x"))
        args = (table, jax.eval_shape(tx.init, table)), ids
        compiled = jax.jit(step, donate_argnums=0).lower(*args).compile()
    found = re.findall(_COLLECTIVE, compiled.as_text())
    sizes = [(kind, _bytes(types)) for types, kind in found]
    return Cost(compiled.memory_analysis().temp_size_in_bytes, sizes)


def _bytes(types: str) -> int:
    arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", types)
    return sum(
        int(bits or 8) // 8 * math.prod(int(n) for n in shape.split(",") if n)
        for bits, shape in arrays
    )


STEPS = {
    "`optax.adamw`": ("optax", False),
    "`lazy(adamw)`": ("lazy", False),
    "`lazy(adamw)`, `keep_sharded`": ("lazy", True),
    "`rowwise_adagrad` on bags of 16, `keep_sharded`": ("rowwise", True, 16),
    "`accumulate_gradients(lazy(adamw), 4)`, `keep_sharded`": ("accumulated", True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, nargs="+", default=[8, 64, 512])
    counts = parser.parse_args().devices
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", max(counts))
    header("MiB for each device: temporaries, traffic", "Step", *(f"{n} devices" for n in counts))
    for title, (name, *options) in STEPS.items():
        # For a CPU, XLA takes minutes to compile an all_to_all among hundreds of devices.
        most = max(counts) if name in ("optax", "lazy") else 64
        costs = (cost(name, count, *options) if count <= most else None for count in counts)
        row(
            title,
            *(f"{x.temporaries / MIB:,.0f}, {x.traffic / MIB:,.0f}" if x else "" for x in costs),
        )


if __name__ == "__main__":
    main()
