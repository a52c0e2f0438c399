"""The base of the readers of Parquet, ORC and Arrow files."""

from __future__ import annotations

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

import pyarrow as pa

from readers.base import Metadata, Task
from readers.errors import CorruptDataError, DataprepError
from readers.inventory.stored import StoredFile
from readers.io import storage
from readers.schema import join_classes
from readers.tables.class_labels import LABEL, SPLIT, integer_features, renumber, stated_classes
from readers.tables.files import F, FileTableReader
from readers.wording import clean_name

BATCH_BYTES = 4 << 20
BATCH_ROWS = 65536


class BinaryTableReader(FileTableReader[F]):
    """A reader of a format that stores its own types. Subclasses write `_survey` and `_decode`."""

    # Set by a conversion that needs the labels in another numbering than the files' own.
    class_names: list[str] | None = None

    @functools.cached_property
    def stated_classes(self) -> dict[str, dict[str, tuple[str, ...]]]:
        """By feature, the class names that each file states. Files that lack them are refused."""
        shared = functools.cache(lambda names: names)  # Most files have the same: keep one copy.
        found: dict[str, dict[str, tuple[str, ...]]] = {}
        served = {*self.schema.names, *integer_features(self.schema)}
        for path, file in self._plan.files.items():
            for feature, names in stated_classes(file.schema).items():
                if feature in served:
                    found.setdefault(feature, {})[path] = shared(names)
        for feature, stated in found.items():
            for path, file in self._plan.files.items():
                if path in stated or not file.first_rows[-1]:
                    continue
                if feature in (*file.schema.names, *integer_features(file.schema)):
                    raise DataprepError(
                        f"{path} has no class names for {feature!r}, and {min(stated)} does, so "
                        "their labels can't be matched. Convert the first kind alone"
                        f"{', with --classes' * (feature == LABEL)}, and merge the datasets."
                    )
        return found

    @property
    def file_classes(self) -> dict[str, tuple[str, ...]]:
        """The names for `label` of each file that states some."""
        return self.stated_classes.get(LABEL, {})

    @functools.cached_property
    def _feature_classes(self) -> dict[str, list[str]] | None:
        others = (pair for pair in self.stated_classes.items() if pair[0] != LABEL)
        return {feature: join_classes(feature, stated) for feature, stated in others} or None

    @functools.cached_property
    def _own_classes(self) -> list[str]:
        numberings = list(dict.fromkeys(self.file_classes.values()))
        if len(numberings) == 1:  # Two of its classes may share a name, as in ImageNet.
            return list(numberings[0])
        return list(dict.fromkeys(name for names in numberings for name in names))

    @property
    def metadata(self) -> Metadata:
        table = Metadata.of_table(self.schema, self.class_names or self._own_classes or None)
        return replace(table, feature_classes=self._feature_classes)

    def read_batches(self, task: Task) -> Iterator[pa.RecordBatch]:
        batches, path = super().read_batches(task), task.shard_name
        own, names = self.file_classes.get(path, ()), self.class_names or self._own_classes
        if list(own) == names[: len(own)]:
            return batches
        place = {clean_name(name): number for number, name in enumerate(names)}
        return (renumber(batch, [place[clean_name(n)] for n in own], path) for batch in batches)

    def file_splits(self) -> dict[str, str | None]:
        splits = super().file_splits()
        for path, file in self._plan.files.items():
            if stated := (file.schema.metadata or {}).get(SPLIT, b"").decode(errors="replace"):
                # An export's folders may have any names, and users may have rearranged them.
                is_in_place = storage.basename(storage.parent(path)) == stated
                splits[path] = stated if is_in_place else splits[path]
        return splits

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
    # `nbytes` crashes on an empty union, which may also lie inside a list of a batch with rows.
    step = rows_per_batch(whole.num_rows, whole.get_total_buffer_size())
    return (whole.slice(start, step) for start in range(0, whole.num_rows, step))
