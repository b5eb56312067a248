"""The one form in which every analysis reads a jaxpr.

A `Graph` is a jaxpr made easy to walk. Every operand is a variable, since literals have become
constants, so any operand can key a dict. And each variable knows the equation that made it, so an
analysis can go backwards as well as forwards.

A pattern often spans calls, as `jnp.where` and `jnp.take` are jitted functions of their own.
`expanded` copies a graph under a rule, which may put the body of a call in its place:

    graph = graph_of(jax.make_jaxpr(lambda x: jnp.where(x > 0, x, 0))(1.0))  # A gt and a jit.
    opened = graph.expanded(open_jit)  # The jit has become a select_n.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import primitives as p
from jax.sharding import Sharding

from jaxops import _checks, _compat
from jaxops._types import Aval, Eqn, Jaxpr, Var
from jaxops.jaxpr import equations
from jaxops.jaxpr.variables import is_of, is_scalar

Expansion: TypeAlias = Callable[["Graph", Eqn], Sequence[Var] | None]
"""Sees each equation, with the graph so far. It returns the variables that are to stand for the
equation's results, or None to keep the equation."""
Apply: TypeAlias = Callable[[Eqn, list[Any]], Sequence[Any]]
"""Computes an equation's results from its operands."""


@dataclasses.dataclass(eq=False)
class Graph:
    """Equations, each after those that make its operands. A finished graph is never changed."""

    inputs: list[Var]
    constants: dict[Var, jax.Array] = dataclasses.field(default_factory=dict)
    """The literals, and the values that the function closed over, which may be traced."""
    eqns: list[Eqn] = dataclasses.field(default_factory=list)
    outputs: list[Var] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.makers = {var: eqn for eqn in self.eqns for var in eqn.outvars}

    @functools.cached_property
    def positions(self) -> dict[Eqn, int]:
        return {eqn: position for position, eqn in enumerate(self.eqns)}

    def number(self, var: Var) -> float | None:
        """The value of a real, scalar constant that is not traced; None for any other variable."""
        value = self.constants.get(var)
        if value is None or not is_scalar(var) or _checks.is_traced(value):
            return None
        return float(value) if is_of(var, jnp.bool_, jnp.integer, jnp.floating) else None

    def origin(self, var: Var, passes: Callable[[Eqn], bool]) -> Var:
        """Goes back through first operands, for as long as the equation `passes` them on."""
        while (eqn := self.makers.get(var)) and passes(eqn):
            var = eqn.invars[0]
        return var

    def ancestors(self, wanted: Iterable[Var], known: Container[Var] = ()) -> list[Eqn]:
        """The equations that lead to these variables from the `known` ones, in their order."""
        found, pending = set[Eqn](), list(wanted)
        while pending:
            eqn = None if (var := pending.pop()) in known else self.makers.get(var)
            if eqn and eqn not in found:
                found.add(eqn)
                pending += eqn.invars
        return sorted(found, key=self.positions.__getitem__)

    def expanded(self, rule: Expansion) -> "Graph":
        """A copy with the same inputs, in which `rule` has replaced some equations."""
        new = Graph(self.inputs)
        new.outputs = new.inline(self, self.inputs, rule)
        return new

    def inline(
        self, body: "Graph", operands: Sequence[Var], rule: Expansion, caller: Eqn | None = None
    ) -> list[Var]:
        """Adds the body's equations, in the caller's name scope, and returns its results."""
        names = dict(zip(body.inputs, operands, strict=True))
        # One body may serve several calls, so each copy gets variables of its own.
        for var, value in body.constants.items():
            names[var] = _new_variable(var.aval)
            self.constants[names[var]] = value
        for old in body.eqns:
            source = old.source_info
            if caller:
                source = source.replace(
                    name_stack=caller.source_info.name_stack + source.name_stack
                )
            eqn = old.replace(
                invars=[names[var] for var in old.invars],
                outvars=[_new_variable(var.aval) for var in old.outvars],
                source_info=source,
            )
            names.update(zip(old.outvars, self.add(eqn, rule), strict=True))
        return [names[var] for var in body.outputs]

    def add(self, eqn: Eqn, rule: Expansion) -> Sequence[Var]:
        """Adds the equation, or what `rule` puts in its place, and returns the results."""
        if (results := rule(self, eqn)) is not None:
            return results
        self.eqns.append(eqn)
        self.makers.update(dict.fromkeys(eqn.outvars, eqn))
        return eqn.outvars

    def evaluate(self, args: Sequence[Any], apply: Apply = equations.bind) -> list[Any]:
        """The outputs, given the inputs."""
        values = self.constants | dict(zip(self.inputs, args, strict=True))
        _run(self.eqns, values, apply)
        return [values[var] for var in self.outputs]

    def compute(
        self,
        wanted: Iterable[Var],
        args: Sequence[jax.Array],
        known: dict[Var, jax.Array] | None = None,
        with_effects: bool = True,
    ) -> dict[Var, jax.Array]:
        """The `known` values, those of these variables and of all that they need, and no others.

        `with_effects`, equations that have an effect are run too.
        """
        # An equation with no result is there for an effect, whether or not it declares one.
        kept = [eqn for eqn in self.eqns if with_effects and (eqn.effects or not eqn.outvars)]
        needed, known = {*wanted, *(var for eqn in kept for var in eqn.invars)}, known or {}
        eqns = sorted({*kept, *self.ancestors(needed, known)}, key=self.positions.__getitem__)
        needed.update(var for eqn in eqns for var in eqn.invars)
        given = self.constants | dict(zip(self.inputs, args, strict=True))
        values = {var: value for var, value in given.items() if var in needed} | known
        _run(eqns, values, equations.bind)
        return values


_GRAPHS: weakref.WeakKeyDictionary[Jaxpr, Graph] = weakref.WeakKeyDictionary()


def graph_of(closed: Jaxpr) -> Graph:
    """The jaxpr as a graph. One jaxpr always gives the same graph, with the same equations."""
    if closed not in _GRAPHS:
        jaxpr, consts = _compat.open_jaxpr(closed)
        constants = dict(zip(jaxpr.constvars, consts, strict=True))

        def as_variable(var: Any) -> Var:
            if not isinstance(var, core.Literal):
                return var
            constants[var := _new_variable(cast(Aval, var.aval))] = var.val
            return var

        eqns = [eqn.replace(invars=list(map(as_variable, eqn.invars))) for eqn in jaxpr.eqns]
        outputs = list(map(as_variable, jaxpr.outvars))
        _GRAPHS[closed] = Graph(list(jaxpr.invars), constants, eqns, outputs)
    return _GRAPHS[closed]


def open_jit(graph: Graph, eqn: Eqn, rule: Expansion | None = None) -> list[Var] | None:
    """The `Expansion` that opens `jit` calls, with `rule` for their bodies, or else with itself.

    A call stays if it places its arrays, or if it has no result and so is there for an effect.
    """
    if eqn.primitive is not p.jit_p or not eqn.outvars:
        return None
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    if any(isinstance(x, Sharding) for x in shardings):
        return None
    return graph.inline(graph_of(eqn.params["jaxpr"]), eqn.invars, rule or open_jit, eqn)


def _new_variable(aval: Aval) -> Var:
    return cast(Var, core.Var(aval))


def _run(eqns: Iterable[Eqn], values: dict[Var, Any], apply: Apply) -> None:
    for eqn in eqns:
        with equations.context_of(eqn):
            results = apply(eqn, [values[var] for var in eqn.invars])
        values.update(zip(eqn.outvars, results, strict=True))
