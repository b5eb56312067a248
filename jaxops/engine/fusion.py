"""Turning the row-wise end of a traced rule into a vector program.

The search goes backwards from the rule's results, through the operations that a program can
express. Whatever it stops at becomes an operand, which XLA computes first. It matches rows by
position only, so it assumes nothing about the rest of the rule.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.extend.core import primitives as p

from jaxops._dtypes import KERNEL_FLOATS
from jaxops._types import Eqn, Shape, Var
from jaxops.engine.vector_program import Extent, Instruction, Op, VectorProgram, extent_of
from jaxops.jaxpr.graph import Graph
from jaxops.jaxpr.primitives import Trait, broadcast_axes, has, is_copy, is_understood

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
    operands: list[Var]

    @property
    def stored(self) -> list[str]:
        return [self.tables[table] for table, _ in self.program.stores]


def fuse(
    graph: Graph,
    grad: Var,
    old: Mapping[str, Var],
    new: Mapping[str, Var],
    update: Var | None,
    *,
    has_rows: bool,
) -> Fusion | None:
    """The program for as many of `new` and `update` as one can compute; None if for none.

    Without `has_rows`, the arrays are whole, and the program may only be elementwise.
    """
    shape = grad.aval.shape
    if grad.aval.dtype not in KERNEL_FLOATS or not shape:
        return None

    def fits(var: Var) -> bool:
        own = var.aval.shape
        if var.aval.dtype == jnp.int32 and has_rows:
            return own[:1] in ((), shape[:1]) and set(own[1:]) <= {1}
        if not (var.aval.dtype in KERNEL_FLOATS or var.aval.dtype == bool):
            return False
        if own in ((), shape) or not has_rows:
            return own in ((), shape)
        return own[0] in (1, shape[0]) and (own[1:] == shape[1:] or set(own[1:]) <= {1})

    def is_table(var: Var) -> bool:
        return fits(var) and var.aval.dtype != bool and var.aval.shape[:1] == shape[:1]

    stores = {
        name: var
        for name, var in new.items()
        if is_table(old[name])
        and is_table(var)
        and var.aval.shape == old[name].aval.shape
        and _is_int(var) == _is_int(old[name])
    }
    if update is not None and (
        _is_int(update) or not (is_table(update) and update.aval.shape == shape)
    ):
        update = None
    results = [*stores.values(), *([update] if update else [])]
    if not results:
        return None

    fused: set[Eqn] = set()
    leaves: dict[Var, None] = {}
    lists: dict[Var, None] = {}
    while results:
        var = results.pop()
        eqn = graph.makers.get(var)
        if eqn is None or not _is_expressible(graph, eqn, fits, shape):
            leaves[var] = None
        elif eqn not in fused:
            fused.add(eqn)
            if eqn.primitive is p.gather_p:
                lists[eqn.invars[0]] = None
            results += eqn.invars[eqn.primitive is p.gather_p :]
    names = [name for name, x in old.items() if name in stores or (x in leaves and is_table(x))]
    inputs = [grad, *(old[name] for name in names)]
    operands = [var for var in leaves if var not in inputs]
    writer = _Writer(inputs + operands, list(lists))
    for eqn in sorted(fused, key=graph.positions.__getitem__):
        writer.translate(eqn)
    stored = tuple(
        (i, writer.stored(stores[name])) for i, name in enumerate(names) if name in stores
    )
    returned = (writer.stored(update), update.aval.dtype) if update else None
    extents = [extent_of(x.aval.shape, shape) for x in inputs + operands]
    extents += [Extent.LIST] * len(lists)
    program = VectorProgram(
        tuple(extents), len(names), tuple(writer.instructions), stored, returned
    )
    return Fusion(program, names, [*operands, *lists])


def _is_expressible(graph: Graph, eqn: Eqn, fits: Callable[[Var], bool], shape: Shape) -> bool:
    primitive, params = eqn.primitive, eqn.params
    if primitive is p.gather_p:
        return _is_look_up(eqn, shape) and fits(eqn.invars[1]) and fits(eqn.outvars[0])
    if has(eqn, Trait.PLACES):
        return fits(eqn.outvars[0]) and eqn.outvars[0].aval.shape[:1] == shape[:1]
    if not ((primitive in _EXACT or primitive in _ROUNDED) and is_understood(eqn)):
        return False
    first, result = eqn.invars[0].aval, eqn.outvars[0].aval
    # A value that is the same for all rows, such as a bias correction, is computed once by XLA.
    if not all(map(fits, eqn.invars + eqn.outvars)) or result.shape[:1] != shape[:1]:
        return False
    if any(map(_is_int, eqn.invars + eqn.outvars)) and not has(eqn, Trait.RESHAPES):
        return False
    if primitive is p.broadcast_in_dim_p:
        axes = broadcast_axes(eqn)
        return axes is not None and axes[:1] in ((), (0,))
    if has(eqn, Trait.RESHAPES):
        return first.shape[:1] == shape[:1]
    if primitive is p.reduce_sum_p:
        return first.shape == shape and 0 not in params["axes"] and set(result.shape[1:]) <= {1}
    if primitive is p.integer_pow_p:
        return params["y"] in (1, 2)
    if primitive is p.select_n_p:
        return len(eqn.invars) == 3
    if primitive is p.convert_element_type_p:
        return result.dtype != bool
    # XLA turns some products with a mask into selects, for which 0 times NaN is 0. We cannot tell
    # which, so all of them are left to XLA.
    return primitive is not p.mul_p or not any(_is_mask(graph, x) for x in eqn.invars)


def _is_int(var: Var) -> bool:
    return var.aval.dtype == jnp.int32


def _is_look_up(gather: Eqn, shape: Shape) -> bool:
    """Whether the gather gives each row one entry of a float32 list, at a clipped index."""
    (entries, index), result = (var.aval for var in gather.invars), gather.outvars[0].aval
    numbers, sizes = gather.params["dimension_numbers"], gather.params["slice_sizes"]
    return (
        is_understood(gather)
        and gather.params["mode"] == lax.GatherScatterMode.CLIP
        and (numbers.start_index_map, numbers.operand_batching_dims) == ((0,), ())
        and (entries.dtype, index.dtype) == (jnp.float32, jnp.int32)
        and {*sizes, *entries.shape[1:], *result.shape[1:]} == {1}
        and index.shape[:1] == result.shape[:1] == shape[:1]
    )


def _is_mask(graph: Graph, var: Var) -> bool:
    """Whether the variable is an array of bools, or a cast or a reshape of one."""
    first = graph.origin(var, lambda x: is_copy(x) and x.outvars[0].aval.dtype != bool).aval
    return first.dtype == bool and first.shape != ()


class _Writer:
    def __init__(self, inputs: list[Var], lists: list[Var]):
        self.numbers = {var: i for i, var in enumerate(inputs)}
        self.lists = {var: i for i, var in enumerate(lists, len(inputs))}
        self.num_inputs = len(inputs) + len(lists)
        self.instructions: list[Instruction] = []

    def emit(self, op: Op, *sources: int) -> int:
        self.instructions.append(Instruction(op, sources))
        return self.num_inputs + len(self.instructions) - 1

    def translate(self, eqn: Eqn) -> None:
        primitive, (result,) = eqn.primitive, eqn.outvars
        if primitive is p.gather_p:
            entries, index = eqn.invars
            self.numbers[result] = self.emit(Op.LOOK_UP, self.numbers[index], self.lists[entries])
            return
        sources = [self.numbers[var] for var in eqn.invars]
        # A sum of one value is that value, though a sum that starts from 0 would turn -0 into +0.
        is_lone_sum = primitive is p.reduce_sum_p and result.aval.size == eqn.invars[0].aval.size
        is_first_power = primitive is p.integer_pow_p and eqn.params["y"] == 1
        if is_lone_sum or is_first_power or has(eqn, Trait.PLACES):
            number = sources[0]
        elif primitive in _EXACT:
            number = _EXACT[primitive](self.emit, *sources)
        else:
            number = _ROUNDED[primitive](self.emit, *sources)
            if result.aval.dtype in _ROUNDINGS:
                number = self.emit(_ROUNDINGS[result.aval.dtype], number)
        self.numbers[result] = number

    def stored(self, var: Var) -> int:
        """The variable as the result of an instruction, which is all that a program can store."""
        number = self.numbers[var]
        return self.emit(Op.COPY, number) if number < self.num_inputs else number
