"""A hypothesis strategy for optimizers that treat each row on its own."""

import dataclasses
from typing import NamedTuple

from hypothesis import strategies as st

from tests.generated import define, one_of

# Widths on both sides of each vector size, and a square row, which can be transposed unnoticed.
ROW_SHAPES = [(3,), (), (1,), (3, 3), (12,), (64,), (70,)]

# For each kind of operation, its forms. x, y and z are floats, and a and b are bools.
_EXACT = [
    *["{x} + {y}", "{x} - {y}", "{x} * {y}", "-{x}", "jnp.abs({x})", "{x} ** 2", "jnp.square({x})"],
    *["jnp.maximum({x}, {y})", "jnp.minimum({x}, {y})", "jnp.clip({x}, {y}, {z})", "{x} ** 1"],
    *["lax.clamp(*jnp.broadcast_arrays(*f32({x}, {y}, {z})))", "jnp.copy({x})"],
    *["jnp.where({a}, {x}, {y})", "{x} * {a}", "{a} * {x}", "{a}.astype('float32')"],
    *[
        "{x} * jnp.isfinite({x})",
        "{x} * jnp.where({a}, 1.0, 0.0)",
        "full({x})",
        "swap({x})",
        "{x} * swap(c)",
    ],
    *["row_sum({x})", "row_sum(full({x}))"],
]
_ROUNDING = ["{x}.astype('bfloat16')", "{x}.astype('float16')", "{x} ** 3", "jnp.tanh({x})"]
# A last bit can change these by any amount, so they are given only exact values.
_STEEP = ["{x} / {y}", "1 / {x}", "jnp.sqrt({x})", "lax.rsqrt({x})"]
_STEPS = ["jnp.sign({x})", "jnp.floor({x})"]
_TESTS = [
    *[f"{{x}} {op} {{y}}" for op in ("<", "<=", ">", ">=", "==", "!=")],
    *["jnp.isfinite({x})", "{x}.astype(bool)", "{a} & {b}", "{a} | {b}", "{a} ^ {b}", "~{a}"],
]
_CONSTANTS = ["0.0", "-0.0", "1.0", "-0.5", "np.inf", "np.nan"]

_PROLOGUE = """
def rule(g, p, m, r, c, k):
    f32 = lambda *xs: [x.astype("float32") for x in xs]
    full = lambda x: jnp.broadcast_to(x, g.shape)
    row_sum = lambda x: x.sum(range(1, x.ndim), keepdims=True)
    swap = lambda x: lax.broadcast_in_dim(x, g.shape, (0, *range(x.ndim - 1, 0, -1))[: x.ndim])
    on = g > p
"""


@dataclasses.dataclass(frozen=True)
class Rule:
    """`rule(g, p, m, r, c, k)` gives the update, and the new `m` and `r`.

    `g` is the gradient, `p` the params and `m` a slot. The slot `r` has one value for each row, `c`
    is one row for all, and `k` is a scalar.
    """

    source: str
    row: tuple
    exact: tuple
    """For each result, whether it is free of rounding, so that even a zero's sign must be right."""

    def __repr__(self):
        return f"{self.source}\nrow={self.row}"

    @property
    def function(self):
        return define(self.source, "rule")


class _Value(NamedTuple):
    name: str
    is_exact: bool = True
    is_bool: bool = False


@st.composite
def rules(draw):
    values, lines = [_Value("on", is_bool=True), *map(_Value, "kcrmpg")], []

    def recent(is_wanted):
        """Mostly the newest such value, so that little of the rule is dead."""
        options = [x for x in reversed(values) if is_wanted(x)]
        return one_of(draw, *options[:1] * 3, *options)

    for i in range(draw(st.integers(1, 8))):
        forms = one_of(draw, _EXACT, _EXACT, _EXACT, _EXACT, _TESTS, _STEEP, _STEPS, _ROUNDING)
        form, takes_any = one_of(draw, *forms), forms in (_EXACT, _ROUNDING)
        used = {key: recent(lambda x: x.is_bool) for key in "ab" if f"{{{key}}}" in form}
        for key in (key for key in "xyz" if f"{{{key}}}" in form):
            used[key] = recent(lambda x, ok=takes_any: not x.is_bool and (ok or x.is_exact))
            if key != "x" and one_of(draw, False, False, False, True):
                used[key] = _Value(f"jnp.float32({one_of(draw, *_CONSTANTS)})")
        is_exact = forms not in (_STEEP, _ROUNDING) and all(x.is_exact for x in used.values())
        lines.append(f"v{i} = " + form.format(**{key: x.name for key, x in used.items()}))
        values.append(_Value(f"v{i}", is_exact, forms is _TESTS))

    results = [values[-1], recent(lambda x: True), recent(lambda x: True)]
    update, m, r = (f"{x.name}.astype('float32')" for x in results)
    lines.append(f"return full({update}), full({m}), jnp.broadcast_to(row_sum({r}), r.shape)")
    source = _PROLOGUE + "".join(f"    {line}\n" for line in lines)
    return Rule(source, one_of(draw, *ROW_SHAPES), tuple(x.is_exact for x in results))
