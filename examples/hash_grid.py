"""Fits a multi-level hash grid to a photograph, with dense Adam, a `jaxops.Trainer` and lazy Adam.

Each level is a finer grid over the image, whose corners are hashed to the rows of a table. A pixel
blends the rows of its four corners in every level, and a small network turns them into a colour.
The photograph, of Grace Hopper, comes with matplotlib.
"""

import argparse
import pathlib
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from dense import DenseTrainer
from matplotlib import cbook, image

import jaxops

LEVELS, WIDTH, HIDDEN, BATCH_SIZE, COARSEST = 12, 2, 64, 4096, 8
CORNERS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])

Params = dict[str, jax.Array]


def colours(params: Params, pixels: jax.Array, side: int) -> jax.Array:
    """Plain JAX. `pixels` are rows and columns, and the finest level has a corner for each."""
    scales = np.geomspace(COARSEST / side, 1, LEVELS, dtype=np.float32)
    cells, offsets = jnp.divmod(pixels[:, None, None] * scales[:, None, None], 1)
    corners = (cells + CORNERS).astype(jnp.uint32)
    ids = (corners[..., 0] ^ corners[..., 1] * np.uint32(0x9E3779B1)) % params["grid"].shape[1]
    weights = jnp.where(CORNERS == 1, offsets, 1 - offsets).prod(-1, keepdims=True)
    rows = params["grid"][jnp.arange(LEVELS)[:, None], ids.astype(jnp.int32)]
    features = (rows * weights).sum(2).reshape(len(pixels), -1)
    return jax.nn.sigmoid(jax.nn.relu(features @ params["hidden"]) @ params["output"])


def fit(photo: np.ndarray, rows: int, steps: int, kind: str) -> tuple[np.ndarray, float]:
    """The fitted image, and the seconds that the steps took, without compiling."""
    side, rng = max(photo.shape), np.random.default_rng(0)

    def loss_fn(params: Params, pixels: jax.Array, targets: jax.Array) -> jax.Array:
        return jnp.mean((colours(params, pixels, side) - targets) ** 2)

    adam = optax.adam(optax.cosine_decay_schedule(0.02, steps), b2=0.99, eps=1e-15)
    trainer = {
        "dense": DenseTrainer(loss_fn, adam),
        "Trainer": jaxops.Trainer(loss_fn, adam, "grid", row_axes=2),
        "lazy": jaxops.Trainer(loss_fn, jaxops.lazy(adam), "grid", row_axes=2),
    }[kind]
    shapes = {
        "grid": (LEVELS, rows, WIDTH),
        "hidden": (LEVELS * WIDTH, HIDDEN),
        "output": (HIDDEN, 3),
    }
    params = {
        name: jnp.asarray(rng.normal(0, 1e-4 if name == "grid" else 0.2, shape), jnp.float32)
        for name, shape in shapes.items()
    }
    pixels = rng.integers(photo.shape[:2], size=(steps, BATCH_SIZE, 2), dtype=np.int32)
    targets = photo[pixels[..., 0], pixels[..., 1]]
    jax.block_until_ready(trainer.step(trainer.init(params), pixels[0], targets[0]))  # Compiles.
    run, start = jax.block_until_ready(trainer.init(params)), time.perf_counter()
    for batch in zip(pixels, targets, strict=True):
        run, _ = jax.block_until_ready(trainer.step(run, *batch))
    seconds, params = time.perf_counter() - start, trainer.params(run)
    lines = np.moveaxis(np.indices(photo.shape[:2], np.int32), 0, -1)
    return np.asarray(jax.lax.map(lambda line: colours(params, line, side), lines)), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2**19, help="in each level")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--save", type=pathlib.Path, help="save the fits, side by side, here")
    args = parser.parse_args()
    if min(args.rows, args.steps) <= 0:
        parser.error("--rows and --steps must be positive")
    path = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    photo, fits = image.imread(path).astype(np.float32) / 255, []
    print("Optimizer  PSNR, dB  Seconds")
    for name in ("dense", "Trainer", "lazy"):
        fitted, seconds = fit(photo, args.rows, args.steps, name)
        print(f"{name:9}  {-10 * np.log10(np.mean((fitted - photo) ** 2)):8.1f}  {seconds:7.1f}")
        fits.append(fitted)
    if args.save:
        image.imsave(args.save, np.concatenate(fits, 1))


if __name__ == "__main__":
    main()
