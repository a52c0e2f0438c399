"""The reader of Iceberg tables, whose snapshots `pyiceberg` plans."""

from __future__ import annotations

import collections
import uuid
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from readers.errors import DataprepError, SourceMissingError, UsageError, require
from readers.inventory.stored import StoredFile
from readers.inventory.table_logs import ICEBERG_METADATA
from readers.io import storage
from readers.tables.binary import open_for_arrow
from readers.tables.files import map_on_threads
from readers.tables.lakehouse.base import (
    WITH_SPARK,
    LiveFile,
    LoggedTableReader,
    RowKey,
    TableSnapshot,
)
from readers.tables.lakehouse.columns import Identity, TableColumn, field_id
from readers.tables.parquet import SurveyedParquet
from readers.tables.partitions import Period

if TYPE_CHECKING:
    from pyiceberg.manifest import DataFile
    from pyiceberg.partitioning import PartitionField
    from pyiceberg.schema import Schema
    from pyiceberg.table.metadata import TableMetadata
    from pyiceberg.table.name_mapping import MappedField

    from readers.tables.lakehouse.iceberg_io import StoreIO

_SCHEME = "iceberg://"
# How Iceberg spells the partitions of its transforms of times.
_TIME_FORMATS = {"year": "%Y", "month": "%Y-%m", "day": "%Y-%m-%d", "hour": "%Y-%m-%d-%H"}
_FLOATS = ("float", "double")


class IcebergReader(LoggedTableReader):
    """Serves the rows of one snapshot of an Iceberg table. docs/lakehouse.md has the options."""

    title = "Iceberg"

    def _load(self, snapshot: str | None) -> TableSnapshot:
        require("pyiceberg", "iceberg")
        from pyiceberg.io.pyarrow import schema_to_pyarrow
        from pyiceberg.table import DataScan

        metadata, io = _open_table(self.source)
        self._settings = io.settings  # They hold while the reader lives, in the workers too.
        scan = DataScan(metadata, io, snapshot_id=self._find_snapshot(metadata, snapshot))
        schema, names = scan.projection(), dict(_mapped_names(metadata.name_mapping() or ()))
        self._has_name_mapping = bool(names)

        def identify(field: pa.Field) -> Identity:
            number = field_id(field)
            assert number is not None
            default = _plain(schema.find_field(number).initial_default)
            return Identity(number, names.get(number, []), default)

        columns = [TableColumn.of(field, identify) for field in schema_to_pyarrow(schema)]
        by_id = {column.identity.id: column for column in columns}
        files = []
        specs = {spec.spec_id: spec.fields for spec in metadata.partition_specs}
        keys = {
            _key_of(field, column): field
            for fields in specs.values()
            for field in fields
            if (column := by_id.get(field.source_id))
            if str(field.transform) in ("identity", *_TIME_FORMATS)
        }
        for task in scan.plan_files():
            for file in (task.file, *task.delete_files):
                if file.file_format.name not in ("PARQUET", "PUFFIN"):
                    raise DataprepError(
                        f"{self.source} has {file.file_format.name} files, and dataprep reads "
                        f"only Iceberg tables of Parquet. {WITH_SPARK}"
                    )
            deletes = [(io.locate(f.file_path), f.file_format.name) for f in task.delete_files]
            path, size = io.locate(task.file.file_path), task.file.file_size_in_bytes
            partition, constants = _partition_of(task.file, specs[task.file.spec_id], by_id)
            for key, field in keys.items():
                if key not in partition and (only := _only_value(task.file, field, schema)):
                    partition[key] = _typed(only[0], field, by_id[field.source_id])
            files.append(LiveFile(path, size, partition, constants, sorted(deletes)))
        read = scan.snapshot()
        row_keys = {
            key.lower(): RowKey(by_id[field.source_id], _TIME_FORMATS.get(str(field.transform)))
            for key, field in keys.items()
        }
        number = read.snapshot_id if read else None
        return TableSnapshot(str(metadata.table_uuid), number, columns, files, row_keys)

    def _find_snapshot(self, metadata: TableMetadata, name: str | None) -> int | None:
        if name is None:
            return None
        known = {str(one.snapshot_id): one.snapshot_id for one in metadata.snapshots}
        known |= {ref: one.snapshot_id for ref, one in metadata.refs.items()}
        if name not in known:
            raise DataprepError(
                f"{self.source} has no snapshot, tag or branch {name!r}. "
                f"Its last ones are: {', '.join(list(known)[-8:]) or 'none'}."
            )
        return known[name]

    def _check_file(self, file: SurveyedParquet) -> None:
        if not self._has_name_mapping and all(field_id(field) is None for field in file.schema):
            raise DataprepError(
                f"{file.info.path} has no field IDs, and the table has no name mapping, so nothing "
                "tells its columns. Set the table's property schema.name-mapping.default."
            )

    def _deleted_rows(self, files: list[LiveFile]) -> Iterator[tuple[str, np.ndarray]]:
        targets = collections.defaultdict(set)
        for file in files:
            for delete_file in file.deletes:
                targets[delete_file].add(file.path)
        found = collections.defaultdict(list)
        for _, positions in map_on_threads(_read_deletes, targets, targets):
            for path, rows in positions:
                found[path].append(rows)
        return ((path, np.concatenate(rows)) for path, rows in found.items())


