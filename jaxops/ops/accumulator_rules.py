"""The accumulator's two rules: which gradients it admits, and how it reduces them.

Under `jit` nothing can raise, and a branch around the sums would copy them. So `admit` has three
stages: `examine` works out a status from every check, `add` makes each write depend on that status,
and `enter` records the ids of new rows. A refused gradient writes to no row, and leaves every sum
bit-identical.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops import _checks, _dtypes
from jaxops._static import STATIC
from jaxops._tree import FlatTree, is_absent
from jaxops._types import Flag, Ids, Leaf, PartialShape, PyTree, Scalar
from jaxops.ops.accumulator_state import AccumulatorState, AccumulatorStatus, Refusals
from jaxops.rows.batch import Batch
from jaxops.rows.indexing import PAD, gather, is_row
from jaxops.sharding import mesh
from jaxops.sparse import held_rows
from jaxops.sparse.gradients import Gradient, check_gradient
from jaxops.sparse.held_rows import HeldRows, Location
from jaxops.sparse.hints.packing import jit_keeping_hints
from jaxops.sparse.row_sparse import RowSparse, batch_of, from_padded, is_sparse

_OVERFLOW = "the gradient's rows do not fit in the accumulator; raise capacity, or take more often"

_Sum = jax.Array | HeldRows
Term: TypeAlias = jax.Array | Batch
"""One leaf of a gradient."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Submission:
    """A gradient whose shapes have been checked. A traced value may still be invalid."""

    terms: list[Term | None]
    dtypes: tuple[np.dtype | None, ...] = dataclasses.field(metadata=STATIC)
    """The dtypes that the user gave the terms in. A batch's own values may be wider."""
    local_step: Scalar | None
    """A gradient with None here is never stale."""
    weight: Scalar
    step_is_valid: Flag
    weight_is_valid: Flag
    shape_is_valid: Flag


def flat_sums(state: AccumulatorState) -> FlatTree:
    if not isinstance(state, AccumulatorState):
        raise TypeError(f"state must be an AccumulatorState, but is a {type(state).__name__}")
    return FlatTree("the accumulator", state.sums, is_leaf=lambda x: isinstance(x, HeldRows))


def check_leaves(state: AccumulatorState, name: str, gradient: PyTree) -> list[Gradient | None]:
    flat, settings = flat_sums(state), state.settings.value

    def check(
        path: str, held: _Sum, shape: PartialShape, dtype: np.dtype, grad: Leaf
    ) -> Gradient | None:
        if is_absent(grad):
            return None
        if is_sparse(grad) and not isinstance(held, HeldRows):
            raise TypeError(
                f"{name}{path} is a RowSparse, but the accumulator holds it densely; name it in "
                "tables and give a capacity"
            )
        if isinstance(held, HeldRows) and not is_sparse(grad):
            raise TypeError(f"{name}{path} is dense, but is in tables; pass a RowSparse")
        grad = check_gradient(name + path, grad, "the accumulator", shape, _dtypes.wide(dtype))
        check_dtype(name + path, grad.dtype, dtype)
        if isinstance(held, HeldRows) and grad.row_axes != held_rows.row_axes(held, shape):
            raise ValueError(
                f"{name}{path} has row_axes={grad.row_axes}, but the accumulator was made with "
                f"{held_rows.row_axes(held, shape)}; give both the same row_axes"
            )
        return grad

    grads = flat.flatten(name, gradient)
    return list(map(check, flat.paths, flat.leaves, settings.shapes, settings.dtypes, grads))


def check_dtype(name: str, dtype: np.dtype, declared: np.dtype) -> None:
    if _dtypes.wide(dtype) != _dtypes.wide(declared):
        raise TypeError(f"{name} has dtype {dtype}, but the accumulator has {declared}")


def submit(
    leaves: Sequence[Gradient | Batch | None],
    local_step: ArrayLike | None,
    weight: ArrayLike,
    shape_is_valid: Flag = True,
) -> Submission:
    step = None
    step_ok: Flag = True
    if local_step is not None:
        step, step_ok = _checks.int32_scalar("local_step", local_step)
    weight, weight_ok = _checks.real_scalar("weight", weight, 0)
    weight_is_valid = True if weight_ok is None else weight_ok
    terms = [batch_of(x) if isinstance(x, RowSparse) else x for x in leaves]
    dtypes = tuple(None if x is None else x.dtype for x in leaves)
    return Submission(terms, dtypes, step, weight, step_ok, weight_is_valid, shape_is_valid)


