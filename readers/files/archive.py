"""The readers of the files in tars and in zips."""

from __future__ import annotations

from readers.base import Unit
from readers.errors import DataprepError
from readers.files.base import FileReader
from readers.inventory import kinds, table_logs
from readers.inventory.scanning import SourceScanner
from readers.io import storage
from readers.io.numbering import check_numbering
from readers.wording import counted


class ArchiveReader(FileReader):
    """Serves the files in archives, which are named one by one or by the folder that holds them.

    With `nested` and several archives, the files at the top of each are put in a folder named after
    that archive.
    """

    def _find_sources(self, paths: list[str]) -> list[str]:
        self._folder_names: dict[str, str] = {}
        for path in paths:
            if path in self.folders:
                for file in self._archives_in(path):
                    self._folder_names[file] = file[len(path) + 1 :]
            elif len(paths) == 1:
                self._folder_names[path] = ""
            elif self._admit_archive(path):
                self._folder_names[path] = storage.basename(path)
        return list(self._folder_names)

    def _archives_in(self, folder: str) -> list[str]:
        """Return the archives below a folder, and count the other files as left out."""
        found, hidden = [], []
        for file in table_logs.walk(folder):
            name = file.path[len(folder) + 1 :]
            is_archive = kinds.kind_of_name(name) in kinds.ARCHIVES
            if storage.is_hidden(name) and not (is_archive and self.selection.dot_files):
                self._left_out["hidden files"] += 1
                hidden += [file.path] if is_archive and "/." not in f"/{name}" else []
            elif self._admit_archive(file.path):
                found.append(file.path)
        if hidden:
            raise DataprepError(
                f"{counted(len(hidden), 'archive')} would be left out for a name that starts with "
                f"_, such as {hidden[0]}. Pass the reader option dot_files=true to read such "
                "names too, or choose the archives with a glob."
            )
        check_numbering(found)
        return found

    def _admit_archive(self, path: str) -> bool:
        """Return False for a file that describes the archives, and count it as left out."""
        name = storage.basename(path)
        if kinds.is_beside_archives(name) or name == "_SUCCESS":
            self._left_out["files beside the archives"] += 1
            return False
        return True

    def named_files(self) -> list[tuple[str, storage.FileInfo]]:
        names = self._folder_names.items()
        return [(name or storage.basename(path), storage.info(path)) for path, name in names]

    def source_units(self) -> list[Unit]:
        return [Unit.of_file(file) for _, file in self.named_files()]

    def _scan(self, source: str, scanner: SourceScanner) -> None:
        kind = kinds.kind_of_name(source)
        name = self._folder_names[source]
        scanner.add_archive(
            source,
            kind if kind in kinds.ARCHIVES and len(self.sources) > 1 else self.kind,
            name and f"{kinds.split_suffix(name)[0]}/",
        )


class TarReader(ArchiveReader):
    """Serves the files in tars that are plain, or compressed with gzip, bzip2, xz or zstd."""

    kind = "tar"


class ZipReader(ArchiveReader):
    """Serves the files in zips."""

    kind = "zip"
