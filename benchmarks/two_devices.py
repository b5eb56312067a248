"""Times a `Trainer`'s step of bags on two CPU devices, against the same step on one.

The two devices share the cores that the one device has to itself, so the best ratio is about 1.
"""

import argparse
import contextlib
import itertools
from typing import Any

import jax
import models
import optax
from harness import Bags, Contender, describe_machine, header, normal, race, row, show
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops

TARGET = 1.5
SPECS = {"by rows": P("x"), "by columns": P(None, "x"), "as replicas": P()}


def training(work: Bags, tx: Any, kind: AxisType | None = None, spec: P = SPECS["by rows"]) -> Any:
    mesh = kind and jax.make_mesh((2,), ("x",), (kind,))
    context = (lambda: jax.set_mesh(mesh)) if mesh else contextlib.nullcontext

    def placed(x: Any, spec: P) -> jax.Array:
        return jax.device_put(x, mesh and NamedSharding(mesh, spec))

    trainer = jaxops.Trainer(models.split_bags, tx, "table")
    table, layer = placed(*work.initial_tables(), spec), placed(normal(work.width), P())
    with context():
        run = trainer.init({"table": table, "layer": layer})

    def call(ids: jax.Array) -> None:
        nonlocal run
        with context():
            run = jax.block_until_ready(trainer.step(run, ids))[0]

    return Contender(call, (placed(ids[0], P("x")) for ids in work.batches()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bags", type=int, default=Bags.count)
    work = Bags(count=parser.parse_args().bags)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    describe_machine()
    optimizers = {"AdamW": optax.adamw(models.LR), "Row-wise": jaxops.rowwise_adagrad(models.LR)}
    columns = "Optimizer", "Mesh", "Table", "ms", "One device, ms", "Ratio of the times", "Target"
    header(f"{work.count:,} bags of {work.length} on two devices", *columns)
    for name, tx in optimizers.items():
        alone = training(work, tx)
        for kind, (how, spec) in itertools.product(
            (AxisType.Auto, AxisType.Explicit), SPECS.items()
        ):
            two, one = race({"two": training(work, tx, kind, spec), "one": alone}).values()
            ratio, has_target = two[1] / one[1], any(spec)
            target = f"{TARGET}" + ", **missed**" * int(ratio > TARGET) if has_target else ""
            row(name, kind.name, how, show(two), show(one), f"{ratio:.2f}", target)


if __name__ == "__main__":
    main()
