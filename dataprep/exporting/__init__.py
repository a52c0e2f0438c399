"""Writes tables: the records that `export` takes back out, and the trainer's predictions.

`api` has workers write parts, `writer` encodes batches in a format (with `jsonl` and `csv`), and
`destination` checks the place that the user named and publishes the result there.
"""
