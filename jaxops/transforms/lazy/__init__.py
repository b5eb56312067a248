"""`lazy`, and the proofs that an optimizer treats rows apart.

`lazy` shows a stock optimizer a batch's rows as if they were the whole table. That is right only if
the optimizer cannot tell, and nothing but its jaxpr can say so. `row_step.py` hands it the rows,
`some_rows.py` traces it at several sizes, and the other modules each look for one way in which it
could.
"""

from jaxops.transforms.lazy.wrapper import lazy

__all__ = ["lazy"]
