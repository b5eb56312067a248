"""Running vector programs on each device's shard of their tables, with one visit to each row.

By default, every device gets the whole batch, and takes the ids that it owns. A batch that stays
split is routed instead, in one loop whose rounds each update the rows that have arrived.

A device can do nearly all of a program alone. It needs the others only for a total, for an update
that the caller reads, and on a table that is split by columns, for a sum along a row.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from jaxops._types import Ids, PyTree, Rows, Table
from jaxops.backends.mesh.writes import batch_specs, own_part
from jaxops.engine import vector_program
from jaxops.engine.fused_apply import Part, in_one_visit, run_and_apply
from jaxops.engine.run_rows import Rowwise, Written, run_on_rows
from jaxops.engine.vector_program import Extent, Op
from jaxops.lowering.operation import Thunk
from jaxops.rows.batch import Batch
from jaxops.rows.group import group
from jaxops.rows.indexing import PAD, gather, is_row, scatter
from jaxops.rows.merge import merge_each
from jaxops.rows.owners import from_owners
from jaxops.rows.read import read_rows
from jaxops.rows.routing import Round, Shards
from jaxops.sharding import mesh as meshes
from jaxops.sharding.layout import Layout, Names, known_mesh, layout_of, on_each_device, to_spec
from jaxops.sharding.split import Split, split_of

_Result = tuple[list[Table], Rows | None]
"""A program's stores, and its update or its total."""


@run_and_apply.on_mesh
def _update_all(parts: Sequence[Part]) -> Thunk | None:
    if not (mesh := known_mesh(parts)):
        return None
    return lambda: in_one_visit(lambda x: _run_all(mesh, x), list(map(_apart_if_needed, parts)))


def _apart_if_needed(part: Part) -> Part:
    """A program can round at random only in a shard whose rows and columns are each one range."""
    work, target = part
    if not target or target.key is None:
        return part
    layout = layout_of([target.table], work.row_axes, work.batch.values.shape[1:])
    has_gaps = layout and any(x for i, x in enumerate(layout.names) if i not in (0, work.row_axes))
    return (work, dataclasses.replace(target, is_used=False)) if has_gaps else part


def _run_all(mesh: AbstractMesh, works: list[Rowwise]) -> list[Written]:
    results, gathered = dict[int, _Result](), dict[int, tuple[Rowwise, Layout]]()
    for i, work in enumerate(works):
        split, layout = split_of(work.merged.ids), _layout(mesh, work)
        if not layout or (split and not work.tables):
            results[i] = run_on_rows(work)[1:3]
        elif split:
            results[i] = _routed(_with_one_batch(work), layout, split)
        else:
            gathered[i] = _with_one_batch(work), layout
    if gathered:
        results |= zip(gathered, _gathered(*zip(*gathered.values(), strict=True)), strict=True)

    def written(work: Rowwise, result: _Result) -> Written:
        like = list(map(jax.typeof, work.stores)), jax.typeof(work.merged.values)
        stores = list(map(meshes.retype, result[0], like[0]))
        if (update := result[1]) is not None:
            update = meshes.retype(update, like[1] if update.ndim else None)
        return Written(work.merged.ids, stores, update)

    return [written(work, results[i]) for i, work in enumerate(works)]


def _layout(mesh: AbstractMesh, work: Rowwise) -> Layout | None:
    row = work.batch.values.shape[1:]
    if work.tables:
        return layout_of(work.tables, work.row_axes, row)
    # A total needs no table, so the devices share the ids out as if they had one.
    is_shared = work.program.total is not None and work.num_rows is not None
    names: Names = tuple(mesh.axis_names) if is_shared else ()
    size = mesh.size if is_shared else 1
    num_rows = size * math.ceil((work.num_rows or PAD) / size)
    return Layout(mesh, (num_rows, *row), (names, *[()] * len(row)), 1) if num_rows <= PAD else None


def _with_one_batch(work: Rowwise) -> Rowwise:
    """The work, with the merged batch if rows go by their positions in it, and else the other."""
    work = work.replace(shows_ids=False)
    batch = work.merged if work.keeps_order else work.batch
    ids = jnp.where(is_row(batch.ids, work.num_rows), batch.ids, PAD)
    return work.replace(batch=batch.replace(ids=batch.ids if work.tables else ids), merged=None)


def _specs(
    work: Rowwise, layout: Layout, batch: PyTree, first: Names = ()
) -> tuple[PyTree, PyTree]:
    """Of the work, and of its result. `first` splits whatever has an entry for each id."""

    def of_operand(x: jax.Array, extent: Extent) -> PartitionSpec:
        rows = first if Extent.PER_ROW in extent else ()
        has_columns = Extent.PER_COLUMN in extent and layout.columns
        return layout.rows_spec(rows) if has_columns else to_spec(*[rows][: x.ndim])

    operands = list(map(of_operand, work.operands, work.program.operands))
    specs = work.replace(batch=batch, tables=list(map(layout.spec, work.tables)), operands=operands)
    return specs, (specs.stores, layout.rows_spec(first) if work.program.update else to_spec())


def _gathered(works: Sequence[Rowwise], layouts: Sequence[Layout]) -> list[_Result]:
    def on_shards(*works: Rowwise) -> list[_Result]:
        own = [x.replace(batch=own_part(y, x.batch)) for x, y in zip(works, layouts, strict=True)]
        return list(map(shared, own, layouts, _on_shards(own, layouts)))

    def shared(work: Rowwise, layout: Layout, result: _Result) -> _Result:
        stores, update = result
        if update is None or work.program.update:
            return stores, update if update is None else from_owners(layout, work.batch.ids, update)
        return stores, lax.psum(update, layout.rows + layout.columns)

    pairs = (_specs(x, y, batch_specs(y, x.batch)) for x, y in zip(works, layouts, strict=True))
    in_specs, out_specs = zip(*pairs, strict=True)
    return on_each_device(layouts[0].mesh, on_shards, in_specs, list(out_specs))(*works)


