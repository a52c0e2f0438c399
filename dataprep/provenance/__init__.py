"""Records what a dataset was made from, and answers from that record what work can be reused.

A *unit* is the smallest part of a source that has a fingerprint of its own: an archive, a folder,
a table's file or partition, or a dataset's shard. The *recipe* is all else that decides the
records: the hook, what it used, and the options. The *ledger* lists each input of each unit, and
where its records lie, in one *page* for each task.
"""
