"""What a jaxpr shows of an optimizer."""
