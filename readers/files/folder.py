"""Files as they lie in folders."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from readers.errors import UnreadableFileError
from readers.files.base import FileReader, Loader
from readers.files.listing import Listing, Member, encode_name
from readers.io import storage


class _FolderLoader(Loader):
    """A member's `path` is the folder that its name starts from."""

    def _read(self, member: Member) -> bytes:
        path = storage.join(member.path, member.name)
        try:
            return storage.read_bytes(path)
        except (FileNotFoundError, PermissionError) as error:
            # With the whole folder gone, as with a lost mount, the file is not at fault.
            if not storage.is_folder(member.path):
                raise
            raise UnreadableFileError(f"{path} can't be read: {error.strerror}.") from None


class FolderReader(FileReader):
    """Every file below folders, and loose files.

    One folder's files are named from inside it. Otherwise a name starts with its folder's own,
    so that `cats/ dogs/` and `*/*.jpg` keep their classes.
    """

    loader = _FolderLoader

    def _find_sources(self, paths: list[str]) -> list[str]:
        self._paths = paths
        self._files: dict[str, list[storage.FileInfo]] = {}
        for path in paths:
            if storage.is_folder(path):
                self._files.setdefault(path, []).extend(storage.walk(path))
            else:
                self._files.setdefault(storage.parent(path), []).append(storage.info(path))
        return list(self._files)

    def scan(self, source: str, listing: Listing, spool: Callable[[], str]) -> None:
        listing.path = top = source if self._paths == [source] else storage.parent(source)
        for file in self._files[source]:
            name = file.path[len(top) :].lstrip("/")
            if self._admit(listing, encode_name(name)):
                listing.add(encode_name(name), 0, file.size)

    def _stamped_files(self) -> Iterable[storage.FileInfo]:
        return (file for files in self._files.values() for file in files)
