"""optax gradient transformations."""
