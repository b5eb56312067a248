"""The parts of `run.py`, each of which prints one or more tables."""
