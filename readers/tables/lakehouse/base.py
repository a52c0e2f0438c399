"""The base of the readers of tables with a log. Each live data file is one shard."""

from __future__ import annotations

import contextlib
import functools
import itertools
import zlib
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from readers.base import Paths, Unit, digest
from readers.errors import CorruptDataError, DataprepError, SourceMissingError, UsageError
from readers.inventory.split_folders import split_of_folder
from readers.inventory.stored import StoredFile
from readers.io import storage
from readers.io.sources import expand_sources
from readers.tables.base import check_columns
from readers.tables.binary import BinaryTableReader
from readers.tables.files import ParallelMap, TableFile, TablePlan, map_on_threads
from readers.tables.lakehouse.columns import TableColumn
from readers.tables.parquet import SurveyedParquet, read_part, survey_file
from readers.tables.partitions import PartitionFilter, Period, Values

WITH_SPARK = "Load the table with Spark and pass the DataFrame to dataprep.convert."
_FILES_SURVEYED_AT_ONCE = 16


class LiveFile(NamedTuple):
    """A data file of a snapshot, as the log describes it.

    Attributes:
        partition: The values by which `partition` chooses it.
        constants: The columns whose one value the log gives.
        deletes: What marks some of its rows as deleted, in the format's own terms.
    """

    path: str
    size: int
    partition: Values
    constants: Mapping[str, Any]
    deletes: Sequence[Any]


class RowKey(NamedTuple):
    """A partition key as a row gives it: a column's value, or that time in a `strftime` format."""

    column: TableColumn
    time_format: str | None

    def values(self, array: pa.Array) -> tuple[list[Any], pa.Array]:
        """Return the key's distinct values in some rows of its column, and each row's position."""
        if self.time_format:
            array = pc.strftime(array, self.time_format)
        coded = pc.dictionary_encode(array, "encode")
        values = coded.dictionary.to_pylist()
        return [
            one and Period(one) for one in values
        ] if self.time_format else values, coded.indices


class TableSnapshot(NamedTuple):
    """One state of a table.

    Attributes:
        table: The table's UUID.
        id: The snapshot's number, which a table that was never written lacks.
        row_keys: The keys, in lower case, that files from before a change of partitioning lack.
    """

    table: str
    id: int | None
    columns: list[TableColumn]
    files: list[LiveFile]
    row_keys: Mapping[str, RowKey] = {}


@dataclass
class _LoggedFile(TableFile):
    """A surveyed data file, whose rows are numbered without the deleted ones.

    `kept` has a compressed bitmap of the live rows for each part that has lost some.
    """

    stored: SurveyedParquet = field(kw_only=True)
    kept: dict[int, bytes] = field(default_factory=dict)

    def is_kept(self, part: int) -> np.ndarray:
        """Return a mask of the live rows among those that a part stores."""
        count = self.stored.first_rows[part + 1] - self.stored.first_rows[part]
        if part not in self.kept:
            return np.ones(count, bool)
        bits = np.frombuffer(zlib.decompress(self.kept[part]), np.uint8)
        return np.unpackbits(bits, count=count).view(bool)


