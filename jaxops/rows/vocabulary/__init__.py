"""The row operations of a vocabulary, which gives 64-bit keys their rows."""
