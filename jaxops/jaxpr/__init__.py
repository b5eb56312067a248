"""Reading jaxprs: one graph of them, and one table of what their primitives do."""
