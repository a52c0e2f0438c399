"""Readers whose records are whole files, from tars, zips and folders.

`base` holds the reader, and `archive` and `folder` find its sources. Once `readers.inventory` has
listed the files, `catalog` gives each its class, its split and its annotations.
"""
