"""Chooses the built-in reader for a source, from its files' names and first bytes.

`inventory.sniffing` tells the kind of one file. This module decides for a whole source, which may
be many files, a folder, or archives that hold a table. It looks at a sample of the files.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from readers.datasets.manifest import dataset_root
from readers.errors import DataprepError
from readers.files.split_folders import split_of_folder
from readers.inventory import kinds
from readers.inventory.listing import Listing, ListingFullError, decode_name, path_of
from readers.inventory.scanning import FileSelection, SourceScanner
from readers.inventory.sniffing import (
    JSON_DOCUMENT,
    ONE_OBJECT,
    archive_kind,
    is_one_nested_line,
    kind_of_file,
)
from readers.inventory.stored import Archive, StoredFile, list_archive
from readers.io import storage
from readers.io.scratch import Scratch

_FILES_SAMPLED = 16
# An archive's first files, up to either limit, show whether it may hold a table.
_PEEK_FILES, _PEEK_BYTES = 64, 16 << 20
_FEW_DOCUMENTS = 4


class SourceUse(enum.Enum):
    """What the caller will do with the source, which limits the readers that may be chosen."""

    ANYTHING = "whatever the source is"
    FILES = "files, because an option for files was given"
    WHOLE_FILES = "files for a hook, which can open any format"


def detect_reader(
    paths: list[str], wanted: SourceUse = SourceUse.ANYTHING, selection: FileSelection | None = None
) -> str:
    """Return the name of the reader for these files and folders.

    Raises:
        DataprepError: If the paths are of different kinds, or in a format that no reader reads.
    """
    given = [path for path in paths if not storage.is_hidden(storage.basename(path))] or paths
    given = _without_side_files(given)
    found = {_kind_of_source(path, wanted, len(given) == 1): path for path in _sample(given)}
    for kind, path in found.items():
        if kind in kinds.UNREAD:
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
    if kind in kinds.ARCHIVES and wanted is SourceUse.ANYTHING:
        return (
            _table_kind_in(_sample_archives(given, kind), kind, selection or FileSelection())
            or kind
        )
    return kind


def _sample(items: Sequence[str]) -> Sequence[str]:
    """Return up to `_FILES_SAMPLED` of the items, evenly spaced."""
    return items[:: -(-len(items) // _FILES_SAMPLED) or 1]


def _without_side_files(paths: list[str]) -> list[str]:
    """Drop the READMEs and other documents that a shell's `*` listed beside shards or archives."""
    data = [path for path in paths if not kinds.is_document(path)]
    has_shards = data and kinds.kind_of_name(data[0]) in ("dataset", *kinds.ARCHIVES)
    return data if has_shards else paths


def _kind_of_source(path: str, wanted: SourceUse, is_alone: bool) -> str:
    """Return the kind of one path that the user named. `is_alone` says that it is the only one."""
    if storage.is_folder(path):
        return _kind_of_folder(path, wanted)
    file, suffix = StoredFile(path, 0, ""), kinds.split_suffix(path)[1]
    kind = {"txt": "csv", "json": "jsonl"}.get(suffix) or kind_of_file(file)
    kind = _classify_file(wanted, path, kind)
    if kind == "jsonl" and suffix == "json" and is_alone and is_one_nested_line(file):
        raise DataprepError(
            f"{kinds.unread_problem(path, JSON_DOCUMENT)}, or pass --reader jsonl to read it as "
            "one row. A COCO file goes to --annotations."
        )
    return kind


def _classify_file(wanted: SourceUse, path: str, kind: str) -> str:
    """Return `kind` if its reader suits `wanted`, or else "folder", which serves the file whole."""
    if kind in kinds.ARCHIVES:
        is_known = wanted is not SourceUse.WHOLE_FILES or kind == "tar" or kinds.kind_of_name(path)
        return kind if is_known else "folder"
    if wanted is SourceUse.WHOLE_FILES:
        return kind if kind in (*kinds.TABLES, "dataset") else "folder"
    return "folder" if wanted is SourceUse.FILES or kind in kinds.UNREAD_ALONE else kind


def _kind_of_folder(path: str, wanted: SourceUse) -> str:
    """Return "dataset" for a folder with a manifest, or else the kind of most of its files."""
    root = dataset_root(path)
    if root == path:
        return "dataset"
    files = _visible_files(path)
    if not files and root is None:
        raise DataprepError(f"{path} holds no files but hidden ones. Check the path.")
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


def _visible_files(folder: str) -> list[storage.FileInfo]:
    return [f for f in storage.walk(folder) if not storage.is_hidden(f.path[len(folder) + 1 :])]


def _majority_kind(
    files: dict[str, StoredFile], kind_of: Callable[[StoredFile], str], wanted: SourceUse
) -> str:
    """Return the kind of most of the files, leaving out documents that only describe the rest."""

    def winner(paths: Sequence[str]) -> str:
        votes = Counter(kind_of(files[path]) for path in _sample(paths))
        if votes["jsonl"]:  # A file of one line may be a sample, or a table's short last part.
            votes["jsonl"] += votes.pop(ONE_OBJECT, 0)
        votes["folder"] += votes.pop(ONE_OBJECT, 0)
        return max(votes, key=lambda kind: (votes[kind], kind != "folder"))

    if wanted is SourceUse.WHOLE_FILES:
        return winner(list(files))
    paths = [path for path in files if kinds.is_plain(path) or not kinds.is_note(path)]
    data = [path for path in paths if kinds.is_plain(path) or not kinds.is_document(path)]
    documents = len(paths) - len(data)
    if not data or documents > max(_FILES_SAMPLED, len(data)):
        return winner(paths or list(files))
    kind = winner(data)
    if documents <= len(data) or kind not in ("csv", "jsonl", "folder", *kinds.ARCHIVES):
        return kind
    size = sum(files[path].size for path in data)
    are_minor = 2 * size > sum(files[path].size for path in paths)
    return kind if kind != "folder" and documents <= _FEW_DOCUMENTS and are_minor else winner(paths)


def _sample_archives(paths: list[str], kind: str) -> Iterable[storage.FileInfo]:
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
    if kind == JSON_DOCUMENT and len(stored) <= _FEW_DOCUMENTS:
        raise DataprepError(
            f"{kinds.unread_problem(next(iter(stored)), kind)}, or pass --reader {archive.kind} "
            "to store each file whole, as one record."
        )
    if kind not in kinds.TABLES:
        return None
    data = [member.name for path, member in files.items() if not kinds.is_document(path)]
    tables = [name for name in data if kinds.kind_of_name(name) in (kind, None)]
    tables = [name for name in tables if not kinds.is_plain(name)]
    if data and 2 * len(tables) <= len(data):
        return None
    # Tables in folders such as walk/ and run/ may as well be samples of those classes.
    folders = {storage.basename(name.rpartition("/")[0]) for name in tables}
    classes = [name for name in folders if name and "=" not in name and not split_of_folder(name)]
    return kind if len(classes) < 2 or kind != "csv" else None
