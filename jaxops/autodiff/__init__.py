"""Sparse gradients: rewriting a loss so that it reads its tables by row."""
