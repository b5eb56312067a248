"""What goes wrong over several steps under `lazy`, when a row sits some of them out."""

import warnings

import jax

from jaxops.jaxpr.dataflow import dataflow_of
from jaxops.transforms.analysis.row_axes import MixesRows
from jaxops.transforms.analysis.traces import Traces, state_positions
from jaxops.transforms.lazy.averages import find_averages
from jaxops.transforms.lazy.resets import check_randomness, find_reset


def check_across_steps(traces: Traces) -> None:
    """Looks for what goes wrong over several steps, when a row sits some of them out.

    Raises:
        MixesRows: If the optimizer resets its slots, or always draws the same random numbers.
    """
    closed, longer, (old, new) = traces.closed, traces.longer, state_positions(traces)
    carried = {old[path]: j for path, j in new.items() if path in old}
    paths = {i: path for path, i in old.items()}
    slots = {i: j for i, j in carried.items() if closed.in_avals[i] != longer.in_avals[i]}
    flow = dataflow_of(closed)
    check_randomness(flow, longer, carried)
    if (reset := find_reset(flow, carried, slots)) is not None:
        raise MixesRows(
            f"resets state{paths[reset]} every few steps, which rows that are not listed "
            "would miss (to accumulate gradients, use jaxops.accumulate_gradients around lazy)"
        )

    num_grads, num_updates = (
        len(jax.tree.leaves(x[0])) for x in (traces.args.padded, traces.result)
    )
    params = range(num_grads + len(old), len(closed.in_avals))
    if averages := find_averages(flow, slots, range(num_grads), params, range(num_updates)):
        warnings.warn(
            f"state{paths[averages[0]]} is an average of the weights, but lazy moves it only in "
            "steps that list its row, so it will lag behind for rows that rest; use "
            "jaxops.exact in place of lazy, which keeps the average as dense optax does",
            stacklevel=1,
        )
