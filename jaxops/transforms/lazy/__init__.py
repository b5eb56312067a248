"""`lazy`: a stock optimizer on the touched rows, with the other rows left as they are.

`analysis/` shows that one update treats rows apart. An optimizer may still go wrong over several
steps, when a row sits some of them out, and `across_steps.py` looks for that.
"""

from jaxops.transforms.lazy.wrapper import lazy

__all__ = ["lazy"]
