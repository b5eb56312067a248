"""Summing the rows of equal ids.

An optimizer must see each row once, with its whole gradient. This module alone decides how a batch
gets there: not at all if it is merged already, on every device if it is not to stay split, and
otherwise by sending equal ids to one device, which returns their sum to the first that sent one.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import _dtypes
from jaxops._types import Ids, Rows
from jaxops.lowering.cumulative import running_max
from jaxops.rows.batch import Batch
from jaxops.rows.group import group
from jaxops.rows.indexing import PAD, gather, mix, scatter, zero_padding
from jaxops.rows.merge_all import merge_all, sum_groups
from jaxops.rows.routing import Round, send_in_rounds
from jaxops.sharding import mesh
from jaxops.sharding.split import Split, split_of


def merge(batch: Batch, num_rows: int | None, split: Split | None = None) -> Batch:
    """The same sum, with one row for each distinct id that is in range. The length stays.

    Args:
        batch: If it is merged already, it is only moved to where `split` wants it.
        num_rows: The table's number of rows, if that is known.
        split: With None, every device gets all the ids, in an order that suits the platform.
            Otherwise each id is left on the first device that lists it.
    """
    if split:
        batch = batch.spread(split)
        if batch.is_merged:
            return batch
        ids, sums = _routed((split, num_rows), batch.ids, batch.values)
        return Batch(ids, sums, is_merged=True)
    if batch.is_merged and not split_of(batch.ids):
        return Batch(mesh.replicate(batch.ids), mesh.replicate(batch.rows()), is_merged=True)
    return merge_all([batch], nums_rows=(num_rows,))[0]


def merge_with_zeros(batch: Batch, num_rows: int | None, split: Split | None = None) -> Batch:
    """`merge`, for a caller that also reads the padding: its rows are 0, in float32 or wider."""
    merged = merge(batch, num_rows, split)
    if not batch.is_merged:  # A merge has just made it so.
        return merged
    return merged.replace(values=zero_padding(merged.ids, _dtypes.widen(merged.values)))


def as_merged(batch: Batch) -> Batch:
    """A batch with bags and no weights, whose ids are distinct rows or `PAD`, as a merged one."""

    def with_padding_last(ids: Ids, bags: Ids) -> tuple[Ids, Ids]:
        groups = group(ids, None)
        return groups.ids, scatter(jnp.full_like(bags, PAD), groups.target, "set", bags)

    forms = {"cpu": with_padding_last, "default": lambda *lists: lists}
    ids, bags = lax.platform_dependent(batch.ids, batch.bags, **forms)
    return batch.replace(ids=ids, bags=bags, is_merged=True)


def merge_each(
    batches: Sequence[Batch], nums_rows: Sequence[int | None], splits: Sequence[Split | None]
) -> list[Batch]:
    """`merge_with_zeros` of each. Off the CPU, batches of one type share their launches."""
    whole = [i for i, x in enumerate(batches) if not (splits[i] or x.is_merged)]
    merged = merge_all([batches[i] for i in whole], nums_rows=tuple(nums_rows[i] for i in whole))
    done = dict(zip(whole, merged, strict=True))
    return [
        done.get(i) or merge_with_zeros(x, nums_rows[i], splits[i]) for i, x in enumerate(batches)
    ]


# Distinct ids, and the sum for each.
_Pair = tuple[Ids, Rows]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@jax.jit(static_argnums=0)
def _routed(static: tuple[Split, int | None], ids: Ids, values: Rows) -> _Pair:
    split, num_rows = static

    def on_each_device(ids: Ids, values: Rows) -> _Pair:
        own = merge(Batch(ids, values), num_rows)

        def serve(round: Round, result: _Pair) -> _Pair:
            asked = round.send(own.ids, PAD)
            target = group(asked, None).target
            sums = sum_groups(Batch(target, round.send(own.values)))
            seen = running_max(jnp.where(target == PAD, -1, target))
            is_first = seen > jnp.pad(seen[:-1], (1, 0), constant_values=-1)
            answers = jnp.where(is_first, asked, PAD), gather(sums, target)
            return jax.tree.map(round.reply, answers, result)

        # Any device can sum an id's rows, so a hash picks one, which spreads any ids evenly.
        owners = (mix(own.ids.astype(jnp.uint32)) % split.size).astype(jnp.int32)
        ids, sums = send_in_rounds(split, own.ids, owners, serve, (own.ids, own.values))
        return ids, zero_padding(ids, sums)

    return split.map(on_each_device)(ids, values)


@_routed.defjvp
def _(static: tuple[Split, int | None], primals: _Pair, tangents: _Pair) -> tuple[_Pair, _Pair]:
    """The same sums of the tangents, without the loop of rounds, which JAX cannot transpose."""
    result, length = _routed(static, *primals), len(primals[0])
    target = group(
        jnp.concatenate([*map(mesh.replicate, (result[0], primals[0]))]), static[1]
    ).target
    slope = _dtypes.widen(mesh.replicate(tangents[1]))
    sums = gather(scatter(jnp.zeros_like(slope), target[length:], "add", slope), target[:length])
    return result, (tangents[0], zero_padding(result[0], static[0].spread(sums, 0)))
