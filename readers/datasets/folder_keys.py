"""The keys of `key=value` folders, as features of the Examples below them.

Spark's `partitionBy` takes those columns out of the records. A reader serves the records as they
are stored, and whatever decodes or converts them puts the columns back through this module.
"""

from __future__ import annotations

import logging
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
    """Called with a shard's name and a batch of its records, it gives them with the keys."""

    def __init__(
        self, reader: Reader, values: Mapping[str, Mapping[str, int | str | None]]
    ) -> None:
        own = _first_features(reader)
        self._entries = {
            shard: b"".join(
                _entry(key, value)
                for key, value in keys.items()
                if value is not None and key not in own
            )
            for shard, keys in values.items()
        }

    def __call__(self, shard: str, records: pa.Array) -> pa.Array:
        import pyarrow as pa

        if not (entries := self._entries.get(shard)):
            return records
        return pa.array([_with(entries, one) for one in records.to_pylist()], pa.large_binary())


def folder_keys(reader: Reader) -> FolderKeys | None:
    """None unless the reader has Examples below `key=value` folders."""
    values: dict[str, dict[str, int | str | None]] = getattr(reader, "folder_values", dict)()
    if not any(values.values()):
        return None
    try:
        return FolderKeys(reader, values)
    except DataprepError:
        reader.create_shards()  # Damage is another matter.
        logging.getLogger("dataprep").warning(
            "The records aren't Examples, so the keys of their key=value folders are left out."
        )
        return None


def with_folder_keys(reader: Reader) -> Reader:
    """The reader to decode: this one, or one that adds the keys of its folders."""
    keys = None if isinstance(reader, _KeyedReader) else folder_keys(reader)
    return reader if keys is None else _KeyedReader(reader, keys)


class _KeyedReader(DatasetReader):
    def __init__(self, reader: Reader, keys: FolderKeys) -> None:
        vars(self).update(vars(reader))
        self._keys = keys

    def read_batches(self, task: Task) -> Iterator[pa.Array]:
        return (self._keys(task.shard_name, batch) for batch in super().read_batches(task))


def _first_features(reader: Reader) -> Mapping[str, object]:
    for shard, (first, count) in reader.create_shards().items():
        for record in reader.read_records(Task(shard, first, first + min(count, 1))):
            return decode_record(record)
    return {}


def _with(entries: bytes, record: bytes) -> bytes:
    """An Example or SequenceExample with more features. Its own win, since they come later."""
    if record.startswith(b"\x0a"):
        _, start, end = next(walk(record, 0, len(record)))
        return field(FIRST, entries + record[start:end]) + record[end:]
    return field(FIRST, entries) + record


def _entry(key: str, value: int | str) -> bytes:
    if isinstance(value, int):
        feature = field(THIRD, field(FIRST, varint(value % 2**64)))
    else:
        feature = field(FIRST, field(FIRST, value.encode(errors="surrogateescape")))
    return field(FIRST, field(FIRST, key.encode(errors="surrogateescape")) + field(SECOND, feature))
