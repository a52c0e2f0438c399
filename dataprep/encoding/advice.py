"""Logs hints about how a conversion stored the user's values."""

from __future__ import annotations

import logging
import math
import re

from readers.schema import RAW_DTYPES, Schema
from readers.wording import first_few

# Below this many integers in a record, decoding them is a small part of reading it.
_LARGE_ARRAY = 1024
_TABLE_NAME = re.compile(
    r"\.(parquet|pq|jsonl?|ndjson|[ct]sv|arrow|feather|orc)(\.(gz|zst|bz2|xz))?/*$", re.IGNORECASE
)

_log = logging.getLogger("dataprep")


def suggest_raw_arrays(schema: Schema | None) -> None:
    """Suggest `--raw-arrays` if the schema has large arrays of integers.

    Integers are stored as varints, which are slow to decode. Floats are stored as their bytes
    already, so they would gain nothing.
    """
    large = [
        repr(name)
        for name, f in (schema or {}).items()
        if f.kind == "int64"
        and f.dtype in RAW_DTYPES
        # Python's lists of integers are int64 with one dimension, and the flag leaves them alone.
        and (f.dtype != "int64" or len(f.shape) > 1)
        and math.prod(size or 1 for size in f.shape) >= _LARGE_ARRAY
    ]
    if large:
        _log.warning("The arrays in %s would read much faster with --raw-arrays.", first_few(large))


def warn_of_table_suffix(output: str, format: str) -> None:
    """Warn that an output named like a table file, such as `out.parquet`, will hold shards."""
    if _TABLE_NAME.search(output):
        _log.warning(
            "%s will be a folder of %s shards, whatever its name. To write Parquet or JSON Lines, "
            "use `dataprep export DATASET DEST`.",
            output,
            "TFRecord" if format == "tfrecord" else "RecordIO",
        )
