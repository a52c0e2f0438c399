"""The reader of ORC files, as Hive and Spark write them. Each stripe is one part."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.orc

from readers.errors import DataprepError
from readers.inventory.stored import StoredFile
from readers.tables.binary import BinaryTableReader, in_batches, open_for_arrow
from readers.tables.files import ParallelMap, TableFile, map_on_threads

# About how much larger a stripe is in memory. ORC's footer doesn't say.
_INFLATION = 4
_TRANSACTION_COLUMNS = ["operation", "originalTransaction", "bucket", "rowId"]
_OVERFLOW = "out of range for nanosecond"
_WITH_SPARK = "load the table with Spark and pass the DataFrame to dataprep.convert"


class OrcReader(BinaryTableReader[TableFile]):
    """Serves the rows of ORC files as pyarrow reads them. docs/tables.md describes the options."""

    title = "ORC"
    suffixes = (".orc",)

    def _survey(
        self, files: list[StoredFile], run: ParallelMap | None, limit: int | None
    ) -> list[TableFile]:
        return [file for _, file in map_on_threads(_survey_file, self.columns, files)]

    def _decode(self, file: TableFile, part: int, names: list[str]) -> Iterator[pa.RecordBatch]:
        with open_for_arrow(file.info, "ORC") as source:
            # ORC takes a dot for a step into a struct, and counts no rows without a column.
            chosen = None if not names or any("." in name for name in names) else names
            try:
                rows = pyarrow.orc.ORCFile(source).read_stripe(part, chosen)
            except pa.ArrowInvalid as error:
                if _OVERFLOW not in str(error):
                    raise
                raise DataprepError(
                    f"{file.info.path} has a timestamp before 1677 or after 2262, which pyarrow "
                    "can't read from ORC. Leave its column out with `columns`, or "
                    f"{_WITH_SPARK}."
                ) from None
        return in_batches(rows.select(names))


def _survey_file(columns: list[str] | None, info: StoredFile) -> TableFile:
    """Find a file's schema and the number of rows in each stripe."""
    if not info.size:  # Hive writes one for each empty bucket.
        return TableFile(info, pa.schema([]), [0], [])
    with open_for_arrow(info, "ORC") as source:
        orc = pyarrow.orc.ORCFile(source)
        schema = orc.schema
        _check_schema(info.path, schema, columns)
        counts = [orc.nrows] * orc.nstripes
        if orc.nstripes > 1:  # pyarrow tells a stripe's length only by reading some of it.
            narrowest = [min(schema, key=lambda field: _reading_cost(field.type)).name]
            counts = [orc.read_stripe(n, narrowest).num_rows for n in range(orc.nstripes)]
    sizes = [_INFLATION * info.size * count // max(sum(counts), 1) for count in counts]
    return TableFile(info, schema, [0, *itertools.accumulate(counts)], sizes)


def _reading_cost(type: pa.DataType) -> int:
    """Rank a column type by how much it costs to read, to choose a column for counting rows."""
    is_plain = pa.types.is_primitive(type) and not pa.types.is_timestamp(type)
    return type.bit_width if is_plain else 1000


def _check_schema(path: str, schema: pa.Schema, columns: list[str] | None) -> None:
    """Refuse a transactional Hive table, and timestamps that this pyarrow may read wrongly."""
    if schema.names[:4] == _TRANSACTION_COLUMNS:
        raise DataprepError(
            f"{path} belongs to a transactional Hive table, whose files also hold deleted rows. "
            f"Copy it into a plain table, or {_WITH_SPARK}."
        )
    for field in schema:
        is_read = columns is None or field.name in columns
        if is_read and "timestamp[" in str(field.type) and not _notices_overflow():
            raise DataprepError(
                f"{path}: column {field.name!r} holds timestamps, and pyarrow {pa.__version__} "
                "silently changes those before 1677 or after 2262. Upgrade pyarrow, or leave "
                "the column out with `columns`."
            )


@functools.cache
def _notices_overflow() -> bool:
    """Return True if the installed pyarrow refuses ORC timestamps that overflow nanoseconds."""
    sink = pa.BufferOutputStream()
    pyarrow.orc.write_table(pa.table({"t": pa.array([2**37], pa.timestamp("s"))}), sink)
    try:
        pyarrow.orc.read_table(pa.BufferReader(sink.getvalue()))
    except pa.ArrowInvalid:
        return True
    return False
