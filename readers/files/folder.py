"""Files as they lie in folders."""

from __future__ import annotations

from collections.abc import Generator, Iterable

from readers import storage
from readers.files.base import FileReader, Loader
from readers.files.listing import Listing, Member, encode_name


class _FolderLoader(Loader):
    """A member's `path` is the folder that its name starts from."""

    def _read(self, member: Member) -> bytes:
        return storage.read_bytes(storage.join(member.path, member.name))


class FolderReader(FileReader):
    """Every file below folders, and loose files.

    One folder's files are named from inside it. Otherwise a name starts with its folder's own,
    so that `cats/ dogs/` and `*/*.jpg` keep their classes.
    """

    loader = _FolderLoader

    def _find_sources(self, paths: list[str]) -> list[str]:
        self._paths = paths
        self._files = self._walk()
        return list(self._files)

    def _walk(self) -> dict[str, list[storage.FileInfo]]:
        files: dict[str, list[storage.FileInfo]] = {}
        for path in self._paths:
            if storage.is_folder(path):
                files.setdefault(path, []).extend(storage.walk(path))
            else:
                files.setdefault(storage.parent(path), []).append(storage.info(path))
        return files

    def scan(self, source: str, spool: str | None = None) -> Generator[Member, None, Listing]:
        top = source if self._paths == [source] else storage.parent(source)
        listing = Listing(top)
        for file in self._files[source]:
            name = file.path[len(top) :].lstrip("/")
            if self._admit(listing, encode_name(name)):
                listing.add(encode_name(name), 0, file.size)
                yield Member(name, top, 0, file.size)
        return listing

    def _stamped_files(self) -> Iterable[storage.FileInfo]:
        return (file for files in self._files.values() for file in files)
