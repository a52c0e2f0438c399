"""The base of the readers of Parquet, ORC and Arrow files."""

from __future__ import annotations

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa

from readers.errors import CorruptDataError
from readers.inventory.stored import StoredFile
from readers.io import storage
from readers.tables.files import F, FileTableReader

BATCH_BYTES = 4 << 20
BATCH_ROWS = 65536


class BinaryTableReader(FileTableReader[F]):
    """A reader of a format that stores its own types. Subclasses write `_survey` and `_decode`."""

    @abstractmethod
    def _decode(self, file: F, part: int, names: list[str]) -> Iterator[pa.RecordBatch]:
        """Yield the columns `names` of one part of a file, from the part's first row."""

    def _read(self, file: F, names: list[str], start: int, end: int) -> Iterator[pa.RecordBatch]:
        def batches(part: int) -> Iterator[pa.RecordBatch]:
            file.info.check_unchanged()
            yield from self._decode(file, part, names)

        for part in file.parts(start, end):
            first, after = file.first_rows[part : part + 2]
            yield from self._replay.read(
                (file.info, part, *names),
                functools.partial(batches, part),
                max(start, first) - first,
                min(end, after) - first,
            )


@contextlib.contextmanager
def open_for_arrow(file: StoredFile, title: str) -> Iterator[pa.NativeFile | BinaryIO]:
    """Open a file for pyarrow, and turn the damage that it finds into `CorruptDataError`.

    `title` is the format's name, for the message.
    """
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
    """Return how many rows fill a batch, in a part of `rows` rows and `size` bytes."""
    return min(max(rows * BATCH_BYTES // max(size, 1), 1), BATCH_ROWS)


def in_batches(whole: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Slice a large batch into batches of a few megabytes."""
    step = rows_per_batch(whole.num_rows, whole.nbytes)
    return (whole.slice(start, step) for start in range(0, whole.num_rows, step))
