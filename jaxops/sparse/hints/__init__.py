"""Hints: what a traced `RowSparse` knows of itself, beyond its pytree.

A `RowSparse` must show a row for each id, since users read `.values`. But it often has a cheaper
description, and optax has no argument by which one step could tell the next. So a hint goes along
with it, and says up to three things:

- Its `Batch`. A bag's gradient has only a row for each bag there, and a merged batch says that it
  is merged. Whatever works on rows uses the batch, and XLA then deletes the unused `.values`.
- For an update, an *offer*: its sum with the table, which the engine can compute in the same visit
  to each row. `table + update` takes the offer, if both are the very ones that it was made from.
- For a gradient inside `stochastic_rounding`, the key that its update will be rounded with, so
  that the offer can be the rounded sum. Only that wrapper takes a rounded offer.

A hint is lost at a user's `jit` or loop, and whenever a leaf is changed. That costs time, and
changes a result only by rounding: a 16-bit gradient may still be float32 in its batch.

`registry.py` keeps the hints, `packing.py` takes them through our own `jit`s and loops, and
`jobs.py` takes them to the engine and back.
"""
