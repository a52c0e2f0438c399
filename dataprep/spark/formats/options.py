"""The names and the options of the Spark formats, including spark-tfrecord's spellings."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from readers.errors import DataprepError
from readers.formats.table import FORMATS
from readers.options import parse_count, parse_flag

Parsers = Mapping[str, Callable[[str, str], Any]]

# Spark's name for each shard format. "tfrecords" is that of TensorFlow's own connector.
SHARD_FORMATS = {name: name for name in FORMATS} | {"tfrecords": "tfrecord"}

# The option in which `load` passes the session's `DefaultFileSystem` to a data source.
FILE_SYSTEM = "dataprep.filesystem"

_MODES = {
    **{name: name for name in ("append", "overwrite", "ignore")},
    **dict.fromkeys(("error", "errorifexists", "default"), "error"),
}
_HADOOP = "org.apache.hadoop.io.compress."
_CODECS = {
    **dict.fromkeys(("gzip", f"{_HADOOP}GzipCodec"), "gzip"),
    **dict.fromkeys(("deflate", f"{_HADOOP}DefaultCodec", f"{_HADOOP}DeflateCodec"), "zlib"),
    **dict.fromkeys(("none", "uncompressed"), "none"),
}


def _as_given(option: str, value: str) -> str:
    return value


def _parse_choice(choices: Mapping[str, str], option: str, value: str) -> str:
    """Look up `value` in `choices`, ignoring letter case and outer spaces."""
    for spelling, meaning in choices.items():
        if spelling.lower() == value.strip().lower():
            return meaning
    raise DataprepError(f"{option} must be one of {', '.join(choices)}; got {value!r}.")


_positive = functools.partial(parse_count, least=1)
_SHARDS: Parsers = {
    "raw": parse_flag,
    "codec": functools.partial(_parse_choice, _CODECS),
    "recordType": functools.partial(
        _parse_choice, {name: name for name in ("Example", "SequenceExample", "ByteArray")}
    ),
}
_READ: Parsers = {"columns": _as_given, "records_per_task": _positive}
READ_SHARDS: Parsers = {**_READ, **_SHARDS, "sample_records": _positive, "basePath": _as_given}
READ_ODPS: Parsers = {
    **_READ,
    **dict.fromkeys(("partition", "where", "binary_columns", "compress", "retries"), _as_given),
}
WRITE: Parsers = {
    **_SHARDS,
    **dict.fromkeys(("compression", "shard_size", "shuffle_memory", "exact", "hook"), _as_given),
    **dict.fromkeys(
        ("hook_params", "split", "split_key", "split_by", "dedup", "on_error"), _as_given
    ),
    **dict.fromkeys(("records_per_file", "workers", "max_errors", "seed"), parse_count),
    **dict.fromkeys(("batch_size", "maxRecordsPerFile", "keep_days"), parse_count),
    **dict.fromkeys(("flat", "sync", "shuffle", "raw_arrays", "random_access"), parse_flag),
    "float32": _as_given,
    "sparse_vectors": parse_flag,
    "partitionOverwriteMode": functools.partial(
        _parse_choice, {name: name for name in ("static", "dynamic")}
    ),
}


def parse(format: str, given: Mapping[str, str], parsers: Parsers) -> dict[str, Any]:
    """Parse the options that a job gave, and refuse any that `parsers` doesn't list.

    As everywhere in Spark, an option's name may be in any letter case.
    """
    names, values = {name.lower(): name for name in parsers}, {}
    for spelling, value in given.items():
        if name := names.get(spelling.lower()):
            values[name] = parsers[name](name, value)
        elif spelling.lower() not in ("path", "paths", FILE_SYSTEM):
            raise DataprepError(
                f"The {format} format has no option {spelling!r} here. "
                f"Its options are: {', '.join(sorted(parsers))}."
            )
    return values


def parse_mode(mode: str) -> str:
    return _parse_choice(_MODES, "The save mode", mode)


def record_type(format: str, given: Mapping[str, Any]) -> str | None:
    """Return the record type of a job written for spark-tfrecord, or None for any other job.

    Such a job sets `recordType` or uses the name "tfrecords", and gets spark-tfrecord's types.
    """
    return given.get("recordType", "Example" if format == "tfrecords" else None)
