"""The warning for a step that takes a gradient with no `catch_up` before it.

`sparse_grad` asks the step's trace where each table came from, and marks the gradient of a table
that `catch_up` had no part in. The mark is a hint, so it does not cross a `jit`. `num_stale` is the
full account.
"""

import warnings

import optax

from jaxops._tree import FlatTree
from jaxops._types import PyTree
from jaxops.sparse.row_sparse import batch_of, is_sparse
from jaxops.transforms.exact_state import ExactState, table_path
from jaxops.transforms.wrapping import find_states


def remind_of_catch_up(updates: PyTree, state: optax.OptState) -> None:
    """Warns of a marked gradient, if an `exact` in the state moves the table's idle rows."""
    forms = (form for x in find_states(state, ExactState).values() for form in x.forms.value)
    moving = {form.path for form in forms if form.moves_param}
    flat = FlatTree("updates", updates, is_sparse)
    for path, grad in zip(map(table_path, flat.paths), flat.leaves, strict=True):
        if path in moving and is_sparse(grad) and batch_of(grad).may_be_stale:
            warnings.warn(
                f"this step takes the gradient of params{path} at rows that may be out of date; "
                "begin it, inside the same jit, with params, opt_state = jaxops.catch_up(params, "
                "opt_state, loss_fn, batch)",
                stacklevel=3,
            )
