"""Recognises the splits that a source comes with, in folders or files named train, val or test."""

from __future__ import annotations

import collections
import logging
import re
from collections.abc import Collection, Iterable

from readers.errors import DataprepError
from readers.inventory.kinds import split_suffix

log = logging.getLogger("dataprep")

ORDER = ("train", "val", "dev", "test")

_WORD = (
    r"(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation)?)?)"
    r"|(?P<dev>dev)|(?P<test>test(?:ing)?))"
)
_FOLDER = re.compile(
    rf"(?:(?:seg|images?|imgs?)[-_ ])?{_WORD}[-_ ]?(?:\d+|images?|imgs?|set|data)?", re.IGNORECASE
)
_IN_FILE_NAME = re.compile(rf"(?<![a-z]){_WORD}(?![a-z])")


def split_of_folder(name: str) -> str | None:
    """Return the split that a folder's name states, as `Training` and `val2017` do, or None."""
    match = _FOLDER.fullmatch(name)
    return match.lastgroup if match else None


def split_of_file(path: str) -> str | None:
    """Return the split that a file's name states, as `trainLabels.csv` does, or None."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", split_suffix(path.rpartition("/")[2])[0]).lower()
    found = {match.lastgroup for match in _IN_FILE_NAME.finditer(words)}
    return found.pop() if len(found) == 1 else None


def split_folders(folders: Collection[str]) -> dict[str, str]:
    """Return the split of each split folder among the `folders` of files and their parents.

    A folder named `train` may also be a class of vehicles. It counts as a class if it holds files,
    other folders beside it do too, and none of those is named like another split.
    """
    children: dict[str, set[str]] = collections.defaultdict(set)
    for folder in folders:
        while folder:
            parent, _, name = folder.rpartition("/")
            children[parent].add(name)
            folder = parent
    found = {}
    for parent, names in children.items():
        paths = {name: f"{parent}/{name}" if parent else name for name in names}
        splits = {name: split for name in names if (split := split_of_folder(name))}
        has_classes = any(paths[name] in folders for name in names - splits.keys())
        is_alone = len(set(splits.values())) == 1
        for name, split in splits.items():
            if not (is_alone and has_classes and paths[name] in folders):
                found[paths[name]] = split
    return found


def splits_of_files(paths: Collection[str]) -> dict[str, str | None]:
    """Return the split of each table file or archive, from its folders or else its own name.

    Of the folders that all the paths share, only the innermost counts.
    """
    parts = [path.split("/")[:-1] for path in paths]
    shared = next(
        (depth for depth, names in enumerate(zip(*parts, strict=False)) if len(set(names)) > 1),
        min(map(len, parts), default=0),
    )

    def split_of(path: str, folders: list[str]) -> str | None:
        named = [split_of_folder(name.removeprefix("split=")) for name in folders]
        archives = (split_of_file(name) for name in folders[shared:] if "." in name)
        tries = (*named[shared:], split_of_file(path), *archives, *named[:shared][-1:])
        return next(filter(None, tries), None)

    return {path: split_of(path, folders) for path, folders in zip(paths, parts, strict=True)}


def shard_splits(paths: Collection[str]) -> dict[str, str]:
    """Return the split of each of a table's files. Refuse a file that is in no split."""
    splits = splits_of_files(paths)
    for path, split in splits.items():
        if split is None:
            raise in_no_split(path)
    return {path: split for path, split in splits.items() if split}


def in_no_split(name: str) -> DataprepError:
    """Build the error for a file that `--split folders` can't place."""
    return DataprepError(
        f"{name} is in no folder named train, val or test, so --split folders can't place it. "
        "Move it, or choose the files with a glob or the reader option members=PATTERN."
    )


def warn_of_split_folders(paths: Collection[str]) -> None:
    """Warn if the files of a table, which are about to be read as one, lie in several splits."""
    warn_of_merged_splits(filter(None, splits_of_files(paths).values()))


def warn_of_merged_splits(splits: Iterable[str]) -> None:
    if len(names := in_order(splits)) > 1:
        log.warning(
            "The source comes split into %s, which are read together. "
            "To keep them apart, convert with --split folders.",
            " and ".join(names),
        )


def in_order(splits: Iterable[str]) -> list[str]:
    """Return the distinct splits in the order train, val, dev, test."""
    return sorted(set(splits), key=ORDER.index)