class Verdict(NamedTuple):
    """What `examine` found of a gradient, with an entry in each list for each of its leaves."""

    accepted: jax.Array
    waits: jax.Array
    """Whether the gradient's rows do not fit now, but would fit after a take."""
    weight: jax.Array
    terms: list[Term | None]
    locations: list[Location | None]

    def after_take(self) -> "Verdict":
        """The verdict for the emptied accumulator, which accepts the gradient only if it waited."""
        locations = [x and held_rows.relocate(x) for x in self.locations]
        return self._replace(accepted=self.waits, locations=locations)


@jax.jit
def admit(
    state: AccumulatorState, submission: Submission, max_staleness: Scalar
) -> AccumulatorState:
    """Adds the whole gradient, or counts a refusal and leaves every sum as it was."""
    state, verdict = examine(state, submission, max_staleness)
    return enter(*add(state, verdict), verdict)


def examine(
    state: AccumulatorState, submission: Submission, max_staleness: Scalar, may_wait: bool = False
) -> tuple[AccumulatorState, Verdict]:
    """Sets the status, and counts a refusal.

    With `may_wait`, a gradient that would fit after a take is not counted: the caller must take,
    and then add it.
    """
    flat, settings = flat_sums(state), state.settings.value
    weight = jnp.asarray(submission.weight, state.weight.dtype)
    # For each refusal, these are the conditions that must all hold to avoid it.
    needs: dict[AccumulatorStatus, list[Flag]] = {
        AccumulatorStatus.STALE: [submission.step_is_valid],
        AccumulatorStatus.BAD_INDEX: [submission.shape_is_valid],
        AccumulatorStatus.NON_FINITE: [submission.weight_is_valid, jnp.isfinite(weight)],
        AccumulatorStatus.OVERFLOW: [],
    }
    if submission.local_step is not None:
        # The maximum keeps the subtraction from wrapping round for a very negative step.
        oldest = jnp.maximum(state.global_step, _dtypes.INT32_MIN + max_staleness) - max_staleness
        needs[AccumulatorStatus.STALE].append(oldest <= submission.local_step)

    fits_alone: list[Flag] = [may_wait]

    def arrange(held: HeldRows, shape: PartialShape, term: Term | None) -> Term | None:
        if not isinstance(term, Batch):
            return term
        ids, num_rows = term.ids, held_rows.num_rows(held, shape)
        needs[AccumulatorStatus.BAD_INDEX].append(jnp.all(is_row(ids, num_rows) | (ids == PAD)))
        return held_rows.arranged(held, term, num_rows)

    def is_finite(term: Term) -> jax.Array:
        term = _weighted(term, weight)
        holds = term.is_finite() if isinstance(term, Batch) else jnp.isfinite(term).all()
        return holds | (weight == 0)

    def locate(held: HeldRows, shape: PartialShape, term: Term | None) -> Location | None:
        if not isinstance(term, Batch):
            return None
        listed = term.replace(ids=jnp.where(weight == 0, PAD, term.ids))
        location = held_rows.locate(held, listed, held_rows.num_rows(held, shape))
        needs[AccumulatorStatus.OVERFLOW].append(location.size <= len(held.indices))
        fits_alone.append(location.groups.size <= len(held.indices))
        return location

    terms = list(map(arrange, flat.leaves, settings.shapes, submission.terms))
    if settings.skip_nonfinite:
        needs[AccumulatorStatus.NON_FINITE] += [is_finite(x) for x in terms if x is not None]
    locations = list(map(locate, flat.leaves, settings.shapes, terms))
    status = _first_unmet(needs)
    waits = (status == AccumulatorStatus.OVERFLOW.value) & _all(fits_alone)
    if needs[AccumulatorStatus.OVERFLOW]:
        _checks.report((status != AccumulatorStatus.OVERFLOW.value) | waits, _OVERFLOW)

    refused = {
        name: _dtypes.increment(count, (status == AccumulatorStatus[name.upper()].value) & ~waits)
        for name, count in state.refused._asdict().items()
    }
    verdict = Verdict(status == AccumulatorStatus.ACCEPTED.value, waits, weight, terms, locations)
    return state._replace(status=status, refused=Refusals(**refused)), verdict


