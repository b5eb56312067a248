"""Finding and admitting keys. `device/admit.cuh` says what each launch does."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxops._types import Ids, Keys
from jaxops.backends.cuda.call import implements
from jaxops.backends.cuda.launch import Argument, Kernel, Offset, Output, Task, launch
from jaxops.backends.cuda.sets import fits_a_set, set_size
from jaxops.backends.cuda.tuning import TUNING
from jaxops.rows.indexing import PAD
from jaxops.rows.vocabulary.admit import HALF_LIFE, Admitted, admit
from jaxops.rows.vocabulary.directory import Directory
from jaxops.rows.vocabulary.look_up import look_up
from jaxops.rows.vocabulary.placement import FIRST_EVICTING, FIRST_FILLING, NUM_ROUNDS

# The lanes that share a new key, and the int32s in its record.
_LANES, _NEWCOMER_WORDS = 16, 14
_NUM_COUNTERS = 4
_STATE = (
    *("own_keys", "own_tags", "own_stamps", "capacity"),
    *("waiting_keys", "waiting_tags", "waiting_stamps", "waiting_counts", "min_count"),
)
_LOOK_UP = Kernel("look_up", "directory.cuh", "LookUpKey(task, group);", {"kLanes": 1})
_CONSTANTS = {
    "kPad": PAD,
    "kLists": _LANES,
    "kNewcomerWords": _NEWCOMER_WORDS,
    "kHalfLife": HALF_LIFE,
    "kFirstFilling": FIRST_FILLING,
    "kFirstEvicting": FIRST_EVICTING,
    "kNumRounds": NUM_ROUNDS,
}


def _arguments(keys: Keys, own: Directory, *waiting: jax.Array) -> dict[str, Argument]:
    sizes = {"length": len(keys), "num_rows": len(own.keys), "num_buckets": len(own.tags)}
    return {"keys": keys, **sizes, **dict(zip(_STATE, (*own, *waiting), strict=False))}


@implements(look_up, fits_a_set)
def _look_up(keys: Keys, own: Directory) -> Ids:
    rows = Output.new((len(keys),), jnp.int32)
    launch([Task(_LOOK_UP, len(keys), _arguments(keys, own) | {"rows": rows})])
    return rows.value


@implements(admit, fits_a_set)
def _admit(
    keys: Keys, where: jax.Array, now: jax.Array, own: Directory, waiting: Sequence[jax.Array]
) -> Admitted:
    length, has_waiting = len(keys), bool(waiting)
    changed = {name: Output(x) for name, x in zip(_STATE, (*own, *waiting), strict=False) if x.ndim}
    rows, fresh = (Output.new((length,), jnp.int32) for _ in range(2))
    # One array of zeros holds the counters, the set of new keys, with a waiting list the repeats of
    # each key in that set, and then each round's heads of queues.
    size = set_size(length)
    num_heads, first_head = max(size // 8, _LANES), _NUM_COUNTERS + size * (1 + has_waiting)
    zeros = Output(jnp.zeros(first_head + (NUM_ROUNDS + 1) * num_heads, jnp.int32))
    args: dict[str, Argument] = {"min_count": jnp.int32(1), **_arguments(keys, own, *waiting)}
    args |= changed
    args |= {"where": where, "now": now, "rows": rows, "fresh": fresh, "counters": zeros}
    args |= {"set": Offset(zeros, _NUM_COUNTERS), "repeats": Offset(zeros, _NUM_COUNTERS + size)}
    args |= {"set_size": size, "heads": Offset(zeros, first_head), "num_heads": num_heads}
    args["newcomers"] = Output.new((length, _NEWCOMER_WORDS), jnp.int32)

    def run(name: str, body: str, lanes: int, num_groups: int, **others: Argument) -> None:
        constants = _CONSTANTS | {"kLanes": lanes, "kHasWaiting": has_waiting}
        kernel = Kernel(name, "admit.cuh", body, constants)
        launch([Task(kernel, num_groups, args | others | {"num_groups": num_groups})])

    def for_newcomers(name: str, call: str, lanes: int, **others: Argument) -> None:
        body = f"ForNewcomers(task, group, [&](int i) {{ {call}; }});"
        run(name, body, lanes, min(length, TUNING.resident_threads // lanes), **others)

    run("sift", "Sift(task, group);", 1, length)
    for_newcomers("begin", "Begin(task, i)", _LANES)
    for round in range(NUM_ROUNDS):
        # The round is in an array, so that all the rounds share one compilation.
        for_newcomers("serve", "Serve(task, *task.round, i)", _LANES, round=jnp.int32(round))
    for_newcomers("settle", "Settle(task, i)", 1)
    if has_waiting:
        for_newcomers("wait", "ChooseToWait(task, i)", _LANES)
    run("finish", "Finish(task, group);", 1, length)
    return Admitted(rows.value, fresh.value, zeros.value[:3], [x.value for x in changed.values()])
