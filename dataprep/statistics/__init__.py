"""Describes data in one parallel pass, in memory that doesn't grow with the number of records.

`api` runs the pass. In each worker, `scan` summarizes the records with the mergeable summaries of
`sketches`, and the driver adds those up. Three modules use the totals:

- `results` builds what `dataprep.stats` returns.
- `comparison` checks one dataset against another, with the measures in `drift` and `overlap`.
- `fitted` gives a model the vocabularies and the moments for its preprocessing.

`jobs.report` shows the results as text or as a page.
"""
