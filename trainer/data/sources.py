"""Opens the data of a job, and lists and picks its columns. Nothing here imports TensorFlow."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence

import pyarrow as pa

from dataprep.encoding.columns import schema_of
from readers.base import Reader, Task
from readers.datasets.folder_keys import with_folder_keys
from readers.errors import DataprepError
from readers.examples import decode_batch, infer_schema
from readers.inventory.split_folders import mixed_splits
from readers.io import storage
from readers.registry import Source, open_reader
from readers.schema import Schema
from readers.tables.base import check_columns
from trainer.data.windows import count_records

Opener = Callable[[Source], Reader]

_TRAINING_SPLITS = ("train", "training")
_VALIDATION_SPLITS = ("val", "valid", "validation", "eval", "dev")
_INFERRED_RECORDS = 4096
log = logging.getLogger("dataprep")


def open_data(source: Source, opener: Opener = open_reader) -> Reader:
    """Open `source` with `opener`, unless it is a reader already, and refuse it if it is empty."""
    reader = open_reader(source) if hasattr(source, "read_records") else opener(source)
    if not count_records(reader.create_shards()):
        raise DataprepError(f"{_name(source)} has no records. Check the source.")
    for reason, count in reader.skipped.items():
        log.info("%s: skipped %s: %d.", _name(source), reason, count)
    return with_folder_keys(reader)


def open_for_scoring(source: Source, opener: Opener = open_reader) -> Reader:
    """Open the data to evaluate on, and refuse a dataset that has several splits."""
    reader = open_data(source, opener)
    if mixed_splits(reader):
        raise _name_a_split(source, reader)
    return reader


def open_for_training(source: Source, opener: Opener = open_reader) -> tuple[Reader, str | None]:
    """Open the training data. Of a split dataset, also return the validation split's path."""
    reader = open_data(source, opener)
    if not (splits := mixed_splits(reader)):
        return reader, None
    training = next((name for name in _TRAINING_SPLITS if name in splits), None)
    if training is None or not isinstance(source, str | os.PathLike):
        raise _name_a_split(source, reader)
    root = storage.normalize(source)
    sides = [training, *[name for name in _VALIDATION_SPLITS if name in splits][:1]]
    folders = [storage.join(root, name) for name in sides]
    if not (getattr(reader, "manifests", None) or all(map(storage.is_folder, folders))):
        raise _name_a_split(source, reader)
    log.info("Training on the split %r of %s.", training, _name(root))
    return open_data(folders[0], opener), next(iter(folders[1:]), None)


def first_batch(reader: Reader, records: int = _INFERRED_RECORDS) -> pa.Array | pa.RecordBatch:
    name, (at, count) = next(one for one in reader.create_shards().items() if one[1][1])
    return next(iter(reader.read_batches(Task(name, at, at + min(count, records)))))


def schema_of_reader(reader: Reader) -> Schema:
    """Return the features of a dataset's Examples, or those that a table's rows would become."""
    metadata = reader.metadata
    if metadata.schema is not None:
        return metadata.schema
    if metadata.arrow_schema is not None:
        return schema_of(metadata.arrow_schema)
    first = first_batch(reader)
    return schema_of(first.schema) if isinstance(first, pa.RecordBatch) else infer_schema(first)


def column_names(reader: Reader) -> list[str]:
    """Return the columns of a table, or those that a dataset's features were made from."""
    return reader.metadata.column_names or columns_of(schema_of_reader(reader))


def columns_of(schema: Schema) -> list[str]:
    return list(dict.fromkeys((*feature.path, name)[0] for name, feature in schema.items()))


class Selection:
    """Picks named columns from a reader's batches, whether those hold rows or Examples."""

    def __init__(self, reader: Reader, names: Sequence[str]) -> None:
        self._names = list(names)
        check_columns(names, column_names(reader))
        schema = {} if reader.metadata.arrow_schema else schema_of_reader(reader)
        self._features = {name: f for name, f in schema.items() if (*f.path, name)[0] in names}

    def of(self, batch: pa.Array | pa.RecordBatch) -> pa.RecordBatch:
        is_table = isinstance(batch, pa.RecordBatch)
        return (batch if is_table else decode_batch(batch, self._features)).select(self._names)


def _name_a_split(source: Source, reader: Reader) -> DataprepError:
    splits = mixed_splits(reader)
    one = f"Name the folder or the files of one, such as DATASET/{splits[-1]}"
    if hasattr(reader, "partition_of_split"):
        one = (
            "Convert it, which keeps them apart, or choose one with --reader-option "
            f"'partition={reader.partition_of_split(splits[0])}'"
        )
    return DataprepError(
        f"{_name(source)} has the splits {', '.join(splits)}, which must not be mixed. "
        f"{one}, or pass the reader option split=all."
    )


def _name(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source).partition("?")[0]
    return "The data"
