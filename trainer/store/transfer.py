"""Local copies of a store's files, and local drafts for new ones: Keras and NumPy need a disk."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from readers.io import storage
from readers.io.drafts import Draft

_BLOCK_BYTES = 8 << 20


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Make a local folder that is removed at the end of the block."""
    # Spark cleans an executor's own folders even after this process is killed.
    parent = os.environ.get("SPARK_LOCAL_DIRS", "").partition(",")[0] or None
    with tempfile.TemporaryDirectory(prefix="dataprep-", dir=parent) as folder:
        yield Path(folder)


@contextlib.contextmanager
def local_draft(folder: str) -> Iterator[tuple[Draft, Path]]:
    """Make a local draft, and an empty folder in it, for files that will go into `folder`.

    The caller holds the output's lock, so any other draft there is that of a killed job.
    """
    with contextlib.ExitStack() as stack:
        home = str(stack.enter_context(scratch_folder())) if storage.is_remote(folder) else folder
        draft = stack.enter_context(Draft(home, "training"))
        draft.remove_abandoned()
        (files := Path(draft.new_path())).mkdir()
        yield draft, files


def files_in(folder: Path) -> dict[str, str]:
    """Return the path of each file below a local folder, by its relative path."""
    files = (file for file in sorted(folder.rglob("*")) if file.is_file())
    return {file.relative_to(folder).as_posix(): str(file) for file in files}


@contextlib.contextmanager
def local_copy(path: str) -> Iterator[Path]:
    """Download a file or a folder of files for the block. A local one is used where it is."""
    if not storage.is_remote(path):
        yield Path(path)
        return
    with scratch_folder() as scratch:
        copy = scratch / storage.basename(path)
        if storage.is_file(path):
            _download(path, str(copy))
        else:
            for name in storage.names_in(path):
                _download(storage.join(path, name), str(copy / name))
        yield copy


def read_blocks(path: str) -> Iterator[bytes]:
    """Yield a file's content without the data's cache, since a job rewrites its own files."""
    for offset in range(0, storage.info(path).size, _BLOCK_BYTES):
        yield storage.read_range(path, offset, _BLOCK_BYTES)


def _download(source: str, target: str) -> None:
    storage.make_folder(storage.parent(target))
    with storage.open_write(target) as file:
        for block in read_blocks(source):
            file.write(block)
