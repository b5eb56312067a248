"""Row-sparse values, merging their ids, and reading and writing rows."""
