"""Recognises tables whose folders hold more files than are live, so that no reader serves those.

Delta, Iceberg and Hudi keep replaced files, and only their logs tell which. A streaming sink and
Databricks's commit markers just list the files that count, so those lists are applied here.
"""

from __future__ import annotations

import collections
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from urllib.parse import unquote

from readers.errors import CorruptDataError, DataprepError
from readers.inventory.stored import StoredFile
from readers.io import storage
from readers.io.urls import scheme_of

File = TypeVar("File", storage.FileInfo, StoredFile)

DELTA_LOG = "_delta_log"
ICEBERG_METADATA = re.compile(
    r"(?:v(?P<hadoop>[0-9]+)|(?P<number>[0-9]+)-[0-9a-f-]{36})(?:\.gz)?\.metadata\.json"
)
# Manifest lists give away a table whose metadata files are named in another way.
_ICEBERG_FILE = re.compile(rf"{ICEBERG_METADATA.pattern}|snap-[0-9]+-[^/]*\.avro")
_SINK_LOG = "_spark_metadata"
_LOG_FOLDERS = {DELTA_LOG: "delta", ".hoodie": "hudi", _SINK_LOG: "sink"}
# A folder with none of these names in it is not the root of a table.
LOG_NAMES = frozenset({*_LOG_FOLDERS, "metadata"})
_IN_LOG = re.compile(rf"/(?:({DELTA_LOG}|\.hoodie)/|metadata/(?:{_ICEBERG_FILE.pattern})$)")
_SINK_BATCH = re.compile(rf"(.*)/{_SINK_LOG}/([0-9]+)(\.compact)?")
_MARKER = re.compile(r"_(started|committed)_([0-9]+)")
_TRANSACTION = re.compile(r"-tid-([0-9]+)-")
_TITLES = {
    "delta": "a Delta table",
    "iceberg": "an Iceberg table",
    "hudi": "a Hudi table",
    "sink": "the output of a Spark stream",
}


def reader_of_table(path: str) -> str | None:
    """Return "delta" or "iceberg" if `path` names such a table as a whole, or else None."""
    if ICEBERG_METADATA.fullmatch(storage.basename(path)):
        return "iceberg"
    kind = _log_in(path)
    return kind if kind in ("delta", "iceberg") else None


def check_named(paths: Sequence[str]) -> None:
    """Refuse files and folders that lie inside a table with a log, and files that aren't live."""
    # A link may lead into a table. Resolving is slow, so one file stands for its folder.
    local = [path for path in paths if not storage.is_remote(path)]
    linked = [
        *{storage.parent(path): path for path in local}.values(),
        *filter(os.path.islink, local),
    ]
    places = [*paths, *map(os.path.realpath, linked)]
    above: dict[str, str] = {}
    for path in places:
        folder = path
        while (parent := storage.parent(folder)) != folder and parent not in above:
            above[folder := parent] = path
    with ThreadPoolExecutor(16) as pool:
        run = pool.map if any(map(storage.is_remote, paths)) else map
        for (folder, path), kind in zip(above.items(), run(_log_in, above), strict=True):
            if kind:
                raise _refusal(f"{path} lies inside", folder, kind)
    written = [StoredFile(path, 0, "") for path in places if _TRANSACTION.search(path)]
    markers = [
        StoredFile(storage.join(folder, name), 0, "")
        for folder in {storage.parent(file.path) for file in written}
        for name in storage.names_in(folder)
        if _MARKER.fullmatch(name)
    ]
    live_files("", [*written, *markers])


def check_outside_tables(path: str) -> None:
    """Refuse a path that lies inside a table with a log, or a folder that holds such a table."""
    check_named([path])
    if storage.is_folder(path):
        live_files(path, storage.walk(path), collections.Counter())


def walk(folder: str) -> list[storage.FileInfo]:
    """List every file below a folder, and refuse it if a log says that some aren't live."""
    return live_files(folder, storage.walk(folder))


