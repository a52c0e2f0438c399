"""Chooses the built-in reader for a source, from its files' names and first bytes.

`inventory.sniffing` tells the kind of one file. This module decides for a whole source, which may
be many files, a folder, or archives that hold a table. It looks at a sample of the files.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from readers.datasets.manifest import dataset_root
from readers.errors import DataprepError, SourceMissingError
from readers.inventory import kinds, table_logs
from readers.inventory.listing import Listing, ListingFullError, decode_name, path_of
from readers.inventory.scanning import FileSelection, SourceScanner
from readers.inventory.sniffing import (
    ONE_OBJECT,
    archive_kind,
    is_json_document,
    kind_of_file,
    kind_of_text,
)
from readers.inventory.split_folders import split_of_folder
from readers.inventory.stored import Archive, StoredFile, list_archive
from readers.io import storage
from readers.io.scratch import Scratch

_FILES_SAMPLED = 16
# An archive's first files, up to either limit, show whether it may hold a table.
_PEEK_FILES, _PEEK_BYTES = 64, 16 << 20
_BINARY_KINDS = ("dataset", "parquet", "orc", "arrow", *kinds.UNREAD)


class SourceUse(enum.Enum):
    """What the caller will do with the source, which limits the readers that may be chosen."""

    ANYTHING = "whatever the source is"
    COLUMNS = "the same, but a `.txt` file is a table, because an option for CSV was given"
    FILES = "files, because an option for files was given"
    WHOLE_FILES = "files for a hook, which can open any format"


_FOR_FILES = (SourceUse.FILES, SourceUse.WHOLE_FILES)


def detect_reader(
    paths: list[str],
    wanted: SourceUse = SourceUse.ANYTHING,
    selection: FileSelection | None = None,
    walk: storage.Walk = storage.walk,
) -> str:
    """Return the name of the reader for these files and folders, which `walk` lists.

    Raises:
        DataprepError: If the paths are of different kinds, or in a format that no reader reads.
    """
    given = [path for path in paths if not storage.is_hidden(storage.basename(path))] or paths
    given = _without_side_files(given)
    found = {_kind_of_source(path, wanted, walk): path for path in _sample(given)}
    for kind, path in found.items():
        if kind in kinds.UNREAD:
            table_logs.check_outside_tables(path)  # Iceberg's manifests are Avro.
            raise DataprepError(
                f"{kinds.unread_problem(path, kind)}, or pass --reader folder to store each file "
                "whole, as one record."
            )
    if len(found) > 1:
        listed = ", ".join(f"{path} ({kind})" for kind, path in found.items())
        raise DataprepError(
            f"The sources are of different kinds: {listed}. Give one kind at a time, "
            "or --reader folder to take each file as one input."
        )
    kind = next(iter(found))
    if kind == "lines" and _may_be_classes(given):
        raise DataprepError(
            f"{given[0]} and the others lie in folders that may be their classes. Pass --reader "
            "folder for a record of each file with its class, or --reader lines for one of each "
            "line."
        )
    if kind in kinds.ARCHIVES and wanted not in _FOR_FILES:
        return _table_kind_in(_sample_archives(given), kind, selection or FileSelection()) or kind
    return kind


def _sample(items: Sequence[str]) -> Sequence[str]:
    """Return up to `_FILES_SAMPLED` of the items, evenly spaced."""
    return items[:: -(-len(items) // _FILES_SAMPLED) or 1]


def _without_side_files(paths: list[str]) -> list[str]:
    """Drop the READMEs and other documents that a shell's `*` listed beside shards or archives."""
    data = [path for path in paths if not kinds.is_document(path)]
    has_shards = data and kinds.kind_of_name(data[0]) in ("dataset", *kinds.ARCHIVES)
    return data if has_shards else paths


def _kind_of_source(path: str, wanted: SourceUse, walk: storage.Walk) -> str:
    """Return the kind of one path that the user named."""
    if storage.is_folder(path):
        return _kind_of_folder(path, wanted, walk)
    file, suffix = StoredFile(path, 0, ""), kinds.split_suffix(path)[1]
    if suffix == "txt":
        if wanted is SourceUse.ANYTHING:
            return kind_of_text(file)
        return "csv" if wanted is SourceUse.COLUMNS else "folder"
    return _classify_file(wanted, path, "jsonl" if suffix == "json" else kind_of_file(file))


def _classify_file(wanted: SourceUse, path: str, kind: str) -> str:
    """Return `kind` if its reader suits `wanted`, or else "folder", which serves the file whole."""
    if kind in kinds.ARCHIVES:
        is_known = wanted is not SourceUse.WHOLE_FILES or kind == "tar" or kinds.kind_of_name(path)
        return kind if is_known else "folder"
    if wanted is SourceUse.WHOLE_FILES:
        return kind if kind in (*kinds.TABLES, "dataset") else "folder"
    return "folder" if wanted is SourceUse.FILES or kind in kinds.UNREAD_ALONE else kind


def _kind_of_folder(path: str, wanted: SourceUse, walk: storage.Walk) -> str:
    """Return "dataset" for a folder with a manifest, or else the kind of most of its files."""
    root = dataset_root(path)
    if root == path:
        return "dataset"
    files = _visible_files(path, walk)
    if not any(file.size for file in files) and walk is not storage.walk:
        files = _visible_files(path)  # The table's reader says what is wrong with the window.
    if not files and root is None:
        raise SourceMissingError(f"{path} is empty, or has only hidden files. Check the path.")
    if not any(file.size for file in files):
        return "dataset" if all(kinds.RECORD_NAME.search(f.path) for f in files) else "folder"
    if wanted is SourceUse.FILES:  # Tables beside the archives may be their annotations.
        files = [f for f in files if kinds.kind_of_name(f.path) not in kinds.TABLES] or files
    stored = {file.path: StoredFile(*file) for file in files if file.size}

    def kind_of(file: StoredFile) -> str:
        if wanted is SourceUse.WHOLE_FILES and kinds.split_suffix(file.path)[1] == "json":
            return "folder"
        return _classify_file(wanted, file.path, kind_of_file(file))

    return _majority_kind(stored, kind_of, wanted)


