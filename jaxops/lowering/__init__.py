"""Choosing an implementation when a program is lowered, and working around XLA's compilers."""
