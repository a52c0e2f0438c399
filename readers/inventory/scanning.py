"""Lists the files of a source that the reader's options select, also inside nested archives."""

from __future__ import annotations

import codecs
import fnmatch
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from readers.errors import DataprepError
from readers.inventory import kinds
from readers.inventory.archives.tar import list_tar
from readers.inventory.archives.zip import list_zip
from readers.inventory.listing import (
    Admit,
    AdmitsAll,
    Listing,
    Member,
    Packing,
    Place,
    decode_name,
    encode_name,
    is_dot_file,
)
from readers.inventory.loader import Loader, copy_member, open_member
from readers.io import storage
from readers.io.compressed import check_inflation
from readers.io.limits import MAX_ARCHIVE_DEPTH
from readers.options import parse_flag, parse_list


@dataclass(frozen=True)
class FileSelection:
    """The reader options that choose which files are inputs.

    Attributes:
        nested: Whether archives inside the source are opened, and their files listed.
        members: Globs, one of which a file's name must match. With none, all files are taken.
        name_encoding: The encoding of the names that a zip doesn't mark as UTF-8.
        dot_files: Whether dot files and system files are taken too.
    """

    nested: bool = False
    members: tuple[str, ...] = ()
    name_encoding: str = "utf-8"
    dot_files: bool = False

    @classmethod
    def parse(
        cls,
        nested: bool | str = False,
        members: str | Sequence[str] = (),
        name_encoding: str = "utf-8",
        dot_files: bool | str = False,
    ) -> FileSelection:
        """Build a selection from options that may be text, as on the command line."""
        return cls(
            parse_flag("nested", nested),
            tuple(parse_list(members)),
            parse_encoding("name_encoding", name_encoding),
            parse_flag("dot_files", dot_files),
        )

    def changed(self) -> dict[str, Any]:
        """Return the options that differ from their defaults, by name."""
        return {k: value for k, value in vars(self).items() if value != getattr(FileSelection, k)}

    def reason_to_skip(self, name: bytes) -> str | None:
        """Return the reason under which a file is skipped, or None if it is selected."""
        if not self.dot_files:
            if is_dot_file(name):
                return "dot files"
            if kinds.is_junk(name):
                return "system files"
        if self.members and not matches(decode_name(name), self.members):
            return "files that `members` leaves out"
        return None

    def admits_all(self, names: list[bytes]) -> bool:
        """Return True if it is plain at one look that all these files are selected."""
        return not (self.members or is_dot_file(b"\0/".join(names)) or kinds.may_hold_junk(names))

    def admit(self, listing: Listing, name: bytes) -> bool:
        """Return True if a file is selected. Otherwise count it in `listing` as skipped."""
        if reason := self.reason_to_skip(name):
            listing.skipped[reason] += 1
        return reason is None


