"""ApplyRMSProp and its centered and sparse variants."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops import _checks, _dtypes
from jaxops._static import exportable
from jaxops._tree import FlatTree, is_absent
from jaxops._types import Leaf, PyTree, Rows
from jaxops.engine.rule import Change, Job
from jaxops.engine.run_whole import update_whole
from jaxops.engine.update import update_table
from jaxops.ops.hyperparameters import Hyperparameters
from jaxops.ops.rms_prop_rule import Slots, check_hyperparameters, rms_prop_step
from jaxops.rows.batch import Batch
from jaxops.rows.stacks import row_axes_of
from jaxops.sparse.gradients import check_gradient
from jaxops.sparse.row_sparse import batch_of, is_sparse
from jaxops.sparse.shapes import check_rows, table_shape


@exportable
class RMSPropResult(NamedTuple):
    """The new variable and slots."""

    var: PyTree
    ms: PyTree
    mom: PyTree


@exportable
class CenteredRMSPropResult(NamedTuple):
    """The new variable and slots of a centered update."""

    var: PyTree
    mg: PyTree
    ms: PyTree
    mom: PyTree


def apply_rms_prop(
    var: PyTree,
    ms: PyTree,
    mom: PyTree,
    lr: ArrayLike,
    rho: ArrayLike,
    momentum: ArrayLike,
    epsilon: ArrayLike,
    grad: PyTree,
    use_locking: bool = False,
) -> RMSPropResult:
    """One RMSProp step: TensorFlow's `ApplyRMSProp`.

    ```text
    ms  = rho * ms + (1 - rho) * |grad|^2
    mom = momentum * mom + lr * grad / sqrt(ms + epsilon)
    var = var - mom
    ```

    Unlike TensorFlow, arithmetic is at least float32, and a complex gradient contributes its
    squared modulus. A traced hyperparameter out of range leaves everything unchanged.

    Args:
        var: An array or a pytree of arrays, floating or complex.
        ms: The running mean square, like `var`. It may be real for a complex `var`.
        mom: The momentum, like `var`.
        lr: The learning rate.
        rho: The decay of `ms`, in [0, 1].
        momentum: The decay of `mom`, at least 0.
        epsilon: Added under the root, at least 0.
        grad: The gradient, like `var`. A `RowSparse` leaf updates only the rows that it lists, and
            a None leaf nothing. Slots and gradient may be float32 for a half-precision `var`.
        use_locking: Accepted for ports. A pure update is atomic either way.

    Returns:
        The named tuple `(var, ms, mom)`, each in the dtype it came in.

    Raises:
        ValueError: If shapes or structures differ, or a concrete hyperparameter is out of range.
        TypeError: If dtypes differ or are not floating or complex.

    Examples:
        >>> var, ms, mom = jaxops.apply_rms_prop(1.0, 1.0, 0.0, 0.1, 0.9, 0.0, 1e-10, 3.0)
        >>> print(f"{var:.4f} {ms:.4f} {mom:.4f}")
        0.7764 1.8000 0.2236
    """
    hyper = check_hyperparameters(lr, rho, momentum, epsilon)
    return RMSPropResult(**_apply(var, {"ms": ms, "mom": mom}, hyper, grad, use_locking))


def apply_centered_rms_prop(
    var: PyTree,
    mg: PyTree,
    ms: PyTree,
    mom: PyTree,
    lr: ArrayLike,
    rho: ArrayLike,
    momentum: ArrayLike,
    epsilon: ArrayLike,
    grad: PyTree,
    use_locking: bool = False,
) -> CenteredRMSPropResult:
    """One centered RMSProp step: TensorFlow's `ApplyCenteredRMSProp`.

    ```text
    mg  = rho * mg + (1 - rho) * grad
    ms  = rho * ms + (1 - rho) * |grad|^2
    mom = momentum * mom + lr * grad / sqrt(max(ms - |mg|^2, 0) + epsilon)
    var = var - mom
    ```

    `mg` is the running mean of the gradient, like `var`. The other arguments and the errors are
    those of `apply_rms_prop`. TensorFlow does not clamp the variance, and so can reach NaN.

    Returns:
        The named tuple `(var, mg, ms, mom)`.

    Examples:
        >>> new = jaxops.apply_centered_rms_prop(1.0, 0.0, 1.0, 0.0, 0.1, 0.9, 0.0, 1e-10, 3.0)
        >>> print(f"{new.var:.4f} {new.mg:.4f}")
        0.7706 0.3000
    """
    hyper = check_hyperparameters(lr, rho, momentum, epsilon)
    slots = {"mg": mg, "ms": ms, "mom": mom}
    return CenteredRMSPropResult(**_apply(var, slots, hyper, grad, use_locking))


def sparse_apply_rms_prop(
    var: PyTree,
    ms: PyTree,
    mom: PyTree,
    lr: ArrayLike,
    rho: ArrayLike,
    momentum: ArrayLike,
    epsilon: ArrayLike,
    grad: PyTree,
    indices: PyTree,
    use_locking: bool = False,
) -> RMSPropResult:
    """`apply_rms_prop` on the listed rows: TensorFlow's `SparseApplyRMSProp`.

    `grad` holds one row for each id in `indices`. For a pytree `var`, `indices` is one vector for
    all leaves or a pytree of vectors. Unlisted rows stay bit-identical, and a listed row is updated
    even if its gradient is zero. `PAD` and traced ids out of range are skipped.

    Repeated ids are summed first, as TensorFlow's optimizer does. Its raw op takes a step for each.

    Returns:
        The named tuple `(var, ms, mom)`.

    Raises:
        ValueError: As `apply_rms_prop`, and if a concrete id is out of range.

    Examples:
        >>> ones, zeros = jnp.ones(3), jnp.zeros(3)
        >>> new = jaxops.sparse_apply_rms_prop(
        ...     ones, ones, zeros, 0.1, 0.9, 0.0, 1e-10, grad=[1.0, 2.0], indices=[1, 1]
        ... )
        >>> print(*(f"{x:.3f}" for x in new.var))
        1.000 0.776 1.000
    """
    hyper = check_hyperparameters(lr, rho, momentum, epsilon)
    return RMSPropResult(**_apply(var, {"ms": ms, "mom": mom}, hyper, grad, use_locking, indices))


def sparse_apply_centered_rms_prop(
    var: PyTree,
    mg: PyTree,
    ms: PyTree,
    mom: PyTree,
    lr: ArrayLike,
    rho: ArrayLike,
    momentum: ArrayLike,
    epsilon: ArrayLike,
    grad: PyTree,
    indices: PyTree,
    use_locking: bool = False,
) -> CenteredRMSPropResult:
    """`apply_centered_rms_prop` on the listed rows: TensorFlow's `SparseApplyCenteredRMSProp`.

    `grad` and `indices` are as in `sparse_apply_rms_prop`.

    Returns:
        The named tuple `(var, mg, ms, mom)`.

    Examples:
        >>> ones, zeros = jnp.ones(3), jnp.zeros(3)
        >>> new = jaxops.sparse_apply_centered_rms_prop(
        ...     ones, zeros, ones, zeros, 0.1, 0.9, 0.0, 1e-10, grad=[3.0], indices=[2]
        ... )
        >>> print(*(f"{x:.3f}" for x in new.mg))
        0.000 0.000 0.300
    """
    hyper = check_hyperparameters(lr, rho, momentum, epsilon)
    slots = {"mg": mg, "ms": ms, "mom": mom}
    return CenteredRMSPropResult(**_apply(var, slots, hyper, grad, use_locking, indices))


class _Leaf(NamedTuple):
    arrays: Slots
    grad: jax.Array | Batch | None


_NO_INDICES = object()


def _apply(
    var: PyTree,
    slots: dict[str, PyTree],
    hyper: Hyperparameters,
    grad: PyTree,
    use_locking: bool,
    indices: PyTree = _NO_INDICES,
) -> dict[str, PyTree]:
    _checks.flag("use_locking", use_locking)
    flat = FlatTree("var", var, is_leaf=is_sparse)
    columns = {name: flat.flatten(name, tree) for name, tree in slots.items()}
    grads = flat.flatten("grad", grad)
    ids = _ids_per_leaf(flat, indices)
    leaves = [
        _check_leaf(path, flat.leaves[i], {k: v[i] for k, v in columns.items()}, grads[i], ids[i])
        for i, path in enumerate(flat.paths)
    ]
    results = _update(hyper, leaves)
    return {name: flat.unflatten(new[name] for new in results) for name in ("var", *slots)}


def _ids_per_leaf(flat: FlatTree, indices: PyTree) -> list[Leaf]:
    is_list = isinstance(indices, list | tuple) and all(
        isinstance(i, int | float) or getattr(i, "ndim", None) == 0 for i in indices
    )
    if is_list or jax.tree_util.all_leaves([indices]):
        return [indices] * len(flat.leaves)
    return flat.flatten("indices", indices)


def _check_leaf(path: str, var: Leaf, slots: dict[str, Leaf], grad: Leaf, ids: Leaf) -> _Leaf:
    owner = f"var{path}"
    var = _checks.as_array(owner, var, like=jnp.result_type(float) if type(var) is int else None)
    _checks.inexact(owner, var.dtype)

    def check_dtype(name: str, x: jax.Array) -> None:
        allowed = {var.dtype, _dtypes.wide(var.dtype)}
        if x.dtype not in allowed and not (name == "ms" and x.dtype == _dtypes.real(var.dtype)):
            raise TypeError(f"{name}{path} has dtype {x.dtype}, but {owner} has {var.dtype}")

    for name in slots:
        slots[name] = _checks.as_array(name + path, slots[name], var.dtype)
        _checks.same_shape(name + path, slots[name].shape, owner, var.shape)
        check_dtype(name, slots[name])
    arrays = {"var": var} | slots
    if is_absent(grad):
        return _Leaf(arrays, None)
    if ids is _NO_INDICES:
        grad = check_gradient(f"grad{path}", grad, owner, var.shape, var.dtype)
        check_dtype("grad", grad)
        return _Leaf(arrays, batch_of(grad) if is_sparse(grad) else grad)
    shape = table_shape(owner, var.shape)
    ids, grad = check_rows("indices", ids, f"grad{path}", grad, owner, shape, var.dtype)
    check_dtype("grad", grad)
    return _Leaf(arrays, Batch(ids, grad))


@jax.jit
def _update(hyper: Hyperparameters, leaves: list[_Leaf]) -> list[Slots]:
    def rule(grad: Rows, old: Slots) -> Change:
        step, new = rms_prop_step(hyper, old, grad)
        var = hyper.commit(old["var"].astype(step.dtype) - step, old["var"])
        return Change(new | {"var": var})

    def update(arrays: Slots, grad: Rows | Batch | None) -> Slots:
        if grad is None:
            return arrays
        if not isinstance(grad, Batch):
            return update_whole(rule, grad, arrays)
        id_shape = arrays["var"].shape[: row_axes_of(arrays["var"], grad.values)]
        return update_table(rule, Job(grad, id_shape, arrays)).tables

    return [update(*leaf) for leaf in leaves]
