"""Readers of tables with a log: Delta and Iceberg.

A table's library replays the log, and gives one snapshot's schema, live files and deletes. Workers
then read those Parquet files by row group, through our own stores, and need neither library.
"""
