"""The CPU's kernels, which are the C++ in csrc/.

`library.py` loads them, `kernels.py` says what each accepts and how it is called, and `encode.py`
translates vector programs for them.
"""

from jaxops.backends.cpu import kernels  # noqa: F401
