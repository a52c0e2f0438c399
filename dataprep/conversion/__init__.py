"""Converts a source into a dataset. `pipeline` reads top to bottom, and calls the rest."""
