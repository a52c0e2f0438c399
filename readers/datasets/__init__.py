"""A dataset on disk: its manifest, and the reader of its shards."""
