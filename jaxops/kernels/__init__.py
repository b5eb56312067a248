"""Row operations: each is a plain-JAX reference that a CPU may replace with a native kernel."""