def add(state: AccumulatorState, verdict: Verdict) -> tuple[AccumulatorState, list[Ids | None]]:
    """Adds the gradient if it was accepted. Also returns the positions of new rows, for `enter`."""
    flat, accept, weight = flat_sums(state), verdict.accepted, verdict.weight

    def added(held: Leaf, term: Term | None, location: Location | None) -> tuple[_Sum, Ids | None]:
        if term is None:
            return held, None
        term = _weighted(term, weight)
        if isinstance(term, Batch):
            assert location is not None
            return held_rows.add(held, location, term, weight, accept)
        return jnp.where(accept, held + term, held), None

    results = list(map(added, flat.leaves, verdict.terms, verdict.locations))
    state = state._replace(
        num_accumulated=_dtypes.increment(state.num_accumulated, accept),
        weight=jnp.where(accept, state.weight + weight, state.weight),
        status=jnp.where(accept, AccumulatorStatus.ACCEPTED.value, state.status),
        sums=flat.unflatten(total for total, _ in results),
    )
    return state, [positions for _, positions in results]


def enter(
    state: AccumulatorState, positions: Sequence[Ids | None], verdict: Verdict, hashed: bool = True
) -> AccumulatorState:
    """Records the ids of the rows that `add` began. A take does not need them `hashed`."""

    def entered(held: Leaf, location: Location | None, positions: Ids | None) -> _Sum:
        if location is None or positions is None:
            return held
        return held_rows.enter(held, location.groups.ids, positions, hashed)

    flat = flat_sums(state)
    sums = map(entered, flat.leaves, verdict.locations, positions)
    return state._replace(sums=flat.unflatten(sums))


def _weighted(term: Term, weight: jax.Array) -> Term:
    values = _dtypes.widen(term.values if isinstance(term, Batch) else term)
    # The mean over an empty micro-batch is NaN, and its weight of 0 must cancel that.
    values = jnp.where(weight == 0, 0, weight.astype(values.dtype) * values)
    return term.replace(values=values) if isinstance(term, Batch) else values


def _all(flags: Iterable[Flag]) -> jax.Array:
    return functools.reduce(jnp.logical_and, flags, jnp.bool_(True))


def _first_unmet(needs: dict[AccumulatorStatus, list[Flag]]) -> jax.Array:
    """The lowest status with a need that does not hold; `ACCEPTED` if there is none."""
    status = jnp.int32(AccumulatorStatus.ACCEPTED.value)
    for refusal in sorted(needs, reverse=True):
        status = jnp.where(_all(needs[refusal]), status, refusal.value)
    return status


def raise_on_overflow(state: AccumulatorState) -> None:
    """Raises if an eager call overflowed.

    Reading the status waits for the computation, so only accumulators with tables do it.
    """
    flat = flat_sums(state)
    fill = [
        (path, held)
        for path, held in zip(flat.paths, flat.leaves, strict=True)
        if isinstance(held, HeldRows)
    ]
    is_known = fill and not _checks.is_traced(state.status)
    if is_known and int(state.status) == AccumulatorStatus.OVERFLOW:
        sizes = (f"table{path} holds {held.size} of {len(held.indices)}" for path, held in fill)
        raise ValueError(f"{_OVERFLOW} ({', '.join(sizes)})")


