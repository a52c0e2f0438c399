"""Checks, before a job starts, that a server's executors have the client's code and files.

A client of Spark Connect may be any machine. A path there may name nothing on the executors, or
worse, other data.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pyspark import TaskContext

from readers.errors import DataprepError
from readers.io import storage

_PACKAGES = ("readers", "dataprep", "trainer")
# The first files tell whether a file system is shared. A task fails by itself on any other.
_MOST_FILES = 64
_REMEDY = (
    "With Spark Connect, a path must name the same files on this machine and on the executors. "
    "Use a URL such as s3://bucket/name, or a file system that all of them mount."
)


def _code_digest() -> str:
    """Hash our own source, since tasks are sent with only the names of its functions."""
    root = Path(__file__).parents[2]
    files = (file for name in _PACKAGES for file in sorted((root / name).rglob("*.py")))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


@dataclass(frozen=True)
class Expected:
    """What the executors must find.

    Attributes:
        files: The size and the time of change of some files to read, by their paths.
        marker: A new file in the folder that they will write to.
    """

    files: dict[str, tuple[int, int] | None] = field(default_factory=dict)
    marker: str | None = None
    code: str = field(default_factory=_code_digest)


@contextlib.contextmanager
def expecting(sources: Iterable[str], folder: str | None) -> Iterator[Expected]:
    """Describe the local files among `sources`, and mark `folder` within the block."""
    paths = (path for source in filter(os.path.isabs, sources) for path in _files_at(source))
    files = {path: _stamp(path) for path in itertools.islice(paths, _MOST_FILES)}
    if folder is None or storage.is_remote(folder):
        yield Expected(files)
        return
    storage.make_folder(folder)
    with tempfile.NamedTemporaryFile(prefix=".", suffix=".tmp", dir=folder) as marker:
        yield Expected(files, marker.name)


def _files_at(source: str) -> Iterator[str]:
    """Yield the files in a folder, or the one file that is `source` or holds it as a member."""
    for parent, _, names in os.walk(source):
        yield from (os.path.join(parent, name) for name in names if not storage.is_hidden(name))
    while not os.path.exists(source):
        source = os.path.dirname(source)
    if os.path.isfile(source):
        yield source


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        with open(path, "rb") as file:  # A network file system asks its server on opening.
            found = os.fstat(file.fileno())
    except OSError:
        return None
    return found.st_size, int(found.st_mtime)


def inspect(expected: Expected, server: str, rows: Iterable[Any]) -> int:
    """Raise unless this executor has all that is `expected`. Return the cores of a task."""
    for _ in rows:  # Spark ends a Python process that leaves input unread.
        pass
    who = f"The executors of {server}"
    if _code_digest() != expected.code:
        raise DataprepError(
            f"{who} have another version of dataprep than this machine, for {sys.executable}. "
            "Install the same one on both, or ship it: see docs/clusters.md."
        )
    for path, stamp in expected.files.items():
        if (found := _stamp(path)) != stamp:
            problem = "have another file at" if found else "can't read"
            raise DataprepError(f"{who} {problem} {path}. {_REMEDY}")
    if expected.marker:
        folder = os.path.dirname(expected.marker)
        if not os.path.exists(expected.marker):
            raise DataprepError(f"{who} don't see the output's folder {folder}. {_REMEDY}")
        if not os.access(folder, os.W_OK):
            raise DataprepError(
                f"{who} run as user {os.getuid()}, who may not write to {folder}. Give that user "
                "access to the output, or use a URL such as s3://bucket/name."
            )
    task = TaskContext.get()
    assert task is not None
    return task.cpus()
