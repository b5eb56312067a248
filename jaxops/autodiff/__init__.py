"""Jaxpr interpreters: the only code that depends on the JAX version."""