def _routed(work: Rowwise, layout: Layout, split: Split) -> _Result:
    """Equal ids meet in one round, so each row is updated once, with its whole gradient."""
    program, k = work.program, work.row_axes
    axis = next((i for i, names in enumerate(layout.names) if names), 0)
    shards, row = Shards(split, layout.shape[:k], axis), layout.shard_shape[k:]
    if program.reads_gradient:
        batch, values_spec = work.batch.spread(split), layout.rows_spec(split.axes)
    else:
        batch, values_spec = Batch.of_ids(split.spread(work.batch.ids, PAD)), split.spec()

    def on_shard(work: Rowwise) -> _Result:
        batch = work.batch.replace(is_merged=work.keeps_order)
        (batch,) = merge_each([batch], [work.num_rows], [None])

        def serve(round: Round, ids: Ids, result: _Result) -> _Result:
            def sent(x: jax.Array, extent: Extent) -> jax.Array:
                return round.send(x) if Extent.PER_ROW in extent else x

            if program.reads_gradient:
                arrived = Batch(ids, round.send(batch.values))
            else:
                arrived = Batch.of_zeros(ids, row, batch.dtype)
            operands = list(map(sent, work.operands, program.operands))
            own = work.with_stores(result[0]).replace(batch=arrived, operands=operands)
            ((stores, update),) = _on_shards([own], [layout])
            if update is None or result[1] is None:
                return stores, None
            return stores, round.reply(update, result[1]) if program.update else result[1] + update

        blank = program.update and jnp.zeros((len(batch.ids), *row), program.update[1])
        if program.total is None:
            return shards.visit(batch.ids, serve, (work.stores, blank))
        stores, total = shards.visit(batch.ids, serve, (work.stores, jnp.float32(0)))
        return stores, lax.psum(total, layout.rows + layout.columns)

    specs = jax.tree.map(lambda _: split.spec(), batch).replace(values=values_spec)
    in_specs, out_specs = _specs(work, layout, specs, split.axes)
    return on_each_device(layout.mesh, on_shard, (in_specs,), out_specs)(work.replace(batch=batch))


def _on_shards(works: Sequence[Rowwise], layouts: Sequence[Layout]) -> list[_Result]:
    """Runs on one device's shards. An update has its rows in the order of the batch's ids."""
    works = list(map(_in_shard, works, layouts))
    packed = [_padding_last(x) if x.keeps_order else (x, x.batch.ids) for x in works]
    works = [x for x, _ in packed]
    merged = merge_each([x.batch for x in works], [x.num_rows for x in works], [None] * len(works))
    works = [x.replace(merged=y) for x, y in zip(works, merged, strict=True)]
    done = run_and_apply([(x, None) for x in map(_with_whole_rows, works, layouts)])
    return [
        (x.stores, gather(jnp.asarray(x.update), places) if work.program.update else x.update)
        for x, (work, places) in zip(done, packed, strict=True)
    ]


def _in_shard(work: Rowwise, layout: Layout) -> Rowwise:
    """The work with the shard's size, and for rounding at random, with where the shard begins."""
    program, k, operands = work.program, layout.row_axes, list(work.operands)
    for op, sources in program.instructions:
        if op is Op.ROUND_AT_RANDOM:
            starts, at = [*layout.starts(), 0], sources[-2] - 1 - program.num_tables
            first_row = starts[0] * math.prod(layout.shape[1:k])
            first_column = starts[k] * math.prod(layout.shape[k + 1 :])
            operands[at : at + 2] = jnp.int32(first_row), jnp.int32(first_column)
    return work.replace(operands=operands, num_rows=math.prod(layout.shard_shape[:k]))


def _padding_last(work: Rowwise) -> tuple[Rowwise, Ids]:
    """The work on a batch of distinct ids as a merged one, and the place in that of each id."""
    groups = group(work.batch.ids, work.num_rows)
    positions = lax.iota(jnp.int32, len(groups.ids))
    origins = scatter(jnp.full_like(positions, PAD), groups.target, "set", positions)
    pairs = zip(work.operands, work.program.operands, strict=True)
    operands = [gather(x, origins) if Extent.PER_ROW in extent else x for x, extent in pairs]
    batch = work.batch if work.batch.is_plain else Batch(groups.ids, work.batch.rows())
    batch = Batch(groups.ids, batch.values, origins, is_merged=True)
    return work.replace(batch=batch, operands=operands), groups.target


def _with_whole_rows(work: Rowwise, layout: Layout) -> Rowwise:
    """The work, with each sum along a row taken over all devices first, and made an operand."""
    program, first = work.program, work.program.num_inputs
    sums = {i for i, x in enumerate(program.instructions, first) if x.op is Op.ROW_SUM}
    if not (layout.columns and (sums := sums - {program.total})):
        return work
    found: dict[int, jax.Array] = {}

    def summed(i: int, value: jax.Array) -> jax.Array:
        return found.setdefault(i, lax.psum(value, layout.columns)) if i in sums else value

    ids, operands = work.merged.ids, work.operands
    rows = [read_rows(x, ids, work.row_axes) for x in work.tables]
    vector_program.run(program, work.merged.values, rows, operands, summed, ids)
    for count, (i, value) in enumerate(found.items()):
        program, operands = program.with_given(i + count), [value, *operands]
    return work.replace(program=program, operands=operands)