@jit_keeping_hints
def take(state: AccumulatorState, ready: Flag) -> tuple[PyTree, AccumulatorState, jax.Array]:
    """The reduced gradient and the cleared state if `ready`; else an empty one and `state`.

    Also returns whether there is a gradient.
    """
    flat, settings = flat_sums(state), state.settings.value

    def divisor(weight: jax.Array) -> jax.Array:
        if settings.reduction == "sum":
            return jnp.ones_like(weight)
        return jnp.where(weight > 0, weight, 1)

    def reduce(held: _Sum, shape: PartialShape, dtype: np.dtype) -> tuple[jax.Array | Batch, _Sum]:
        if isinstance(held, HeldRows):
            weight = held.weights if settings.reduction == "mean" else state.weight
            ids, values, left = held_rows.release(held, divisor(weight), dtype, ready)
            return Batch(ids, values, is_merged=shape[0] is not None), left
        total = held
        if settings.reduction != "sum":
            total = held / divisor(state.weight).astype(held.dtype)
        return _dtypes.cast(jnp.where(ready, total, 0), dtype), jnp.where(ready, 0, held)

    results = list(map(reduce, flat.leaves, settings.shapes, settings.dtypes))
    grads, has_gradient = [grad for grad, _ in results], jnp.asarray(ready)
    if settings.skip_nonfinite:
        # Finite gradients can overflow in the sum or the cast. If only the last were refused, the
        # sum would stay so large that every later one overflowed too. So the whole window is
        # dropped.
        arrays = (x.values if isinstance(x, Batch) else x for x in grads)
        is_finite = _all(jnp.isfinite(x).all() for x in arrays)
        grads, has_gradient = [_or_empty(is_finite, x) for x in grads], has_gradient & is_finite
        state = _refuse_held(state, ~is_finite)
    state = state._replace(
        global_step=_dtypes.increment(state.global_step, has_gradient),
        num_accumulated=jnp.where(ready, 0, state.num_accumulated),
        weight=jnp.where(ready, 0, state.weight),
        sums=flat.unflatten(left for _, left in results),
    )
    gradients = (
        from_padded(x, shape) if isinstance(x, Batch) else x
        for x, shape in zip(grads, settings.shapes, strict=True)
    )
    return flat.unflatten(gradients), state, has_gradient


def take_with(
    state: AccumulatorState, verdict: Verdict
) -> tuple[PyTree, AccumulatorState, jax.Array]:
    """As `take`, with one more gradient if the verdict accepts it. Its rows need only fit alone."""
    flat = flat_sums(state)
    pairs = zip(flat.leaves, verdict.locations, strict=True)
    sums = (held_rows.with_room(x, location) if location else x for x, location in pairs)
    roomy = enter(*add(state._replace(sums=flat.unflatten(sums)), verdict), verdict, hashed=False)
    gradient, emptied, has_gradient = take(roomy, True)
    return gradient, emptied._replace(sums=take(state, True)[1].sums), has_gradient


def _or_empty(keep: jax.Array, grad: jax.Array | Batch) -> jax.Array | Batch:
    if not isinstance(grad, Batch):
        return jnp.where(keep, grad, 0)
    return grad.replace(ids=jnp.where(keep, grad.ids, PAD), values=jnp.where(keep, grad.values, 0))


def _refuse_held(state: AccumulatorState, when: jax.Array) -> AccumulatorState:
    count = _dtypes.add_to_count(
        state.refused.non_finite, jnp.where(when, state.num_accumulated, 0)
    )
    return state._replace(
        status=jnp.where(when, AccumulatorStatus.NON_FINITE.value, state.status),
        refused=state.refused._replace(non_finite=count),
    )


def without_rows(
    state: AccumulatorState, ids: Ids, row_ranks: Mapping[str, int]
) -> AccumulatorState:
    """As if no gradient had listed these rows. `row_ranks` has each table's, by its path."""
    flat = flat_sums(state)
    for i, (path, held) in enumerate(zip(flat.paths, flat.leaves, strict=True)):
        if path in row_ranks and isinstance(held, HeldRows):
            if held.values.ndim - 1 != row_ranks[path]:
                raise ValueError(
                    f"the accumulator counts the rows of params{path} in another way; give "
                    "reset_rows the same row_axes as accumulate_gradients"
                )
            flat.leaves[i] = held_rows.drop(held, ids)
    return state._replace(sums=flat.unflatten(flat.leaves))


def with_rows_moved(state: AccumulatorState, places: Mapping[str, Ids]) -> AccumulatorState:
    """For some tables, by their paths, `places` has each row's new id, or `PAD`."""
    flat = flat_sums(state)
    for i, (path, held) in enumerate(zip(flat.paths, flat.leaves, strict=True)):
        if path in places and isinstance(held, HeldRows):
            ids = mesh.replicate(held.indices)
            new = held_rows.renamed(held, jnp.where(ids == PAD, PAD, gather(places[path], ids)))
            flat.leaves[i] = jax.tree.map(lambda x, y: mesh.retype(x, jax.typeof(y)), new, held)
    return state._replace(sums=flat.unflatten(flat.leaves))
