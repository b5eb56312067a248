"""What a value in an optimizer's update is for an idle row, as a sum of terms.

A term is one of the row's own arrays, by its number, or `CONSTANT`. Its factor is the same for all
rows, and may be traced. With the param as array 0 and the momentum as 1:

    -lr * (0.9 * mom + wd * param)    is    {1: -lr * 0.9, 0: -lr * wd}

The gradient is the empty sum. Two more kinds of term lead up to Adam's `mu / (√nu + eps)`. A
function returns None if its result cannot be written as such a sum.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxops.transforms.exact_state import CONSTANT

Factor: TypeAlias = float | jax.Array
"""A scalar, or an array that broadcasts against a row. A float is known while tracing."""


@dataclasses.dataclass(frozen=True, eq=False)
class Root:
    """`√(scale * array + inside) + outside`."""

    array: int
    scale: Factor
    inside: Factor
    outside: Factor = 0.0


class Quotient(NamedTuple):
    """An array, or `CONSTANT`, over a root."""

    array: int
    root: Root


Term: TypeAlias = int | Root | Quotient
Sum: TypeAlias = dict[Term, Factor]


def is_zero(factor: Factor) -> bool:
    return isinstance(factor, float) and factor == 0


def nonzero(x: Sum) -> Sum:
    """Without the terms whose factor is known to be 0.

    Sums keep such terms, so that an optimizer's state has one structure whether its settings are
    traced or not.
    """
    return {term: factor for term, factor in x.items() if not is_zero(factor)}


def constant(x: Sum) -> Factor | None:
    """The sum's value, if that is the same for all idle rows; else None."""
    return x.get(CONSTANT, 0.0) if nonzero(x).keys() <= {CONSTANT} else None


def add(x: Sum, y: Sum) -> Sum:
    """`x + y`. Adding 0 gives the very same object, which is how an unchanged slot is known."""
    for one, other in ((x, y), (y, x)):
        if other.keys() <= {CONSTANT} and not nonzero(other):
            return one
    return x | {term: x[term] + factor if term in x else factor for term, factor in y.items()}


def scale(x: Sum, by: Factor) -> Sum:
    return {term: factor if is_zero(factor) else by * factor for term, factor in x.items()}


def multiply(x: Sum, y: Sum) -> Sum | None:
    for one, other in ((x, y), (y, x)):
        if other.keys() == {CONSTANT}:
            return scale(one, other[CONSTANT])
    for one, other in ((x, y), (y, x)):
        match list(other.items()):
            case [(Quotient(array, root), factor)] if array == CONSTANT:
                terms = [term for term in nonzero(one) if isinstance(term, int)]
                if len(terms) == len(nonzero(one)):
                    return {Quotient(term, root): factor * one[term] for term in terms}
    return None


def sqrt(x: Sum) -> Sum | None:
    match [item for item in nonzero(x).items() if item[0] != CONSTANT]:
        case []:
            value = x.get(CONSTANT, 0.0)
            return {
                CONSTANT: value**0.5 if isinstance(value, float) and value >= 0 else jnp.sqrt(value)
            }
        case [(int(array), factor)]:
            return {Root(array, factor, x.get(CONSTANT, 0.0)): 1.0}
    return None


def reciprocal(x: Sum) -> Sum | None:
    match [item for item in nonzero(x).items() if item[0] != CONSTANT]:
        case [] if nonzero(x):
            return {CONSTANT: 1 / x[CONSTANT]}
        case [(Root() as root, factor)]:
            shifted = dataclasses.replace(root, outside=x.get(CONSTANT, 0.0) / factor)
            return {Quotient(CONSTANT, shifted): 1 / factor}
    return None


def select(which: Factor, options: Sequence[Sum]) -> Sum:
    """The option whose position is `which`."""
    if all(option is options[0] for option in options):
        return options[0]
    result: Sum = {}
    for term in dict.fromkeys(term for option in options for term in option):
        result[term], *others = (option.get(term, 0.0) for option in options)
        for position, factor in enumerate(others, 1):
            if not (is_zero(factor) and is_zero(result[term])):
                result[term] = jnp.where(which == position, factor, result[term])
    return result
