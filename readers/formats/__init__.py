"""The byte formats of shards. `table` lists them, and no other module compares their names."""
