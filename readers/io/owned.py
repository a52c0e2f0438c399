"""The only code that deletes or replaces files. It never goes by what a name looks like.

There are two kinds of proof that a file is ours:

- A record lists it: a manifest, a checkpoint's index, or the hidden file that `write_record`
  leaves in a folder. `remove_files` and `place_file` take such names.
- It lies in a work folder, which we made for our own use and which holds a `MARKER`.
  `remove_tree` takes such a folder.

Paths are literal, never patterns. The folder that a caller names may be reached through a link, but
no link below it is followed: what a link leads to belongs to someone else.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator

from readers.errors import OutputExistsError, check_version
from readers.io import storage
from readers.io.ahead import run_in_threads

MARKER = ".dataprep-work"
RECORD_VERSION = 1


def check_inside(folder: str, names: Iterable[str]) -> None:
    """Refuse relative paths that leave `folder`, by `..` or through a linked folder."""
    parents: set[str] = set()
    for name in names:
        steps = name.split("/")
        if {"", ".", ".."}.intersection(steps):
            raise OutputExistsError(f"{name!r} is not inside {folder}, so it is left alone.")
        parents.update("/".join(steps[:depth]) for depth in range(1, len(steps)))
    for parent in sorted(parents):
        if os.path.islink(path := storage.join(folder, parent)):
            raise OutputExistsError(
                f"{path} is a link, and dataprep changes nothing outside {folder}. Replace the "
                "link with a copy of its folder, or choose another output."
            )


def remove_files(folder: str, names: Iterable[str]) -> None:
    """Delete the files of `folder` that a record of ours lists.

    `names` are relative paths. A missing file is no error, so a removal can be repeated.
    """
    names = list(names)
    check_inside(folder, names)
    _remove_each([storage.join(folder, name) for name in names])


def remove_empty_folders(folder: str, names: Iterable[str]) -> None:
    """Delete the subfolders of `folder` that held the files `names`, where they are empty now."""
    parents = {name[:end] for name in names for end, letter in enumerate(name) if letter == "/"}
    for parent in sorted(parents, reverse=True):
        storage.remove_empty_folder(storage.join(folder, parent))


def place_file(source: str, folder: str, name: str, *, keep_source: bool = False) -> None:
    """Give the file `name` in `folder` the content of `source`, which is on the same store.

    The caller has shown that the name is free or is ours. Unless `keep_source` is set, a store may
    rename `source`. The call can be repeated after a kill.
    """
    check_inside(folder, [name])
    (storage.duplicate if keep_source else storage.publish)(source, storage.join(folder, name))


def make_work_folder(folder: str) -> None:
    """Make a folder whose whole content is ours, unless it is one already."""
    marker = storage.join(folder, MARKER)
    names = storage.names_in(folder)
    if os.path.islink(folder) or (names and MARKER not in names):
        raise OutputExistsError(
            f"{folder} is not dataprep's, which needs that name for its own files. Move it away."
        )
    if not names:
        storage.make_folder(folder)
        storage.write_bytes(marker, b"")


def remove_tree(folder: str, *, proof: str | None = None) -> None:
    """Delete a work folder and all in it. A link, or a folder without proof, is left alone.

    `proof` is the path of a record of ours that names the folder, in place of its marker.
    """
    if os.path.islink(folder) or not storage.is_file(proof or storage.join(folder, MARKER)):
        return
    names = [name for name in list_entries(folder) if name != MARKER]
    _remove_each([storage.join(folder, name) for name in names if not name.endswith("/")])
    remove_empty_folders(folder, names)
    storage.remove(storage.join(folder, MARKER))  # Last, so that a kill leaves the proof.
    storage.remove_empty_folder(folder)


def read_record(folder: str, record: str) -> list[str] | None:
    """Return the relative paths that the folder's record lists, or None if it has no record.

    `record` is the record's file name. Each kind of output has its own, such as `.dataprep-export`.
    """
    path = storage.join(folder, record)
    try:
        stored = json.loads(storage.read_bytes(path))
        check_version(path, stored["version"], RECORD_VERSION)
        return [str(name) for name in stored["files"]]
    except (*storage.NO_SUCH_FILE, ValueError, LookupError, TypeError):
        return None


def write_record(folder: str, record: str, names: Iterable[str]) -> None:
    """Record that these relative paths in `folder` are ours. Do so before writing them."""
    stored = {"version": RECORD_VERSION, "files": sorted(set(names))}
    storage.make_folder(folder)
    storage.write_atomically(storage.join(folder, record), json.dumps(stored, indent=1).encode())


def remove_published(folder: str, record: str, names: Collection[str], *, marker: str) -> None:
    """Delete the files that a folder's record lists, and the folder if nothing else is in it.

    `marker`, which says that the folder is whole, goes first. The record goes last, so that a kill
    leaves the proof.
    """
    for some in ([marker], set(names) - {marker}, [record]):
        remove_files(folder, some)
    remove_empty_folders(folder, names)
    storage.remove_empty_folder(folder)


def check_free(folder: str, names: Iterable[str]) -> None:
    """Refuse if `folder` has anything under one of these relative paths, which are not ours yet."""
    wanted = {storage.join(folder, name) for name in names}
    for parent in sorted(set(map(storage.parent, wanted))):
        for name in sorted(storage.names_in(parent)):
            if (path := storage.join(parent, name)) in wanted:
                raise OutputExistsError(
                    f"{path} is in the way, and dataprep has no record of writing it. Move it "
                    "away, or choose another output."
                )


def check_only_ours(folder: str, is_ours: Callable[[str], object], writer: str) -> list[str]:
    """Return the files in `folder` that `is_ours` accepts, and refuse a folder that has others.

    Hidden files are not data to any reader, so those that aren't ours are passed over. A link is
    never ours. `writer` completes the message "which no ... wrote".
    """
    ours = []
    for name in list_entries(folder):
        path = storage.join(folder, name)
        if not os.path.islink(path) and is_ours(name):
            ours.append(name)
        elif not (name.endswith("/") or storage.is_hidden(name)):
            raise OutputExistsError(
                f"{folder} holds {path}, which no {writer} wrote. Move it away, or choose another "
                "folder."
            )
    return ours


def list_entries(folder: str) -> list[str]:
    """List the relative paths of all files and links below `folder`, without following links.

    A local folder that is empty, or closed to us as `lost+found` is, is listed with a final slash.
    """
    if not storage.is_folder(folder):
        return []
    if storage.is_remote(folder):
        return [file.path[len(folder) + 1 :] for file in storage.walk(folder)]
    return sorted(_local_entries(folder))


def _local_entries(folder: str) -> Iterator[str]:
    with contextlib.suppress(PermissionError, FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                inner = list(_local_entries(entry.path)) or [""]
                yield from (f"{entry.name}/{name}" for name in inner)
            else:
                yield entry.name


def _remove_each(paths: Collection[str]) -> None:
    if any(map(storage.is_remote, paths)):
        run_in_threads(storage.remove, paths)
    else:  # This may run as Python exits, when no thread can be started.
        for path in paths:
            storage.remove(path)
