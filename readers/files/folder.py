"""The reader of the files in folders."""

from __future__ import annotations

import os
from collections.abc import Iterator

import xxhash

from readers.base import Unit
from readers.files.base import FileReader
from readers.inventory import table_logs
from readers.inventory.listing import Member, Packing
from readers.inventory.scanning import SourceScanner
from readers.io import storage
from readers.io.stamps import stamp_of


class FolderReader(FileReader):
    """Serves every file below the given folders, and files that are named one by one.

    With a single folder, a file's name is its path inside that folder. Otherwise the name starts
    with its folder's own name, so that `cats/ dogs/` and `*/*.jpg` keep their classes.
    """

    kind = "folder"

    def _find_sources(self, paths: list[str]) -> list[str]:
        self._paths, folders = paths, set(self.folders)
        self._files: dict[str, list[storage.FileInfo]] = {}
        for path in paths:
            if path in folders:
                self._files.setdefault(path, []).extend(table_logs.walk(path))
            else:
                self._files.setdefault(storage.parent(path), []).append(storage.info(path))
        return list(self._files)

    def _root_of(self, source: str) -> str:
        """Return the folder to which the names of a source's files are relative."""
        return source if self._paths == [source] else storage.parent(source)

    def _stamped_files(self, source: str) -> Iterator[tuple[storage.FileInfo, int]]:
        """Yield each file of a source with its stamp, which is 0 if the file has since vanished."""
        for file in self._files[source]:
            try:
                yield file, stamp_of(file)
            except FileNotFoundError:
                yield file, 0

    def _scan(self, source: str, scanner: SourceScanner) -> None:
        root = self._root_of(source)
        for file, stamp in self._stamped_files(source):
            name = file.path[len(root) :].lstrip("/")
            scanner.add_loose(Member(name, root, stamp, file.size, Packing.LOOSE))

    def named_files(self) -> Iterator[tuple[str, storage.FileInfo]]:
        for source, files in self._files.items():
            start = len(self._root_of(source))
            yield from ((file.path[start:], file) for file in files)

    def source_units(self) -> list[Unit]:
        return list(map(self._unit, self.sources))

    def _unit(self, source: str) -> Unit:
        root, exact, outline = self._root_of(source), xxhash.xxh3_128(), xxhash.xxh3_128()
        for file, stamp in self._stamped_files(source):
            name = os.fsencode(file.path[len(root) :])
            exact.update(b"%b\0%d\0" % (name, stamp))
            outline.update(b"%b\0%d %b\0" % (name, file.size, file.stamp.encode()))
        return Unit(source, exact.hexdigest(), outline.hexdigest(), root=root)
