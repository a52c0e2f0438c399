"""Finds the files that make up a table."""

from __future__ import annotations

import collections
import json
from collections.abc import Sequence

from readers.errors import DataprepError, SourceMissingError
from readers.inventory import kinds, table_logs
from readers.inventory.listing import path_of
from readers.inventory.scanning import FileSelection
from readers.inventory.sniffing import archive_kind
from readers.inventory.stored import Archive, StoredFile, list_archive
from readers.io import storage
from readers.io.numbering import check_numbering
from readers.io.sources import expand_sources
from readers.tables.folders import PartitionFolders

# What Hugging Face keeps beside a dataset's files.
_SIDE_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_SAVED_STATE = "state.json"


def list_files(
    folders: PartitionFolders, suffixes: Sequence[str], selection: FileSelection
) -> tuple[list[StoredFile], collections.Counter[str]]:
    """Return the data files that paths, globs and folders name, and counts of those left out.

    An archive stands for the files in it. Archives in a folder are opened only if the folder holds
    no file with one of the `suffixes`.
    """
    sources = folders.sources
    files: list[StoredFile] = []
    skipped: collections.Counter[str] = collections.Counter()
    paths = list(filter(folders.admits, expand_sources(sources)))
    table_logs.check_named(paths)
    for path in paths:
        if storage.is_file(path):
            kept = [StoredFile(*storage.info(path))]
            # A shell's `*` brings Spark's empty _SUCCESS along as if it had been typed.
            if storage.is_hidden(storage.basename(path)) and not (path in sources and kept[0].size):
                skipped["hidden files"] += 1
            elif not _has_suffix(path, suffixes) and (kind := archive_kind(path)):
                files += _files_in_archive(
                    Archive(storage.info(path), kind, selection), suffixes, skipped
                )
            else:
                files += kept
            continue
        walked = [StoredFile(*file) for file in folders.walk(path) if folders.admits(file.path)]
        found = _drop_hidden(path, walked, skipped)
        archives = {f.path: k for f in found if (k := kinds.kind_of_name(f.path)) in kinds.ARCHIVES}
        if archives and not any(_has_suffix(file.path, suffixes) for file in found):
            skipped["files of another kind"] += len(found) - len(archives)
            check_numbering(archives)
            for one, kind in archives.items():
                archive = Archive(storage.info(one), str(kind), selection)
                files += _files_in_archive(archive, suffixes, skipped)
            continue
        kept = _drop_other_kinds(_drop_hugging_face_caches(found, skipped), suffixes, skipped)
        # Some stores stamp a file one way in a listing and another way when asked about it.
        if kept and storage.info(kept[0].path) != kept[0][:3]:
            kept = [StoredFile(*storage.info(file.path)) for file in kept]
        files += kept
    chosen = folders.choose([file.path for file in files])
    if not (files := [file for file in files if file.path in chosen]):
        raise SourceMissingError(
            f"{', '.join(sources)}: there is no data file here. Check the path."
        )
    for path, count in collections.Counter(file.path for file in files).items():
        if count > 1:
            raise DataprepError(f"{path} is named twice, which would repeat its records.")
    return files, +skipped


def _files_in_archive(
    archive: Archive, suffixes: Sequence[str], skipped: collections.Counter[str]
) -> list[StoredFile]:
    """Return the table's files inside an archive, and count the others in `skipped`."""
    listing, path = list_archive(archive), archive.file.path
    skipped.update(listing.skipped)
    found = [StoredFile.of(path_of(path, member), member, archive) for member in listing.members()]
    found.sort(key=lambda file: storage.natural_key(file.path))
    return _drop_other_kinds(
        _drop_hugging_face_caches(_drop_hidden(path, found, skipped), skipped), suffixes, skipped
    )


def _drop_hidden(
    folder: str, files: list[StoredFile], skipped: collections.Counter[str]
) -> list[StoredFile]:
    """Drop hidden files, and those that a log among them leaves out."""
    files = table_logs.live_files(folder, files, skipped)
    visible = [file for file in files if not storage.is_hidden(file.path[len(folder) :])]
    skipped["hidden files"] += len(files) - len(visible)
    return visible


def _drop_hugging_face_caches(
    files: list[StoredFile], skipped: collections.Counter[str]
) -> list[StoredFile]:
    """Keep only the files that a Hugging Face dataset's `state.json` lists.

    Calls of `map` leave cache files in that folder, which hold the same rows again.
    """
    listed: dict[str, set[str]] = {}
    paths = {file.path for file in files}
    for file in files:
        folder, _, name = file.path.rpartition("/")
        if name == _SAVED_STATE and f"{folder}/{_SIDE_FILES[0]}" in paths:
            try:
                with file.open() as stream:
                    state = json.load(stream)
                listed[folder] = {f"{folder}/{one['filename']}" for one in state["_data_files"]}
            except (ValueError, KeyError, TypeError):
                raise DataprepError(
                    f"{file.path} doesn't list the dataset's files. Save the dataset again."
                ) from None
            if missing := listed[folder] - paths:
                raise DataprepError(f"{min(missing)} is missing, though {file.path} lists it.")
    kept = [f for f in files if f.path in listed.get(f.path.rpartition("/")[0], (f.path,))]
    skipped["files that state.json doesn't list"] += len(files) - len(kept)
    return kept


def _has_suffix(path: str, suffixes: Sequence[str]) -> bool:
    return f".{kinds.split_suffix(path)[1]}" in suffixes


def _drop_other_kinds(
    files: list[StoredFile], suffixes: Sequence[str], skipped: collections.Counter[str]
) -> list[StoredFile]:
    """Keep the files with one of the `suffixes` or with no suffix.

    If no file has one of the `suffixes`, keep all but READMEs and Hugging Face's side files.
    """
    data = [file for file in files if storage.basename(file.path) not in _SIDE_FILES]
    any_named = any(_has_suffix(file.path, suffixes) for file in data)

    def is_data(path: str) -> bool:
        suffix = kinds.split_suffix(path)[1]
        # Hive names its files without a suffix.
        is_other = kinds.is_note(path) or (suffix and any_named)
        return f".{suffix}" in suffixes or not is_other

    kept = [file for file in data if is_data(file.path)]
    skipped["files of another kind"] += len(files) - len(kept)
    check_numbering(file.path for file in kept)
    return kept
