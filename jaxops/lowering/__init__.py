"""Primitives with native kernels, and the ways round XLA's compilers."""
