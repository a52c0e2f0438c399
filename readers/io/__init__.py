"""Bytes by path or URL. This is the bottom layer of `readers`, and knows nothing of records.

`storage` reads and writes on any of the `stores`. `owned` is the only code that deletes, and
`drafts` publishes a file or a folder whole. `cache` and `compressed` sit between a store and a
reader.
"""
