"""Finds a dataset's numbered versions, and the files of one that has been replaced.

`OUT/manifest.json` is the newest version, and `OUT/_versions/00003.json` is version 3 once another
has replaced it. Every manifest lists its files under the paths that they had while it was the
newest. A commit puts a file aside before it gives that path to another, under a name that follows
from the manifest's entry. So a reader tries both places, and the checksums tell which is right.
"""

from __future__ import annotations

import contextlib
import glob
import re
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from readers.datasets.manifest import NAME, VERSIONS, Manifest, Shard, has_manifest, read_manifest
from readers.errors import CorruptDataError, DataprepError, DatasetChangedError, PrunedError
from readers.formats.shard import ShardFile
from readers.io import storage

Result = TypeVar("Result")
# How a saved state names a version: by its number, and its fingerprint if that is known.
SavedVersion = tuple[int, str | None]

_AT_NUMBER = re.compile(r"@([0-9]{1,18})(?=/|$)")


class VersionName(NamedTuple):
    """What a path such as `OUT@3/train` names. `inside` is a path from `root`, or is empty."""

    root: str
    number: int
    inside: str


def parse_version(path: str) -> VersionName | None:
    """Return the version that a normalized path names, or None if it is an ordinary path.

    Raises:
        DataprepError: If the path names both a version and a file or folder.
    """
    for match in _AT_NUMBER.finditer(path, len(storage.root_of(path))):
        folder, number = path[: match.start()].rstrip("/"), int(match[1])
        roots = (folder, storage.parent(folder)) if folder else ()
        with contextlib.suppress(PermissionError):  # A store may grant access to one prefix alone.
            root = next(filter(has_manifest, roots), None)
            if root and not _is_real_name(path[: match.end()], folder, root, number):
                return VersionName(root, number, (folder + path[match.end() :])[len(root) + 1 :])
    return None


def _is_real_name(path: str, folder: str, root: str, number: int) -> bool:
    """Return True if `path` is a file or folder, and refuse it if it is also a version."""
    if not (storage.is_folder(path) or storage.is_file(path)):
        return False
    if storage.is_folder(folder) and 0 < number <= read_manifest(root).number:
        raise DataprepError(
            f"{path} exists, and also names version {number} of {folder}. Write "
            f"{folder}/@{number} for the version, or the pattern {glob.escape(folder)}[@]"
            f"{path[len(folder) + 1 :]} for what exists."
        )
    return True


def without_version(source: str) -> str:
    """Return the dataset whose version a source names, or else the source itself."""
    named = parse_version(storage.normalize(source)) if _AT_NUMBER.search(source) else None
    return named.root if named else source


def record_of(number: int) -> str:
    """Return the path, from the dataset, of a replaced version's manifest."""
    return f"{VERSIONS}/{number:05}.json"


def read_version(root: str, number: int | None) -> Manifest:
    """Read the manifest of a version, or with None that of the newest."""
    newest = read_manifest(root)
    if number in (None, newest.number):
        return newest
    if not (number and number < newest.number):
        raise DataprepError(
            f"{root} has no version {number}. They count from 1, and its newest is {newest.number}."
        )
    try:
        return read_manifest(root, record_of(number))
    except storage.NO_SUCH_FILE:
        raise PrunedError(
            f"Version {number} of {root} was pruned, since its --keep-days had passed. The newest "
            f"is {newest.number}, and `dataprep versions {root}` lists those that are left."
        ) from None


def read_shard(
    root: str,
    manifest: Manifest,
    shard: Shard,
    known: ShardFile | None,
    read: Callable[[ShardFile], Result],
) -> tuple[ShardFile, Result]:
    """Call `read` on a shard's file, wherever it lies by now. Return the file and the result.

    `known` is the file that served last. `read` must check what it reads, and is called again if
    it fails.
    """

    def attempt(place: Shard | ShardFile) -> tuple[ShardFile, Result]:
        file = _open(root, manifest, place) if isinstance(place, Shard) else place
        return file, read(file)

    with contextlib.suppress(DataprepError, OSError):
        return attempt(known or shard)
    aside, errors = shard.aside(), {}
    # A shard and its index move one after the other, and `restore` may move both back meanwhile.
    halfway = (aside._replace(path=shard.path), shard._replace(path=aside.path))
    for place in (aside, *(halfway if shard.index_path else ()), shard):
        try:
            return attempt(place)
        except (DataprepError, OSError) as error:
            errors[place] = error
    is_newest = True
    with contextlib.suppress(OSError):
        is_newest = shard in read_manifest(root).shards
    if not is_newest:
        _check_kept(root, manifest)
    raise errors[shard if is_newest else aside]


def _open(root: str, manifest: Manifest, shard: Shard) -> ShardFile:
    file = shard.open(root, manifest.format, manifest.compression)
    # An index file and a shard of another version would agree with each other.
    if shard.index_path and not file.has_own_index():
        raise CorruptDataError(
            f"{file.path}: its checksum is not the manifest's, so it or its index "
            f"{shard.index_path} is damaged. Restore them from a copy."
        )
    return file


def read_rejected(root: str, manifest: Manifest) -> bytes:
    """Read a version's list of rejected inputs, wherever it lies by now."""
    assert manifest.rejected
    with contextlib.suppress(*storage.NO_SUCH_FILE):
        data = storage.read_bytes(storage.join(root, manifest.rejected))
        if manifest.has_own_rejected(data):
            return data
    with contextlib.suppress(*storage.NO_SUCH_FILE):
        return storage.read_bytes(storage.join(root, manifest.kept_paths()[manifest.rejected]))
    _check_kept(root, manifest)
    return storage.read_bytes(storage.join(root, manifest.rejected))  # The user may have edited it.


def _check_kept(root: str, manifest: Manifest) -> None:
    """Raise if the dataset no longer has the version that a reader opened."""
    is_reached = manifest.number <= read_manifest(root).number
    if not is_reached or read_version(root, manifest.number).shards != manifest.shards:
        raise DatasetChangedError(
            f"{root} changed after it was opened: its {NAME} is that of another dataset now. "
            "Open the dataset again."
        )
