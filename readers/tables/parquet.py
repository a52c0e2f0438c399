"""The reader of Parquet files, globs and Hive-partitioned folders."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from readers.errors import DataprepError
from readers.inventory.stored import StoredFile
from readers.io import storage
from readers.tables.binary import (
    BATCH_BYTES,
    BinaryTableReader,
    open_for_arrow,
    rows_per_batch,
)
from readers.tables.files import ParallelMap, TableFile, map_on_threads

_PART_BYTES = 1 << 20
# What a batch may take if every row has the longest value of each dictionary.
_WORST_BATCH_BYTES = 48 << 20
# Batches this small, as of documents, still cost less than reading the dictionaries twice.
_LEAST_BYTES_PER_COLUMN = 4 << 10
_LAST_MICROSECOND_IN_NANOSECONDS = 2**63 // 1000


@dataclass
class SurveyedParquet(TableFile):
    """A surveyed Parquet file, in which a part is one row group or a run of tiny ones.

    Attributes:
        first_groups: The number of each part's first row group, and then the count of groups.
        int96: The paths of the selected columns that hold INT96 timestamps.
        int96_unit: The time unit in which those columns are read.
    """

    first_groups: Sequence[int] = ()
    int96: Sequence[str] = ()
    int96_unit: str = "ns"


class ParquetReader(BinaryTableReader[SurveyedParquet]):
    """Serves the rows of Parquet files as pyarrow reads them. docs/tables.md has the options."""

    title = "Parquet"
    suffixes = (".parquet", ".parq", ".pq")

    def _survey(
        self, files: list[StoredFile], run: ParallelMap | None, limit: int | None
    ) -> list[SurveyedParquet]:
        surveyed = [file for _, file in map_on_threads(survey_file, self.columns, files)]
        parts = list(_int96_parts(surveyed, limit))
        run = run or functools.partial(map_on_threads, threads=2)
        if far := parts and [
            where for _, where in run(_find_time_out_of_range, None, parts) if where
        ]:
            if fine := [where for _, where in run(_find_nanoseconds, None, parts) if where]:
                raise DataprepError(
                    f"{min(far)} has a time before 1677 or after 2262, and {min(fine)} has one "
                    "with nanoseconds. No unit holds both: leave a column out with `columns`, or "
                    "load the table with Spark and pass the DataFrame to dataprep.convert."
                )
            for file in surveyed:
                file.int96_unit = "us"
                with _open(file) as parquet:
                    file.schema = parquet.schema_arrow
        return surveyed

    def _decode(
        self, file: SurveyedParquet, part: int, names: list[str]
    ) -> Iterator[pa.RecordBatch]:
        return read_part(file, part, names)


def read_part(file: SurveyedParquet, part: int, names: list[str]) -> Iterator[pa.RecordBatch]:
    """Yield the columns `names` of one part of a file."""
    wanted = rows_per_batch(file.first_rows[part + 1] - file.first_rows[part], file.sizes[part])
    safe = min(wanted, *(_safe_rows(file, group, names) for group in _row_groups(file, part)))
    with _open(file) as parquet:
        batches = parquet.iter_batches(safe, _row_groups(file, part), names, use_threads=False)
        yield from batches if safe == wanted else _join_small_batches(batches, wanted)


@functools.lru_cache(maxsize=4)
def _footer(file: StoredFile) -> pq.FileMetaData:
    with open_for_arrow(file, "Parquet") as source:
        return pq.read_metadata(source)


@contextlib.contextmanager
def _open(file: SurveyedParquet, **options: Any) -> Iterator[pq.ParquetFile]:
    # With a buffer size, columns stream instead of being loaded a row group at a time.
    usual = {
        "buffer_size": 4 << 20 if storage.is_remote(file.info.path) else 64 << 10,
        "coerce_int96_timestamp_unit": file.int96_unit,
    }
    with open_for_arrow(file.info, "Parquet") as source:
        yield pq.ParquetFile(
            source,
            metadata=_footer(file.info),
            pre_buffer=False,
            page_checksum_verification=True,
            **usual | options,
        )


def survey_file(
    columns: list[str] | None, info: StoredFile, int96_unit: str = "ns"
) -> SurveyedParquet:
    """Find a file's schema and parts from its footer."""
    footer = _footer(info)
    first_rows, first_groups = [0], [0]
    sizes: list[int] = []
    for number in range(footer.num_row_groups):
        group = footer.row_group(number)
        # The stated size is that of dictionary codes, which can be far below that of the values.
        size = max(group.total_byte_size, 8 * group.num_rows * group.num_columns)
        if not sizes or sizes[-1] + size > _PART_BYTES:
            first_rows.append(first_rows[-1])
            first_groups.append(number)
            sizes.append(0)
        first_rows[-1] += group.num_rows
        first_groups[-1] += 1
        sizes[-1] += size
    int96 = [path for _, path in _leaf_columns(footer, columns, "INT96")]
    file = SurveyedParquet(info, None, first_rows, sizes, first_groups=first_groups, int96=int96)
    file.int96_unit = int96_unit
    with _open(file) as parquet:
        file.schema = parquet.schema_arrow
    return file


