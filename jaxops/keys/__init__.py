"""Raw ids: hashing them to keys on the host, and the vocabulary that gives keys their rows."""
