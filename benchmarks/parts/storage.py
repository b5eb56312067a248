"""Checkpoints by deltas, and quantized rows."""

import itertools
import pathlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from harness import Contender, Work, compare_pairs, normal, on_device

import jaxops

WORK, SHARE = Work(), 0.02


def trained() -> tuple[Any, Any, int]:
    """The standard table and Adam's slots after a step, the marks before, and the bytes changed.

    No slot is zero, as none is late in training. Zeros would make a full save cheap to compress.
    """
    tx, table = jaxops.lazy(optax.adam(0.01)), on_device(WORK.table())
    mu, nu = on_device([normal(*table.shape, seed=1), normal(*table.shape, seed=2) ** 2])
    state = optax.tree.set(tx.init(table), mu=mu, nu=nu)
    marks = jaxops.fingerprints((table, state))
    ids = next(Work(ids=int(SHARE * WORK.rows), distribution="distinct").batches())
    rows = normal(len(ids), WORK.width)
    updates, state = tx.update(jaxops.RowSparse(ids, rows, table.shape), state, table)
    return on_device((optax.apply_updates(table, updates), state)), marks, 3 * rows.nbytes


def saving(make: Callable[[], Any], folder: pathlib.Path) -> Contender:
    checkpointer = ocp.StandardCheckpointer()

    def paths() -> Iterator[pathlib.Path]:
        for i in itertools.count():
            shutil.rmtree(folder, ignore_errors=True)  # This is not timed.
            yield folder / str(i)

    def save(path: pathlib.Path) -> None:
        checkpointer.save(path, make())
        checkpointer.wait_until_finished()

    return Contender(save, paths())


def quantizing(bits: int) -> tuple[Contender, Contender]:
    from contenders import with_torch

    table = on_device(WORK.table())
    ours = Contender(lambda _: jaxops.quantize_rows(table, bits).block_until_ready())
    return ours, with_torch.prepack(WORK.table(), bits)


def run() -> None:
    tree, marks, num_changed = trained()
    total = jax.jit(lambda tree: jax.tree.map(jnp.sum, tree))

    def delta() -> Any:
        return jax.block_until_ready(jaxops.changes_since(tree, marks))[0]

    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(scratch)
        cases = [
            ("`changes_since`", "a sum of the arrays", 1 / 3, 3, lambda: (
                Contender(lambda _: delta()),
                Contender(lambda _: jax.block_until_ready(total(tree))),
            )),
            ("That delta, found and saved", "a full orbax save", 5, 1, lambda: (
                saving(delta, folder / "delta"), saving(lambda: tree, folder / "full")
            )),
            ("`quantize_rows`", "`embedding_bag_byte_prepack`", 1 / 1.5, 3, lambda: quantizing(8)),
            ("With 4 bits", "`embedding_bag_4bit_prepack`", None, 3, lambda: quantizing(4)),
        ]  # fmt: skip
        compare_pairs("Deltas and quantized rows", cases)
        on_disk = sum(x.stat().st_size for x in (folder / "delta").rglob("*") if x.is_file())
    in_memory = sum(np.asarray(x).nbytes for x in jax.tree.leaves(delta()))
    print(
        f"\nThe delta takes {in_memory / num_changed:.3f} times the bytes of the changed rows, and "
        f"on disk {on_disk / num_changed:.3f} times. The target is 1.1."
    )