def _open_table(source: str) -> tuple[TableMetadata, StoreIO]:
    """Read the present metadata of a table that is named by its catalog, folder or file."""
    from pyiceberg.catalog import load_catalog
    from pyiceberg.exceptions import NoSuchNamespaceError, NoSuchTableError

    from readers.tables.lakehouse.iceberg_io import SOURCE, StoreIO

    if not source.startswith(_SCHEME):
        io = StoreIO({SOURCE: source})
        is_file = source.endswith(".metadata.json")
        return _read_metadata(source, io) if is_file else _newest_metadata(source, io), io
    name, _, identifier = source.removeprefix(_SCHEME).partition("/")
    if not name or "." not in identifier or "?" in identifier:
        raise UsageError(f"An Iceberg URL has the form {_SCHEME}catalog/namespace.table.")
    properties = {SOURCE: source, "py-io-impl": f"{StoreIO.__module__}.{StoreIO.__name__}"}
    try:
        catalog = load_catalog(name, **properties)
    except ValueError as error:
        raise DataprepError(f"The catalog {name!r} isn't set up for pyiceberg: {error}") from None
    try:
        table = catalog.load_table(identifier)
    except (NoSuchNamespaceError, NoSuchTableError):
        raise SourceMissingError(
            f"{source}: the catalog has no such table. Check the name."
        ) from None
    return table.metadata, StoreIO(table.io.properties | properties)


def _read_metadata(path: str, io: StoreIO) -> TableMetadata:
    from pyiceberg.serializers import FromInputFile

    return FromInputFile.table_metadata(io.new_input(path))


def _newest_metadata(table: str, io: StoreIO) -> TableMetadata:
    """Read the metadata file with the highest number, unless that leaves a doubt."""
    folder, numbered = storage.join(table, "metadata"), collections.defaultdict(list)
    for match in filter(None, map(ICEBERG_METADATA.fullmatch, storage.names_in(folder))):
        numbered[int(match["hadoop"] or match["number"])].append(storage.join(folder, match[0]))
    if not numbered:
        raise SourceMissingError(
            f"{folder} holds no numbered metadata file of an Iceberg table. Check the path, or "
            "give the table's metadata file with --reader iceberg."
        )
    newest, *rivals = sorted(numbered[max(numbered)])
    metadata = _read_metadata(newest, io)
    # A table that was dropped and made again in one folder counts from the start.
    first = [] if rivals else numbered[min(numbered)]
    rivals += [path for path in first if _read_metadata(path, io).table_uuid != metadata.table_uuid]
    if rivals:
        raise DataprepError(
            f"{table} holds metadata of two tables or of rival commits: {newest} and {rivals[0]}. "
            f"Give the right file, or ask the catalog with {_SCHEME}catalog/namespace.table."
        )
    return metadata


def _mapped_names(fields: Iterable[MappedField]) -> Iterator[tuple[int | None, list[str]]]:
    for field in fields:
        yield field.field_id, field.names
        yield from _mapped_names(field.fields)


def _plain(value: Any) -> Any:
    return value.bytes if isinstance(value, uuid.UUID) else value


def _key_of(field: PartitionField, column: TableColumn | None) -> str:
    """Return a partition field's key, which follows its column through a renaming."""
    return column.field.name if column and str(field.transform) == "identity" else field.name


def _typed(value: Any, field: PartitionField, column: TableColumn | None) -> Any:
    """Return a partition field's value in the form that conditions are tested on."""
    if column and str(field.transform) == "identity":
        return column.repeat(_plain(value), 1)[0].as_py()
    if value is not None and str(field.transform) in _TIME_FORMATS:
        return Period(field.transform.to_human_string(None, value))  # type: ignore[arg-type]
    return _plain(value)


def _partition_of(
    file: DataFile, fields: Iterable[PartitionField], columns: dict[int | None, TableColumn]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a file's partition, and those of its values that are a column's own."""
    partition, constants = {}, {}
    for at, field in enumerate(fields):
        column, transform = columns.get(field.source_id), str(field.transform)
        if transform != "void":
            partition[_key_of(field, column)] = _typed(file.partition[at], field, column)
        if column and transform == "identity":
            constants[column.field.name] = _plain(file.partition[at])
    return partition, constants


def _only_value(file: DataFile, field: PartitionField, schema: Schema) -> list[Any]:
    """Return the value of `field` that a file's statistics show all its rows to share, or []."""
    from pyiceberg.conversions import from_bytes

    at = field.source_id
    kind: Any = schema.find_type(at)
    bounds: list[Any] = [(one or {}).get(at) for one in (file.lower_bounds, file.upper_bounds)]
    # The bounds leave out nulls and NaN.
    if None in bounds or (file.null_value_counts or {}).get(at) != 0 or str(kind) in _FLOATS:
        return []
    low, high = (field.transform.transform(kind)(from_bytes(kind, one)) for one in bounds)
    return [low] if low == high else []


def _read_deletes(
    targets: dict[tuple[str, str], set[str]], delete_file: tuple[str, str]
) -> list[tuple[str, np.ndarray]]:
    """Return the positions that a delete file removes from each of its `targets`."""
    from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
    from pyiceberg.table.puffin import PuffinFile

    path, file_format = delete_file
    if file_format == "PUFFIN":
        vectors = deletion_vectors_from_puffin_file(PuffinFile(storage.read_bytes(path)))
        found = [(one.referenced_data_file, one.to_vector()) for one in vectors]
    else:
        with open_for_arrow(StoredFile(path, 0, ""), "Parquet") as source:
            rows = pq.ParquetFile(source).read(["file_path", "pos"], use_threads=False)
        groups = rows.group_by("file_path", use_threads=False).aggregate([("pos", "list")])
        pairs = zip(groups["file_path"], groups["pos_list"], strict=True)
        found = [(name.as_py(), positions.values) for name, positions in pairs]
    return [
        (target, positions.to_numpy())
        for name, positions in found
        if (target := storage.normalize(name)) in targets[delete_file]
    ]
