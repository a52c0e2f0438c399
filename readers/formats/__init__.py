"""The byte formats of shards. `table` lists them, and nothing else compares their names."""
