"""Takes data back out, as Parquet or JSON Lines.

`api` has workers write parts, `jsonl` turns a batch into lines, and `destination` makes the parts
appear all at once.
"""
