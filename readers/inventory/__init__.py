"""Finds out which files a source holds, and opens them wherever they lie.

A file may lie in a folder, in a tar, in a zip, or in an archive inside another. `scanning` fills a
`listing` of a source's files, and `loader` and `stored` get their bytes. `kinds` tells a file's
format from its name, and `sniffing` from its content. The file readers, the table readers and the
dataset reader all build on this package, which knows none of them.
"""
