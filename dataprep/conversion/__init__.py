"""Converts a source into a dataset. `pipeline` reads top to bottom, and calls the rest.

Each folder imports only those after it: `assembly` builds the new dataset, `decisions` chooses the
inputs to convert, `sources` lists them, `tasks` converts them in workers, `stages` turns the parts
into shards, and `publishing` has the lock, the staging folder and the commit.
"""
