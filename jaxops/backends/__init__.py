"""Kernels for particular platforms. Everything works without them, more slowly.

A back end is a folder here. When it is imported, it adds its implementations to the operations of
`rows/` and `engine/`, which know nothing of it. So a new one needs only a line below.
"""

from jaxops.backends import cpu, cuda  # noqa: F401
