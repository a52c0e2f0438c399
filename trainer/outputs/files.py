"""Predictions as one Parquet or CSV file, which appears whole or not at all."""

from __future__ import annotations

import itertools
import logging
import os
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from readers.errors import DataprepError
from readers.io import storage
from trainer.outputs.columns import PREDICTION, Predicted, batch_of, spread
from trainer.outputs.destination import Destination, Written
from trainer.outputs.parts import PartFolder, move

_DELIMITERS = {".parquet": None, ".csv": ",", ".tsv": "\t"}
_ROW_GROUP_BYTES = 32 << 20
_MAX_CSV_COLUMNS = 16_384
# Text that already has apostrophes before the sign gets one more, so that escaping can be undone.
_FORMULA = r"^'*(\s*[=+\-@]|[\t\r])"
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


class FileDestination(Destination):
    def __init__(self, path: str | os.PathLike[str], overwrite: bool) -> None:
        self._path, self._overwrite = storage.normalize(path), overwrite
        suffix = os.path.splitext(self._path)[1].lower()
        if suffix not in _DELIMITERS:
            raise DataprepError(
                f"{self._path}: the name doesn't tell the format of the predictions. "
                "End it in .parquet, .csv or .tsv, or give odps://project/table."
            )
        self._delimiter = _DELIMITERS[suffix]
        self._check_free()
        scratch = f".{storage.basename(self._path)}.{uuid.uuid4().hex}.parts"
        self._parts = PartFolder(
            storage.join(storage.parent(self._path), scratch),
            "Write the predictions to storage that all workers share, such as s3://.",
        )

    def write_part(self, number: int, chunks: Iterable[Predicted], *, worker_id: int = 0) -> int:
        batches = (chunk.to_batch() for chunk in chunks)
        if self._delimiter:
            batches = (_checked_for_csv(batch) for batch in batches)
        return self._parts.write(number, batches)

    def commit(self, numbers: Iterable[int]) -> Written:
        tables = _gather(self._parts.read(numbers))
        draft = storage.join(self._parts.path, "whole")
        with storage.open_write(draft) as file:
            if self._delimiter:
                written = _write_csv(file, tables, self._delimiter)
            else:
                written = _write_parquet(file, tables)
        storage.sync(draft)
        self._check_free()
        move(draft, self._path)
        storage.sync(storage.parent(self._path))
        self.discard()
        for name, count in written.escaped.items():
            logging.getLogger("dataprep").warning(
                "%s: %d cells of column %r would run as formulas in a spreadsheet, so each got a "
                "leading apostrophe. Write a .parquet file to keep them as they are.",
                *(self._path, count, name),
            )
        return written

    def discard(self) -> None:
        self._parts.remove()

    def _check_free(self) -> None:
        if storage.is_folder(self._path):
            raise DataprepError(f"{self._path} is a folder. Give the name of a file.")
        if storage.is_file(self._path) and not self._overwrite:
            raise DataprepError(f"{self._path} exists. Choose another name, or pass --overwrite.")


def _gather(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """The batches in tables the size of a row group; one empty table if there are none."""
    held: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        if size >= _ROW_GROUP_BYTES:
            yield pa.Table.from_batches(held).combine_chunks()
            held, size = [], 0
        held.append(batch)
        size += batch.nbytes
    schema = held[0].schema if held else pa.schema({PREDICTION: pa.float32()})
    yield pa.Table.from_batches(held, schema).combine_chunks()


def _write_parquet(file: BinaryIO, tables: Iterator[pa.Table]) -> Written:
    first = next(tables)
    rows = 0
    with pyarrow.parquet.ParquetWriter(file, first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)
            rows += table.num_rows
    return Written(rows)


def _write_csv(file: BinaryIO, tables: Iterator[pa.Table], delimiter: str) -> Written:
    rows = 0
    escaped: Counter[str] = Counter()
    for table in tables:
        columns = []
        for whole_name, whole in zip(table.column_names, table.columns, strict=True):
            for name, column in spread(whole_name, whole.combine_chunks()):
                if pa.types.is_large_string(column.type):
                    column, count = _escape(column)
                    escaped[name] += count
                header, count = _escape(pa.array([name], pa.large_string()))
                escaped[name] += 0 if rows else count
                columns.append((header[0].as_py(), column))
        options = pyarrow.csv.WriteOptions(include_header=not rows, delimiter=delimiter)
        pyarrow.csv.write_csv(batch_of(columns), file, options)
        rows += table.num_rows
    return Written(rows, dict(+escaped))


def _escape(text: pa.Array) -> tuple[pa.Array, int]:
    """Put an apostrophe before each cell that a spreadsheet would run, and count them."""
    risky = pc.and_not(
        pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _NUMBER)
    )
    if not risky.true_count:
        return text, 0
    return pc.if_else(risky, pc.utf8_replace_slice(text, 0, 0, "'"), text), risky.true_count


def _checked_for_csv(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Refuse now what CSV can't hold, not after the whole job. Text gets one type."""
    columns = []
    width = 0
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        leaf, values = column.type, 1
        while pa.types.is_fixed_size_list(leaf):
            leaf, values = leaf.value_type, values * leaf.list_size
        width += values
        if pa.types.is_nested(leaf) or width > _MAX_CSV_COLUMNS:
            raise DataprepError(
                f"Column {name!r} ({column.type}) doesn't fit CSV, which takes at most "
                f"{_MAX_CSV_COLUMNS:,} plain values a row. Write a .parquet file."
            )
        if "string" in str(leaf) or "binary" in str(leaf):
            try:
                column = column.cast(_with_text_leaves(column.type))
            except pa.ArrowInvalid:
                raise DataprepError(
                    f"Column {name!r} holds bytes that aren't UTF-8 text. Write a .parquet file."
                ) from None
        columns.append((name, column))
    return batch_of(columns)


def _with_text_leaves(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(_with_text_leaves(kind.value_type), kind.list_size)
    return pa.large_string()
