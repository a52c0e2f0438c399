"""Tells which built-in reader a source needs, from its names and first bytes."""

from __future__ import annotations

import re
from collections import Counter

from readers.datasets.manifest import dataset_root
from readers.errors import DataprepError
from readers.files.tar_headers import is_header
from readers.formats.shard import HEAD_BYTES
from readers.formats.table import FORMATS, format_of
from readers.io import storage
from readers.io.compressed import compression_of, inflate_head, open_inflated

_FILES_SAMPLED = 16
_RECORD_NAME = re.compile(rf"\.({'|'.join(FORMATS)})s?(-\d+-of-\d+)?(\.gz|\.zlib|\.zz)?$")
_NAMES = {
    "tar": r"\.(tar(\.gz|\.bz2|\.xz)?|tgz|tbz2?|txz)$",
    "zip": r"\.zip$",
    "parquet": r"\.(parquet|pq)$",
    "csv": r"\.(csv|tsv|tab|psv)(\.gz|\.bz2|\.xz)?$",
    "jsonl": r"\.(jsonl|ndjson)(\.gz|\.bz2|\.xz)?$",
}
# One such file is a table. A folder of them is more likely one sample per file.
_NAMES_WHEN_GIVEN = {"csv": r"\.txt(\.gz|\.bz2|\.xz)?$", "jsonl": r"\.json(\.gz|\.bz2|\.xz)?$"}


def detect_reader(paths: list[str]) -> str:
    """The name of the reader for these files and folders."""
    given = [path for path in paths if not storage.is_hidden(storage.basename(path))] or paths
    kinds = {_reader_for(path): path for path in _sample(given)}
    if len(kinds) > 1:
        found = ", ".join(f"{path} ({kind})" for kind, path in kinds.items())
        raise DataprepError(
            f"The sources are of different kinds: {found}. Give one kind at a time, "
            "or --reader folder to take each file as one input."
        )
    return next(iter(kinds))


def record_format(path: str) -> str | None:
    """The format of a record file. Its name decides if its first bytes don't, as when damaged."""
    head = _head(path)
    if format := format_of(head):
        return format
    if named := _RECORD_NAME.search(path.lower()):
        return named[1]
    if len(head) < 32 and not inflate_head(head, 1):  # A writer that was given no records.
        wrapped = bool(compression_of(head)) or head.startswith(b"\x78\x9c")
        if wrapped or not head:
            return next(name for name, row in FORMATS.items() if row.stream_suffixes or not wrapped)
    return None


def _sample(paths: list[str]) -> list[str]:
    return paths[:: -(-len(paths) // _FILES_SAMPLED) or 1]


def _head(path: str) -> bytes:
    with storage.open_read(path, buffered=False) as file:
        return file.read(HEAD_BYTES)


def _reader_for(path: str) -> str:
    if not storage.is_folder(path):
        return _named(path, _NAMES_WHEN_GIVEN) or _reader_for_file(path)
    root = dataset_root(path)
    if root == path:
        return "dataset"
    files = [f for f in storage.walk(path) if not storage.is_hidden(f.path[len(path) + 1 :])]
    if not files and root is None:
        raise DataprepError(f"{path} holds no files but hidden ones. Check the path.")
    votes = Counter(map(_reader_for_file, _sample([f.path for f in files if f.size])))
    if not votes:
        return "dataset" if all(_RECORD_NAME.search(f.path) for f in files) else "folder"
    return max(votes, key=lambda kind: (votes[kind], kind != "folder"))


def _named(path: str, patterns: dict[str, str]) -> str | None:
    return next((k for k, pattern in patterns.items() if re.search(pattern, path.lower())), None)


def _reader_for_file(path: str) -> str:
    if kind := _named(path, _NAMES):
        return kind
    if record_format(path):
        return "dataset"
    head = _head(path)
    if head.startswith(b"PAR1"):
        return "parquet"
    if compression_of(head):
        with open_inflated(path) as file:
            head = file.read(HEAD_BYTES)
    return "tar" if is_header(head[:512]) else "folder"
