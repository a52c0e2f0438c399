"""Readers whose records are the rows of a table.

`base` holds what all table readers share, those of ODPS included. `files` adds what is common to
tables stored as files. Each format is one module and one entry in `TABLE_READERS`.
"""

# Each reader's class by name. They are imported on first use, since pyarrow is slow to load.
TABLE_READERS = {
    "parquet": "readers.tables.parquet:ParquetReader",
    "orc": "readers.tables.orc:OrcReader",
    "arrow": "readers.tables.arrow:ArrowReader",
    "csv": "readers.tables.text.csv:CsvReader",
    "jsonl": "readers.tables.text.jsonl:JsonLinesReader",
    "lines": "readers.tables.text.lines:LinesReader",
}
