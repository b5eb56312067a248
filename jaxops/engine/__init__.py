"""Turning a rule for rows into one update of the tables."""
