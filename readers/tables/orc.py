"""The reader of ORC files, as Hive and Spark write them. Each stripe is one part."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.orc

from readers.arrow.casts import map_leaves
from readers.base import Paths
from readers.errors import DataprepError
from readers.inventory.stored import StoredFile
from readers.tables.binary import BinaryTableReader, in_batches, open_for_arrow
from readers.tables.files import ParallelMap, TableFile, map_on_threads
from readers.tables.orc_zones import stripe_zones

# About how much larger a stripe is in memory. ORC's footer doesn't say.
_INFLATION = 4
_TRANSACTION_COLUMNS = ["operation", "originalTransaction", "bucket", "rowId"]
_OVERFLOW = "out of range for nanosecond"
_WITH_SPARK = "load the table with Spark and pass the DataFrame to dataprep.convert"
_UTC = re.compile(r"(Etc/)?(UTC|UCT|GMT([+-]?0+(:00)?)?|Greenwich|Universal|Zulu)|Z|")
_READINGS = (
    "Pass the reader option timestamps=local to take them as that zone's clocks showed them, or "
    "timestamps=utc to take them as instants, in UTC."
)


@dataclass
class _OrcFile(TableFile):
    """A surveyed ORC file. `zones` has the zone of each stripe whose times must be made UTC."""

    zones: Sequence[str | None] = ()


class OrcReader(BinaryTableReader[_OrcFile]):
    """Serves the rows of ORC files. docs/tables.md describes the options."""

    title = "ORC"
    suffixes = (".orc",)

    def __init__(
        self,
        uri: Paths,
        *,
        columns: str | Sequence[str] | None = None,
        as_vector: bool | str = False,
        union_columns: bool | str = False,
        timestamps: str | None = None,
        partition: str | Sequence[str] = (),
        members: str | Sequence[str] = (),
        name_encoding: str = "utf-8",
    ) -> None:
        if timestamps not in (None, "local", "utc"):
            raise DataprepError(f"timestamps must be local or utc; got {timestamps!r}.")
        super().__init__(
            uri,
            columns=columns,
            as_vector=as_vector,
            union_columns=union_columns,
            partition=partition,
            members=members,
            name_encoding=name_encoding,
        )
        self._options = self._timestamps = timestamps

    def _survey(
        self, files: list[StoredFile], run: ParallelMap | None, limit: int | None
    ) -> list[_OrcFile]:
        shared = self.columns, self._timestamps
        return [file for _, file in map_on_threads(_survey_file, shared, files)]

    def _decode(self, file: _OrcFile, part: int, names: list[str]) -> Iterator[pa.RecordBatch]:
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
        rows = rows.select(names)
        if file.zones and (zone := file.zones[part]):
            columns = [_in_utc(column, zone, file.info.path) for column in rows.columns]
            rows = pa.RecordBatch.from_arrays(columns, schema=rows.schema) if names else rows
        return in_batches(rows)


def _in_utc(column: pa.Array, zone: str, path: str) -> pa.Array:
    """Replace the wall times of `zone` in a column by those of UTC."""

    def convert(times: pa.Array) -> pa.Array:
        if times.type != pa.timestamp("ns"):
            return times
        try:
            return pc.assume_timezone(times, re.sub(r"^GMT(?=[+-])", "", zone)).view(times.type)
        except pa.ArrowInvalid as error:  # As in the hour that repeats when summer time ends.
            raise DataprepError(
                f"{path} has a time that names no single instant in its zone {zone}: {error}. "
                f"Pass the reader option timestamps=local, or {_WITH_SPARK}."
            ) from None

    return map_leaves(column, convert) if _has_wall_times(column.type) else column


def _has_wall_times(kind: pa.DataType) -> bool:
    return "timestamp[ns]" in str(kind)


def _zones_to_undo(
    path: str, zones: list[str | None], timestamps: str | None, *, is_sparks: bool
) -> list[str | None]:
    """Return the zone of each stripe that isn't in UTC. Refuse times that have two readings."""
    if None in zones:
        raise DataprepError(
            f"{path} has timestamps whose zone can't be read under its compression. Pass the "
            f"reader option timestamps=local to take them as they are, or {_WITH_SPARK}."
        )
    zones = [None if _UTC.fullmatch(zone or "") else zone for zone in zones]
    # Spark's timestamps are instants. Hive's and others' may be wall times.
    if (zone := next(filter(None, zones), None)) and not (timestamps or is_sparks):
        raise DataprepError(f"{path} has timestamps that were written in {zone}. {_READINGS}")
    return zones


def _survey_file(shared: tuple[list[str] | None, str | None], info: StoredFile) -> _OrcFile:
    """Find a file's schema and the number of rows in each stripe."""
    columns, timestamps = shared
    if not info.size:  # Hive writes one for each empty bucket.
        return _OrcFile(info, pa.schema([]), [0], [])
    with open_for_arrow(info, "ORC") as source:
        orc = pyarrow.orc.ORCFile(source)
        schema = orc.schema
        _check_schema(info.path, schema, columns)
        zones: list[str | None] = []
        chosen = [field.type for field in schema if columns is None or field.name in columns]
        if timestamps != "local" and any(map(_has_wall_times, chosen)):
            is_sparks = b"org.apache.spark.version" in orc.metadata
            zones = stripe_zones(source, orc)
            zones = _zones_to_undo(info.path, zones, timestamps, is_sparks=is_sparks)
        counts = [orc.nrows] * orc.nstripes
        if orc.nstripes > 1:  # pyarrow tells a stripe's length only by reading some of it.
            narrowest = [min(schema, key=lambda field: _reading_cost(field.type)).name]
            counts = [orc.read_stripe(n, narrowest).num_rows for n in range(orc.nstripes)]
    sizes = [_INFLATION * info.size * count // max(sum(counts), 1) for count in counts]
    return _OrcFile(info, schema, [0, *itertools.accumulate(counts)], sizes, zones=zones)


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