def live_files(
    folder: str, files: list[File], skipped: collections.Counter[str] | None = None
) -> list[File]:
    """Check all the files of a folder or an archive against the logs among them.

    Files that a log leaves out are dropped and counted in `skipped`, or without it are refused.
    """
    logs: list[StoredFile] = [
        StoredFile(*file)
        for file in files
        if "/_" in (path := file.path[len(folder) :]) or "/." in path or "/metadata/" in path
    ]
    for file in logs:
        if match := _IN_LOG.search(file.path, len(folder)):
            root, kind = file.path[: match.start()], _LOG_FOLDERS.get(match[1], "iceberg")
            raise _refusal("The source is" if root == folder else f"{folder} holds", root, kind)
    paths: list[str] = [file.path for file in files] if logs else []
    dead = {*_left_out_by_sinks(logs, paths), *_left_out_by_markers(logs, paths)}
    if not dead:
        return files
    if skipped is None:
        raise DataprepError(
            f"{min(dead)} was replaced or never committed, says the log of the job that wrote it. "
            "If it is part of a table, give the table's folder, without --reader folder. "
            "Otherwise move the file away."
        )
    skipped["files that were replaced or never committed"] += len(dead)
    return [file for file in files if file.path not in dead]


def _log_in(folder: str) -> str | None:
    """Return the kind of table whose root is `folder`, if any."""
    if scheme_of(folder).lower() in ("http", "https"):  # A web server has no folders.
        return None
    try:
        for name, kind in _LOG_FOLDERS.items():
            if storage.is_folder(storage.join(folder, name)):
                return kind
        names = storage.names_in(storage.join(folder, "metadata"))
    except Exception as error:
        # A login is often limited to a prefix. Each store's client has its own way to say so.
        is_denied = isinstance(error, PermissionError) or "Forbidden" in str(error)
        if is_denied or getattr(error, "status_code", None) == 403:
            return None
        raise
    return "iceberg" if any(map(_ICEBERG_FILE.fullmatch, names)) else None


def _refusal(subject: str, root: str, kind: str) -> DataprepError:
    remedy = (
        "Load it with Spark and pass the DataFrame to dataprep.convert."
        if kind == "hudi"
        else f"Give {root} as the only source, unpacked and without --reader. To read some of its "
        "partitions, add a range such as --reader-option 'partition=ds>=20240301'."
    )
    return DataprepError(
        f"{subject} {_TITLES[kind]}, {root}. Only its log tells which files are live. {remedy}"
    )


def _left_out_by_sinks(logs: Iterable[StoredFile], paths: Sequence[str]) -> Iterator[str]:
    """Yield the data files below a streaming sink that no committed batch lists."""
    sinks: dict[str, dict[int, StoredFile]] = collections.defaultdict(dict)
    for file in logs:
        if match := _SINK_BATCH.fullmatch(file.path):
            sinks[match[1]][int(match[2])] = file
        elif f"/{_SINK_LOG}/" in file.path:  # The first batch is still being written.
            sinks.setdefault(file.path.partition(f"/{_SINK_LOG}/")[0], {})
    for root, batches in sinks.items():
        # A compacted batch repeats all before it.
        first = max((n for n, file in batches.items() if file.path.endswith(".compact")), default=0)
        live: set[str] = set()
        for number in range(first, max(batches, default=-1) + 1):
            if number not in batches:
                raise CorruptDataError(f"{root}/{_SINK_LOG} lacks batch {number}. Restore it.")
            # The paths are absolute, but the folder may have moved. Each name holds a UUID.
            entries = _read_entries(batches[number], header_lines=1)
            live.update(storage.basename(unquote(entry["path"])) for entry in entries)
        for path in paths:
            is_data = path.startswith(f"{root}/") and not storage.is_hidden(path[len(root) :])
            if is_data and storage.basename(path) not in live:
                yield path


def _left_out_by_markers(logs: Iterable[StoredFile], paths: Sequence[str]) -> Iterator[str]:
    """Yield the files that a Databricks transaction removed, or wrote without committing them."""
    removed: set[str] = set()
    added: dict[tuple[str, str], set[str]] = {}
    for file in logs:
        if match := _MARKER.fullmatch(storage.basename(file.path)):
            folder = storage.parent(file.path)
            names = added.setdefault((folder, match[2]), set())
            for entry in _read_entries(file) if match[1] == "committed" else ():
                names.update(entry.get("added", ()))
                removed.update(storage.join(folder, name) for name in entry.get("removed", ()))
    for path in paths if added else ():
        name = storage.basename(path)
        match = _TRANSACTION.search(name)
        committed = added.get((storage.parent(path), match[1])) if match else None
        if path in removed or (committed is not None and name not in committed):
            yield path


def _read_entries(file: StoredFile, header_lines: int = 0) -> list[dict]:
    with file.open() as stream:
        lines = stream.read().splitlines()[header_lines:]
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except ValueError:
        raise CorruptDataError(
            f"{file.path} should list the committed files, but is damaged or half written. "
            "Wait for the job that writes it, or restore it."
        ) from None
