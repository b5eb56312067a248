"""Row-sparse values, and the rows that an accumulator holds."""
