"""Dense optax's training run for embedding tables, at the cost of the rows that a step touches."""

from jaxops import _old_pickles, backends  # noqa: F401
from jaxops.autodiff.sparse_grad import sparse_grad, value_and_sparse_grad
from jaxops.backends import has_kernels
from jaxops.keys.hashing import as_keys
from jaxops.keys.vocabulary import (
    vocabulary,
    vocabulary_admit,
    vocabulary_contains,
    vocabulary_find,
    vocabulary_remove,
)
from jaxops.ops.accumulate_map import accumulate_map
from jaxops.ops.accumulate_n import accumulate_n
from jaxops.ops.accumulate_n import accumulate_n as accumulate_n_v2
from jaxops.ops.accumulator import (
    accumulator_apply_gradient,
    accumulator_num_accumulated,
    accumulator_set_global_step,
    accumulator_take_gradient,
    sparse_accumulator_apply_gradient,
)
from jaxops.ops.accumulator_state import (
    AccumulatorState,
    AccumulatorStatus,
    conditional_accumulator,
    sparse_conditional_accumulator,
)
from jaxops.ops.embedding_bag import embedding_bag
from jaxops.ops.rms_prop import (
    apply_centered_rms_prop,
    apply_rms_prop,
    sparse_apply_centered_rms_prop,
    sparse_apply_rms_prop,
)
from jaxops.rows.indexing import PAD
from jaxops.sparse.collectives import psum
from jaxops.sparse.norm import global_norm
from jaxops.sparse.row_sparse import RowSparse, is_sparse
from jaxops.storage.changes import apply_changes, changes_since, fingerprints
from jaxops.storage.quantize import dequantize_rows, quantize_rows
from jaxops.training.raw_ids import RawIds
from jaxops.training.trainer import Trainer
from jaxops.transforms.accumulate_gradients import AccumulateGradientsState, accumulate_gradients
from jaxops.transforms.exact import catch_up, exact
from jaxops.transforms.lazy import lazy
from jaxops.transforms.reset_rows import reset_rows
from jaxops.transforms.rmsprop import RMSPropState, rmsprop
from jaxops.transforms.rowwise_adagrad import rowwise_adagrad
from jaxops.transforms.stochastic_rounding import stochastic_rounding

__all__ = [
    "PAD",
    "AccumulateGradientsState",
    "AccumulatorState",
    "AccumulatorStatus",
    "RMSPropState",
    "RawIds",
    "RowSparse",
    "Trainer",
    "accumulate_gradients",
    "accumulate_map",
    "accumulate_n",
    "accumulate_n_v2",
    "accumulator_apply_gradient",
    "accumulator_num_accumulated",
    "accumulator_set_global_step",
    "accumulator_take_gradient",
    "apply_centered_rms_prop",
    "apply_changes",
    "apply_rms_prop",
    "as_keys",
    "catch_up",
    "changes_since",
    "conditional_accumulator",
    "dequantize_rows",
    "embedding_bag",
    "exact",
    "fingerprints",
    "global_norm",
    "has_kernels",
    "is_sparse",
    "lazy",
    "psum",
    "quantize_rows",
    "reset_rows",
    "rmsprop",
    "rowwise_adagrad",
    "sparse_accumulator_apply_gradient",
    "sparse_apply_centered_rms_prop",
    "sparse_apply_rms_prop",
    "sparse_conditional_accumulator",
    "sparse_grad",
    "stochastic_rounding",
    "value_and_sparse_grad",
    "vocabulary",
    "vocabulary_admit",
    "vocabulary_contains",
    "vocabulary_find",
    "vocabulary_remove",
]