def _leaf_columns(
    footer: pq.FileMetaData, columns: list[str] | None, type: str
) -> list[tuple[int, str]]:
    """Return the number and path of each leaf column in `columns` of a physical `type`."""
    schema, wanted = footer.schema, set(columns or ())
    leaves = ((number, schema.column(number)) for number in range(footer.num_columns))
    return [
        (number, leaf.path)
        for number, leaf in leaves
        if leaf.physical_type == type and (columns is None or wanted & _prefixes(leaf.path))
    ]


def _prefixes(path: str) -> set[str]:
    """Return a dotted path and each of its prefixes: `a.b.c`, `a.b` and `a`."""
    return {path, *(path[:at] for at, letter in enumerate(path) if letter == ".")}


def _row_groups(file: SurveyedParquet, part: int) -> range:
    return range(*file.first_groups[part : part + 2])


def _int96_parts(
    files: list[SurveyedParquet], limit: int | None
) -> Iterator[tuple[SurveyedParquet, int]]:
    """Yield the parts with INT96 timestamps, among the table's first `limit` rows.

    INT96 covers all years to the nanosecond, so only the values tell which int64 unit holds them.
    """
    before = 0
    for file in files:
        for part in range(len(file.sizes) if file.int96 else 0):
            if limit is None or before + file.first_rows[part] < limit:
                yield file, part
        before += file.first_rows[-1]


def _read_ticks(file: SurveyedParquet, part: int, path: str, unit: str) -> Iterator[pa.Array]:
    """Yield the INT96 timestamps of one column of a part, as int64 counts of `unit`."""
    with _open(file, coerce_int96_timestamp_unit=unit) as parquet:
        for batch in parquet.iter_batches(
            65536, _row_groups(file, part), [path], use_threads=False
        ):
            yield _leaf_values(batch[0]).cast(pa.int64())


def _leaf_values(values: pa.Array) -> pa.Array:
    """Unwrap the lists and structs of a column of which just one leaf was read."""
    while pa.types.is_nested(values.type):
        values = values.field(0) if pa.types.is_struct(values.type) else values.values
    return values


def _find_time_out_of_range(_: None, item: tuple[SurveyedParquet, int]) -> str | None:
    """Name a column of the part with a time too early or late for int64 nanoseconds, if any."""
    for path in item[0].int96:
        for ticks in _read_ticks(*item, path, "us"):
            if (pc.max(pc.abs(ticks)).as_py() or 0) >= _LAST_MICROSECOND_IN_NANOSECONDS:
                return f"column {path!r} of {item[0].info.path}"
    return None


def _find_nanoseconds(_: None, item: tuple[SurveyedParquet, int]) -> str | None:
    """Name a column of the part with a time that microseconds would round, if any."""
    for path in item[0].int96:
        for fine, coarse in zip(
            _read_ticks(*item, path, "ns"), _read_ticks(*item, path, "us"), strict=True
        ):
            if not fine.equals(pc.multiply(coarse, 1000)):  # Both overflow alike.
                return f"column {path!r} of {item[0].info.path}"
    return None


def _safe_rows(file: SurveyedParquet, number: int, names: list[str]) -> int:
    """Return how many rows of a row group fit in a batch if all repeat its longest value."""
    footer = _footer(file.info)
    group = footer.row_group(number)
    rows = max(group.num_rows, 1)
    chunks = [group.column(at) for at, _ in _leaf_columns(footer, names, "BYTE_ARRAY")]
    chunks = [c for c in chunks if c.has_dictionary_page or "DELTA_BYTE_ARRAY" in c.encodings]
    worst = sum(c.total_uncompressed_size * c.num_values for c in chunks)
    if worst <= _WORST_BATCH_BYTES:
        return 2**62
    cautious = rows * _WORST_BATCH_BYTES // worst
    cautious_bytes = sum(c.total_uncompressed_size for c in chunks) * cautious // rows
    if cautious_bytes >= _LEAST_BYTES_PER_COLUMN * footer.num_columns:
        return cautious
    coded = [c.path_in_schema for c in chunks if "DELTA_BYTE_ARRAY" not in c.encodings]
    worst = 0
    with _open(file, read_dictionary=coded, buffer_size=64 << 10) as parquet:
        for chunk in chunks:
            # Arrow gives the whole dictionary with the first row.
            first = parquet.iter_batches(1, [number], [chunk.path_in_schema], use_threads=False)
            worst += _longest_value(next(first)[0]) * chunk.num_values
    return max(rows * _WORST_BATCH_BYTES // max(worst, 1), 1)


def _longest_value(values: pa.Array) -> int:
    """Return the length in bytes of the longest value in an array, or in its dictionary."""
    values = _leaf_values(getattr(values, "storage", values))
    values = getattr(values, "dictionary", values)
    if pa.types.is_decimal(values.type):
        return 0
    return pc.max(pc.binary_length(values.cast(pa.large_binary()))).as_py() or 0


def _join_small_batches(
    batches: Iterator[pa.RecordBatch], most_rows: int
) -> Iterator[pa.RecordBatch]:
    """Concatenate small batches, up to `most_rows` rows or `BATCH_BYTES` bytes each."""
    waiting, rows, size = [], 0, 0
    for batch in batches:
        waiting.append(batch)
        rows, size = rows + batch.num_rows, size + batch.get_total_buffer_size()
        if rows >= most_rows or size >= BATCH_BYTES:
            yield pa.concat_batches(waiting) if len(waiting) > 1 else batch
            waiting, rows, size = [], 0, 0
    if waiting:
        yield pa.concat_batches(waiting)
