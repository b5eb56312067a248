"""Kernels for NVIDIA's GPUs, which are generated from the user's optimizer.

While a step is lowered, each vector program is written out as CUDA C++, around the fixed code in
`device/`. NVRTC, which comes with JAX's CUDA packages, compiles that to PTX, and XLA launches it
like a kernel of its own. So nothing is built when jaxops is installed.

A row belongs to a *group* of threads, its *lanes*, which are up to one warp, or for a wide row, a
block. For an update, the ids are sorted, and the group at the start of each run of equal ids sums
the run's gradients, runs the program and writes the row:

    sorted ids    3   3   3   7   7   9
    groups        *           *       *

No row is ever made for each id. No float is added atomically, and no arithmetic is contracted or
reordered, so the batch alone fixes every bit. That lets `tests/cuda/` run the same source on a CPU.

Each module that is imported below adds the kernels of one subject, and says what they accept.
`update.py` and `generate.py` make the update's kernel, `runs.py` sorts, `launch.py` and `nvrtc.py`
run source, and `readiness.py` says whether they may. `offload.py` runs them on tables in the host's
memory.
"""

from jaxops.backends.cuda import (  # noqa: F401
    accumulator,
    bags,
    kernels,
    resets,
    scalars,
    sets,
    transfers,
    vocabulary,
)
