"""Records what a dataset was made from, and compares a source with that record.

A *unit* is the smallest part of a source that has a fingerprint of its own: an archive, a folder,
a table's file or partition, or a dataset's shard. A *stamp* is taken without reading, and an equal
one proves that nothing changed. Where stamps differ, a *digest* of the content decides. The
*recipe* is all else that decides the records: the hook, what it used, and the options. The *ledger*
lists each input of each unit and the records that it became, in one *page* for each task.

`dataprep.conversion.decisions` is the one place that decides from this record what to redo.
"""
