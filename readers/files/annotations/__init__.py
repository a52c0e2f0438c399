"""Implements `--annotations`: finds the annotation files, reads them and joins them by name."""
