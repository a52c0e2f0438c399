"""`dataprep.export`."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet

from dataprep.exporting.destination import Destination, Encoding
from dataprep.exporting.jsonl import json_lines
from dataprep.passes import Runner, TaskGroup, group_tasks
from dataprep.progress import OnProgress, Progress
from readers.base import Reader, check_count
from readers.datasets.folder_keys import with_folder_keys
from readers.errors import DataprepError
from readers.io import access, storage
from readers.io.sources import source_list
from readers.loading.arrow import ArrowRows, RecordLayout, declared_layout, find_layout
from readers.registry import open_reader
from readers.wording import counted

_ROW_GROUP_BYTES = 64 << 20
_MARKER = "open"


@dataclass(frozen=True)
class ExportResult:
    """`not_finite` counts, by column, the NaN and infinite values that JSON got as strings."""

    path: str
    format: str
    records: int
    bytes: int
    files: list[str]
    not_finite: dict[str, int]


class _ExportPlan(NamedTuple):
    """What all workers share."""

    rows: ArrowRows
    schema: pa.Schema
    staging: str
    encoding: Encoding
    access: list[access.Access]


class _ExportedPart(NamedTuple):
    path: str
    records: int
    not_finite: Counter[str]


def export(
    data: Any,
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
    """Write `data`'s records, in order, with their declared types and nesting.

    A `dest` that ends in .parquet, .jsonl, .jsonl.gz or .jsonl.zst is one file. Any other is a
    folder of files in `format`, parquet or jsonl, with a subfolder for each split. Nothing appears
    there until all is written.
    """
    destination = Destination(_target(dest), format, overwrite)
    with Runner(engine, workers, master) as runner:
        reader = with_folder_keys(open_reader(data, **(reader_options or {})))
        destination.check_apart(_places(data, reader))
        groups = group_tasks(reader) or [TaskGroup(None, [])]
        rows = ArrowRows(reader, _layout(reader, groups, runner, destination.encoding))
        schema = _with_class_names(rows.schema, reader.metadata.class_names)
        encoding = destination.encoding
        if destination.is_file and encoding.format == "parquet" and len(groups) > 1:
            encoding = Encoding("arrow")
        plan = _ExportPlan(rows, schema, destination.staging, encoding, access.live())
        parts: list[_ExportedPart] = []

        def written() -> Iterator[str]:
            done, total = 0, sum(group.records for group in groups)
            for part in runner.in_order(_write_part, plan, groups):
                parts.append(part)
                done += part.records
                if progress:
                    progress(Progress("Exporting", done, total))
                yield part.path

        committed = False
        try:
            storage.make_folder(destination.staging)
            storage.write_bytes(storage.join(destination.staging, _MARKER), b"")
            files = _commit(destination, plan, groups, written())
            committed = True
        finally:
            runner.close()  # Workers must not write to the folder while it is being removed.
            destination.clear_staging(of_killed_exports_too=committed)
    not_finite = dict(sum((part.not_finite for part in parts), Counter()))
    _warn(destination, {group.split for group in groups}, not_finite)
    return ExportResult(
        *(destination.path, destination.encoding.format, sum(part.records for part in parts)),
        bytes=sum(storage.info(path).size for path in files),
        files=files,
        not_finite=not_finite,
    )


def _target(dest: str | os.PathLike[str]) -> str:
    """A link is followed, so that what it leads to is replaced and not the link."""
    path = storage.normalize(dest)
    return os.path.realpath(path) if os.path.islink(path) else path


def _places(data: Any, reader: Reader) -> list[str]:
    """The files and folders that the data is read from."""
    named = [] if hasattr(data, "read_records") else source_list(data)
    named = [storage.normalize(one) for one in named if not one.startswith("odps://")]
    return [*named, *getattr(reader, "manifests", ()), *reader.create_shards()]


def _layout(
    reader: Reader, groups: list[TaskGroup], runner: Runner, encoding: Encoding
) -> RecordLayout:
    if (layout := declared_layout(reader)) is not None:
        return layout
    layout = RecordLayout()
    for found in runner.in_order(find_layout, reader, [group.tasks for group in groups]):
        layout.add(found)
    return layout.with_text() if encoding.format == "jsonl" else layout


def _with_class_names(schema: pa.Schema, names: list[str] | None) -> pa.Schema:
    return schema.with_metadata({"class_names": json.dumps(names)}) if names else schema


def _write_part(plan: _ExportPlan, group: TaskGroup) -> _ExportedPart:
    if not storage.is_file(storage.join(plan.staging, _MARKER)):
        raise DataprepError(
            f"A worker can't see {plan.staging}. Export to storage that all machines share, "
            "such as s3://."
        )

    def batches() -> Iterator[pa.RecordBatch]:
        for task in group.tasks:
            count = 0
            for batch in plan.rows.batches(task):
                count += len(batch)
                yield batch
            check_count(task, count)

    # Attempts at one part may overlap, so each has a name of its own.
    path = storage.join(plan.staging, os.urandom(8).hex())
    not_finite: Counter[str] = Counter()
    with storage.open_write(path) as file:
        if plan.encoding.format == "parquet":
            _write_parquet(file, plan.schema, batches())
        elif plan.encoding.format == "arrow":
            with pa.ipc.new_stream(file, plan.rows.schema) as stream:
                for batch in batches():
                    stream.write_batch(batch)
        else:
            codec = plan.encoding.codec
            with pa.output_stream(file, codec) if codec else contextlib.nullcontext(file) as stream:
                for batch in batches():
                    stream.write(json_lines(batch, not_finite).data)
    if plan.encoding.format != "arrow":
        storage.sync(path)
    return _ExportedPart(path, group.records, not_finite)


def _write_parquet(file: BinaryIO, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    held: list[pa.RecordBatch] = []
    size = 0
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for batch in batches:
            held.append(batch)
            size += batch.nbytes
            if size >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(held, schema))
                held, size = [], 0
        if held:
            writer.write_table(pa.Table.from_batches(held, schema))


def _commit(
    destination: Destination, plan: _ExportPlan, groups: list[TaskGroup], parts: Iterator[str]
) -> list[str]:
    """Publish the parts, and give the paths of the files. One file is joined as they come."""
    if not destination.is_file:
        numbers: Counter[str | None] = Counter()
        staged = {}
        for group, path in zip(groups, parts, strict=True):
            name = f"part-{numbers[group.split]:05d}.{plan.encoding.format}"
            staged[f"{group.split}/{name}" if group.split else name] = path
            numbers[group.split] += 1
        destination.commit_folder(staged)
        return [storage.join(destination.path, name) for name in staged]
    if len(groups) == 1:
        (whole,) = parts
    else:
        whole = storage.join(plan.staging, "whole")
        with storage.open_write(whole) as file:
            if plan.encoding.format == "arrow":
                streams = map(pa.ipc.open_stream, _consumed(parts))
                _write_parquet(file, plan.schema, (batch for one in streams for batch in one))
            else:  # Compressed streams can be joined end to end too.
                for part in _consumed(parts):
                    shutil.copyfileobj(part, file, 4 << 20)
        storage.sync(whole)
    destination.commit_file(whole)
    return [destination.path]


def _consumed(paths: Iterable[str]) -> Iterator[BinaryIO]:
    """Each file, open, and removed once the next is asked for."""
    for path in paths:
        with storage.open_read(path) as file:
            yield file
        storage.remove(path)


def _warn(destination: Destination, splits: set[str | None], not_finite: dict[str, int]) -> None:
    warn = logging.getLogger("dataprep").warning
    if destination.is_file and len(splits) > 1:
        warn(
            "%s holds the splits %s together. To keep them apart, export to a folder, or name "
            "one split's folder as the data.",
            *(destination.path, ", ".join(sorted(filter(None, splits)))),
        )
    for name, count in not_finite.items():
        warn(
            'JSON has no NaN or infinity, so column %r has strings such as "NaN" for %s. '
            "Parquet keeps them as numbers.",
            *(name, counted(count, "value")),
        )
