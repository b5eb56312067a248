"""What `lazy`, `exact` and `reset_rows` all learn of a stock optimizer, by tracing it.

They show the optimizer a batch's rows as if those were the whole table. That is right only if the
optimizer cannot tell the difference, and nothing but its jaxpr can say so. The method throughout is
to trace it twice, and to make each table longer in the second trace by its own *growth*: 2 for the
first table, 3 for the next, and so on. An axis that grows counts rows, and its growth says whose:

    first trace    users [8, 64]     items [8, 64]     mu [8, 64]     count []
    second trace   users [16, 64]    items [24, 64]    mu [24, 64]    count []

So this `mu` is a slot of `items`, and `count` belongs to no table.

`slots.py` finds the slots in that way, and `row_step.py` hands the optimizer their rows.
`traces.py` traces the update, which `row_axes.py`, `padding.py`, `sizes.py` and `stacks.py` then
search for a way in which the optimizer could tell.
"""
