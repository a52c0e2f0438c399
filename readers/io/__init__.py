"""Bytes by path or URL: stores, compressed files, and the limits on what is read."""
