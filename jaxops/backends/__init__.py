"""Kernels for particular platforms."""
