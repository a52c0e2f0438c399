"""Adds the keys of `key=value` folders as features to the Examples stored below them.

Spark's `partitionBy` takes those columns out of the records. A reader serves the records as they
are stored, and the code that decodes or converts them puts the columns back through this module.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from readers.base import Reader, Task
from readers.datasets.dataset import DatasetReader
from readers.errors import DataprepError
from readers.examples.framing import field, varint
from readers.examples.record import FIRST, SECOND, THIRD, decode_record, walk

if TYPE_CHECKING:
    import pyarrow as pa


class FolderKeys:
    """A function of a shard's name and a batch of its records, which adds the folders' keys.

    A key is left out if the source's first record already has a feature of that name.
    """

    def __init__(
        self, reader: Reader, values: Mapping[str, Mapping[str, int | str | None]]
    ) -> None:
        own = _first_features(reader)
        self._entries = {
            shard: b"".join(
                _encode_feature(key, value)
                for key, value in keys.items()
                if value is not None and key not in own
            )
            for shard, keys in values.items()
        }

    def __call__(self, shard: str, records: pa.Array) -> pa.Array:
        import pyarrow as pa

        if not (entries := self._entries.get(shard)):
            return records
        return pa.array(
            [_prepend_features(entries, one) for one in records.to_pylist()], pa.large_binary()
        )


def folder_keys(reader: Reader, *, required: bool = False) -> FolderKeys | None:
    """Return the `FolderKeys` of a reader of Examples below `key=value` folders, or else None.

    Other records have no place for the keys. They are served whole, unless the keys are `required`.
    """
    values: dict[str, dict[str, int | str | None]] = getattr(reader, "folder_values", dict)()
    if not any(values.values()):
        return None
    try:
        return FolderKeys(reader, values)
    except DataprepError:
        reader.create_shards()  # Damage is another matter.
        if required:
            raise DataprepError(
                "The records aren't Examples, so the keys of their key=value folders would be "
                "lost. To go without the keys, name the shard files as the source."
            ) from None
        return None


def with_folder_keys(reader: Reader, *, required: bool = False) -> Reader:
    """Return a reader whose records include their folders' keys: `reader` itself if it has none."""
    keys = None if isinstance(reader, _KeyedReader) else folder_keys(reader, required=required)
    return reader if keys is None else _KeyedReader(reader, keys)


class _KeyedReader(DatasetReader):
    """A copy of a `DatasetReader` that adds the folders' keys to every batch."""

    def __init__(self, reader: Reader, keys: FolderKeys) -> None:
        vars(self).update(vars(reader))
        self._keys = keys

    def read_batches(self, task: Task) -> Iterator[pa.Array]:
        return (self._keys(task.shard_name, batch) for batch in super().read_batches(task))


def _first_features(reader: Reader) -> Mapping[str, object]:
    """Decode the reader's first record. Raise `DataprepError` if it is not an Example."""
    for shard, (first, count) in reader.create_shards().items():
        for record in reader.read_records(Task(shard, first, first + min(count, 1))):
            return decode_record(record)
    return {}


def _prepend_features(entries: bytes, record: bytes) -> bytes:
    """Put encoded features in front of an Example's own, which win if a name comes twice."""
    if record.startswith(b"\x0a"):
        _, start, end = next(walk(record, 0, len(record)))
        return field(FIRST, entries + record[start:end]) + record[end:]
    return field(FIRST, entries) + record


def _encode_feature(key: str, value: int | str) -> bytes:
    """Encode one entry of an Example's map of features."""
    if isinstance(value, int):
        feature = field(THIRD, field(FIRST, varint(value % 2**64)))
    else:
        feature = field(FIRST, field(FIRST, value.encode(errors="surrogateescape")))
    return field(FIRST, field(FIRST, key.encode(errors="surrogateescape")) + field(SECOND, feature))
