"""`dataprep.export`."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from dataprep.exporting.destination import OutputFile, OutputFolder
from dataprep.exporting.writer import (
    ARROW_STREAM,
    TableCounts,
    TableFormat,
    read_stream,
    write_table,
)
from dataprep.passes import Runner, TaskGroup, group_tasks
from dataprep.progress import OnProgress, Progress
from readers.base import Metadata, Reader, check_count
from readers.datasets.folder_keys import with_folder_keys
from readers.errors import DataprepError, UsageError
from readers.io import access, storage
from readers.io.drafts import Draft
from readers.io.sources import Locations, source_list
from readers.loading.arrow import ArrowRows, RecordLayout, declared_layout, find_layout
from readers.registry import open_reader
from readers.tables.class_labels import CLASS_NAMES, FEATURE_CLASSES, SPLIT

_FILE_NAME = re.compile(r".*\.(?:(parquet)|(?:jsonl|ndjson)(?:\.(gz|zst))?)", re.IGNORECASE)
# A folder of this name would be taken for a file that it isn't.
_OTHER_FILE = re.compile(r".*\.(csv|tsv|json|arrow|feather|orc|avro|pq|gz|zst|zip|tar)", re.I)
_CODECS = {"gz": "gzip", "zst": "zstd"}


@dataclass(frozen=True)
class ExportResult:
    """What `export` wrote.

    Attributes:
        path: The file or the folder, as an absolute path or a URL.
        format: "parquet" or "jsonl".
        records: The number of rows.
        bytes: The size of all the files together.
        files: The path of each data file, in the order of the records.
        not_finite: By column, how many NaN and infinite values JSON Lines got, which strict
            parsers of JSON refuse.
    """

    path: str
    format: str
    records: int
    bytes: int
    files: list[str]
    not_finite: dict[str, int]


class _ExportPlan(NamedTuple):
    """What all workers share. `format` is that of the parts."""

    rows: ArrowRows
    schema: pa.Schema
    draft: Draft
    format: TableFormat
    access: list[access.Access]


class _ExportedPart(NamedTuple):
    path: str
    counts: TableCounts


def export(
    data: Reader | Locations,
    dest: str | os.PathLike[str],
    *,
    format: str | None = None,
    overwrite: bool = False,
    reader_options: Mapping[str, Any] | None = None,
    engine: str = "local",
    workers: int | None = None,
    master: str | None = None,
    progress: OnProgress | None = None,
) -> ExportResult:
    """Write the records of `data` to Parquet or JSON Lines, in order, with their declared types.

    Nothing appears at `dest` until all is written.

    Args:
        data: A dataset, or anything else that `readers.open_reader` opens, or an open reader.
        dest: A path or URL. One that ends in .parquet, .jsonl, .jsonl.gz or .jsonl.zst is a file.
            Any other is a folder of part files, with a subfolder for each split. One file of
            several splits gets the column `split`.
        format: "parquet" (the default) or "jsonl", for a folder. A file's name tells its format.
        overwrite: Replace the file at `dest`, or the files that an earlier export wrote there.
        reader_options: Keywords for `readers.open_reader`, such as `split` and `columns`.
        engine: "local" for processes on this machine, or "spark".
        workers: How many workers write parts. By default, one for each core.
        master: The Spark master or Spark Connect server, with `engine="spark"`.
        progress: Called with a `Progress` after each part.

    Returns:
        The files that were written, with their record count and size.

    Raises:
        UsageError: `dest` names another format than `format`, or one that export doesn't write.
        OutputExistsError: `dest` exists and `overwrite` is not set, or it is a folder with files
            that no export wrote.
        DataprepError: `dest` overlaps `data`, or a column has no form in JSON.

    Example:
        >>> import pathlib, dataprep
        >>> _ = pathlib.Path("pets.csv").write_text("name,weight\\nRex,20\\nTom,4\\n")
        >>> _ = dataprep.convert("pets.csv", "pets", workers=1)
        >>> dataprep.export("pets", "pets.jsonl").records
        2
        >>> print(pathlib.Path("pets.jsonl").read_text(), end="")
        {"name":"Rex","weight":20}
        {"name":"Tom","weight":4}
    """
    table_format, is_file = _choose_format(storage.basename(storage.normalize(dest)), format)
    output = OutputFile(dest, overwrite) if is_file else OutputFolder(dest, overwrite)
    with Runner(engine, workers, master) as runner:
        reader = with_folder_keys(open_reader(data, **(reader_options or {})), required=True)
        _check_apart(output.path, _places_of(data, reader))
        groups = group_tasks(reader, _splits_of_files(reader)) or [TaskGroup(None, [])]
        runner.check_paths(reader)
        rows = ArrowRows(reader, _find_layout(reader, groups, runner, table_format))
        schema = _with_class_names(rows.schema, reader.metadata)
        if is_file and len({group.split for group in groups}) > 1:
            schema = _with_split_column(schema)
        # Parquet files can't be joined end to end, so the driver encodes the one file.
        is_reencoded = is_file and table_format.name == "parquet" and len(groups) > 1
        draft, names = output.new_draft(), _part_names(groups, table_format)
        part_format = ARROW_STREAM if is_reencoded else table_format
        plan = _ExportPlan(rows, schema, draft, part_format, access.live())
        not_finite: Counter[str] = Counter()
        total = sum(group.records for group in groups)

        def write_parts() -> Iterator[str]:
            done = 0
            for part in runner.in_order(_write_part, plan, list(zip(names, groups, strict=True))):
                not_finite.update(part.counts.altered)
                done += part.counts.rows
                if progress:
                    progress(Progress("Exporting", done, total))
                yield part.path

        try:
            if isinstance(output, OutputFolder):
                output.publish(draft, dict(zip(names, write_parts(), strict=True)))
                files = [storage.join(output.path, name) for name in names]
            else:
                output.publish(draft, _join(plan, table_format, write_parts(), len(groups)))
                files = [output.path]
        finally:
            runner.close()  # Workers must not write to the draft while it is being removed.
            draft.discard()
    size = sum(storage.info(path).size for path in files)
    return ExportResult(output.path, table_format.name, total, size, files, dict(not_finite))


def _choose_format(name: str, format: str | None) -> tuple[TableFormat, bool]:
    """Return the format for a destination of this name, and whether the name is a file's."""
    if format not in (None, "parquet", "jsonl"):
        raise UsageError(f"format must be parquet or jsonl; got {format!r}.")
    chosen = TableFormat(format or "parquet")
    if named := _FILE_NAME.fullmatch(name):
        codec = _CODECS.get((named[2] or "").lower())
        chosen = TableFormat("parquet" if named[1] else "jsonl", codec)
    if format not in (None, chosen.name) or (_OTHER_FILE.fullmatch(name) and not named):
        raise UsageError(
            f"{name} doesn't name {format or 'a format that export writes'}. End it in "
            ".parquet, .jsonl, .jsonl.gz or .jsonl.zst for one file, or name a folder."
        )
    return chosen, named is not None


