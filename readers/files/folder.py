"""The reader of the files in folders."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from readers.files.base import FileReader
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
                self._files.setdefault(path, []).extend(storage.walk(path))
            else:
                self._files.setdefault(storage.parent(path), []).append(storage.info(path))
        return list(self._files)

    def root_of(self, source: str) -> str:
        """Return the folder to which the names of a source's files are relative."""
        return source if self._paths == [source] else storage.parent(source)

    def stamped_files(self, source: str) -> Iterator[tuple[storage.FileInfo, int]]:
        """Yield each file of a source with its stamp, which is 0 if the file has since vanished."""
        for file in self._files[source]:
            try:
                yield file, stamp_of(file)
            except FileNotFoundError:
                yield file, 0

    def _scan(self, source: str, scanner: SourceScanner) -> None:
        root = self.root_of(source)
        for file, stamp in self.stamped_files(source):
            name = file.path[len(root) :].lstrip("/")
            scanner.add_loose(Member(name, root, stamp, file.size, Packing.LOOSE))

    def _source_files(self) -> Iterable[storage.FileInfo]:
        return (file for files in self._files.values() for file in files)
