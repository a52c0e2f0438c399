"""Fingerprints the things that user code reads: files, folders, databases, modules and packages."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import importlib.util
import os
import re
import stat
from collections.abc import Iterable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

import xxhash

from readers.io import storage
from readers.io.stamps import stamp_of

# Values that aren't digests.
MISSING, UNSEEN = "missing", "unseen"

_MOST_BYTES_HASHED = 256 << 20


def path_digest(kind: str, path: str) -> str:
    """Fingerprint a "file", "folder", "database" or "module", or just what lies at a "path"."""
    try:
        if kind == "folder":
            names = sorted(name for name in os.listdir(os.fsencode(path)) if name != b"__pycache__")
            return xxhash.xxh3_128_hexdigest(b"/".join(names))
        status = os.stat(path)
        if kind == "path":
            return "folder" if stat.S_ISDIR(status.st_mode) else "file"
        if not stat.S_ISREG(status.st_mode):  # Reading a pipe would take its data.
            return UNSEEN
        if kind == "module" and path.endswith(".py"):
            return code_digest(Path(path).read_bytes())
        # SQLite keeps committed changes in this log until its last connection closes.
        if kind == "database" and os.path.isfile(log := f"{path}-wal") and os.path.getsize(log):
            return _database_digest(path, status.st_size, log)
        return _file_digest(path, status.st_size)
    except (OSError, ValueError):
        return MISSING


def _database_digest(path: str, size: int, log: str) -> str:
    """Hash an SQLite file as it will be once its log has been moved into it."""
    import sqlite3

    if size + (logged := os.path.getsize(log)) <= _MOST_BYTES_HASHED:
        uri = f"{Path(path).absolute().as_uri()}?mode=ro"
        with (
            contextlib.suppress(sqlite3.Error),
            contextlib.closing(sqlite3.connect(uri, timeout=1, uri=True)) as database,
        ):
            return xxhash.xxh3_128_hexdigest(database.serialize())
    return _file_digest(path, size) + _file_digest(log, logged)


def _file_digest(path: str, size: int) -> str:
    if size > _MOST_BYTES_HASHED:
        return str(path_stamp(path))
    with open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type,unused-ignore]


def path_stamp(path: str) -> int:
    """Return a number that changes with a local file or folder, or 0 if it is missing."""
    try:
        return stamp_of(storage.FileInfo(os.path.abspath(path), 0, ""))
    except (OSError, ValueError):
        return 0


@functools.lru_cache(maxsize=256)
def code_digest(source: bytes) -> str:
    """Hash Python source without its comments and its layout."""
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):  # Loading it reports that.
        source = ast.unparse(ast.parse(source)).encode(errors="surrogatepass")
    return xxhash.xxh3_128_hexdigest(source)


def find_module(name: str, path: Iterable[str]) -> ModuleSpec | None:
    """Find the module `name` as `import` would, but without running its packages."""
    top, *below = name.split(".")
    spec = PathFinder.find_spec(top, list(path))
    with contextlib.suppress(ImportError, ValueError):
        spec = spec or importlib.util.find_spec(top)  # An editable install has its own finder.
    for part in below:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return spec


def package_version(name: str, path: Iterable[str]) -> str:
    """Return the names and versions of the distributions that installed a top-level module.

    `importlib.metadata` would parse the list of files of every distribution, in each worker.
    """
    spec = find_module(name, path)
    place = spec and next(iter(spec.submodule_search_locations or ()), spec.origin)
    if not place or not (site := Path(place).parent).is_dir():
        return MISSING
    records = [entry for entry in site.iterdir() if entry.suffix in (".dist-info", ".egg-info")]
    owners = [one for one in records if one.stem.partition("-")[0].lower() == name.lower()]
    owners = owners or [one for one in records if _installs(one, name)]
    return " ".join(sorted(one.stem.lower() for one in owners)) or MISSING


def _installs(record: Path, name: str) -> bool:
    for listing in ("top_level.txt", "RECORD"):
        with contextlib.suppress(OSError):
            lines = b"\n" + (record / listing).read_bytes()
            return bool(re.search(rb"\n%b\b" % re.escape(name.encode()), lines))
    return False
