"""`exact` and `catch_up`: a dense optimizer's training run, at the cost of the touched rows.

A dense optimizer moves a row in every step, even if its gradient is zero. Those idle steps can be
made up for later, all at once, because with a zero gradient most optimizers are linear. For SGD
with momentum, one idle step and then two are:

    param' = param - lr * b * mom          param'' = param - lr * (b + b²) * mom
    mom'   = b * mom                       mom''   = b² * mom

`proof.py` reads the factors of one such step from the optimizer's own jaxpr, and so sees every
schedule. `ring.py` keeps their products since each of the last few steps, and applies the right one
to a row when it is next needed. Adam has one term that is not linear, which `quotient.py` fits.
"""

from jaxops.transforms.exact.catching_up import catch_up
from jaxops.transforms.exact.proof import SCHEDULED, TRACED
from jaxops.transforms.exact.quotient import MAX_FIT_ERROR
from jaxops.transforms.exact.wrapper import exact, is_proved, make_exact

__all__ = ["MAX_FIT_ERROR", "SCHEDULED", "TRACED", "catch_up", "exact", "is_proved", "make_exact"]