def _splits_of_files(reader: Reader) -> dict[str, str]:
    """Return the splits that a source's table files or archives are in, if there are several."""
    stated: dict[str, str | None] = getattr(reader, "file_splits", dict)()
    splits = {path: split for path, split in stated.items() if split}
    return splits if len(set(splits.values())) > 1 else {}


def _places_of(data: Reader | Locations, reader: Reader) -> list[str]:
    """List the files and folders that the data is read from."""
    named = [] if hasattr(data, "read_records") else source_list(data)
    named = [storage.normalize(one) for one in named if not one.startswith("odps://")]
    return [*named, *getattr(reader, "manifests", ()), *reader.create_shards()]


def _check_apart(dest: str, sources: Iterable[str]) -> None:
    """Refuse a destination that would replace the data, or leave files among it."""

    def resolve(path: str) -> str:
        return path if storage.is_remote(path) else os.path.realpath(path)

    own = resolve(dest)
    for source in map(resolve, sources):
        if f"{own}/".startswith(f"{source}/") or source.startswith(f"{own}/"):
            raise DataprepError(f"{dest} and the data in {source} overlap. Export elsewhere.")


def _find_layout(
    reader: Reader, groups: list[TaskGroup], runner: Runner, format: TableFormat
) -> RecordLayout:
    """Return the declared columns or, for another tool's shards, read all records to find them."""
    if (layout := declared_layout(reader)) is not None:
        return layout
    layout = RecordLayout()
    for found in runner.in_order(find_layout, reader, [group.tasks for group in groups]):
        layout.add(found)
    return layout.with_text() if format.name == "jsonl" else layout


def _with_class_names(schema: pa.Schema, metadata: Metadata) -> pa.Schema:
    named = {CLASS_NAMES: metadata.class_names, FEATURE_CLASSES: metadata.feature_classes}
    stated = {key: json.dumps(names) for key, names in named.items() if names}
    return schema.with_metadata(stated) if stated else schema


def _with_split_column(schema: pa.Schema) -> pa.Schema:
    """Add a last column for each row's split, under a name that no other column has."""
    name = "split"
    while name in schema.names:
        name = f"_{name}"
    return schema.append(pa.field(name, pa.string()))


def _part_names(groups: Sequence[TaskGroup], format: TableFormat) -> list[str]:
    """Name each group's file in an export folder. Each split's parts are numbered from 0."""
    numbers: Counter[str | None] = Counter()
    names = []
    for split, _ in groups:
        name = f"part-{numbers[split]:05d}.{format.name}"
        names.append(f"{split}/{name}" if split else name)
        numbers[split] += 1
    return names


def _write_part(plan: _ExportPlan, part: tuple[str, TaskGroup]) -> _ExportedPart:
    name, group = part
    plan.draft.check_visible("Export to storage that all machines share, such as s3://.")

    schema, has_split_column = plan.schema, len(plan.schema) > len(plan.rows.schema)
    if group.split and not has_split_column:
        schema = schema.with_metadata({**(schema.metadata or {}), SPLIT: group.split})

    def batches() -> Iterator[pa.RecordBatch]:
        for task in group.tasks:
            count = 0
            for batch in plan.rows.batches(task):
                count += len(batch)
                if has_split_column:
                    split = pa.repeat(pa.scalar(group.split, pa.string()), len(batch))
                    batch = batch.append_column(schema.names[-1], split)
                yield batch
            check_count(task, count)

    # Attempts at one part may overlap, so each has a file of its own.
    path = f"{plan.draft.new_path()}-{name.replace('/', '-')}"
    return _ExportedPart(path, write_table(path, plan.format, schema, batches()))


def _join(plan: _ExportPlan, format: TableFormat, parts: Iterator[str], count: int) -> str:
    """Join the parts into one file of the draft as they come, and return its path."""
    if count == 1:
        (only,) = parts
        return only

    def consume() -> Iterator[str]:
        for part in parts:
            yield part
            plan.draft.remove_file(part)

    whole = plan.draft.new_path()
    if plan.format == ARROW_STREAM:
        batches = (batch for part in consume() for batch in read_stream(part))
        write_table(whole, format, plan.schema, batches)
        return whole
    with storage.open_write(whole) as file:
        for part in consume():  # Compressed streams can be joined end to end too.
            with storage.open_read(part) as content:
                shutil.copyfileobj(content, file, 4 << 20)
    return whole
