"""Hashes a table's files, so that an append knows each by its bytes and sees which ones grew."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from readers.inventory.contents import HEAD_BYTES, FileContent, HashingStream

if TYPE_CHECKING:
    from readers.inventory.stored import StoredFile

_STEP_BYTES = 1 << 20
_TASK_BYTES, _TASK_FILES = 64 << 20, 256


class HashedFile(NamedTuple):
    """A file's content, and the digests of its beginnings that are as long as an earlier file."""

    content: FileContent
    beginnings: list[str]


def index_sizes(earlier: Iterable[FileContent]) -> dict[str, list[int]]:
    """Return the rising sizes of the earlier files that have each head."""
    sizes = defaultdict(set)
    for content in earlier:
        sizes[content.head].add(content.size)
    return {head: sorted(found) for head, found in sizes.items()}


def group_files(files: Iterable[StoredFile]) -> list[list[StoredFile]]:
    """Group small files, so that each group is worth a task."""
    groups: list[list[StoredFile]] = []
    size = _TASK_BYTES
    for file in files:
        if size >= _TASK_BYTES or len(groups[-1]) == _TASK_FILES:
            groups.append([])
            size = 0
        groups[-1].append(file)
        size += file.size
    return groups


def hash_files(
    sizes: Mapping[str, Sequence[int]], files: list[StoredFile]
) -> dict[str, HashedFile]:
    """Read each file once, and return it by its path. `sizes` comes from `index_sizes`."""
    return {file.path: _hash_file(file, sizes) for file in files}


def _hash_file(file: StoredFile, sizes: Mapping[str, Sequence[int]]) -> HashedFile:
    beginnings = []
    with file.open_inflated() as inflated:
        stream, size = HashingStream(inflated, file.path), 0

        def read_to(end: int) -> bool:
            nonlocal size
            while size < end and (data := stream.read(min(end - size, _STEP_BYTES))):
                size += len(data)
            return size == end

        def note_beginnings(head: str) -> None:
            for _ in itertools.takewhile(read_to, sizes.get(head, ())):
                beginnings.append(stream.content().digest)

        note_beginnings("")
        if read_to(HEAD_BYTES):
            note_beginnings(stream.content().head)
        read_to(1 << 63)
    file.check_unchanged()
    return HashedFile(stream.content(), beginnings)
