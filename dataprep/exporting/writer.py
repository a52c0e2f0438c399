"""Writes Arrow batches to one file, as Parquet, JSON Lines, CSV or an Arrow stream."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet

from dataprep.exporting.csv import write_csv
from dataprep.exporting.jsonl import json_lines
from readers.io import storage

_ROW_GROUP_BYTES = 64 << 20
_DELIMITERS = {"csv": ",", "tsv": "\t"}


class TableFormat(NamedTuple):
    """How a table file is encoded.

    Attributes:
        name: parquet, jsonl, csv or tsv, or arrow for parts that the driver reads back.
        codec: For jsonl, gzip or zstd, if the whole file is compressed.
    """

    name: str
    codec: str | None = None


ARROW_STREAM = TableFormat("arrow")


class TableCounts(NamedTuple):
    """What was written to a table file.

    Attributes:
        rows: The number of rows.
        altered: By column, the values for which the format has no standard form: in JSON, NaN
            and infinity, and in CSV, text that a spreadsheet would run.
    """

    rows: int
    altered: Counter[str]


def write_table(
    path: str, format: TableFormat, schema: pa.Schema, batches: Iterable[pa.RecordBatch]
) -> TableCounts:
    """Write batches that all have `schema` to a new file."""
    rows = 0
    altered: Counter[str] = Counter()

    def counted() -> Iterator[pa.RecordBatch]:
        nonlocal rows
        for batch in batches:
            rows += batch.num_rows
            yield batch

    with storage.open_write(path) as file:
        if format.name == "parquet":
            with pyarrow.parquet.ParquetWriter(file, schema) as writer:
                for table in _row_groups(schema, counted()):
                    writer.write_table(table)
        elif format.name == "jsonl":
            _write_jsonl(file, counted(), format.codec, altered)
        elif format.name in _DELIMITERS:
            write_csv(file, _row_groups(schema, counted()), _DELIMITERS[format.name], altered)
        else:
            with pa.ipc.new_stream(file, schema) as stream:
                for batch in counted():
                    stream.write_batch(batch)
    return TableCounts(rows, +altered)


def read_stream(path: str) -> Iterator[pa.RecordBatch]:
    """Yield the batches of a file that was written as `ARROW_STREAM`."""
    with storage.open_read(path) as file:
        yield from pa.ipc.open_stream(file)


def _row_groups(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Gather batches into tables the size of a row group. No batches give one empty table."""
    held: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        if size >= _ROW_GROUP_BYTES:
            yield pa.Table.from_batches(held, schema)
            held, size = [], 0
        held.append(batch)
        size += batch.nbytes
    yield pa.Table.from_batches(held, schema)


def _write_jsonl(
    file: BinaryIO, batches: Iterable[pa.RecordBatch], codec: str | None, not_finite: Counter[str]
) -> None:
    with pa.output_stream(file, codec) if codec else contextlib.nullcontext(file) as stream:
        for batch in batches:
            stream.write(json_lines(batch, not_finite).data)
