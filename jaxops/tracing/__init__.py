"""Walking jaxprs, and what is known of their primitives and of JAX versions."""
