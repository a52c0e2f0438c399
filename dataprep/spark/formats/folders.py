"""Spark's own layout, which spark-tfrecord's users expect: `part-*` files, in `key=value` folders
with `partitionBy`, and no manifest.

The records are converted to a hidden dataset, whose shards are then put in place. As with Spark's
writers that takes more than one step, and `_SUCCESS` is missing until the last.
"""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import functions

from dataprep.options import ConvertOptions
from dataprep.spark.columns import column
from readers.datasets import manifest
from readers.errors import DataprepError
from readers.io import storage
from readers.tables.base import check_columns

# What Spark and Hive call a null in a folder's name, and the characters that they escape there.
_NULL_KEY = "__HIVE_DEFAULT_PARTITION__"
_ESCAPES = {code: f"%{code:02X}" for code in (*range(32), 127, *b"\"#%'*/:=?\\{[]^")}


class Folders:
    """The `key=value` folders of one write. Each is a split of the hidden dataset."""

    def __init__(self, keys: list[str]) -> None:
        self.keys = keys
        self.splits: dict[str, str] = {}

    def arrange(self, frame: Any) -> Any:
        """With the keys' values as text in a last column, and each partition sorted by that."""
        check_columns(self.keys, frame.columns)
        if not (stored := [column(name) for name in frame.columns if name not in self.keys]):
            raise DataprepError("partitionBy names every column, which leaves none to store.")
        name = "_" * max(map(len, frame.columns)) + "keys"
        texts = (column(key).cast("string") for key in self.keys)
        values = (functions.when(text != "", text).otherwise(_NULL_KEY) for text in texts)
        return frame.select(*stored, functions.array(*values).alias(name)).sortWithinPartitions(
            name
        )

    def divide(self, batch: pa.RecordBatch) -> Iterator[tuple[str, pa.RecordBatch]]:
        rows, values = batch.select(range(batch.num_columns - 1)), batch.columns[-1]
        start = 0
        for end in pc.run_end_encode(pc.binary_join(values, "\0")).run_ends.to_pylist():
            pairs = zip(self.keys, values[start].as_py(), strict=True)
            folder = "/".join(f"{k.translate(_ESCAPES)}={v.translate(_ESCAPES)}" for k, v in pairs)
            yield folder, rows.slice(start, end - start)
            start = end

    def split_of(self, folder: str) -> str:
        return self.splits.setdefault(folder, f"folder{len(self.splits)}")


@contextlib.contextmanager
def as_part_files(
    output: str, options: ConvertOptions, folders: Folders, *, is_dynamic: bool
) -> Iterator[str]:
    """Gives the folder to convert to. With `is_dynamic`, only the folders that get records are
    overwritten."""
    if options.is_split or options.raw_arrays or options.random_access or options.flat:
        raise DataprepError(
            "recordType and partitionBy write Spark's part files, with no manifest. Leave them "
            "out to use split, split_by, flat, raw_arrays or random_access."
        )
    if options.on_error == "skip" or options.dedup:
        raise DataprepError("Leave recordType and partitionBy out to use on_error or dedup.")
    if manifest.has_manifest(output):
        raise DataprepError(
            f"{output} is a dataset, and recordType and partitionBy write Spark's part files. "
            "Leave them out, or write to another folder."
        )
    job = uuid.uuid4().hex
    hidden, success = storage.join(output, f"_temporary-{job}"), storage.join(output, "_SUCCESS")
    files = storage.walk(output) if storage.is_folder(output) else []
    old = [path for path, *_ in files if storage.basename(path).startswith("part-")]
    try:
        yield hidden
        places = {split: storage.join(output, folder) for folder, split in folders.splits.items()}
        moves = {
            storage.join(hidden, shard.path): storage.join(
                places.get(shard.split or "", output), f"part-{number:05}-{job}{options.suffix}"
            )
            for number, shard in enumerate(manifest.read_manifest(hidden).shards)
        }
        written = set(map(storage.parent, moves.values()))
        if is_dynamic and folders.keys:
            old = [path for path in old if storage.parent(path) in written]
        storage.remove(success)
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(storage.make_folder, written))
            list(threads.map(storage.publish, moves, moves.values()))
            list(threads.map(storage.remove, old if options.overwrite else ()))
        storage.write_atomically(success, b"", durable=options.sync)
    finally:
        storage.remove_tree(hidden)
