"""The peak memory of a trainer's methods, with and without `donate`. It needs Linux and a CPU."""

import gc
import pathlib
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import header, row

import jaxops

ROWS, WIDTH = 2_000_000, 64


def _resident(field: str) -> int:
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", status)[0])


def _peak(method: Callable[..., Any], make: Callable[[], tuple[Any, ...]], donate: bool) -> float:
    """In tables, of a call that is compiled already."""
    jax.block_until_ready(method(*make(), donate=donate))
    arguments = jax.block_until_ready(make())
    gc.collect()
    held, before = sum(x.nbytes for x in jax.tree.leaves(arguments)), _resident("VmRSS")
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
    jax.block_until_ready(method(*arguments, donate=donate))
    return (held + _resident("VmHWM") - before) / (4 * ROWS * WIDTH)


def run() -> None:
    trainer = jaxops.Trainer(lambda table, ids: jnp.sum(table[ids] ** 2), optax.adamw(0.1), True)

    def table(rows: int = ROWS) -> jax.Array:
        return jnp.ones((rows, WIDTH))

    def trained() -> Any:
        return trainer.step(trainer.init(table(), donate=True), np.arange(100))[0]

    changes, _ = jaxops.changes_since(table().at[5].set(2), jaxops.fingerprints(table()))
    calls: dict[str, tuple[Callable[..., Any], Callable[[], tuple[Any, ...]]]] = {
        "`init(params)`": (trainer.init, lambda: (table(),)),
        "`init(params, opt_state)`": (trainer.init, lambda: trainer.unwrap(trained(), donate=True)),
        "`params(run)`": (trainer.params, lambda: (trained(),)),
        "`unwrap(run)`": (trainer.unwrap, lambda: (trained(),)),
        "`replace(run, params)`": (trainer.replace, lambda: (trained(), table())),
        "The same, with a tenth more rows": (
            trainer.replace,
            lambda: (trained(), table(ROWS * 11 // 10)),
        ),
        "`apply_changes(table, changes)`": (jaxops.apply_changes, lambda: (table(), changes)),
    }
    header("Peak memory, in tables, with the arguments", "Call", "By default", "With `donate=True`")
    for name, call in calls.items():
        row(name, *(f"{_peak(*call, donate):.1f}" for donate in (False, True)))
