"""The hash table through which an accumulator finds the rows that it holds."""
