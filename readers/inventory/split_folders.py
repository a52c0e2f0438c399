"""Recognises the splits that a source comes with, in folders or files named train, val or test."""

from __future__ import annotations

import collections
import enum
import re
from collections.abc import Collection, Iterable, Mapping

from readers.errors import DataprepError
from readers.inventory.kinds import split_suffix

ORDER = ("train", "val", "dev", "eval", "test")
# As the value of the option `split`, every side.
ALL = "all"

_WORD = (
    r"(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation)?)?)"
    r"|(?P<dev>dev)|(?P<eval>eval)|(?P<test>test(?:ing)?))"
)
_FOLDER = re.compile(
    rf"(?:(?:seg|images?|imgs?)[-_ ])?{_WORD}[-_ ]?(?:\d+|images?|imgs?|set|data)?", re.IGNORECASE
)
_IN_FILE_NAME = re.compile(rf"(?<![a-z]){_WORD}(?![a-z])")
# TFX writes these, with any name.
_NAMED_FOLDER = re.compile(r"Split-((?!index$)[a-z0-9][a-z0-9_-]{0,63})")


class OwnSplits(enum.Enum):
    """Whether a conversion keeps the splits that its source comes with."""

    ALWAYS = "every input must be in one"
    IF_SEVERAL = "they are kept if there are two or more"
    NEVER = "they are merged"

    def keeps(self, found: Collection[str]) -> bool:
        return self is OwnSplits.ALWAYS or (self is OwnSplits.IF_SEVERAL and len(found) > 1)


def split_of_folder(name: str) -> str | None:
    """Return the split that a folder's name states, as `Training` and `val2017` do, or None."""
    if named := _NAMED_FOLDER.fullmatch(name):
        return named[1]
    match = _FOLDER.fullmatch(name)
    return match.lastgroup if match else None


def split_of_file(path: str) -> str | None:
    """Return the split that a file's name states, as `trainLabels.csv` does, or None."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", split_suffix(path.rpartition("/")[2])[0]).lower()
    found = {match.lastgroup for match in _IN_FILE_NAME.finditer(words)}
    return found.pop() if len(found) == 1 else None


def without_split(name: str) -> str:
    """Return what the names of one table's sides share, such as `_2017.csv` of `val_2017.csv`."""
    return _IN_FILE_NAME.sub("", name.lower())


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
        # A partition such as host=dev.example.com has a dot too, and is no archive.
        archives = (split_of_file(n) for n in folders[shared:] if "." in n and "=" not in n)
        tries = (*named[shared:], split_of_file(path), *archives, *named[:shared][-1:])
        return next(filter(None, tries), None)

    return {path: split_of(path, folders) for path, folders in zip(paths, parts, strict=True)}


def shard_splits(splits: Mapping[str, str | None], own: OwnSplits) -> dict[str, str]:
    """Return the files' `splits` if they are to be kept, or else {}. Refuse a file in none."""
    if not own.keeps(in_order(filter(None, splits.values()))):
        return {}
    for path, split in splits.items():
        if split is None:
            raise in_no_split(path)
    return {path: split for path, split in splits.items() if split}


def in_no_split(name: str) -> DataprepError:
    """Build the error for a file outside the splits that a conversion keeps apart."""
    return DataprepError(
        f"{name} is in no folder named train, val or test, so it belongs to none of the splits. "
        "Move it, choose the files with a glob or the reader option members=PATTERN, or pass "
        "--split none to merge everything."
    )


def mixed_splits(reader: object) -> list[str]:
    """Return the splits that a reader would serve together unasked, or [] if there is only one."""
    if getattr(reader, "serves_all_splits", False):
        return []
    splits: list[str] = getattr(reader, "own_splits", list)()
    return splits if len(splits) > 1 else []


def check_one_split(reader: object, user: str) -> None:
    """Refuse to let `user`, such as a loader, mix a source's training data with its other data."""
    if splits := mixed_splits(reader):
        one = "Name the files or the folder of one"
        if hasattr(reader, "manifests"):
            one = f"Open one with split={'train' if 'train' in splits else splits[0]!r}"
        elif hasattr(reader, "partition_of_split"):
            one = f"Open one with partition={reader.partition_of_split(splits[0])!r}"
        raise DataprepError(
            f"The data has the splits {', '.join(splits)}, which {user} would mix. {one}, or "
            f"pass split={ALL!r} to read them together."
        )


def in_order(splits: Iterable[str]) -> list[str]:
    """Return the distinct splits in the order train, val, dev, eval, test, and then any others."""
    found = set(splits)
    return [name for name in ORDER if name in found] + sorted(found.difference(ORDER))
