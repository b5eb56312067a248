"""Running the other back ends on each device of a mesh.

XLA cannot split a kernel over devices. So each operation here is a `shard_map`, inside which a
device calls the same operation on its own shard, as if that were the whole table:

    replicas           every device gets all the ids, and makes the same update
    split by rows      a device turns the ids that it does not own into `PAD`
    split by columns   a device has a narrower table

`lookups.py` reads tables, `writes.py` and `update.py` change them, and `lists.py` has the
operations that need no table. Where `sharding/layout.py` does not know a layout, XLA splits the
operation's reference.
"""

from jaxops.backends.mesh import lists, lookups, update, writes  # noqa: F401
