"""Arrow tables as CSV that a spreadsheet opens without running any of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from readers.errors import DataprepError

_MAX_COLUMNS = 16_384
# Text that already has apostrophes before the sign gets one more, so that escaping can be undone.
_FORMULA = r"^'*(\s*[=+\-@]|[\t\r])"
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def fit_to_csv(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Give all text one type, as `write_csv` expects, and refuse a column that CSV can't hold."""
    columns = []
    width = 0
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        leaf, values = column.type, 1
        while pa.types.is_fixed_size_list(leaf):
            leaf, values = leaf.value_type, values * leaf.list_size
        width += values
        if pa.types.is_nested(leaf) or width > _MAX_COLUMNS:
            raise DataprepError(
                f"Column {name!r} ({column.type}) doesn't fit CSV, which takes at most "
                f"{_MAX_COLUMNS:,} plain values a row. Write a .parquet file."
            )
        if "string" in str(leaf) or "binary" in str(leaf):
            try:
                column = column.cast(_with_text_leaves(column.type))
            except pa.ArrowInvalid:
                raise DataprepError(
                    f"Column {name!r} holds bytes that aren't UTF-8 text. Write a .parquet file."
                ) from None
        columns.append(column)
    return pa.record_batch(columns, batch.schema.names)


def write_csv(
    file: BinaryIO, tables: Iterable[pa.Table], delimiter: str, escaped: Counter[str]
) -> None:
    """Write tables under one header, and count in `escaped` the cells that got an apostrophe."""
    for number, table in enumerate(tables):
        columns = {}
        for whole_name, whole in zip(table.column_names, table.columns, strict=True):
            for name, column in spread(whole_name, whole.combine_chunks()):
                if pa.types.is_large_string(column.type):
                    column, count = _escape(column)
                    escaped[name] += count
                headers, count = _escape(pa.array([name], pa.large_string()))
                escaped[name] += 0 if number else count
                if (header := headers[0].as_py()) in columns:
                    raise DataprepError(
                        f"Two columns of the CSV file would be named {name!r}. Rename one, or "
                        "write a .parquet file."
                    )
                columns[header] = column
        options = pyarrow.csv.WriteOptions(include_header=not number, delimiter=delimiter)
        pyarrow.csv.write_csv(pa.record_batch(columns), file, options)


def spread(name: str, column: pa.Array) -> list[tuple[str, pa.Array]]:
    """Split a column of equally long lists into `name_0`, `name_1`... Leave any other as it is."""
    if not pa.types.is_fixed_size_list(column.type):
        return [(name, column)]
    places = range(column.type.list_size)
    return [pair for i in places for pair in spread(f"{name}_{i}", pc.list_element(column, i))]


def _escape(text: pa.Array) -> tuple[pa.Array, int]:
    """Put an apostrophe before each cell that a spreadsheet would run, and count them."""
    risky = pc.and_not(
        pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _NUMBER)
    )
    if not risky.true_count:
        return text, 0
    return pc.if_else(risky, pc.utf8_replace_slice(text, 0, 0, "'"), text), risky.true_count


def _with_text_leaves(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(_with_text_leaves(kind.value_type), kind.list_size)
    return pa.large_string()
