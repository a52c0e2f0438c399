"""Tells a source's inputs from the documents beside them, and from files of many records."""

from __future__ import annotations

import bisect
import collections
import re
import shlex
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from readers.errors import DataprepError
from readers.inventory import kinds
from readers.inventory.listing import Listing, Member, path_of
from readers.inventory.split_folders import in_no_split, without_split

_NOTE, _DOCUMENT, _SAMPLE = "note", "document", "sample"
# More documents than this are the data, whatever their names.
_MOST_DOCUMENTS = 16
_LABELS = re.compile(r"annot|instances|label|caption|metadata", re.IGNORECASE)


class _FileGroup(NamedTuple):
    """The files of one folder that have the same role and suffix.

    `role` is `_NOTE`, `_DOCUMENT`, `_SAMPLE`, or a kind such as "csv" or "tar".
    """

    source: str
    folder: str
    role: str
    suffix: str


class Census:
    """The files of finished listings, grouped by folder and role, for removing the non-inputs.

    The listings themselves change only when `apply` is called.
    """

    def __init__(self, listings: Mapping[str, Listing]) -> None:
        self.listings = listings
        # The names of the files that were removed though they may hold labels, with their roles.
        self._label_files: dict[str, str] = {}
        # Most files are plainly samples, and are only counted. The others' numbers are kept.
        self._plain: collections.Counter[tuple[str, str]] = collections.Counter()
        self._groups: dict[_FileGroup, array[int]] = collections.defaultdict(lambda: array("q"))
        self._reasons: dict[str, dict[int, str]] = collections.defaultdict(dict)
        self._plain_suffixes: collections.Counter[str] = collections.Counter()
        for source, listing in listings.items():
            plain: dict[tuple[str, str], int] = collections.defaultdict(int)
            for number, name in enumerate(listing.names()):
                folder, _, file = name.rpartition("/")
                _, dot, suffix = file.rpartition(".")
                if dot and kinds.is_plain_suffix(suffix):
                    plain[folder, suffix] += 1
                else:
                    self._groups[_FileGroup(source, folder, *_role_and_suffix(name))].append(number)
            for (folder, suffix), count in plain.items():
                self._plain[source, folder] += count
                self._plain_suffixes[suffix] += count

    def folders(self) -> set[tuple[str, str]]:
        """Return the source and name of each folder that still holds a file."""
        return {*self._plain, *(group[:2] for group in self._groups)}

    def apply(self) -> None:
        """Remove from the listings all the files that were marked for removal."""
        for source, reasons in self._reasons.items():
            self.listings[source].remove(reasons)
        # The files that stay have moved up in their listings.
        removed = {source: sorted(reasons) for source, reasons in self._reasons.items()}
        for group, numbers in self._groups.items():
            gone = removed.get(group.source, [])
            self._groups[group] = array("q", (n - bisect.bisect(gone, n) for n in numbers))

    def take(self, wanted: Callable[[Member], bool], reason: str) -> list[tuple[str, Member]]:
        """Remove the tables and documents that are `wanted`, and return each with its source."""
        taken = []
        for group, numbers in list(self._groups.items()):
            for number in numbers:
                if wanted(member := self.listings[group.source].member(number)):
                    self._reasons[group.source][number] = reason
                    taken.append((group.source, member))
            left = array("q", (n for n in numbers if n not in self._reasons[group.source]))
            self._groups[group] = left
            if not left:
                del self._groups[group]
        return taken

    def remove_containers(self, reader: str) -> None:
        """Refuse archives, tables and shards among the files, but only remove a few tables."""
        whole = f"or pass --reader {reader} to store each file whole, as one record"
        for group in self._groups_with(kinds.ARCHIVES):
            raise DataprepError(
                f"{self._first_path(group)} is an archive among the source's files. Pass "
                "--nested to read the files in it, leave it out with the reader option "
                f"members=PATTERN, {whole}."
            )
        total = (
            self._plain.total()
            + self._count(self._groups)
            - self._count(self._groups_with([_NOTE]))
        )
        if total == 1:
            for group in self._groups:
                if group.role in kinds.UNREAD_ALONE:
                    problem = kinds.unread_problem(self._first_path(group), group.role)
                    raise DataprepError(f"{problem}, {whole}.")
        for group in self._groups_with([*kinds.UNREAD, "dataset"]):
            self._refuse(group, f"leave it out with the reader option members=PATTERN, {whole}")
        groups = self._groups_with(kinds.TABLES)
        count = self._count(groups)
        samples = (
            total - count - min(self._count(self._groups_with([_DOCUMENT])), 1 if count else 0)
        )
        if groups and count >= max(samples, 2 if samples else 1):
            self._refuse(max(groups, key=lambda group: len(self._groups[group])), whole)
        labels = [g for g in self._groups_with([_DOCUMENT]) if g.suffix == "json"]
        if self._count(labels) <= min(_MOST_DOCUMENTS, self._plain.total() - 1):
            groups += [group for group in labels if _LABELS.search(self._first_member(group).name)]
        self._label_files |= {m.name: group.role for group in groups for m in self._members(group)}
        self._remove(groups, "tables among the files")

    def remove_documents(self) -> None:
        """Remove READMEs, and the other documents that lie above the folders of the data."""
        notes = self._groups_with([_NOTE])
        data = [group for group in self._groups if group.role != _NOTE]
        above = set()
        for source, folder in {*self._plain, *(group[:2] for group in data)}:
            while folder and (source, folder := folder.rpartition("/")[0]) not in above:
                above.add((source, folder))
        suffixes = {group.suffix for group in data if group[:2] not in above}
        documents = [
            group
            for group in self._groups_with([_DOCUMENT])
            if group[:2] in above and group[:2] not in self._plain and group.suffix not in suffixes
        ]
        notes = [group for group in notes if group[:2] in above or group.suffix not in suffixes]
        total = self._plain.total() + self._count(data)
        if total and self._count(notes) <= max(_MOST_DOCUMENTS, total):
            self._remove(notes, "READMEs and other documents")
        # Each class of Tiny ImageNet has a list of boxes above its images.
        if self._count(documents) <= _MOST_DOCUMENTS + len(documents):
            names = (member.name for group in documents for member in self._members(group))
            self._label_files |= {n: _NOTE for n in names if _LABELS.search(n.rpartition("/")[2])}
            self._remove(documents, "READMEs and other documents")

    def remove_unsplit(self, has_split: Callable[[str, str], bool]) -> None:
        """Remove the documents and tables that are in no split. Refuse any other file in none."""
        outside = [group for group in self._groups if not has_split(*group[:2])]
        side_files = [group for group in outside if group.role in (_NOTE, _DOCUMENT, *kinds.TABLES)]
        if self._count(side_files) <= _MOST_DOCUMENTS and len(side_files) < len(self._groups) + len(
            self._plain
        ):
            self._remove(side_files, "files in no split")
        for source, folder in sorted(self.folders()):
            if not has_split(source, folder):
                members = enumerate(self.listings[source].members())
                left = (m for number, m in members if number not in self._reasons[source])
                member = next(m for m in left if m.name.rpartition("/")[0] == folder)
                raise in_no_split(path_of(source, member))

    def _refuse(self, group: _FileGroup, whole: str) -> None:
        """Raise the error for files of many records. `whole` says how to store them whole."""
        path = self._first_path(group)
        if group.role in kinds.UNREAD:
            raise DataprepError(f"{kinds.unread_problem(path, group.role)}, {whole}.")
        if group.role == "dataset":
            raise DataprepError(f"{path} holds records. Unpack it and name it alone, {whole}.")
        raise DataprepError(
            f"{path} is a table, among files of other kinds or in a folder that may be its class. "
            f"Pass --reader {group.role} to read the tables' rows, {whole}."
        )

    def check_records(self, reader: str, classes: Mapping[str, str]) -> None:
        """Refuse files that, with no hook and no annotations, would not make whole records.

        `classes` holds the class of each folder that has one.
        """
        whole = f"pass --reader {reader} to store each file whole, as one record"
        others = (member for group in self._groups for member in self._members(group))
        endings = collections.Counter({f".{s}": n for s, n in self._plain_suffixes.items()})
        endings.update("".join(PurePosixPath(member.name).suffixes[-2:]) for member in others)
        media = {ending for ending in endings if kinds.split_suffix(ending)[1] in kinds.MEDIA}
        only_media = f"the reader option members={','.join(f'*{one}' for one in sorted(media))}"
        are_labelled = all(folder in classes for _, folder in self.folders())
        unused = [n for n, role in self._label_files.items() if role != _NOTE or not are_labelled]
        if unused and self.folders():
            name = max(unused, key=lambda name: bool(_LABELS.search(name)))
            raise DataprepError(
                f"{name} lies among the files, and may hold their labels. Join it with "
                f"--annotations {_pattern_for(name, unused)}, leave it out with "
                f"{only_media if media else 'the reader option members=PATTERN'}, or {whole}."
            )
        if media and (texts := self._groups_with([_DOCUMENT])):
            texts.sort(key=lambda group: group[:2] not in self._plain)  # Those beside media first.
            names = [self._first_member(group).name for group in texts]
            raise DataprepError(
                f"{names[0]} lies among {min(media)} files, and may describe them. Join it with "
                f"--annotations {_pattern_for(names[0], names)}, pair the files by name with "
                f"--group-by-key, leave it out with {only_media}, or {whole}."
            )
        has_classes = any("=" not in name for name in classes.values())
        if 2 * sum(map(endings.__getitem__, media)) < endings.total() and not has_classes:
            source, member = next(
                (source, member)
                for source, listing in self.listings.items()
                for member in listing.members()
                if kinds.split_suffix(member.name)[1] not in kinds.MEDIA
            )
            raise DataprepError(
                f"{path_of(source, member)} is no picture, sound or video, and lies in no class "
                "folder, so it may hold many records or a part of one. Give a hook that reads it, "
                f"pass --reader csv or --reader lines if it is text, or {whole}."
            )

    def _groups_with(self, roles: Iterable[str]) -> list[_FileGroup]:
        wanted = set(roles)
        return [group for group in self._groups if group.role in wanted]

    def _count(self, groups: Iterable[_FileGroup]) -> int:
        return sum(len(self._groups[group]) for group in groups)

    def _members(self, group: _FileGroup) -> Iterator[Member]:
        return map(self.listings[group.source].member, self._groups[group])

    def _first_member(self, group: _FileGroup) -> Member:
        return next(self._members(group))

    def _first_path(self, group: _FileGroup) -> str:
        return path_of(group.source, self._first_member(group))

    def _remove(self, groups: Iterable[_FileGroup], reason: str) -> None:
        for group in groups:
            self._reasons[group.source] |= dict.fromkeys(self._groups.pop(group), reason)


def _pattern_for(name: str, names: Iterable[str]) -> str:
    """Return what to type after `--annotations` for `name` and the like of it among `names`."""
    file = name.rpartition("/")[2]
    others = [other.rpartition("/")[2] for other in names if other != name]
    sides = sorted({file, *(one for one in others if without_split(one) == without_split(file))})
    if len(sides) > 1:
        return shlex.quote(f"{{{','.join(sides)}}}")
    ending = f".{file.partition('.')[2]}"
    is_series = ending.count(".") > 1 and any(other.endswith(ending) for other in others)
    return shlex.quote(file if file in others else f"*{ending}" if is_series else name)


def _role_and_suffix(name: str) -> tuple[str, str]:
    suffix = kinds.split_suffix(name)[1]
    if kinds.is_note(name):
        return _NOTE, suffix
    return kinds.kind_of_name(name) or (_DOCUMENT if suffix in kinds.DOCUMENTS else _SAMPLE), suffix
