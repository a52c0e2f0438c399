"""Spark's own layout, which spark-tfrecord's users expect: `part-*` files, in `key=value` folders
with `partitionBy`, and no manifest.

The records are converted to a hidden dataset, whose shards are then put in place. As with Spark's
writers that takes more than one step, and `_SUCCESS` is missing until the last.
"""

from __future__ import annotations

import contextlib
import posixpath
import re
import uuid
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, functions

from dataprep.options import ConvertOptions
from dataprep.spark.columns import column, refuse_masks
from readers.datasets import manifest
from readers.errors import DataprepError
from readers.inventory.sniffing import record_format
from readers.io import owned, storage
from readers.io.drafts import Draft
from readers.tables.base import check_columns

_SUCCESS = "_SUCCESS"
_STREAM_LOG = "_spark_metadata"
_PART_FILE = re.compile(r"([^/=]+=[^/]*/)*part-[\w.-]+")
_CHECKSUM_FILE = re.compile(r"([^/=]+=[^/]*/)*\.(part-[\w.-]+|_SUCCESS)\.crc")
# As we and spark-tfrecord name them. TensorFlow's connector writes `part-r-00000`, with no suffix.
_RECORD_SUFFIX = re.compile(r"\.(tfrecords?|recordio)(\.\w+)?$")
# What Spark and Hive call a null in a folder's name, and the characters that they escape there.
_NULL_KEY = "__HIVE_DEFAULT_PARTITION__"
_ESCAPES = {code: f"%{code:02X}" for code in (*range(32), 127, *b"\"#%'*/:=?\\{[]^")}


class Folders:
    """The `key=value` folders of one write. Each is a split of the hidden dataset."""

    def __init__(self, keys: list[str]) -> None:
        self.keys = keys
        self.splits: dict[str, str] = {}

    def arrange(self, frame: DataFrame) -> DataFrame:
        """Add the keys' values as text in a last column, and sort each partition by it."""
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
        start, joined = 0, pc.binary_join(values.cast(pa.list_(pa.string())), "\0")
        for end in pc.run_end_encode(joined).run_ends.to_pylist():
            pairs = zip(self.keys, values[start].as_py(), strict=True)
            folder = "/".join(f"{k.translate(_ESCAPES)}={v.translate(_ESCAPES)}" for k, v in pairs)
            yield folder, rows.slice(start, end - start)
            start = end

    def split_of(self, folder: str) -> str:
        return self.splits.setdefault(folder, f"folder{len(self.splits)}")


def is_taken(output: str) -> bool:
    """Return True if `output` holds data, or is the result of a job that had no rows."""
    return any(name == _SUCCESS or not storage.is_hidden(name) for name in storage.names_in(output))


def has_parts(output: str) -> bool:
    """Return True if `output` is in Spark's layout."""
    names = (name for name in storage.names_in(output) if not name.startswith("."))
    is_sparks = any(name == _SUCCESS or name.startswith("part-") or "=" in name for name in names)
    return is_sparks and not manifest.has_manifest(output)


@contextlib.contextmanager
def as_dataset(output: str, options: ConvertOptions) -> Iterator[str]:
    """Yield `output` to convert to, and then remove the part files that an overwrite replaces."""
    old = []
    if options.overwrite:
        marks = (manifest.has_manifest, manifest.is_changing, manifest.flat_shards)
        old = _part_files(output, beside_dataset=any(mark(output) for mark in marks))
    yield output
    old += [_SUCCESS] if old else []
    owned.remove_files(output, old)
    owned.remove_empty_folders(output, old)


@contextlib.contextmanager
def as_part_files(
    output: str, options: ConvertOptions, folders: Folders, *, is_dynamic: bool
) -> Iterator[str]:
    """Yield a folder to convert to, and publish its shards in `output` as Spark's part files.

    With `is_dynamic`, an overwrite replaces only the folders that get records.
    """
    needs_manifest = options.is_split or options.raw_arrays or options.random_access or options.flat
    if needs_manifest or options.on_error == "skip" or options.dedup:
        raise DataprepError(
            "split, split_by, flat, raw_arrays, random_access, on_error and dedup need a dataset. "
            "Leave recordType and partitionBy out, and write to a folder with no part files."
        )
    if manifest.has_manifest(output):
        raise DataprepError(
            f"{output} is a dataset, and recordType and partitionBy write Spark's part files. "
            "Leave them out, or write to another folder."
        )
    if _STREAM_LOG in storage.names_in(output):
        raise DataprepError(
            f"{output} is the output of a Spark stream, whose log would hide new files from its "
            "readers. Write to another folder."
        )
    parts = _part_files(output)  # An append beside other data would leave neither readable.
    old = parts if options.overwrite else []
    job = uuid.uuid4().hex
    with Draft(output, "spark") as draft:
        yield (hidden := draft.new_path())
        places = {split: f"{folder}/" for folder, split in folders.splits.items()}
        files, made = {}, manifest.read_manifest(hidden)
        refuse_masks(made.schema or {})
        for number, shard in enumerate(made.shards):
            name = f"{places.get(shard.split or '', '')}part-{number:05}-{job}{options.suffix}"
            files[name] = storage.join(hidden, shard.path)
        if is_dynamic and folders.keys:
            written = set(map(posixpath.dirname, files))
            depth = len(folders.keys)
            old = [name for name in old if "/".join(name.split("/")[:depth]) in written]
        storage.write_bytes(success := draft.new_path(), b"")
        # Spark's overwrite replaces other writers' parts too, so a record of ours would not help.
        draft.publish_folder(
            files | {_SUCCESS: success},
            output,
            marker=_SUCCESS,
            record=None,
            replaces=[_SUCCESS, *old],
        )
        if options.overwrite and not is_dynamic:  # Appends may run side by side.
            draft.remove_abandoned()


def _part_files(output: str, *, beside_dataset: bool = False) -> list[str]:
    """List the part files that an overwrite removes, with Hadoop's checksum files for them.

    Spark would empty the folder. We remove only files of records, so a folder with other data is
    refused: its rows would stay readable. With `beside_dataset`, only `part-*` files are data.
    """

    def is_known(name: str) -> bool:
        if _CHECKSUM_FILE.fullmatch(name):
            return True
        if not _PART_FILE.fullmatch(name):
            return beside_dataset
        return bool(_RECORD_SUFFIX.search(name) or record_format(storage.join(output, name)))

    known = owned.check_only_ours(output, is_known, "writer of record files")
    return [name for name in known if _PART_FILE.fullmatch(name) or _CHECKSUM_FILE.fullmatch(name)]
