"""Which files make up a table, and the columns that their `key=value` folders add."""

from __future__ import annotations

import collections
import glob
import itertools
import os
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from readers.errors import DataprepError
from readers.io import storage
from readers.io.sources import expand_sources
from readers.io.storage import FileInfo

# These formats keep replaced files beside the live ones, and only their log tells which is which.
_TABLE_LOGS = re.compile(r"(^|/)(_delta_log/|\.hoodie/|metadata/[^/]*\.metadata\.json$)")
_COMPRESSION = re.compile(r"\.(gz|bz2|xz)$")
_NOTES = ("readme", "license", "notice")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def list_files(
    sources: Sequence[str], suffixes: Sequence[str]
) -> tuple[list[FileInfo], collections.Counter[str]]:
    """The data files that paths, globs and folders name, and counts of the files left out."""
    files: list[FileInfo] = []
    skipped: collections.Counter[str] = collections.Counter()
    for path in expand_sources(sources):
        if storage.is_file(path):
            found = [storage.info(path)]
            # A shell's `*` brings Spark's empty _SUCCESS along as if it had been typed.
            typed = path in sources and found[0].size > 0
            visible = [] if storage.is_hidden(storage.basename(path)) and not typed else found
            kept = visible
        else:
            found = storage.walk(path)
            if any(_TABLE_LOGS.search(file.path[len(path) :]) for file in found):
                raise DataprepError(
                    f"{path} is a Delta, Hudi or Iceberg table, whose folder also holds replaced "
                    "rows. Load it with Spark and pass the DataFrame to dataprep.convert."
                )
            visible = [file for file in found if not storage.is_hidden(file.path[len(path) :])]
            kept = _of_kind(visible, suffixes)
            # Some stores stamp a file one way in a listing and another way when asked about it.
            if kept and storage.info(kept[0].path) != kept[0]:
                kept = [storage.info(file.path) for file in kept]
        skipped["hidden files"] += len(found) - len(visible)
        skipped["files of another kind"] += len(visible) - len(kept)
        files += kept
    if not files:
        raise DataprepError(f"{', '.join(sources)}: there is no data file here. Check the path.")
    for path, count in collections.Counter(file.path for file in files).items():
        if count > 1:
            raise DataprepError(f"{path} is named twice, which would repeat its records.")
    return files, +skipped


def _of_kind(files: list[FileInfo], suffixes: Sequence[str]) -> list[FileInfo]:
    names = [_COMPRESSION.sub("", storage.basename(file.path).lower()) for file in files]
    parts = [os.path.splitext(name) for name in names]
    any_named = any(suffix in suffixes for _, suffix in parts)
    # Hive names its files without a suffix.
    return [
        file
        for file, (stem, suffix) in zip(files, parts, strict=True)
        if suffix in suffixes or (stem not in _NOTES and not (suffix and any_named))
    ]


def partition_values(sources: Sequence[str], paths: Sequence[str]) -> dict[str, dict[str, Any]]:
    """For each file, an Arrow scalar per `key=value` folder below the sources' common folder."""
    fixed = [
        list(itertools.takewhile(lambda name: not glob.has_magic(name), source.split("/")))
        if glob.has_magic(source) and not (storage.is_file(source) or storage.is_folder(source))
        else source.split("/")
        for source in sources
    ]
    levels = zip(*fixed, strict=False)
    depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    texts = {path: _folder_values(path.split("/")[depth:-1]) for path in paths}
    text_keys = {
        key
        for values in texts.values()
        for key, value in values.items()
        if value is not None and not re.fullmatch("0|-?[1-9][0-9]{0,17}", value)
    }
    return {
        path: {
            key: pa.scalar(value, pa.string()).cast(pa.string() if key in text_keys else pa.int64())
            for key, value in values.items()
        }
        for path, values in texts.items()
    }


def _folder_values(folders: list[str]) -> dict[str, str | None]:
    pairs = (folder.partition("=") for folder in folders)
    return {
        unquote(key): None if value == _HIVE_NULL else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }
