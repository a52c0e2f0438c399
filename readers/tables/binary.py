"""What the readers of Parquet, ORC and Arrow files share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from readers.errors import CorruptDataError
from readers.inventory.stored import StoredFile
from readers.io import storage
from readers.tables.files import FileTableReader

BATCH_BYTES = 4 << 20
BATCH_ROWS = 65536


class BinaryTableReader(FileTableReader):
    """A format that stores its own types, and so needs no options for them."""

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


@contextlib.contextmanager
def open_for_arrow(file: StoredFile, title: str) -> Iterator[Any]:
    """The open file. Damage that Arrow finds in it is reported by name, as not being `title`."""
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
                f"{path} can't be read as {title}: {str(error).strip().rstrip('.')}. "
                "Restore the file from a copy, or make it again."
            ) from None


def rows_per_batch(rows: int, size: int) -> int:
    """For a part of that many rows and bytes."""
    return min(max(rows * BATCH_BYTES // max(size, 1), 1), BATCH_ROWS)


def in_batches(whole: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    step = rows_per_batch(whole.num_rows, whole.nbytes)
    return (whole.slice(start, step) for start in range(0, whole.num_rows, step))
