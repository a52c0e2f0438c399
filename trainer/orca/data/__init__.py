"""Holds `pandas` at the path by which Orca's programs call it."""
