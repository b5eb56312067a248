"""`Trainer`: the whole training loop, around a state whose stale rows no one can read.

Under `exact`, a row gets its idle steps only when it is needed, so between steps a table holds
values that dense optax never had. A *run* keeps the params and the optimizer's state together and
out of sight. Every way to look at them, or to change them, first catches up the rows concerned:

    step       admit raw ids, catch up the rows that the loss reads, differentiate, update, apply
    evaluate   catch up the rows that the function reads, and call it
    params     compute all rows as they are now, into new arrays

`trainer.py` has those methods, and `run.py` the state. `optimizer.py` puts our wrappers around the
user's optimizer, `moving.py` moves arrays into a run, and `checks.py` refuses what would go wrong.
`raw_ids.py` has the settings of a vocabulary, `features.py` turns keys into rows, and `pairing.py`
checks which tables those rows are looked up in.
"""
