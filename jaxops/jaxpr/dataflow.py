"""A graph of all that a function may compute, through its calls and branches.

This is the view for questions such as "can the old momentum reach the new one?". Every call is
opened. A `cond` appears as all of its branches, and then a `select_n` for each result. Values that
are known while tracing are worked out, so that `0 * x` is seen not to depend on `x`. The graph is
for reading, and is never run.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.core import primitives as p

from jaxops import _checks, _compat
from jaxops._types import Eqn, Jaxpr, Var
from jaxops.jaxpr.graph import Graph, graph_of
from jaxops.jaxpr.primitives import Trait, has, is_copy
from jaxops.jaxpr.variables import is_of, is_scalar, shape_of

Number = float | None
"""What every entry of an array is, with 0 and 1 for bools; None if that is not known."""


class Dataflow(NamedTuple):
    graph: Graph
    numbers: dict[Var, Number]
    """The `Number` of each variable but the inputs."""
    callers: dict[Eqn, tuple[Eqn, ...]]
    """For each equation, the calls that it was in, outermost first."""

    @property
    def given(self) -> list[Var]:
        """The inputs, and the traced values that the function closes over."""
        constants = self.graph.constants.items()
        return [*self.graph.inputs, *(var for var, x in constants if _checks.is_traced(x))]


_ARITHMETIC: dict[Primitive, Callable[..., float]] = {
    p.add_p: operator.add,
    p.sub_p: operator.sub,
    p.mul_p: operator.mul,
    p.neg_p: operator.neg,
    p.max_p: max,
    p.min_p: min,
    p.abs_p: abs,
    p.sign_p: np.sign,
    p.clamp_p: lambda low, x, high: min(max(x, low), high),
    p.is_finite_p: np.isfinite,
    p.eq_p: operator.eq,
    p.ne_p: operator.ne,
    p.lt_p: operator.lt,
    p.le_p: operator.le,
    p.gt_p: operator.gt,
    p.ge_p: operator.ge,
}
_LOGIC: dict[Primitive, Callable[..., float]] = {p.not_p: operator.not_, p.and_p: min, p.or_p: max}
_FUNCTIONS: dict[Primitive, Callable[..., np.float64]] = {
    p.div_p: np.divide,
    p.rem_p: np.fmod,
    p.pow_p: np.power,
    p.integer_pow_p: np.power,
    p.sqrt_p: np.sqrt,
    p.rsqrt_p: lambda x: 1 / np.sqrt(x),
    p.exp_p: np.exp,
    p.log_p: np.log,
    p.cos_p: np.cos,
    p.floor_p: np.floor,
}


def chosen(select: Eqn, which: float) -> int:
    """The position of the operand that a `select_n` passes on."""
    return 1 + int(np.clip(which, 0, len(select.invars) - 2))


def fold(eqn: Eqn, operands: Sequence[Number]) -> Number:
    """The `Number` of the equation's result, given the `Number` of each operand."""
    if len(eqn.outvars) != 1 or not is_of(eqn.outvars[0], np.bool_, np.integer, jnp.floating):
        return None
    if (number := _fold(eqn, operands)) is None:
        return None
    with np.errstate(all="ignore"):
        return float(np.float64(number).astype(eqn.outvars[0].aval.dtype))


def _fold(eqn: Eqn, operands: Sequence[Number]) -> Number:
    primitive, is_bool = eqn.primitive, is_of(eqn.outvars[0], np.bool_)
    if is_copy(eqn) or (has(eqn, Trait.PICKS) and 0 not in shape_of(eqn.invars[0])):
        return operands[0]
    if has(eqn, Trait.KEEPS_ZERO) and all(x == 0 for x in operands):
        return 0
    if primitive is p.integer_pow_p and operands[0] == 0 and eqn.params["y"] > 0:
        return 0
    if primitive is p.pow_p and operands[0] == 0 and (operands[1] or 0) > 0:
        return 0
    if primitive is p.select_n_p:
        return None if operands[0] is None else operands[chosen(eqn, operands[0])]
    if primitive in (p.mul_p, p.and_p) and 0 in operands:
        return 0
    if primitive is p.div_p and operands[0] == 0:
        return 0
    if primitive is p.or_p and 1 in operands and is_bool:
        return 1
    rule = _ARITHMETIC.get(primitive) or (_LOGIC.get(primitive) if is_bool else None)
    return None if rule is None or None in operands else float(rule(*operands))


