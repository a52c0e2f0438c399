"""Readers whose records are rows: Parquet, CSV and JSON Lines, and the base that ODPS shares."""
