"""Describes a dataset in one parallel pass, in memory that doesn't grow with its size.

`sketches` are summaries that add up, `scan` fills them in the workers, `results` words them for
users, and `api` plans the pass. Drawing them is left to `jobs.report`.
"""