def dataflow_of(closed: Jaxpr, *, reads_arrays: bool = True) -> Dataflow:
    """Without `reads_arrays`, a JAX array that the function closes over counts as unknown."""
    opener = _Opener(reads_arrays)
    graph = graph_of(closed).expanded(opener)
    constants = {var: opener.constant(graph, var) for var in graph.constants}
    return Dataflow(graph, constants | opener.numbers, opener.callers)


def known_results(closed: Jaxpr) -> list[Number]:
    """The `Number` of each result. This also folds a schedule's `cos`, `exp` and the like."""
    graph, numbers, _ = dataflow_of(closed)
    for eqn in graph.ancestors(graph.outputs):
        operands, result = [numbers.get(var) for var in eqn.invars], eqn.outvars[0]
        numbers[result] = fold(eqn, operands)
        if eqn.primitive in _FUNCTIONS and None not in operands:
            operands += [eqn.params["y"]] if eqn.primitive is p.integer_pow_p else []
            with np.errstate(all="ignore"):
                value = _FUNCTIONS[eqn.primitive](*np.array(operands))
                numbers[result] = float(value.astype(result.aval.dtype))
    return [numbers.get(var) for var in graph.outputs]


class _Opener:
    """The `Expansion` that opens calls and branches, and notes the number of each result."""

    def __init__(self, reads_arrays: bool) -> None:
        self._reads_arrays = reads_arrays
        self.numbers: dict[Var, Number] = {}
        self.callers: dict[Eqn, tuple[Eqn, ...]] = {}
        self._open: list[Eqn] = []
        self._scalars: dict[Hashable, Eqn] = {}

    def constant(self, graph: Graph, var: Var) -> Number:
        is_hidden = not self._reads_arrays and isinstance(graph.constants.get(var), jax.Array)
        return None if is_hidden else graph.number(var)

    def __call__(self, graph: Graph, eqn: Eqn) -> Sequence[Var] | None:
        if eqn.primitive is p.cond_p:
            return self._open_branches(graph, eqn)
        if has(eqn, Trait.CALL | Trait.CUSTOM_CALL):
            body = graph_of(_compat.bodies(eqn)[0])
            if (len(body.inputs), len(body.outputs)) == (len(eqn.invars), len(eqn.outvars)):
                self._open.append(eqn)
                results = graph.inline(body, eqn.invars, self)
                self._open.pop()
                return results
        self.callers[eqn] = tuple(self._open)
        number = fold(eqn, [self.numbers.get(x, self.constant(graph, x)) for x in eqn.invars])
        self.numbers.update(dict.fromkeys(eqn.outvars, number))
        first = self._first_of_its_kind(graph, eqn)
        return None if first is eqn else first.outvars

    def _open_branches(self, graph: Graph, cond: Eqn) -> list[Var]:
        index, *operands = cond.invars
        branches = [graph.inline(graph_of(x), operands, self) for x in _compat.bodies(cond)]
        selects = (
            cond.replace(primitive=p.select_n_p, params={}, invars=[index, *options], outvars=[var])
            for var, *options in zip(cond.outvars, *branches, strict=True)
        )
        return [graph.add(select, self)[0] for select in selects]

    def _first_of_its_kind(self, graph: Graph, eqn: Eqn) -> Eqn:
        """Common subexpression elimination, for the scalars that an optimizer repeats per leaf."""
        is_plain = eqn.primitive in _ARITHMETIC or eqn.primitive in _LOGIC or is_copy(eqn)
        if not (is_plain and is_scalar(eqn.outvars[0])):
            return eqn
        numbers = {x: self.constant(graph, x) for x in eqn.invars}
        operands = (x if numbers[x] is None else (x.aval, numbers[x]) for x in eqn.invars)
        return self._scalars.setdefault((eqn.primitive, eqn.outvars[0].aval, *operands), eqn)
