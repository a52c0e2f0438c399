"""Moves files between a store and the local disk, which is all that Keras and NumPy can use."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from readers.io import storage

_BLOCK_BYTES = 8 << 20


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    # Spark cleans an executor's own folders even after this process is killed.
    parent = os.environ.get("SPARK_LOCAL_DIRS", "").partition(",")[0] or None
    with tempfile.TemporaryDirectory(prefix="dataprep-", dir=parent) as folder:
        yield Path(folder)


@contextlib.contextmanager
def draft_folder(folder: str) -> Iterator[Path]:
    """An empty local folder for files that will go into `folder`, on its disk if it has one."""
    if storage.is_remote(folder):
        with scratch_folder() as draft:
            yield draft
        return
    draft = Path(folder, ".partial")
    storage.remove_tree(str(draft))
    draft.mkdir(parents=True)
    try:
        yield draft
    finally:
        storage.remove_tree(str(draft))


@contextlib.contextmanager
def local_copy(path: str) -> Iterator[Path]:
    """A file, or a folder of files, on the local disk. One that is there already is not copied."""
    if not storage.is_remote(path):
        yield Path(path)
        return
    with scratch_folder() as scratch:
        copy = scratch / storage.basename(path)
        if storage.is_file(path):
            _copy(path, str(copy))
        else:
            for name in storage.names_in(path):
                _copy(storage.join(path, name), str(copy / name))
        yield copy


def put_file(source: Path, target: str) -> None:
    """Replaces `target` in one step. `source` is in a `draft_folder`, and may be moved."""
    if storage.is_remote(target):
        storage.write_atomically(target, source.read_bytes())
    else:
        storage.sync(str(source))
        source.replace(target)
        storage.sync(storage.parent(target))


def put_folder(source: Path, target: str, *, marker: str, check: Callable[[], None]) -> None:
    """Makes the new folder `target`, so that whenever it holds the file `marker` it is whole.

    A local folder appears by one rename. In a store, which has none, the marker is written last.
    `check` is called before each change, and raises if the output is no longer this job's.
    """
    files = sorted(file for file in source.rglob("*") if file.is_file())
    if not storage.is_remote(target):
        for file in (*files, source):
            storage.sync(str(file))
        check()
        source.rename(target)
        storage.sync(storage.parent(target))
        return
    for file in files:
        if (name := file.relative_to(source).as_posix()) != marker:
            check()
            _copy(str(file), storage.join(target, name))
    check()
    put_file(source / marker, storage.join(target, marker))


def remove_folder(folder: str, *, marker: str) -> None:
    """Undoes `put_folder`, so that a kill can't leave a part that looks whole."""
    if storage.is_remote(folder):
        if storage.names_in(folder):
            storage.remove(storage.join(folder, marker))
            storage.remove_tree(folder)
    elif os.path.lexists(folder):
        trash = storage.join(storage.parent(folder), ".removed")
        storage.remove_tree(trash)
        os.rename(folder, trash)
        storage.remove_tree(trash)


def read_blocks(path: str) -> Iterator[bytes]:
    """A file's content, past the data's cache: a job rewrites its own files."""
    for offset in range(0, storage.info(path).size, _BLOCK_BYTES):
        yield storage.read_range(path, offset, _BLOCK_BYTES)


def _copy(source: str, target: str) -> None:
    storage.make_folder(storage.parent(target))
    with storage.open_write(target) as file:
        for block in read_blocks(source):
            file.write(block)