def parse_encoding(option: str, name: str) -> str:
    """Return the standard name of a text encoding, or raise an error that names `option`."""
    try:
        "".encode(name)
        return codecs.lookup(name).name.removesuffix("-sig")
    except LookupError:
        raise DataprepError(
            f"{option} must name a text encoding, such as utf-8, cp1252 or gbk; got {name!r}."
        ) from None


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Return True if a name matches one of the globs. A glob may leave out leading folders."""
    path = unicodedata.normalize("NFC", f"/{name}")
    globs = (unicodedata.normalize("NFC", one.removeprefix("./")) for one in patterns)
    return any(fnmatch.fnmatchcase(path, f"*/{one}") for one in globs)


class SourceScanner:
    """Fills the listing of one source.

    Args:
        spool: Returns the path of a new temporary file, for a copy of an archive that can't be read
            by offset where it lies.
        admit: Decides which files are listed, in place of `selection.admit`.
        admits_all: Spares `admit` the runs of names that it would take.
    """

    def __init__(
        self,
        listing: Listing,
        selection: FileSelection,
        spool: Callable[[], str],
        admit: Admit | None = None,
        admits_all: AdmitsAll = lambda names: False,
    ) -> None:
        self._listing, self._selection, self._spool = listing, selection, spool
        self._admit, self._admits_all = admit or selection.admit, admits_all
        self._outermost, self._unpacked = storage.FileInfo("", 0, ""), 0

    def add_archive(self, path: str, kind: str, folder: str = "") -> None:
        """List a tar or a zip. With `nested`, the files at its top get the prefix `folder`."""
        if not self._selection.nested:
            self._list_archive(path, None, kind, self._listing, self._admit)
            return
        self._outermost = storage.info(path)
        for member in self._members_of_archive(path, None, kind):
            is_at_top = "/" not in member.name.removeprefix("./")
            prefix = folder if is_at_top and not _is_archive(member.name) else ""
            self._add(member, prefix, path, 1, 0)

    def add_loose(self, member: Member) -> None:
        """List one file of a folder. With `nested`, list an archive's files in its place."""
        if self._selection.nested:
            path = storage.join(member.path, member.name)
            self._outermost, self._unpacked = storage.FileInfo(path, member.size, ""), 0
        self._add(member, "", member.path, 0, Loader.stamp(member))

    def _add(self, member: Member, prefix: str, holder: str, depth: int, stamp: int) -> None:
        """List a member, or the files inside it. `holder` names the archive or folder it is in."""
        name = prefix + member.name.removeprefix("./") if prefix else member.name
        kind = self._selection.nested and _is_archive(name) and kinds.kind_of_name(name)
        if not kind or is_dot_file(encode_name(name)):
            if self._admit(self._listing, encoded := encode_name(name)):
                self._listing.enter(Place(member.path, member.packing, stamp if depth else 0))
                self._listing.add(encoded, member.offset, member.size)
            return
        source = storage.join(holder, member.name)
        if depth == MAX_ARCHIVE_DEPTH:
            raise DataprepError(
                f"{source} is an archive inside {depth} others, and --nested reads "
                f"{MAX_ARCHIVE_DEPTH} deep. Unpack the outer ones first."
            )
        for inner in self._members_of_archive(source, member, kind):
            self._add(inner, f"{kinds.split_suffix(name)[0]}/", source, depth + 1, stamp)

    def _members_of_archive(
        self, source: str, archive: Member | None, kind: str
    ) -> Iterable[Member]:
        """Yield all the files of `archive`, or with None, those of the file at `source`."""
        listing = Listing(source)
        if archive is None or archive.packing == Packing.LOOSE:
            self._list_archive(source, None, kind, listing, _admit_all)
        else:
            if archive.packing == Packing.ZIPPED or kind == "zip":
                archive = copy_member(archive, self._spool())
            self._list_archive(source, archive, kind, listing, _admit_all)
        self._listing.skipped.update(listing.skipped)
        is_in_place = archive is not None and listing.places == [Place(source)]
        for member in listing.members():
            if archive is not None and is_in_place and archive.packing != Packing.LOOSE:
                yield member._replace(path=archive.path, offset=archive.offset + member.offset)
                continue
            # Each layer may keep within the limit on inflation, and all together still be a bomb.
            self._unpacked += member.size + 512
            check_inflation(self._outermost.path, self._outermost.size, self._unpacked)
            yield member

    def _list_archive(
        self,
        source: str,
        member: Member | None,
        kind: str,
        listing: Listing,
        admit: Admit,
    ) -> None:
        if kind == "zip":
            path = member.path if member else source
            list_zip(path, source, listing, admit, self._selection.name_encoding)
            return
        with open_member(member) if member else storage.open_read(source) as file:
            list_tar(file, source, listing, admit, self._spool, self._admits_all)


def _is_archive(name: str) -> bool:
    return kinds.kind_of_name(name) in kinds.ARCHIVES


def _admit_all(listing: Listing, name: bytes) -> bool:
    return True
