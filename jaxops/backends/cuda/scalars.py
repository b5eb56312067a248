"""The kernel that deals a vector out to scalars. `lowering/scalars.py` says why."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.backends.cuda.call import implements
from jaxops.backends.cuda.launch import MAX_POINTERS, Argument, Kernel, Output, Task, launch
from jaxops.lowering.scalars import together


@implements(together, lambda scalars: 2 < len(scalars) < MAX_POINTERS)
def _scalars(named: dict[int, jax.Array]) -> dict[int, jax.Array]:
    scalars = list(named.values())

    def bits(x: jax.Array) -> jax.Array:
        return x.astype(jnp.int32) if x.dtype == bool else lax.bitcast_convert_type(x, jnp.int32)

    def store(i: int, x: jax.Array) -> str:
        value = f"__int_as_float(task.bits[{i}])" if x.dtype == jnp.float32 else f"task.bits[{i}]"
        return f"if (group == {i}) *task.scalar{i} = {value};"

    outputs = {f"scalar{i}": Output.new((), x.dtype) for i, x in enumerate(scalars)}
    body = "\n".join(store(i, x) for i, x in enumerate(scalars))
    args: dict[str, Argument] = {"bits": jnp.stack(list(map(bits, scalars))), **outputs}
    launch([Task(Kernel("scalars", "groups.cuh", body, {"kLanes": 1}), len(scalars), args)])
    return dict(zip(named, (x.value for x in outputs.values()), strict=True))
