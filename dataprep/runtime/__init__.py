"""Runs functions in worker processes, for conversion and for training, and loads users' files."""
