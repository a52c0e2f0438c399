"""Finds the signs that a source is still being written, which an update must not take for loss."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Callable, Collection, Iterable, Iterator

from dataprep.conversion.sources.places import subfolders
from readers.errors import CutFileError, DataprepError, SourceUnfinishedError
from readers.inventory.listing import Listing
from readers.io import storage

# Where Spark and Hadoop keep a job's files until it commits.
_TEMPORARY = "_temporary"
# A tar ends with two empty blocks, and is then filled up to a whole record of twenty.
_MOST_TAR_PADDING = 23 * 512
# aria2 writes a file under its final name, and keeps a control file beside it meanwhile.
_ARIA2 = ".aria2"
# What browsers, rclone, WinSCP and Hadoop add to a file's name until it is whole.
_PARTIAL = (".part", ".partial", ".crdownload", ".filepart", ".tmp", "._COPYING_", _ARIA2)


def check_no_copy(
    sources: Iterable[str], files: Collection[str] = (), walk: storage.Walk = storage.walk
) -> None:
    """Refuse a partial copy among a reader's `files`, or passed over in the `sources`' folders."""
    check_names(files)
    beside = (path + _ARIA2 for path in files if not storage.is_remote(path))
    check_names(filter(os.path.exists, beside))
    for source in sorted(set(sources).difference(files)):
        for folder in filter(storage.is_folder, _matches(source)):
            paths = (file.path for file in walk(folder))
            check_names(path for path in paths if not storage.is_hidden(path[len(folder) :]))


def check_no_local_copy(sources: Iterable[str]) -> None:
    """Refuse a partial copy among local paths and patterns that no reader has listed."""
    paths = [path for source in filter(os.path.isabs, sources) for path in _matches(source)]
    check_no_copy(paths, list(filter(os.path.isfile, paths)))


def check_names(paths: Iterable[str], is_read: Callable[[str], bool] = bool) -> None:
    """Refuse a path whose name shows a partial copy of a file that `is_read`."""
    for path in paths:
        if path.endswith(_PARTIAL) and is_read(path.removesuffix(_ARIA2)):
            raise SourceUnfinishedError(
                f"{path} shows that a file is still being downloaded or copied. Convert once that "
                "is done. If it is left over, delete it, and if it is whole data, rename it."
            )


@contextlib.contextmanager
def cuts_as_unfinished() -> Iterator[None]:
    """Report a file that ends too soon as one that is still being copied."""
    try:
        yield
    except CutFileError as error:
        raise SourceUnfinishedError(f"{error} If it is still being copied, update later.") from None


def check_no_writer(
    sources: Iterable[str], walk: storage.Walk = storage.walk, enters: Callable[[str], bool] = bool
) -> None:
    """Refuse paths and patterns among whose folders a job is writing.

    `walk` lists a store's folder, and `enters` chooses the local folders to look in.
    """
    for source in sources:
        if folder := next(_temporary_folders(source, walk, enters), None):
            raise SourceUnfinishedError(
                f"{folder} shows that a job is writing the source. Update once it has finished. "
                "If that job has died, write its data again, or delete that folder."
            )


def _temporary_folders(
    source: str, walk: storage.Walk, enters: Callable[[str], bool]
) -> Iterator[str]:
    pattern = source
    while glob.has_magic(pattern):  # A pattern for files matches nothing in an emptied folder.
        pattern = storage.parent(pattern)
        yield from _matches(storage.join(pattern, _TEMPORARY))
    for folder in filter(storage.is_folder, _matches(source)):
        if not storage.is_remote(folder):
            yield from (one.path for one in subfolders(folder, enters) if one.name == _TEMPORARY)
            continue
        for file in walk(folder):
            above, mark, _ = file.path[len(folder) :].partition(f"/{_TEMPORARY}/")
            if mark:
                yield f"{folder}{above}/{_TEMPORARY}"


def _matches(pattern: str) -> list[str]:
    with contextlib.suppress(DataprepError):
        return storage.expand(pattern)
    return []


def check_not_empty(paths: Iterable[str]) -> None:
    """Refuse these empty tables or archives, unless a job has marked their folder as finished."""
    for path in paths:
        if not storage.is_file(storage.join(storage.parent(path), "_SUCCESS")):
            raise SourceUnfinishedError(
                f"{path} is empty, as a file is that is about to be written. Update once it is "
                "whole. If it is meant to hold nothing, delete it."
            )


def is_zeroed_tar(path: str, listing: Listing) -> bool:
    """Return True for a plain tar with more zeros after its last file than any padding has.

    Some tools give a copy its full size first, and a reader takes the zeros for the tar's end.
    """
    end = 0
    for member in listing.members():
        if member.packing or member.path != path:
            return False
        end = max(end, member.offset + member.size)
    start = storage.info(path).size - _MOST_TAR_PADDING
    return start > end and not any(storage.read_range(path, start, _MOST_TAR_PADDING))
