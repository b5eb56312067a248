"""Reading an idle step from an optimizer's update, or finding why it has none that we can use.

`idle_rows.py` says what each result of the update is for an idle row. Each must be a sum of the
row's own arrays, a constant, and at most one quotient like Adam's, whose two arrays only decay.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.core import primitives as p

from jaxops import _dtypes
from jaxops._tree import FlatTree
from jaxops._types import Eqn, Shape, Var
from jaxops.engine.rule import Change, Job
from jaxops.jaxpr.graph import Graph
from jaxops.jaxpr.primitives import is_copy
from jaxops.transforms.analysis.row_axes import MixesRows
from jaxops.transforms.analysis.row_step import RowStep
from jaxops.transforms.analysis.traces import Traces
from jaxops.transforms.exact import algebra
from jaxops.transforms.exact.algebra import Factor, Quotient, Root, Sum
from jaxops.transforms.exact.idle_rows import IdleRows, Nonlinear, RowType
from jaxops.transforms.exact.quotient import AdamTerm
from jaxops.transforms.exact_state import CONSTANT, QUOTIENT
from jaxops.transforms.leafwise import PARAM

SCHEDULED, TRACED = "scheduled", "traced"
"""Rates of which `b2` changes from step to step, and any others that are not numbers."""


class IdleStep(NamedTuple):
    """What one update does to a row of a table whose gradient is zero."""

    factors: list[dict[int, Factor] | None]
    """For each array, the factor of each term; None if it stays as it is. The param's terms make
    its update, and a slot's make its new value."""
    adam: AdamTerm | None
    is_b2_scheduled: bool = False

    @property
    def rates(self) -> str | None:
        """Adam's `b1`, `b2` and `eps` if they are numbers, and else why they are not known."""
        if not self.adam:
            return None
        rates = self.adam.b1, self.adam.b2, self.adam.inside, self.adam.outside
        if all(isinstance(x, float) for x in rates):
            return " ".join(f"{x:.6g}" for x in rates)
        return SCHEDULED if self.is_b2_scheduled else TRACED

    @property
    def quotient(self) -> tuple[int, int] | None:
        return self.adam and (self.adam.mu, self.adam.nu)

    @property
    def terms(self) -> tuple[tuple[int, ...], ...]:
        """`Form.terms`: the transitive closure of which array's old value reaches which."""
        reach = [set(x or ()) for x in self.factors]
        for through, own in itertools.product(range(len(reach)), reach):
            if through in own:
                own |= reach[through]
        # After no step at all, a slot is itself.
        for k, factors in enumerate(self.factors[1:], 1):
            reach[k] |= set() if factors is None else {k}
        return tuple(tuple(sorted(x)) for x in reach)

    def row_shape(self, rank: int) -> Shape:
        """The shape that the factors broadcast to."""
        return jnp.broadcast_shapes((1,) * rank, *map(jnp.shape, jax.tree.leaves(self)))


def find_idle_steps(step: RowStep, traces: Traces, reads_arrays: bool = True) -> list[IdleStep]:
    """The idle step of each job's table. `reads_arrays` is as in `dataflow_of`.

    Raises:
        MixesRows: If idle rows do anything that cannot be made up for later.
    """
    tables = list(zip(step.tables.values(), step.jobs, strict=True))
    types = {x.growth: _row_type(job, step.sparse[x.position].dtype) for x, job in tables}
    rows = IdleRows(traces, types, reads_arrays)
    arguments = jax.tree.unflatten(jax.tree.structure(traces.args.padded), rows.graph.inputs)
    grads, params = (step.grads.flatten("arguments", arguments[i]) for i in (0, 2))
    slots = dict(zip(step.state.paths, jax.tree.leaves(arguments[1]), strict=True))
    olds = [
        {name: params[x.position] if name == PARAM else slots[name] for name in job.tables}
        for x, job in tables
    ]
    inputs: dict[Var, Sum] = {var: {k: 1.0} for old in olds for k, var in enumerate(old.values())}
    rows.follow(inputs | {grads[x.position]: {} for x, _ in tables})
    result = jax.tree.unflatten(jax.tree.structure(traces.result), rows.graph.outputs)
    changes, _ = step.changes(result)
    names = [f"the update of params{step.grads.paths[i]}" for i in step.tables]
    steps = [_idle_step(rows, *x) for x in zip(olds, changes, names, strict=True)]
    new_slots = FlatTree("state", result[1])
    carried = zip(new_slots.paths, new_slots.leaves, strict=True)
    steady = {slots[x] for x, new in carried if _sources(rows.graph, new) == {slots.get(x)}}
    changing = set(rows.graph.inputs) - steady
    for nu in {x.adam.nu for x in steps if x.adam}:
        if eqn := _changing_term(rows, rows.graph.eqns, p.add_p, nu, changing):
            raise MixesRows(
                f"changes eps from step to step, in {rows.describe(eqn)} (make eps a number)"
            )
    for i, (old, change, (_, adam, _)) in enumerate(zip(olds, changes, steps, strict=True)):
        new_nu: list[Var] = jax.tree.leaves(adam and change.rows[list(old)[adam.nu]])
        if adam and _changing_term(rows, rows.graph.ancestors(new_nu), p.mul_p, adam.nu, changing):
            steps[i] = steps[i]._replace(is_b2_scheduled=True)
    return steps