class LoggedTableReader(BinaryTableReader[_LoggedFile]):
    """A reader of one snapshot. Subclasses write `_load` and `_deleted_rows`.

    Args:
        snapshot: The snapshot to read. By default it is the newest when the reader is opened.
    """

    def __init__(
        self,
        uri: Paths,
        *,
        columns: str | Sequence[str] | None = None,
        as_vector: bool | str = False,
        partition: str | Sequence[str] = (),
        snapshot: int | str | None = None,
    ) -> None:
        super().__init__(uri, columns=columns, as_vector=as_vector, partition=partition)
        is_named = self._sources[0].startswith("iceberg://")
        self.source, *others = self._sources if is_named else expand_sources(self._sources)
        if others:
            raise UsageError(
                f"Give one {self.title} table at a time, and add the others with --append."
            )
        with self._library_errors():
            loaded = self._load(None if snapshot is None else str(snapshot).strip())
        self.table_id, self.snapshot_id = loaded.table, loaded.id
        known = {column.field.name: column for column in loaded.columns}
        check_columns(self.columns or (), list(known))
        self._selected = [known[name] for name in self.columns or known]
        self._schema = pa.schema([column.field for column in self._selected])
        live = {file.path: file for file in sorted(loaded.files, key=_reading_order)}
        if len(live) < len(loaded.files):
            raise CorruptDataError(f"The log of {self.source} lists a file twice. {WITH_SPARK}")
        self.live_paths = set(live)
        values = {path: file.partition for path, file in live.items()}
        self._wanted, self._row_keys = self.folders.wanted, loaded.row_keys
        chosen = self._wanted.choose(self.source, values, loaded.row_keys)
        self._files = {path: live[path] for path in chosen}
        self._only: Collection[str] | None = None

    @abstractmethod
    def _load(self, snapshot: str | None) -> TableSnapshot:
        """Read the log up to the named snapshot, or to its end."""

    @abstractmethod
    def _deleted_rows(self, files: list[LiveFile]) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the path of each of these files, once, with the positions of its deleted rows."""

    def _check_file(self, file: SurveyedParquet) -> None:
        """Refuse a data file whose columns can't be matched to the table's."""

    @contextlib.contextmanager
    def _library_errors(self) -> Iterator[None]:
        """Name the table in whatever its library raises, which has no common base class."""
        try:
            yield
        except (DataprepError, MemoryError):
            raise
        except FileNotFoundError as error:
            raise self._missing(error.filename) from None
        except Exception as error:
            if isinstance(error, OSError) and error.errno:
                raise
            raise DataprepError(
                f"{self.source} can't be read as a table of {self.title}: "
                f"{str(error).strip().rstrip('.')}. {WITH_SPARK}"
            ) from error

    def _missing(self, path: str) -> CorruptDataError:
        return CorruptDataError(
            f"{path} is missing, though the log of {self.source} lists it. If the snapshot was "
            "vacuumed or has expired, read a newer one. If the table was moved, and its log still "
            "names the old place, move it back. Otherwise restore the file."
        )

    def source_schema(self) -> pa.Schema:
        return self._schema

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    @functools.cached_property
    def stated_classes(self) -> dict[str, dict[str, tuple[str, ...]]]:
        """Return no class names: the log has none, and asking the files would open them all."""
        return {}

    @property
    def skipped(self) -> Mapping[str, int]:
        return {}

    def input_files(self) -> list[StoredFile]:
        return [StoredFile(file.path, file.size, "") for file in self._files.values()]

    def file_splits(self) -> dict[str, str | None]:
        """Return the split that each file's key `split` states, or else the table's name.

        The files' paths don't tell, since a writer may spread them over random folders.
        """
        table = storage.basename(self.source)
        return {
            path: split_of_folder(str(file.partition.get("split", table)))
            for path, file in self._files.items()
        }

    def partition_of_split(self, split: str) -> str:
        """Return the value of `partition` that reads one of the table's splits."""
        values = (str(file.partition.get("split")) for file in self._files.values())
        return f"split={next((one for one in values if split_of_folder(one) == split), split)}"

    def files_in(self, partitions: PartitionFilter) -> list[str]:
        """Return those of the chosen files that may also lie in `partitions`."""
        return [
            path for path, one in self._files.items() if not partitions.rules_out(one.partition)
        ]

    def origin(self) -> dict[str, Any]:
        # The ID is text, since JSON's readers round Iceberg's.
        snapshot = {"format": self.title, "table": self.table_id, "id": str(self.snapshot_id)}
        return {"snapshot": snapshot | {"partition": self._wanted.texts}}

    def source_units(self) -> list[Unit]:
        """Stamp each file from the log alone, since a data file is never written again."""
        columns = digest(self._selected)

        def stamp(file: LiveFile) -> str:
            window = self._keys_to_test(file) and self._wanted.texts
            return digest([file.path, file.size, file.constants, file.deletes, columns, window])

        return [Unit(path, stamp(file)) for path, file in self._files.items()]

    def fingerprint(self) -> str:
        return digest([self.source_units(), self.create_shards(), self.as_vector])

    def expect_only(self, shard_names: Collection[str]) -> None:
        self._only = set(shard_names)

    def _read_as(self) -> str:
        return f"{self.title} snapshot {self.snapshot_id}"

    def _make_plan(self, run: ParallelMap | None, limit: int | None) -> TablePlan[_LoggedFile]:
        infos = [one for one in self.input_files() if self._only is None or one.path in self._only]
        files = {file.info.path: file for file in self._survey(infos, run, limit)}
        shards = {path: (0, file.first_rows[-1]) for path, file in files.items()}
        is_undecided = any(map(self._keys_to_test, self._files.values()))
        if (
            is_undecided
            and len(files) == len(self._files)
            and not any(n for _, n in shards.values())
        ):
            wanted = " or ".join(self._wanted.texts)
            raise SourceMissingError(f"{self.source} has no row in {wanted}. Check `partition`.")
        return TablePlan(files, shards, {path: {} for path in files}, self._schema, {})

    def _survey(
        self, files: list[StoredFile], run: ParallelMap | None, limit: int | None
    ) -> list[_LoggedFile]:
        step = _FILES_SURVEYED_AT_ONCE if limit else len(files) or 1
        surveyed: list[_LoggedFile] = []
        for start in range(0, len(files), step):
            found = map_on_threads(
                LoggedTableReader._survey_file, self, files[start : start + step]
            )
            group = {file.info.path: file for _, file in found}
            for file in group.values():
                if keys := self._keys_to_test(self._files[file.info.path]):
                    _drop_rows(file, self._rows_outside(file, keys))
            if with_deletes := [self._files[path] for path in group if self._files[path].deletes]:
                with self._library_errors():
                    for path, positions in self._deleted_rows(with_deletes):
                        _drop_rows(group[path], positions)
            surveyed += group.values()
            if limit and sum(file.first_rows[-1] for file in surveyed) >= limit:
                break
        return surveyed

    def _survey_file(self, listed: StoredFile) -> _LoggedFile:
        try:
            info = StoredFile(*storage.info(listed.path))
        except storage.NO_SUCH_FILE:
            raise self._missing(listed.path) from None
        if info.size != listed.size:
            raise CorruptDataError(
                f"{info.path} has {info.size:,} bytes, and the table's log says {listed.size:,}. "
                "Restore the file from a copy."
            )
        # Both formats define Spark's INT96 timestamps as microseconds.
        stored = survey_file([], info, int96_unit="us")
        self._check_file(stored)
        return _LoggedFile(info, self._schema, stored.first_rows, stored.sizes, stored=stored)

    def _keys_to_test(self, file: LiveFile) -> list[str]:
        """Return the keys of `partition` whose value may differ between a file's rows."""
        known = {key.lower() for key in file.partition}
        keys = sorted(self._row_keys.keys() & set(self._wanted.keys) - known)
        return [] if keys and self._wanted.takes_whole(file.partition) else keys

    def _rows_outside(self, file: _LoggedFile, keys: list[str]) -> np.ndarray:
        """Return the positions of a file's rows that belong to no chosen partition."""
        partition, masks = self._files[file.info.path].partition, [np.zeros(0, bool)]
        row_keys = [self._row_keys[key] for key in keys]
        for part in range(len(file.sizes)):
            for arrays in self._read_columns(file, part, [key.column for key in row_keys]):
                found, codes = zip(*map(RowKey.values, row_keys, arrays), strict=True)
                rows, kinds = np.unique(np.stack(codes, axis=1), return_inverse=True, axis=0)
                values = (
                    {**partition, **{key: found[at][row[at]] for at, key in enumerate(keys)}}
                    for row in rows
                )
                masks.append(np.fromiter(map(self._wanted.rules_out, values), bool)[kinds.ravel()])
        return np.flatnonzero(np.concatenate(masks))

    def _decode(self, file: _LoggedFile, part: int, names: list[str]) -> Iterator[pa.RecordBatch]:
        kept, start = file.is_kept(part) if part in file.kept else None, 0
        for arrays in self._read_columns(file, part, self._selected):
            rows = pa.RecordBatch.from_arrays(arrays, schema=self._schema)
            yield rows if kept is None else rows.filter(kept[start : start + len(rows)])
            start += len(rows)

    def _read_columns(
        self, file: _LoggedFile, part: int, columns: Sequence[TableColumn]
    ) -> Iterator[list[pa.Array]]:
        """Yield some of the table's columns for all the rows that a part stores, in batches."""
        constants, fields = self._files[file.info.path].constants, list(file.stored.schema)
        found = {
            column.field.name: fields[at]
            for column in columns
            if column.field.name not in constants and (at := column.find(fields)) is not None
        }

        def values(column: TableColumn, batch: pa.RecordBatch) -> pa.Array:
            name = column.field.name
            if name not in found:
                return column.repeat(constants.get(name, column.identity.default), len(batch))
            try:
                return column.convert(batch[found[name].name], found[name].type)
            except pa.ArrowException as error:
                raise DataprepError(
                    f"{file.info.path}: column {name!r} is {found[name].type} here, and doesn't "
                    f"fit the table's {column.field.type}: {error}. Leave it out with `columns`."
                ) from None

        for batch in read_part(file.stored, part, [one.name for one in found.values()]):
            yield [values(column, batch) for column in columns]


def _reading_order(file: LiveFile) -> tuple[Any, ...]:
    return storage.natural_key("/".join(map(str, file.partition.values()))), file.path


def _drop_rows(file: _LoggedFile, positions: np.ndarray) -> None:
    """Take rows out of a file's numbering. `positions` count all the rows that it stores."""
    is_left = np.ones(file.stored.first_rows[-1], bool)
    is_left[positions] = False
    file.first_rows = [0]
    for part, (start, end) in enumerate(itertools.pairwise(file.stored.first_rows)):
        kept = file.is_kept(part) & is_left[start:end]
        file.first_rows.append(file.first_rows[-1] + int(kept.sum()))
        if not kept.all():
            file.kept[part] = zlib.compress(np.packbits(kept).tobytes())
