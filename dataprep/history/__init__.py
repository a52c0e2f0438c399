"""Records what a dataset was made from, and answers from that record what work can be reused.

A *unit* is the smallest part of a source that has a fingerprint of its own: an archive, a folder,
a table's file or partition, or a dataset's shard. A *stamp* is taken without reading, and an equal
one proves that nothing changed. Where stamps differ, a *digest* of the content decides. The
*recipe* is all else that decides the records: the hook, what it used, and the options. The *ledger*
lists each input of each unit and the records that it became, in one *page* for each task.

`decision` is the one place that asks the record.
"""
