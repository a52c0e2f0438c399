"""The commands that look at stored data: `dataprep inspect`, `head` and `verify`."""

from __future__ import annotations

import base64
import itertools
import json
import logging
from typing import TYPE_CHECKING, Any

import click

import dataprep
import readers
from dataprep.display import show_progress
from jobs.cli.command import Result, reported, with_reader_options, with_workers
from readers.schema import schema_to_json
from readers.wording import byte_size, counted

if TYPE_CHECKING:
    from readers.schema import Feature

_SHOWN_ORIGINS = 3
_SHOWN_VALUES = 12
_SHOWN_CHARACTERS = 80

_data = click.argument("data", nargs=-1, required=True)


@click.command()
@_data
@with_reader_options
@reported
def inspect(data: tuple[str, ...], reader_options: dict[str, Any]) -> Result:
    """Show the size and the schema of a dataset or a source."""
    from readers.datasets.dataset import DatasetReader
    from readers.datasets.origin import describe_origin, origins

    reader = readers.open_reader(list(data), **reader_options)
    counts = [count for _, count in reader.create_shards().values()]
    metadata = reader.metadata
    fields: dict[str, Any] = {"records": sum(counts), "shards": len(counts)}
    if isinstance(reader, DatasetReader):
        shards, manifest = reader.shards, reader.manifest
        fields["version"] = manifest and manifest.number
        fields["bytes"] = sum(shard.size for shard in shards)
        formats = (
            {manifest.format} if manifest else {shard.format for shard in shards if shard.size}
        )
        fields["format"] = ", ".join(sorted(formats))
        fields["compression"] = manifest and manifest.compression
        fields["splits"] = {
            n: sum(s.records for s in shards if s.split == n) for n in reader.splits
        }
        fields["rejected"] = sum(1 for _ in reader.rejected())
    fields |= {"skipped": dict(reader.skipped), "class_names": metadata.class_names}
    if metadata.feature_classes:
        fields["feature_classes"] = metadata.feature_classes
    lines = [
        f"{name + ':':13}{_format_fact(name, value)}"
        for name, value in fields.items()
        if value or name == "records"
    ]
    types = metadata.column_dtypes or {}
    if metadata.schema is not None:
        types = {name: _describe_feature(feature) for name, feature in metadata.schema.items()}
    width = max(map(len, types), default=0)
    lines += ["schema:"] * bool(types) + [
        f"  {name:{width}}  {text}" for name, text in types.items()
    ]
    made = reader.manifests.values() if isinstance(reader, DatasetReader) else ()
    fields["origins"] = found = [origin for manifest in made for origin in origins(manifest)]
    if len(found) > _SHOWN_ORIGINS:
        lines.append(f"origin: the last {_SHOWN_ORIGINS} of {len(found):,} conversions follow")
    for origin in found[-_SHOWN_ORIGINS:]:
        lines += [
            "origin:",
            *(f"  {label + ':':17}{text}" for label, text in describe_origin(origin)),
        ]
    fields |= {"schema": schema_to_json(metadata.schema), "columns": metadata.column_dtypes}
    return Result(fields, "\n".join(lines))


def _format_fact(name: str, value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {count:,}" for key, count in value.items())
    if isinstance(value, list):
        return _shorten(value)
    if isinstance(value, int):
        return byte_size(value) if name == "bytes" else f"{value:,}"
    return str(value)


def _describe_feature(feature: Feature) -> str:
    """Return a feature's type, how it is stored, and whether some records lack it."""
    text = feature.type_text
    if feature.kind and feature.dtype not in (None, feature.kind):
        text += f", stored as {feature.kind}"
    return text + ", sometimes absent" * feature.nullable


@click.command()
@_data
@click.option(
    "-n",
    "--count",
    type=click.IntRange(0),
    default=3,
    show_default=True,
    help="The number of records to show.",
)
@with_reader_options
@reported
def head(data: tuple[str, ...], count: int, reader_options: dict[str, Any]) -> Result:
    """Show the first records of a dataset or a source.

    Long values are cut short. With --json they are whole, and bytes that aren't text are base64.
    """
    from readers.datasets.folder_keys import with_folder_keys

    reader = readers.open_reader(list(data), **reader_options)
    reader.expect_at_most(count)
    reader = with_folder_keys(reader)
    tasks = (
        readers.Task(name, first, first + min(size, count))
        for name, (first, size) in reader.create_shards().items()
        if size
    )
    found = itertools.chain.from_iterable(map(reader.read_records, tasks))
    records = [_decode_for_display(record) for record in itertools.islice(found, count)]
    lines = []
    for number, record in enumerate(records):
        lines += [f"record {number}", *_record_lines(record, "  ")]
    return Result({"records": _jsonable(records)}, "\n".join(lines))


def _decode_for_display(record: Any) -> Any:
    """Return an Example's features or a row's values. Return other bytes unchanged."""
    if not isinstance(record, bytes):
        return record.tolist() if hasattr(record, "tolist") else record
    from readers.examples import decode_record

    try:
        return decode_record(record) or record
    except readers.DataprepError:  # A hook may write any bytes.
        return record


def _record_lines(value: object, indent: str) -> list[str]:
    if not isinstance(value, dict):
        return [indent + _shorten(value)]
    lines = []
    for name, item in value.items():
        if isinstance(item, dict):
            lines += [f"{indent}{name}:", *_record_lines(item, indent + "  ")]
        else:
            lines.append(f"{indent}{name}: {_shorten(item)}")
    return lines


def _shorten(value: object) -> str:
    """Format a value on one line. A long one is cut short, and followed by its full length."""
    if isinstance(value, list | tuple):
        more = f", ... ({len(value):,} values)" if len(value) > _SHOWN_VALUES else ""
        return f"[{', '.join(map(_shorten, value[:_SHOWN_VALUES]))}{more}]"
    if isinstance(value, bytes) and not isinstance(value := _text_if_utf8(value), str):
        return repr(value) if len(value) <= 16 else f"{value[:16]!r}... ({len(value):,} bytes)"
    if isinstance(value, str):
        more = f"... ({len(value):,} characters)" if len(value) > _SHOWN_CHARACTERS else ""
        return json.dumps(value[:_SHOWN_CHARACTERS], ensure_ascii=False) + more
    return str(value)


def _text_if_utf8(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _jsonable(value: object) -> object:
    """Convert a record to values that JSON can hold. Bytes that aren't UTF-8 become base64."""
    if isinstance(value, dict):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, bytes) and not isinstance(value := _text_if_utf8(value), str):
        return {"base64": base64.b64encode(value).decode()}
    return value if isinstance(value, str | int | float | None) else str(value)


@click.command()
@_data
@with_workers
@reported
def verify(data: tuple[str, ...], workers: int | None) -> Result:
    """Check every byte against its checksum, and name each damaged shard.

    The command exits with 1 if it finds a problem.
    """
    with show_progress() as progress:
        result = dataprep.verify(list(data), workers=workers, progress=progress)
    for problem in result.problems.values():
        logging.getLogger("dataprep").error("%s", problem)
    verdict = (
        "All is sound" if result.ok else f"Problems in {counted(len(result.problems), 'file')}"
    )
    read = f"{counted(result.records, 'record')} read from {counted(result.shards, 'shard')}"
    return Result({**vars(result), "ok": result.ok}, f"{verdict}: {read}.", failed=not result.ok)
