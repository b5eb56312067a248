"""Row-sparse gradients, accumulators and RMSProp for JAX and optax."""

from jaxops.autodiff.sparse_grad import sparse_grad, value_and_sparse_grad
from jaxops.ops.rms_prop import (
    apply_centered_rms_prop,
    apply_rms_prop,
    sparse_apply_centered_rms_prop,
    sparse_apply_rms_prop,
)
from jaxops.sparse.ids import PAD
from jaxops.sparse.row_sparse import RowSparse
from jaxops.transforms.rmsprop import RMSPropState, rmsprop

__all__ = [
    "PAD",
    "RMSPropState",
    "RowSparse",
    "apply_centered_rms_prop",
    "apply_rms_prop",
    "rmsprop",
    "sparse_apply_centered_rms_prop",
    "sparse_apply_rms_prop",
    "sparse_grad",
    "value_and_sparse_grad",
]
