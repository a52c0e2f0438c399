"""Matches annotation rows to files by name, with or without the names' folders and suffixes."""

from __future__ import annotations

import collections
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from readers.errors import DataprepError
from readers.files.annotations.files import AnnotationFiles, FoundAnnotations
from readers.inventory.split_folders import split_of_file, split_of_folder
from readers.io import storage

if TYPE_CHECKING:
    import pyarrow as pa

    from readers.files.annotations.sheets import Sheet


class NamedInput(NamedTuple):
    """One file or sample. `files` are the names of a sample's files, or else just `name`."""

    source: str
    name: str
    split: str | None
    files: tuple[str, ...]


class Join:
    """The annotation rows of each file of a source.

    Attributes:
        unmatched: The counts of files with no row, and of rows with no file.
        without_row: The files that have no row.
        splits: By source and name, the split that a file's annotation file is named after.
        has_lists: Whether some file has several rows, which makes every feature a list.
        types: The type of each feature that the rows give.
        class_names: The values of a text label, in the order of their numbers.
    """

    def __init__(
        self,
        wanted: AnnotationFiles,
        found: Sequence[FoundAnnotations],
        files: Sequence[NamedInput],
        folder_classes: Collection[str],
    ) -> None:
        from readers.files.annotations.sheets import SourceNames, read_sheet

        index: dict[str, list[NamedInput]] = collections.defaultdict(list)
        for file in files:
            for ending in {one for form in _name_forms(file) for one in _path_endings(form)}:
                index[ending].append(file)
        whole = {_plain(name).rpartition("/")[2] for file in files for name in file.files}
        names = SourceNames(whole, index.keys(), set(folder_classes))
        sheets = [read_sheet(one.file, wanted, names) for one in found]
        self._matches: dict[tuple[str, str], tuple[Sheet, str]] = {}
        self.splits: dict[tuple[str, str], str] = {}
        without_file = 0
        for place, sheet in zip(found, sheets, strict=True):
            split = split_of_file(place.file.path)
            claims = _match_files(place, sheet, _candidates(place, sheet, index))
            without_file += sum(len(rows) for key, rows in sheet.rows.items() if key not in claims)
            for key, claimants in claims.items():
                for source, name, *_ in claimants:
                    if split:
                        self.splits[source, name] = split
                    earlier, _ = self._matches.setdefault((source, name), (sheet, key))
                    if earlier is not sheet:
                        raise DataprepError(
                            f"{name} has rows in {found[sheets.index(earlier)].file.path} and in "
                            f"{place.file.path}. Give --annotations a path that names one of them."
                        )
        if files and not self._matches:
            raise DataprepError(
                f"No row of {found[0].file.path} names a file of the source, such as "
                f"{files[0].name}. Check that it describes these files."
            )
        self.without_row = [file for file in files if file[:2] not in self._matches]
        self.unmatched = {
            "files with no row": len(self.without_row),
            "rows with no file": without_file,
        }
        self.has_lists = any(sheet.has_lists for sheet in sheets)
        self.types: dict[str, pa.DataType] = {}
        for sheet in sheets:
            self.types = sheet.types(self.has_lists) | self.types
        self._blank = dict.fromkeys(self.types)
        self.class_names = list(dict.fromkeys(n for sheet in sheets for n in sheet.class_names))
        if any(sheet.class_names not in ([], self.class_names) for sheet in sheets):
            self.class_names.sort(key=storage.natural_key)

    def of(self, source: str, name: str) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """Return the annotation rows of a file, and the features that they give it."""
        if (match := self._matches.get((source, name))) is None:
            return [], self._blank
        sheet, key = match
        return sheet.rows[key], self._blank | sheet.features(key, self.has_lists)


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name.removeprefix("./"))


def _name_forms(file: NamedInput) -> list[str]:
    """Return the names that may stand for a file or sample: whole ones, then without the suffix."""
    names = [_plain(name) for name in dict.fromkeys((*file.files, file.name))]
    stem, dot, suffix = names[0].rpartition(".")
    return [*names, stem] if dot and stem and "/" not in suffix else names


def _path_endings(name: str) -> Iterator[str]:
    """Yield a name with ever fewer leading folders: `a/b/c`, `b/c` and `c`."""
    while name:
        yield name
        name = name.partition("/")[2]


def _candidates(
    place: FoundAnnotations, sheet: Sheet, index: Mapping[str, list[NamedInput]]
) -> list[NamedInput]:
    """Return the files that a sheet may name, in time that depends on the sheet's size alone.

    `index` has the files under each ending of each form of their names.
    """
    found: dict[NamedInput, None] = {}
    for key in sheet.rows:
        beside = index.get(_plain(f"{place.folder}/{key}"), ()) if place.folder else ()
        endings = (index[ending] for ending in _path_endings(key) if ending in index)
        found.update(dict.fromkeys(beside or next(endings, ())))
    return list(found)


def _match_files(
    place: FoundAnnotations, sheet: Sheet, files: Sequence[NamedInput]
) -> dict[str, list[NamedInput]]:
    """Return the files that each name in the sheet stands for. Several differ only in suffix."""
    own_split = next(filter(None, map(split_of_folder, place.folder.split("/")[::-1])), None)
    files = [file for file in files if not own_split or file.split in (own_split, None)]
    claims: dict[str, list[NamedInput]] = collections.defaultdict(list)
    left = []
    for file in files:
        keys = (
            key for form in _name_forms(file) for key in _path_endings(form) if key in sheet.rows
        )
        if key := next(keys, None):
            claims[key].append(file)
        else:
            left.append(file)
    # The annotations may have more folders in their names than the source has.
    longer = collections.defaultdict(list)
    for key in sheet.rows.keys() - claims.keys() if left else ():
        for ending in _path_endings(key):
            longer[ending].append(key)
    for file in left:
        fitting = sorted({key for form in _name_forms(file) for key in longer.get(form, ())})
        if len(fitting) > 1:
            raise DataprepError(
                f"{file.name} could be {fitting[0]!r} or {fitting[1]!r} of {place.file.path}. "
                "Name the folder above as the source, so that the files' names tell them apart."
            )
        if fitting:
            claims[fitting[0]].append(file)
    return {key: _nearest_files(place, key, claimants) for key, claimants in claims.items()}


def _nearest_files(place: FoundAnnotations, key: str, files: list[NamedInput]) -> list[NamedInput]:
    """Narrow the files that match `key` to one folder, or refuse the key as ambiguous.

    Files beside the annotation file are preferred, and then files in the split that it is for.
    """
    if len(files) == 1:
        return files
    inside = f"{place.folder}/" if place.folder else ""
    split = split_of_file(place.file.path)
    for is_near in (
        lambda file: file.source == place.source and file.name.startswith(inside),
        lambda file: _plain(f"{inside}{key}") in _name_forms(file),
        lambda file: split is not None and file.split == split,
    ):
        files = list(filter(is_near, files)) or files
    folders = {(file.source, file.name.rpartition("/")[0]): file.name for file in files}
    if len(folders) > 1:
        first, second = (f"{name} of {source}" for (source, _), name in list(folders.items())[:2])
        raise DataprepError(
            f"{key!r} in {place.file.path} could be {first} or {second}. Put the folders into its "
            "names, or choose the files with a glob or the reader option members=PATTERN."
        )
    return files
