"""Sparse gradients of an unmodified model.

JAX would give a table a gradient of the table's size. So the loss is traced, and rewritten until
the table is only a symbol, a `View`, and each lookup that gets a gradient has become a `Site`:

    table[ids]    becomes    read_rows(table, ids) + zeros

JAX then differentiates with respect to the zeros. Their gradient is that of the rows, and with the
ids it makes a `RowSparse`. `differentiate.py` drives this, and `rewrite.py` holds the main loop.
"""
