"""Operations on rows, one a file, each beside its reference in plain JAX."""
