"""Running an elementwise rule on a dense gradient, in one pass over memory."""

import jax

from jaxops._types import PyTree
from jaxops.engine.fusion import fuse
from jaxops.engine.plan import operands_of
from jaxops.engine.rule import ByRow
from jaxops.engine.tracing import trace
from jaxops.engine.vector_program import VectorProgram, run
from jaxops.lowering.operation import operation
from jaxops.sharding import mesh


def update_whole(
    rule: ByRow, grad: jax.Array, arrays: dict[str, jax.Array]
) -> dict[str, jax.Array]:
    """The arrays that the rule changes."""
    if any(map(mesh.is_sharded, (grad, *arrays.values()))):
        return rule(grad, arrays).rows
    traced = trace(lambda args: rule(*args).rows, (grad, arrays))
    grad_var, old = traced.argument
    fusion = fuse(traced.graph, grad_var, old, traced.result, None, has_rows=False)
    if fusion is None or len(fusion.stored) < len(traced.result):
        return rule(grad, arrays).rows
    tables = [arrays[name] for name in fusion.tables]
    operands = operands_of(fusion, traced.compute(fusion.operands))
    results = run_on_whole(grad, tables, operands, program=fusion.program)
    return dict(zip(fusion.stored, results, strict=True))


def _result_types(grad: PyTree, tables: PyTree, operands: PyTree, program: VectorProgram) -> PyTree:
    return [tables[i].update(weak_type=False) for i, _ in program.stores]


@operation("update_whole", _result_types)
def run_on_whole(
    grad: jax.Array, tables: list[jax.Array], operands: list[jax.Array], *, program: VectorProgram
) -> list[jax.Array]:
    """The array for each store of an elementwise program that has no update."""
    return run(program, grad, tables, operands)[0]