def _visible_files(folder: str, walk: storage.Walk = storage.walk) -> list[storage.FileInfo]:
    return [f for f in walk(folder) if not storage.is_hidden(f.path[len(folder) + 1 :])]


def _majority_kind(
    files: dict[str, StoredFile], kind_of: Callable[[StoredFile], str], wanted: SourceUse
) -> str:
    """Return the kind of most of the files, leaving out documents that only describe the rest."""
    paths = list(files)
    if wanted is not SourceUse.WHOLE_FILES:
        paths = [path for path in paths if kinds.is_plain(path) or not kinds.is_note(path)] or paths
        data = [path for path in paths if kinds.is_plain(path) or not kinds.is_document(path)]
        if 2 * sum(kinds.split_suffix(path)[1] in kinds.MEDIA for path in data) >= len(data) > 0:
            return "folder"
        # Documents that outnumber the rest are the data, unless they are few and the rest is
        # larger or is shards.
        is_larger = 2 * sum(files[p].size for p in data) > sum(files[p].size for p in paths)
        is_main = data and (is_larger or kind_of(files[data[0]]) in _BINARY_KINDS)
        if len(paths) - len(data) <= max(len(data), _FILES_SAMPLED if is_main else 0):
            paths = data
    votes = Counter(kind_of(files[path]) for path in _sample(paths))
    votes["jsonl" if votes["jsonl"] else "folder"] += votes.pop(ONE_OBJECT, 0)
    kind = max(votes, key=lambda kind: (votes[kind], kind != "folder"))
    # Arrays in folders such as walk/ and run/ are samples of those classes.
    is_json = kind == "jsonl" and all(path.lower().endswith(".json") for path in paths)
    return "folder" if is_json and _may_be_classes(paths) and _is_array(files[paths[0]]) else kind


def _is_array(file: StoredFile) -> bool:
    with file.open_inflated() as stream:
        return is_json_document(stream, may_be_object=False)


def _may_be_classes(paths: Iterable[str]) -> bool:
    """Return True if files lie in several folders that are no splits or `key=value` partitions."""
    folders = {storage.basename(path.rpartition("/")[0]) for path in paths}
    return sum(bool(name) and "=" not in name and not split_of_folder(name) for name in folders) > 1


def _sample_archives(paths: list[str]) -> Iterable[storage.FileInfo]:
    """Yield a sample of the archives that `paths` name, or that lie in the folders they name."""
    for path in _sample(paths):
        if storage.is_file(path):
            yield storage.info(path)
            continue
        files = _visible_files(path)
        yield from map(
            storage.info, _sample([f.path for f in files if not kinds.is_beside_archives(f.path)])
        )


def _table_kind_in(
    archives: Iterable[storage.FileInfo], kind: str, selection: FileSelection
) -> str | None:
    """Return the table format if all the archives hold tables of that one format, or else None."""
    found = set()
    for file in archives:
        archive = Archive(file, archive_kind(file.path) or kind, selection)
        listing, scratch = Listing(file.path, _PEEK_FILES), Scratch()
        try:
            is_whole = _list_first_files(archive, listing, scratch)
        except DataprepError:  # The reader says what is wrong with it.
            return None
        table = _table_kind_of_listing(archive, listing)
        if table and not is_whole:
            table = _table_kind_of_listing(archive, list_archive(archive))
        if table is None:
            return None
        found.add(table)
    return found.pop() if len(found) == 1 else None


def _list_first_files(archive: Archive, listing: Listing, scratch: Scratch) -> bool:
    """Add an archive's first files to `listing`. Return True if the archive has no more."""

    def admit(into: Listing, name: bytes) -> bool:
        is_sample = kinds.is_plain(text := decode_name(name))
        is_sample |= kinds.kind_of_name(text) in kinds.ARCHIVES
        if is_sample and sum(member.size for member in listing.members()) > _PEEK_BYTES:
            listing.limit = len(listing) + 1
        return archive.selection.admit(into, name)

    try:
        SourceScanner(listing, archive.selection, scratch, admit).add_archive(
            archive.file.path, archive.kind
        )
    except ListingFullError:
        return False
    return True


def _table_kind_of_listing(archive: Archive, listing: Listing) -> str | None:
    """Return the table format of an archive's listed files, or None if they aren't one table."""
    members = (m for m in listing.members() if m.size and not m.name.endswith("_SUCCESS"))
    files = {path_of(archive.file.path, member): member for member in members}
    stored = {path: StoredFile.of(path, member, archive) for path, member in files.items()}
    kind = _majority_kind(stored, kind_of_file, SourceUse.ANYTHING) if stored else None
    if kind not in kinds.TABLES:
        return None
    data = [member.name for path, member in files.items() if not kinds.is_document(path)]
    tables = [name for name in data if kinds.kind_of_name(name) in (kind, None)]
    tables = [name for name in tables if not kinds.is_plain(name)]
    if data and 2 * len(tables) <= len(data):
        return None
    # Tables in folders such as walk/ and run/ may as well be samples of those classes.
    return None if kind == "csv" and _may_be_classes(tables) else kind
