"""A jaxpr as one list of values, through its calls and branches, with constants worked out."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Primitive
from jax.extend.core import primitives as p

from jaxops import _checks
from jaxops._types import Array, Atom, Aval, Jaxpr
from jaxops.jaxpr import jaxprs
from jaxops.jaxpr.primitives import Trait, has

Number = float | None
"""What every entry of an array is, with 0 and 1 for bools; None if that is not known."""


@dataclasses.dataclass(eq=False)
class Value:
    """A `cond` appears as both its branches, and a `select_n` for each result."""

    aval: Aval
    primitive: Primitive | None = None
    operands: Sequence["Value"] = ()
    number: Number = None
    is_given: bool = False
    """Whether it is an argument, or a traced value that the function closes over."""
    is_random: bool = False

    @property
    def is_scalar(self) -> bool:
        return getattr(self.aval, "shape", None) == ()

    def is_of(self, kind: type) -> bool:
        return hasattr(self.aval, "dtype") and jnp.issubdtype(self.aval.dtype, kind)


class Dataflow(NamedTuple):
    values: list[Value]
    """Each after its operands."""
    inputs: list[Value]
    outputs: list[Value]


COPIES = (p.convert_element_type_p, p.broadcast_in_dim_p, p.reshape_p, p.copy_p, p.stop_gradient_p)
_ARITHMETIC: dict[Primitive, Callable[..., float]] = {
    p.add_p: operator.add,
    p.sub_p: operator.sub,
    p.mul_p: operator.mul,
    p.neg_p: operator.neg,
    p.max_p: max,
    p.min_p: min,
    p.sign_p: np.sign,
    p.eq_p: operator.eq,
    p.ne_p: operator.ne,
    p.lt_p: operator.lt,
    p.le_p: operator.le,
    p.gt_p: operator.gt,
    p.ge_p: operator.ge,
}
_LOGIC: dict[Primitive, Callable[..., float]] = {p.not_p: operator.not_, p.and_p: min, p.or_p: max}


def chosen(select: Value, which: float) -> int:
    """The position of the operand that a `select_n` passes on."""
    return 1 + int(np.clip(which, 0, len(select.operands) - 2))


def fold(value: Value, operands: Sequence[Number]) -> Number:
    """The value's number, given those of its operands."""
    primitive = value.primitive
    if primitive is None:
        return value.number
    if primitive in COPIES:
        return operands[0] if operands[0] is None or not value.is_of(np.bool_) else operands[0] != 0
    if primitive is p.select_n_p:
        return None if operands[0] is None else operands[chosen(value, operands[0])]
    if (primitive in (p.mul_p, p.and_p) and 0 in operands) or (
        primitive is p.div_p and operands[0] == 0
    ):
        return 0
    if primitive is p.or_p and 1 in operands and value.is_of(np.bool_):
        return 1
    rule = _ARITHMETIC.get(primitive) or (_LOGIC.get(primitive) if value.is_of(np.bool_) else None)
    return None if rule is None or None in operands else float(rule(*operands))


def flatten(closed: Jaxpr) -> Dataflow:
    flow = _Builder()
    inputs = [flow.add(Value(aval, is_given=True)) for aval in closed.in_avals]
    return Dataflow(flow.values, inputs, flow.inline(closed, inputs))


class _Builder:
    def __init__(self) -> None:
        self.values: list[Value] = []
        self._scalars: dict[object, Value] = {}

    def add(self, value: Value) -> Value:
        value.number = fold(value, [x.number for x in value.operands])
        # An optimizer computes the same scalars again for each leaf.
        is_plain = any(value.primitive in known for known in (_ARITHMETIC, _LOGIC, COPIES))
        if value.is_scalar and (is_plain or value.number is not None):
            key = value.aval, value.primitive, *value.operands, value.number
            if self._scalars.setdefault(key, value) is not value:
                return self._scalars[key]
        self.values.append(value)
        return value

    def constant(self, aval: Aval, x: Array) -> Value:
        value = Value(aval, is_given=_checks.is_traced(x))
        is_real = any(map(value.is_of, (np.bool_, jnp.integer, jnp.floating)))
        if value.is_scalar and is_real and not value.is_given:
            value.number = float(x)
        return self.add(value)

    def inline(self, closed: Jaxpr, inputs: Sequence[Value]) -> list[Value]:
        jaxpr, consts = jaxprs.open_jaxpr(closed)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, const in zip(jaxpr.constvars, consts, strict=True):
            known[var] = self.constant(var.aval, const)

        def read(atoms: Sequence[Atom]) -> list[Value]:
            return [
                self.constant(x.aval, x.val) if isinstance(x, Literal) else known[x] for x in atoms
            ]

        for eqn in jaxpr.eqns:
            known.update(zip(eqn.outvars, self._apply(eqn, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def _apply(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        if eqn.primitive is p.cond_p:
            branches = [self.inline(body, operands[1:]) for body in jaxprs.bodies(eqn)]
            return [
                self.add(Value(var.aval, p.select_n_p, [operands[0], *options]))
                for var, *options in zip(eqn.outvars, *branches, strict=True)
            ]
        if has(eqn, Trait.CALL | Trait.CUSTOM_CALL):
            jaxpr, _ = jaxprs.open_jaxpr(body := jaxprs.bodies(eqn)[0])
            if (len(jaxpr.invars), len(jaxpr.outvars)) == (len(operands), len(eqn.outvars)):
                return self.inline(body, operands)
        is_random = has(eqn, Trait.RANDOM)
        results = (
            Value(var.aval, eqn.primitive, operands, is_random=is_random) for var in eqn.outvars
        )
        return list(map(self.add, results))
