"""Trains a small byte-level transformer with a hashed n-gram table, on a mesh.

Each position adds the rows of its last 2, 3, 4 and 5 bytes to its embedding, and each layer has a
row of its own for each pair of bytes. The tables are split by columns, and the batch by examples.
Muon trains the layers' matrices, and AdamW all else. The text is Python's documentation.

    python examples/language_model.py
"""

import argparse
import pathlib
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from corpus import CorpusError, read_text, standard_library_texts
from dense import DenseTrainer
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops

WIDTH, LAYERS, CONTEXT, LONGEST = 64, 2, 64, 5
MICRO_BATCHES, EXAMPLES = 2, 16
TABLES = "ngrams", "pairs"


def init_params(rows: int) -> dict[str, Any]:
    """With no rows, the model has no tables."""
    rng = np.random.default_rng(0)

    def normal(scale: float, *shape: int, spec: P | None = None) -> jax.Array:
        return jax.device_put(scale * rng.standard_normal(shape, np.float32), spec or P())

    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    layers = {k: normal(0.05, LAYERS, m * WIDTH, n * WIDTH) for k, (m, n) in shapes.items()}
    params = {"layers": layers, "head": normal(0.02, WIDTH, 256)}
    params |= {"bytes": normal(0.3, 256, WIDTH), "positions": normal(0.1, CONTEXT, WIDTH)}
    if rows:
        params["ngrams"] = normal(0.01, rows, WIDTH, spec=P(None, "devices"))
        params["pairs"] = normal(0.01, LAYERS, 256**2, WIDTH, spec=P(None, None, "devices"))
    return params


def hash_ngrams(text: jax.Array) -> jax.Array:
    """For each position, a hash of its last 2 bytes, of its last 3, and so on."""
    hashes = [text.astype(jnp.uint32)]
    for back in range(1, LONGEST):
        earlier = jnp.pad(text, [(0, 0), (back, 0)])[:, :-back].astype(jnp.uint32)
        hashes.append((hashes[-1] + 1) * np.uint32(0x9E3779B1) + earlier)
    return jnp.stack(hashes[1:], -1)


def normed(x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x.astype(jnp.float32)).astype(jnp.bfloat16)


def by_example(x: jax.Array) -> jax.Array:
    """Without this, the compiler would split the whole model by columns, as the tables are."""
    return jax.lax.with_sharding_constraint(x, P("devices"))


def cross_entropy(params: Any, examples: jax.Array) -> jax.Array:
    text, targets = examples[:, :-1], examples[:, 1:]
    x = params["bytes"][text] + params["positions"][None]
    if "ngrams" in params:
        ids = (hash_ngrams(text) % len(params["ngrams"])).astype(int)
        x += by_example(params["ngrams"][ids].sum(2))
    pairs = 256 * jnp.pad(text, [(0, 0), (1, 0)])[:, :-1] + text

    @jax.checkpoint
    def layer(x: jax.Array, item: Any) -> tuple[jax.Array, None]:
        w, own_table = jax.tree.map(lambda y: y.astype(jnp.bfloat16), item)
        x += 0 if own_table is None else by_example(own_table[pairs])
        heads = (normed(x) @ w["qkv"]).reshape(*text.shape, 3, 4, -1)
        attended = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
        x += attended.reshape(x.shape) @ w["out"]
        return x + jax.nn.gelu(normed(x) @ w["up"]) @ w["down"], None

    x, _ = jax.lax.scan(layer, x, (params["layers"], params.get("pairs")))
    logits = normed(x).astype(jnp.float32) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def loss_fn(params: Any, batch: jax.Array) -> jax.Array:
    """It holds the activations of only one micro-batch at a time."""
    return jaxops.accumulate_map(lambda x: cross_entropy(params, x), batch) / len(batch)


def optimizer(params: Any, steps: int) -> optax.GradientTransformation:
    rate = optax.warmup_cosine_decay_schedule(0.001, 0.01, steps // 10, steps + 1)
    matrices = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
    muon = optax.contrib.muon(rate, muon_weight_dimension_numbers=lambda _: matrices)
    labels = {name: "muon" if name == "layers" else "adamw" for name in params}
    both = optax.partition({"muon": muon, "adamw": optax.adamw(rate, weight_decay=0.1)}, labels)
    return optax.chain(optax.clip_by_global_norm(1.0), both)


def batches(text: np.ndarray, count: int, seed: int) -> list[jax.Array]:
    shape = count, MICRO_BATCHES, EXAMPLES, 1
    starts = np.random.default_rng(seed).integers(len(text) - CONTEXT, size=shape)
    return jax.device_put(list(text[starts + np.arange(CONTEXT + 1)]), P(None, "devices"))


def train(text: np.ndarray, steps: int, rows: int, is_sparse: bool) -> tuple[float, float]:
    """The loss on text that is held out, in bits a byte, and the milliseconds of a step."""
    # Every tenth block is held out, so that both parts cover all of the text's subjects.
    blocks = text[: len(text) // 2000 * 2000].reshape(-1, 10, 200)
    params = init_params(rows)
    tx = optimizer(params, steps)
    trainer = (
        jaxops.Trainer(loss_fn, tx, TABLES, row_axes={"pairs": 2})
        if is_sparse
        else DenseTrainer(loss_fn, tx)
    )
    run, times = trainer.init(params), []
    for batch in batches(blocks[:, 1:].ravel(), steps, seed=1):
        start = time.perf_counter()
        run, _ = jax.block_until_ready(trainer.step(run, batch))
        times.append(time.perf_counter() - start)
    params, evaluate = trainer.params(run), jax.jit(loss_fn)
    losses = [float(evaluate(params, x)) for x in batches(blocks[:, 0].ravel(), 16, seed=2)]
    return np.mean(losses) / np.log(2), 1000 * np.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--text", type=pathlib.Path, help="a UTF-8 file of your own")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rows", type=int, default=2**20, help="of the n-gram table")
    args = parser.parse_args()
    if args.steps < 1 or args.rows < 1:
        parser.error("--steps and --rows must be positive")
    try:
        text = read_text(args.text) if args.text else "\n".join(standard_library_texts())
    except CorpusError as error:
        sys.exit(str(error))
    data = np.frombuffer(" ".join(text.split()).encode(), np.uint8).astype(np.int32)
    if len(data) < 2000:
        sys.exit(f"the text has {len(data)} bytes, and needs at least 2,000")

    jax.config.update("jax_num_cpu_devices", 2)
    count = max(x for x in (1, 2, 4, 8, 16) if x <= jax.device_count())
    print(f"{len(data):,} bytes, on {count} devices\n{'':24}Held-out bits a byte  ms a step")
    runs = {"No tables": (0, False), "Tables, dense optax": (args.rows, False)}
    with jax.set_mesh(jax.make_mesh((count,), ("devices",), (AxisType.Auto,))):
        for name, settings in (runs | {"Tables, Trainer": (args.rows, True)}).items():
            loss, milliseconds = train(data, args.steps, *settings)
            print(f"{name:24}{loss:20.3f}{milliseconds:11.1f}", flush=True)


if __name__ == "__main__":
    main()