def _row_type(job: Job, grad_dtype: jnp.dtype) -> RowType:
    table = job.tables[PARAM]
    is_narrow = min(table.dtype.itemsize, grad_dtype.itemsize) < 4
    return RowType(len(job.id_shape), table.ndim, _dtypes.wide(table.dtype), is_narrow)


def _idle_step(rows: IdleRows, old: dict[str, Var], change: Change, update_name: str) -> IdleStep:
    names = [update_name, *(f"state{path}" for path in old if path != PARAM)]
    olds = list(old.values())
    news: list[Var] = jax.tree.leaves([change.update, *(change.rows[x] for x in old if x != PARAM)])
    for slot, new, name in zip(olds[1:], news[1:], names[1:], strict=True):
        if isinstance(rows.idle[new], Nonlinear) and slot.aval.dtype.itemsize < 4:
            _check_slot(slot, olds[0], name)  # Its rounding is the likely cause.
    sums = [_linear(rows, var, name) for var, name in zip(news, names, strict=True)]
    stays = [
        not sums[0],
        *(x is rows.idle[var] for x, var in zip(sums[1:], olds[1:], strict=True)),
    ]
    moving = {k: x for k, x in enumerate(sums) if not stays[k]}
    used = {term for x in moving.values() for term in x if isinstance(term, int) and term >= 0}
    quotients = {term for x in moving.values() for term in x if isinstance(term, Quotient)}
    if len(quotients) > 1:
        raise MixesRows(
            f"divides more than one of an idle row's values by a root, in {update_name}, and only "
            "one such quotient, like Adam's, can be followed"
        )
    adam = None
    for mu, root in quotients:
        used |= {mu, root.array}
        b1, b2 = (_rate(rows, k, olds[k], news[k], names[k]) for k in (mu, root.array))
        adam = AdamTerm(mu, root.array, b1, b2, root.scale, root.inside, root.outside)
    for k in sorted((used | moving.keys()) - {0}):
        _check_slot(olds[k], olds[0], names[k])
    factors = [
        None if is_still else {t if isinstance(t, int) else QUOTIENT: f for t, f in x.items()}
        for x, is_still in zip(sums, stays, strict=True)
    ]
    return IdleStep(factors, adam)


def _linear(rows: IdleRows, var: Var, name: str) -> Sum:
    value = rows.idle[var]
    if isinstance(value, Nonlinear):
        raise MixesRows(
            f"takes an idle row's values through {rows.describe(value.cause)} on their way to "
            f"{name}, which is not linear"
        )
    for term in value:
        if not (isinstance(term, int) or (isinstance(term, Quotient) and term.array >= 0)):
            raise MixesRows(f"puts the sqrt of an idle row's slot into {name}, which is not linear")
    return value


def _rate(rows: IdleRows, k: int, old: Var, new: Var, name: str) -> Factor:
    """The rate at which an array of a quotient decays, in a step that is not skipped."""
    value = _linear(rows, new, name)
    if k == 0 or not algebra.nonzero(value).keys() <= {k}:
        raise MixesRows(
            f"divides by a root in the way of Adam, but {'the param' if k == 0 else name} does "
            "more than decay while its row is idle"
        )
    while (eqn := rows.graph.makers.get(new)) and eqn.primitive is p.select_n_p:
        taken = [x for x in eqn.invars[1:] if rows.idle[x] is not rows.idle[old]]
        if len(taken) != 1 or not isinstance(own := rows.idle[taken[0]], dict):
            break
        new, value = taken[0], own
    return value.get(k, 0.0)


def _sources(graph: Graph, var: Var) -> set[Var]:
    """The variables that `var` may be a copy of, through casts and selects."""
    eqn = graph.makers.get(var)
    if eqn and (is_copy(eqn) or eqn.primitive is p.select_n_p):
        options = eqn.invars[:1] if is_copy(eqn) else eqn.invars[1:]
        return set().union(*(_sources(graph, x) for x in options))
    return {var}


def _changing_term(
    rows: IdleRows, eqns: Sequence[Eqn], primitive: Primitive, nu: int, changing: set[Var]
) -> Eqn | None:
    """An equation that combines `nu` or its root with a term from a changing argument."""

    def is_of_nu(var: Var) -> bool:
        value = rows.idle.get(var)
        terms = value if isinstance(value, dict) else {}
        return any(x == nu or (isinstance(x, Root) and x.array == nu) for x in terms)

    def is_shared(var: Var) -> bool:
        value = rows.idle.get(var, {CONSTANT: 0.0})
        return isinstance(value, dict) and value.keys() == {CONSTANT}

    for eqn in eqns:
        if eqn.primitive is primitive and any(map(is_of_nu, eqn.invars)):
            terms = list(filter(is_shared, eqn.invars))
            if changing & {*terms, *(x for e in rows.graph.ancestors(terms) for x in e.invars)}:
                return eqn
    return None


def _check_slot(slot: Var, table: Var, name: str) -> None:
    dtype, shape = slot.aval.dtype, slot.aval.shape
    if not jnp.issubdtype(dtype, jnp.floating):
        raise MixesRows(f"keeps {name} in {dtype}, and moves it while its row is idle")
    if dtype.itemsize < 4:
        raise MixesRows(
            f"keeps {name} in {dtype}, which rounds every idle step (keep slots in float32, by "
            "leaving out mu_dtype or accumulator_dtype)"
        )
    sizes = itertools.zip_longest(shape, table.aval.shape)
    if not all(own in (None, size) or (own == 1 and size is not None) for own, size in sizes):
        raise MixesRows(f"keeps {name} with rows of another shape than the table's")
