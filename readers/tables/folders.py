"""The `key=value` folders of a table: which of them are read, and the columns that they add."""

from __future__ import annotations

import contextlib
import glob
import itertools
import re
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

import pyarrow as pa

from readers.errors import DataprepError
from readers.io import storage
from readers.tables.partitions import HIVE_NULL, PartitionFilter

_INTEGER = re.compile("0|-?[1-9][0-9]{0,17}")


class PartitionFolders:
    """The partition folders below some sources, of which `wanted` chooses the ones to read.

    Attributes:
        text_keys: The keys whose columns are text. The others are int64.
    """

    def __init__(self, sources: Sequence[str], wanted: PartitionFilter | None = None) -> None:
        self.sources, self.wanted = sources, wanted or PartitionFilter()
        self.text_keys: set[str] = set()
        self._is_ruled_out: dict[str, bool] = {}

    def admits(self, path: str) -> bool:
        """Return False if the folders above `path` show that it lies in an unwanted partition."""
        if not self.wanted:
            return True
        folder = storage.parent(path)
        if folder not in self._is_ruled_out:
            self._is_ruled_out[folder] = self.wanted.rules_out(_values_in(folder))
        return not self._is_ruled_out[folder]

    def choose(self, paths: Sequence[str]) -> set[str]:
        """Return the data files that lie in the wanted partitions."""
        if not self.wanted:
            return set(paths)
        values = {path: _values_in(storage.parent(path)) for path in paths if self.admits(path)}
        values |= {folder: _values_in(folder) for folder in self._unread()}
        return set(self.wanted.choose(", ".join(self.sources[:3]), values))

    def values(
        self, paths: Sequence[str], base: str | None = None
    ) -> dict[str, dict[str, pa.Scalar]]:
        """Return each file's values from the folders below `base` or the sources' common folder.

        A key is int64 if all its values are integers. Folders that aren't read count too, so that
        the type doesn't depend on the window.
        """
        depth = base.rstrip("/").count("/") + 1 if base else self._common_depth()
        folders = set(map(storage.parent, paths))
        texts = {folder: _values_in(folder, depth) for folder in folders}
        keys = {key for values in texts.values() for key in values}
        others = (
            _values_in(one, depth) for one in (*self._unread(), *self._beside(folders, depth))
        )
        self.text_keys = keys & self.text_keys.union(
            key
            for values in itertools.chain(texts.values(), others)
            for key, value in values.items()
            if value is not None and not _INTEGER.fullmatch(value)
        )
        types = {key: pa.string() if key in self.text_keys else pa.int64() for key in keys}
        typed = {
            folder: {
                key: pa.scalar(text, pa.string()).cast(types[key]) for key, text in one.items()
            }
            for folder, one in texts.items()
        }
        return {path: typed[storage.parent(path)] for path in paths}

    def _unread(self) -> list[str]:
        return [folder for folder, is_out in self._is_ruled_out.items() if is_out]

    def _common_depth(self) -> int:
        """Count the names that begin all the sources' paths, up to the first pattern."""
        fixed = [
            list(itertools.takewhile(lambda name: not glob.has_magic(name), source.split("/")))
            if glob.has_magic(source) and not (storage.is_file(source) or storage.is_folder(source))
            else source.split("/")
            for source in self.sources
        ]
        levels = zip(*fixed, strict=False)
        return len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))

    def _beside(self, folders: set[str], depth: int) -> Iterator[str]:
        """Yield the neighbours of the partition folders that a list or a pattern picked."""
        walked, parents = set(self.sources), set()
        for names in (folder.split("/") for folder in folders):
            for level in range(depth, len(names)):
                if (parent := "/".join(names[:level])) in walked:
                    break
                if "=" in names[level]:
                    parents.add(parent)
        for parent in parents:
            with contextlib.suppress(PermissionError, DataprepError):  # Not all stores can list.
                yield from (storage.join(parent, name) for name in storage.names_in(parent))


def _values_in(folder: str, depth: int = 0) -> dict[str, str | None]:
    """Return the keys and values in a folder's path, after its first `depth` names."""
    pairs = (name.partition("=") for name in folder.split("/")[depth:])
    return {
        unquote(key): None if value == HIVE_NULL else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }
