"""Opens a dataset in a store with two requests, where telling any source's kind takes many."""

from __future__ import annotations

import glob
from dataclasses import dataclass

from readers.datasets.manifest import NAME, Manifest, is_marked, read_manifest
from readers.inventory.table_logs import LOG_NAMES
from readers.io import storage
from readers.io.urls import scheme_of

_FIRST_BYTES = 4 << 20


@dataclass(frozen=True)
class FoundDataset:
    """The path of a dataset or of one of its splits, with the manifest that was found there."""

    path: str
    root: str
    manifest: Manifest

    def __fspath__(self) -> str:
        return self.path


def find_dataset(path: str) -> FoundDataset | None:
    """Return the dataset or split at a normalized URL, or None if that takes a closer look.

    The closer look also reports whatever the store refused here.
    """
    is_plain = not glob.has_magic(path) and "@" not in path.removeprefix(storage.root_of(path))
    if not is_plain or scheme_of(path).lower() in ("", "http", "https"):
        return None
    try:
        if manifest := _manifest_in(path):
            may_be_table = not LOG_NAMES.isdisjoint(storage.names_in(path))
            return None if may_be_table else FoundDataset(path, path, manifest)
        root = storage.parent(path)
        manifest = _manifest_in(root) if root != path else None
    except Exception as error:  # Azure's client raises errors of its own.
        if isinstance(error, OSError) or hasattr(error, "status_code"):
            return None
        raise
    name = storage.basename(path)
    if manifest and any(shard.split == name for shard in manifest.shards):
        return FoundDataset(path, root, manifest)
    return None


def _manifest_in(folder: str) -> Manifest | None:
    path = storage.join(folder, NAME)
    try:
        data = storage.read_range(path, 0, _FIRST_BYTES)
    except storage.NO_SUCH_FILE:
        return None
    if not is_marked(data):
        return None
    return Manifest.from_bytes(data, path) if len(data) < _FIRST_BYTES else read_manifest(folder)
