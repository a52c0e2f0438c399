"""The base of the readers of tables with a log. Each live data file is one shard."""

from __future__ import annotations

import contextlib
import itertools
import zlib
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from readers.base import Paths, Unit, digest
from readers.errors import CorruptDataError, DataprepError, UsageError
from readers.inventory.stored import StoredFile
from readers.io import storage
from readers.tables.base import check_columns
from readers.tables.binary import BinaryTableReader
from readers.tables.files import ParallelMap, TableFile, TablePlan, map_on_threads
from readers.tables.lakehouse.columns import TableColumn
from readers.tables.parquet import SurveyedParquet, read_part, survey_file
from readers.tables.partitions import PartitionFilter, Values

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


class TableSnapshot(NamedTuple):
    """One state of the table with the UUID `table`. A table that was never written has no `id`."""

    table: str
    id: int | None
    columns: list[TableColumn]
    files: list[LiveFile]


@dataclass
class _LoggedFile(TableFile):
    """A surveyed data file, whose rows are numbered without the deleted ones.

    `kept` has a compressed bitmap of the live rows for each part that has lost some.
    """

    stored: SurveyedParquet | None = None
    kept: Mapping[int, bytes] | None = None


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
        if len(self._sources) > 1:
            raise UsageError(
                f"Give one {self.title} table at a time, and add the others with --append."
            )
        self.source = self._sources[0]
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
        self._files = {path: live[path] for path in self.folders.wanted.choose(self.source, values)}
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
            "vacuumed or has expired, read a newer one. Otherwise restore the file."
        )

    def source_schema(self) -> pa.Schema:
        return self._schema

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    @property
    def skipped(self) -> Mapping[str, int]:
        return {}

    def input_files(self) -> list[StoredFile]:
        return [StoredFile(file.path, file.size, "") for file in self._files.values()]

    def files_in(self, partitions: PartitionFilter) -> list[str]:
        """Return those of the chosen files that may also lie in `partitions`."""
        return [
            path for path, one in self._files.items() if not partitions.rules_out(one.partition)
        ]

    def origin(self) -> dict[str, Any]:
        # The ID is text, since JSON's readers round Iceberg's.
        snapshot = {"format": self.title, "table": self.table_id, "id": str(self.snapshot_id)}
        return {"snapshot": snapshot | {"partition": self.folders.wanted.texts}}

    def source_units(self) -> list[Unit]:
        """Stamp each file from the log alone, since a data file is never written again."""
        columns = digest(self._selected)
        return [Unit(path, digest([file, columns])) for path, file in self._files.items()]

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
            if with_deletes := [self._files[path] for path in group if self._files[path].deletes]:
                with self._library_errors():
                    for path, positions in self._deleted_rows(with_deletes):
                        _delete_rows(group[path], positions)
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

    def _decode(self, file: _LoggedFile, part: int, names: list[str]) -> Iterator[pa.RecordBatch]:
        assert file.stored
        constants, fields = self._files[file.info.path].constants, list(file.stored.schema)
        found = {
            column.field.name: fields[at]
            for column in self._selected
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

        kept, start = None, 0
        if file.kept and part in file.kept:
            kept = np.unpackbits(np.frombuffer(zlib.decompress(file.kept[part]), np.uint8))
        for batch in read_part(file.stored, part, [field.name for field in found.values()]):
            arrays = [values(column, batch) for column in self._selected]
            rows = pa.RecordBatch.from_arrays(arrays, schema=self._schema)
            yield rows if kept is None else rows.filter(kept[start : start + len(rows)].view(bool))
            start += len(rows)


def _reading_order(file: LiveFile) -> tuple[Any, ...]:
    return storage.natural_key("/".join(map(str, file.partition.values()))), file.path


def _delete_rows(file: _LoggedFile, positions: np.ndarray) -> None:
    """Take the rows at `positions` out of a file's numbering."""
    is_kept = np.ones(file.first_rows[-1], bool)
    is_kept[positions] = False
    parts = [is_kept[start:end] for start, end in itertools.pairwise(file.first_rows)]
    file.first_rows = [0, *itertools.accumulate(int(part.sum()) for part in parts)]
    file.kept = {
        number: zlib.compress(np.packbits(part).tobytes())
        for number, part in enumerate(parts)
        if not part.all()
    }
