"""`Trainer`: the whole training loop, around a state whose stale rows no one can read.

Under `exact`, a row gets its idle steps only when it is needed, so between steps a table holds
values that dense optax never had. A *run* keeps the params and the optimizer's state together and
out of sight. Every way to look at them, or to change them, first catches up the rows concerned:

    step       admit raw ids, catch up the rows that the loss reads, differentiate, update, apply
    evaluate   catch up the rows that the function reads, and call it
    params     compute all rows as they are now, into new arrays

`trainer.py` has those methods, `programs.py` what they compile, and `run.py` the state. The rest:

    optimizer                    our wrappers around the user's optimizer
    plan, dense_step             what is known of the loss, and which step each table takes
    moving, owning               moving arrays into a run, with or without copying them
    offload                      keeping tables in the host's memory
    checks, arguments            refusing what would go wrong
    donation, signals            keeping a run through an interrupt
    resuming, seals              meeting a run that was made under other settings
    raw_ids, features            the settings of a vocabulary, and turning keys into rows
    pairing, origins             which tables those rows are looked up in
    vocabularies, growth         keeping rows with their keys
"""
