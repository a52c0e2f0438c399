"""Parquet files, globs and hive-partitioned folders, cut into tasks by row group."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from readers.errors import CorruptDataError
from readers.files.stored import StoredFile
from readers.io import storage
from readers.tables.files import FileTableReader, TableFile

_PART_BYTES = 1 << 20
_BATCH_BYTES = 4 << 20
_BATCH_ROWS = 65536


@dataclass
class _ParquetFile(TableFile):
    """A part is one row group, or a run of tiny ones."""

    first_groups: Sequence[int] = ()


class ParquetReader(FileTableReader):
    """Rows of Parquet files, with the values that pyarrow reads. See docs/tables.md."""

    title = "Parquet"
    suffixes = (".parquet", ".parq", ".pq")

    def __init__(
        self,
        uri: Any,
        *,
        columns: str | Sequence[str] | None = None,
        as_vector: bool | str = False,
        union_columns: bool | str = False,
        members: str | Sequence[str] = (),
        name_encoding: str = "utf-8",
    ) -> None:
        super().__init__(
            uri,
            columns=columns,
            as_vector=as_vector,
            union_columns=union_columns,
            members=members,
            name_encoding=name_encoding,
        )

    def _survey(self, files: list[StoredFile]) -> list[_ParquetFile]:
        # Threads hide an object store's delay.
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(_survey_file, files))

    def _read(
        self, file: _ParquetFile, names: list[str], start: int, end: int
    ) -> Iterator[pa.RecordBatch]:
        for part in file.parts(start, end):
            first, after = file.first_rows[part : part + 2]
            yield from self._replay.read(
                (file.info, part, *names),
                functools.partial(_decode, file, part, names),
                max(start, first) - first,
                min(end, after) - first,
            )


@contextlib.contextmanager
def _open(file: StoredFile) -> Iterator[Any]:
    path = file.path
    is_local = file.member is None and not storage.is_remote(path)
    with pa.OSFile(path) if is_local else file.open(buffered=False) as source:
        try:
            yield source
        except (pa.ArrowException, OSError) as error:
            # Arrow reports damage as a plain OSError, with no errno.
            if getattr(error, "errno", None) or isinstance(error, MemoryError | PermissionError):
                raise
            raise CorruptDataError(
                f"{path} can't be read as Parquet: {str(error).strip().rstrip('.')}. "
                "Restore the file from a copy, or make it again."
            ) from None


@functools.lru_cache(maxsize=4)
def _footer(file: StoredFile) -> pq.FileMetaData:
    with _open(file) as source:
        return pq.read_metadata(source)


def _survey_file(info: StoredFile) -> _ParquetFile:
    footer = _footer(info)
    with _open(info) as source:
        schema = pq.ParquetFile(source, metadata=footer).schema_arrow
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
    return _ParquetFile(info, schema, first_rows, sizes, first_groups=first_groups)


def _decode(file: _ParquetFile, part: int, names: list[str]) -> Iterator[pa.RecordBatch]:
    file.info.check_unchanged()
    rows = file.first_rows[part + 1] - file.first_rows[part]
    batch_rows = min(max(rows * _BATCH_BYTES // max(file.sizes[part], 1), 1), _BATCH_ROWS)
    with _open(file.info) as source:
        # With a buffer size, columns stream instead of being loaded a row group at a time.
        parquet = pq.ParquetFile(
            source,
            metadata=_footer(file.info),
            buffer_size=4 << 20 if storage.is_remote(file.info.path) else 64 << 10,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        groups = range(*file.first_groups[part : part + 2])
        yield from parquet.iter_batches(batch_rows, groups, names, use_threads=False)
