"""Reading and evaluating jaxprs in the same way on every supported JAX version."""

import contextlib
import functools
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from jaxops._types import Array, Atom, Jaxpr, PyTree

_LIBRARIES = {"jax", "jaxops", "optax", "flax", "equinox", "haiku", "jaxtyping"}


def open_jaxpr(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Array]]:
    """A jaxpr and its constants. JAX 0.10 keeps them in a wrapper, and later versions do not."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def name_of(eqn: JaxprEqn) -> str:
    """The primitive's name, or for a hijax primitive, that of its class."""
    return type(eqn.params["_prim"]).__name__ if _is_hijax(eqn) else eqn.primitive.name


def params_of(eqn: JaxprEqn) -> dict[str, Any]:
    return eqn.params["_prim"].params if _is_hijax(eqn) else eqn.params


def bodies(eqn: JaxprEqn) -> list[Jaxpr]:
    """The jaxprs that the equation runs, with their constants."""
    params = params_of(eqn)
    for key in ("jaxpr", "call_jaxpr", "call"):
        if hasattr(params.get(key), "eqns"):
            return [params[key]]
    if _is_hijax(eqn):
        expand = functools.partial(eqn.primitive.to_lojax, **eqn.params)
        return [jax.make_jaxpr(expand)(*(atom.aval for atom in eqn.invars))]
    values = (x for value in params.values() for x in _items(value))
    return [x for x in values if hasattr(x, "eqns")]


def _items(value: object) -> Sequence[object]:
    return value if isinstance(value, tuple | list) else [value]


def _is_hijax(eqn: JaxprEqn) -> bool:
    """Whether it is a primitive of the kind that `jax_remat3` and `jax_custom_jvp3` make."""
    return eqn.primitive.name == "call_hi_primitive"


def scan_split(eqn: JaxprEqn) -> tuple[int, int]:
    """How many operands of a scan are constants, and how many are carried.

    JAX 0.12 has no parameters for these, but only scanned values gain an axis outside the body.
    """
    body, _ = open_jaxpr(eqn.params["jaxpr"])

    def unstacked(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    num_carry = unstacked(eqn.outvars, body.outvars)
    return unstacked(eqn.invars, body.invars) - num_carry, num_carry


def evaluate(
    closed: Jaxpr, args: Sequence[Array], apply: Callable[[int, list[Array]], Sequence[Array]]
) -> list[Array]:
    """Runs a jaxpr, with `apply(position, operands)` in place of each equation."""
    jaxpr, consts = open_jaxpr(closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atoms: Sequence[Atom]) -> list[Array]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for position, eqn in enumerate(jaxpr.eqns):
        with context_of(eqn):
            values.update(zip(eqn.outvars, apply(position, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


@contextlib.contextmanager
def context_of(eqn: JaxprEqn) -> Iterator[None]:
    """Gives new operations the source line, name scope and mesh of `eqn`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


def bind(eqn: JaxprEqn, args: Sequence[Array], **changes: object) -> list[Array]:
    """Applies the equation's primitive, with its own parameters except for `changes`."""
    params: Any = eqn.primitive.get_bind_params(eqn.params | changes)
    result = eqn.primitive.bind(*args, **params)
    return list(result) if eqn.primitive.multiple_results else [result]


def switch_like(eqn: JaxprEqn, index: Array, branches: Sequence[Callable], *args: PyTree) -> PyTree:
    """`lax.switch`, with the other parameters of `eqn`, such as the platform of each branch."""
    kept = {key: value for key, value in eqn.params.items() if key != "branches"}
    if not kept:
        return lax.switch(index, branches, *args)
    closed, result = jax.make_jaxpr(lambda: lax.switch(index, branches, *args), return_shape=True)()

    def apply(position: int, operands: list[Array]) -> list[Array]:
        new = closed.jaxpr.eqns[position]
        return bind(new, operands, **kept if new.primitive is eqn.primitive else {})

    return jax.tree.unflatten(jax.tree.structure(result), evaluate(closed, [], apply))


def user_line(eqn: JaxprEqn) -> str | None:
    """The innermost line of the user's code that led to `eqn`, if its traceback has one."""
    traceback: Any = eqn.source_info.traceback
    standard_library = pathlib.Path(contextlib.__file__).parent
    for frame in traceback.frames if traceback else ():
        path = pathlib.Path(frame.file_name)
        if path.parent != standard_library and _top_package(path) not in _LIBRARIES:
            return f"{path.name}:{frame.line_num}"
    return None


def _top_package(path: pathlib.Path) -> str | None:
    packages = [folder.name for folder in path.parents if (folder / "__init__.py").is_file()]
    return packages[-1] if packages else None
