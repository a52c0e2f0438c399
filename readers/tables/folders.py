"""The `key=value` folders of a table: which of them are read, and the columns that they add."""

from __future__ import annotations

import contextlib
import glob
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

import pyarrow as pa

from readers.errors import DataprepError
from readers.inventory.kinds import kind_of_name
from readers.io import storage
from readers.tables.partitions import HIVE_NULL, PartitionFilter, Values

_INTEGER = re.compile("0|-?[1-9][0-9]{0,17}")
_FOLDERS_SAMPLED = 16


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
        return not self.wanted or self.enters(storage.parent(path))

    def enters(self, folder: str) -> bool:
        """Return False if `folder` is an unwanted partition, or lies in one."""
        if not self.wanted:
            return True
        if folder not in self._is_ruled_out:
            self._is_ruled_out[folder] = self.wanted.rules_out(_values_in(folder))
        return not self._is_ruled_out[folder]

    def leaves_out(self, path: str) -> bool:
        """Return True if a file or a folder belongs to an unwanted partition."""
        is_partition = "=" in storage.basename(path) and not kind_of_name(path)
        return not (self.enters(path) if is_partition else self.admits(path))

    def walk(self, folder: str) -> list[storage.FileInfo]:
        """List the files below a folder as `storage.walk` does, but enter no unwanted partition."""
        if not self.wanted:
            return storage.walk(folder)
        files, level = [], list(filter(self.enters, [folder]))
        with ThreadPoolExecutor(16) as pool:
            run = pool.map if storage.is_remote(folder) else map
            while level:
                found = list(run(self._look_in, level))
                files += [file for listed, _ in found for file in listed]
                level = [one for _, partitions in found for one in partitions if self.enters(one)]
        return sorted(files, key=lambda file: storage.natural_key(file.path))

    def _look_in(self, folder: str) -> tuple[list[storage.FileInfo], list[str]]:
        """Return the files below a folder that are in none of its partitions, and those folders."""
        if self.wanted.takes_whole(_values_in(folder)):
            return storage.walk(folder), []
        partitions, others = _children(folder)
        if not partitions or len(others) > _FOLDERS_SAMPLED:  # One listing is then cheaper.
            return storage.walk(folder), []
        files = []
        for path in others:
            if storage.is_file(path):
                files.append(storage.info(path))
            elif storage.is_folder(path):
                files += storage.walk(path)
            else:  # It is a broken link, which a walk refuses, or has just been deleted.
                return storage.walk(folder), []
        return files, partitions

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
        unread = [*self._unread(), *self._beside(folders, depth)]
        numeric = keys - self.text_keys - _text_keys(texts.values())
        unread += _sample_below(self._unread(), numeric)
        others = (_values_in(one, depth) for one in unread)
        self.text_keys = keys - (numeric - _text_keys(others))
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


def _children(folder: str) -> tuple[list[str], list[str]]:
    """Return the folders in `folder` that add a partition key, and the paths of all else in it."""
    keys, partitions, others = _values_in(folder).keys(), [], []
    for name in storage.names_in(folder):
        path = storage.join(folder, name)
        # A store is asked only about a name such as ds=1.csv, since each answer takes a request.
        may_be_file = kind_of_name(name) or not storage.is_remote(path)
        if _values_in(name).keys() - keys and (not may_be_file or storage.is_folder(path)):
            partitions.append(path)
        else:
            others.append(path)
    return partitions, others


def _sample_below(folders: list[str], keys: set[str]) -> list[str]:
    """Return the partitions below a few of the `folders` at each level, down to all the `keys`."""
    found: list[str] = []
    while above := sorted(one for one in folders if keys - _values_in(one).keys()):
        folders = []
        for folder in above[:: -(-len(above) // _FOLDERS_SAMPLED)]:
            with contextlib.suppress(PermissionError):  # A login may cover just the window.
                folders += _children(folder)[0]
        found += folders
    return found


def _text_keys(partitions: Iterable[Values]) -> set[str]:
    """Return the keys that have a value other than a plain integer or null."""
    return {
        key
        for values in partitions
        for key, value in values.items()
        if value is not None and not _INTEGER.fullmatch(value)
    }


def _values_in(folder: str, depth: int = 0) -> dict[str, str | None]:
    """Return the keys and values in a folder's path, after its first `depth` names."""
    pairs = (name.partition("=") for name in folder.split("/")[depth:])
    return {
        unquote(key): None if value == HIVE_NULL else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }
