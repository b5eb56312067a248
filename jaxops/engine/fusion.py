"""Turning the row-wise end of a traced rule into a vector program.

The search goes backwards from the rule's results, through the operations that a program can
express. Whatever it stops at becomes an operand, which XLA computes first. It matches rows by
position only, so it assumes nothing about the rest of the rule.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.core import primitives as p

from jaxops._types import Shape
from jaxops.backends.kernel import FLOATS
from jaxops.engine.vector_program import Instruction, Op, VectorProgram
from jaxops.jaxpr.graph import Node, Step
from jaxops.jaxpr.parameters import is_understood, reorders_axes

_Emit = Callable[..., int]
"""Takes an `Op` and its sources, and gives the number of the result."""


def _plain(op: Op) -> Callable[..., int]:
    return lambda emit, *sources: emit(op, *sources)


def _same(emit: _Emit, x: int) -> int:
    return x


def _square(emit: _Emit, x: int) -> int:
    return emit(Op.MUL, x, x)


# These give one of their operands' values, its negative, or 0 or 1, and so need no rounding.
_EXACT: dict[Primitive, Callable[..., int]] = {
    p.max_p: _plain(Op.MAX),
    p.min_p: _plain(Op.MIN),
    p.clamp_p: lambda emit, low, x, high: emit(Op.MIN, emit(Op.MAX, x, low), high),
    p.neg_p: _plain(Op.NEG),
    p.abs_p: _plain(Op.ABS),
    p.sign_p: _plain(Op.SIGN),
    p.eq_p: _plain(Op.EQ),
    p.ne_p: _plain(Op.NE),
    p.lt_p: _plain(Op.LT),
    p.le_p: _plain(Op.LE),
    p.gt_p: lambda emit, x, y: emit(Op.LT, y, x),
    p.ge_p: lambda emit, x, y: emit(Op.LE, y, x),
    p.and_p: _plain(Op.MIN),
    p.or_p: _plain(Op.MAX),
    p.not_p: _plain(Op.NOT),
    p.is_finite_p: _plain(Op.IS_FINITE),
    p.select_n_p: _plain(Op.SELECT),
    p.copy_p: _same,
    p.broadcast_in_dim_p: _same,
    p.reshape_p: _same,
    p.squeeze_p: _same,
}
_ROUNDED: dict[Primitive, Callable[..., int]] = {
    p.add_p: _plain(Op.ADD),
    p.sub_p: _plain(Op.SUB),
    p.mul_p: _plain(Op.MUL),
    p.div_p: _plain(Op.DIV),
    p.sqrt_p: _plain(Op.SQRT),
    p.rsqrt_p: _plain(Op.RSQRT),
    p.square_p: _square,
    p.integer_pow_p: _square,
    p.reduce_sum_p: lambda emit, x: emit(Op.ROW_SUM, emit(Op.COPY, x)),
    p.convert_element_type_p: _same,
}
_ROUNDINGS = {jnp.dtype(jnp.bfloat16): Op.ROUND_BFLOAT16, jnp.dtype(jnp.float16): Op.ROUND_FLOAT16}


class Fusion(NamedTuple):
    program: VectorProgram
    tables: list[str]
    """The names of the program's tables."""
    operands: list[Node]

    @property
    def stored(self) -> list[str]:
        return [self.tables[table] for table, _ in self.program.stores]


def fuse(
    grad: Node,
    old: Mapping[str, Node],
    new: Mapping[str, Node],
    update: Node | None,
    *,
    has_rows: bool,
) -> Fusion | None:
    """The program for as many of `new` and `update` as one can compute; None if for none.

    Without `has_rows`, the arrays are whole, and the program may only be elementwise.
    """
    shape = grad.aval.shape
    if grad.aval.dtype not in FLOATS or not shape:
        return None

    def fits(node: Node) -> bool:
        own = node.aval.shape
        if not (node.aval.dtype in FLOATS or node.aval.dtype == bool):
            return False
        if own in ((), shape) or not has_rows:
            return own in ((), shape)
        return own[0] in (1, shape[0]) and (own[1:] == shape[1:] or set(own[1:]) <= {1})

    def is_table(node: Node) -> bool:
        return fits(node) and node.aval.dtype in FLOATS and node.aval.shape[:1] == shape[:1]

    stores = {
        name: node
        for name, node in new.items()
        if is_table(old[name]) and is_table(node) and node.aval.shape == old[name].aval.shape
    }
    if update is not None and not (is_table(update) and update.aval.shape == shape):
        update = None
    results = [*stores.values(), *([update] if update else [])]
    if not results:
        return None

    steps: set[Step] = set()
    leaves: dict[Node, None] = {}
    while results:
        node = results.pop()
        step = node.step
        if step is None or not _is_expressible(step, fits, shape):
            leaves[node] = None
        elif step not in steps:
            steps.add(step)
            results += step.operands
    names = [name for name, x in old.items() if name in stores or (x in leaves and is_table(x))]
    inputs = [grad, *(old[name] for name in names)]
    operands = [node for node in leaves if node not in inputs]
    writer = _Writer(inputs, operands)
    for step in sorted(steps, key=lambda step: step.position):
        writer.translate(step)
    stored = tuple(
        (i, writer.stored(stores[name])) for i, name in enumerate(names) if name in stores
    )
    returned = (writer.stored(update), update.aval.dtype) if update else None
    program = VectorProgram(len(names), len(operands), tuple(writer.instructions), stored, returned)
    return Fusion(program, names, operands)


def _is_expressible(step: Step, fits: Callable[[Node], bool], shape: Shape) -> bool:
    primitive, params = step.eqn.primitive, step.eqn.params
    if not ((primitive in _EXACT or primitive in _ROUNDED) and is_understood(step.eqn)):
        return False
    first, result = step.operands[0].aval, step.results[0].aval
    # What is the same for all rows, such as a bias correction, is computed once by XLA.
    if not all(map(fits, step.operands + step.results)) or result.shape[:1] != shape[:1]:
        return False
    if primitive is p.broadcast_in_dim_p:
        return params["broadcast_dimensions"][:1] in ((), (0,)) and not reorders_axes(step.eqn)
    if primitive in (p.reshape_p, p.squeeze_p):
        return first.shape[:1] == shape[:1]
    if primitive is p.reduce_sum_p:
        return first.shape == shape and set(params["axes"]) == set(range(1, len(shape)))
    if primitive is p.integer_pow_p:
        return params["y"] in (1, 2)
    if primitive is p.select_n_p:
        return len(step.operands) == 3
    if primitive is p.convert_element_type_p:
        return result.dtype != bool
    # XLA turns some products with a mask into selects, for which 0 times NaN is 0, and others not.
    return primitive is not p.mul_p or not any(map(_is_mask, step.operands))


def _is_mask(node: Node) -> bool:
    """Whether it is an array of bools, after any casts and changes of shape."""
    if node.aval.dtype == bool or node.step is None:
        return node.aval.dtype == bool and node.aval.shape != ()
    is_copy = (_EXACT | _ROUNDED).get(node.step.eqn.primitive) is _same
    return is_copy and _is_mask(node.step.operands[0])


class _Writer:
    def __init__(self, inputs: list[Node], operands: list[Node]):
        self.numbers = {node: i for i, node in enumerate(inputs + operands)}
        self.num_inputs = len(self.numbers)
        self.instructions: list[Instruction] = []

    def emit(self, op: Op, *sources: int) -> int:
        self.instructions.append(Instruction(op, sources))
        return self.num_inputs + len(self.instructions) - 1

    def translate(self, step: Step) -> None:
        primitive, (result,) = step.eqn.primitive, step.results
        sources = [self.numbers[node] for node in step.operands]
        # A sum of one value is that value, though a sum that starts from 0 would turn -0 into +0.
        is_lone_sum = primitive is p.reduce_sum_p and result.aval.size == step.operands[0].aval.size
        if is_lone_sum or (primitive is p.integer_pow_p and step.eqn.params["y"] == 1):
            number = sources[0]
        elif primitive in _EXACT:
            number = _EXACT[primitive](self.emit, *sources)
        else:
            number = _ROUNDED[primitive](self.emit, *sources)
            if result.aval.dtype in _ROUNDINGS:
                number = self.emit(_ROUNDINGS[result.aval.dtype], number)
        self.numbers[result] = number

    def stored(self, node: Node) -> int:
        """The node as the result of an instruction, which is all that a program can store."""
        number = self.numbers[node]
        return self.emit(Op.COPY, number) if number < self.num_inputs else number
