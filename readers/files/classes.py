"""Finds the class that each folder stands for, and says when two class names are the same."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from readers.errors import DataprepError
from readers.files.pairing import MOST_PARTS, count_shared, is_part_name
from readers.inventory.split_folders import split_of_folder
from readers.wording import clean_name, first_few


class KnownClasses(NamedTuple):
    """The classes of the dataset that is added to or, if `is_stated`, those of `--classes`.

    `is_first` says that the source is the first of several that `--append` will bring together.
    """

    names: Sequence[str] = ()
    is_stated: bool = False
    is_first: bool = False


def check_case(names: Iterable[str], listed: Iterable[Collection[str]]) -> None:
    """Refuse two names that differ only in letter case, unless one of `listed` has both."""
    seen: dict[str, str] = {}
    lists = [set(one) for one in listed]
    for name in names:
        twin = seen.setdefault(name.casefold(), name)
        if twin != name and not any({twin, name} <= one for one in lists):
            raise DataprepError(
                f"The classes {twin!r} and {name!r} differ only in letter case. Spell them alike "
                "if they are one class, or list all classes with --classes if they are two."
            )


def classes_of_folders(
    folders: Iterable[str], splits: Collection[str], known: KnownClasses, *, is_whole: bool
) -> dict[str, str]:
    """Return the class of each folder that has one.

    The class is the innermost name in a folder's path, apart from the split folders `splits` and
    from the levels that are the same for all files. `is_whole` is False if only a source's first
    files were listed, among which a single class is likely.
    """
    paths = {folder: _path_without_splits(folder, splits) for folder in folders}
    first = count_shared(paths.values())
    last = count_shared(path[first:][::-1] for path in paths.values())
    classes = {f: path[-1 - last] for f, path in paths.items() if len(path) > first + last}
    names = set(map(clean_name, known.names))
    listed = {f: name for f, path in paths.items() for name in path if name in names}
    if not classes and (names or known.is_first or not is_whole):
        # One class on its own: a test set, or a folder that is appended.
        nearest = {f: n for f, path in paths.items() for n in path if not is_part_name(n)}
        return nearest | listed
    if not listed or names >= set(classes.values()):
        return classes
    if known.is_stated and listed.keys() >= classes.keys():
        return listed
    if not known.is_stated and names.isdisjoint(classes.values()):
        raise DataprepError(
            f"The dataset has the class {min(listed.values())!r}, and the source's classes are "
            f"at another level of folders: {first_few(sorted(set(classes.values())))}. Convert "
            "everything again with --overwrite."
        )
    return classes


def _path_without_splits(folder: str, splits: Collection[str]) -> list[str]:
    names = folder.split("/")
    kept = (name for at, name in enumerate(names, 1) if "/".join(names[:at]) not in splits)
    return [name for name in map(clean_name, kept) if name not in ("", ".")]


def check_class_folders(classes: Mapping[str, str], reader: str) -> None:
    """Refuse classes that lie inside each other, or that are named like the parts of a sample."""
    names = {name for name in classes.values() if not split_of_folder(name)}
    parts = [name.lower() for name in names if is_part_name(name)]
    # Among many classes, a "mask" and a "label" are just things.
    if "images" in parts or (0 < len(names) <= MOST_PARTS and len(parts) >= min(len(names), 2)):
        raise DataprepError(
            f"The folders {first_few(sorted(names))} don't look like classes. Name "
            "the classes with --classes, or choose the files with the reader option "
            "members=PATTERN. If they are parts of samples, name the folder that holds them all "
            "and pass --group-by-key, which needs a sample's files to have one stem. With "
            f"--reader {reader}, the folders are classes all the same."
        )
    for folder, name in classes.items():
        above = folder
        while above := above.rpartition("/")[0]:
            if classes.get(above, name) != name:
                raise DataprepError(
                    f"The class of the files in {folder} could be {name!r} or {classes[above]!r}, "
                    f"since {above} holds files too. List the classes with --classes."
                )
