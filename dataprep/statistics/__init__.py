"""Describes data in one parallel pass, in memory that doesn't grow with its size.

`sketches` are summaries that add up, `scan` fills them in the workers, and `api` runs the pass.
Three things are made from the sums: `results` for people, `fitted` for a model's preprocessing,
and a `comparison` of two datasets. Drawing them is left to `jobs.report`.
"""
