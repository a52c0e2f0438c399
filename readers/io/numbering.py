"""Finds the gaps among files that are numbered as in `train-00002-of-00008`."""

from __future__ import annotations

import collections
import fnmatch
import itertools
import re
from collections.abc import Iterable, Iterator

from readers.errors import DataprepError
from readers.io import storage

_NUMBERED = re.compile(r"(.*[-_./])([0-9]{2,9})(-of-([0-9]{2,9})(?![0-9])[^/]*)")


def check_numbering(paths: Iterable[str], pattern: str | None = None) -> None:
    """Refuse a gap among the files of a folder, or among those that a glob would have matched."""
    for path in _gaps(paths):
        if pattern is None or fnmatch.fnmatchcase(path, pattern.replace("**/", "*")):
            raise DataprepError(
                f"{path} is missing, so records would be. Restore it, or name the other files "
                "one by one, with --reader, to go without it."
            )


def check_named_files(paths: list[str], reader: str) -> None:
    """Refuse a gap among files that were named one by one, as when a shell expands a glob."""
    for path in itertools.islice(_gaps(paths), 1) if len(paths) > 1 else ():
        if not storage.is_file(path):
            raise DataprepError(
                f"{path} is missing, so records would be. Restore it, or pass --reader {reader} "
                "to read just the files that you named."
            )


def _gaps(paths: Iterable[str]) -> Iterator[str]:
    series: dict[tuple[str, int, str, int], set[int]] = collections.defaultdict(set)
    for path in paths:
        if "-of-" in path and (match := _NUMBERED.fullmatch(path)):
            series[match[1], len(match[2]), match[3], int(match[4])].add(int(match[2]))
    for (before, digits, after, total), found in series.items():
        first = int(0 not in found and total in found)  # Most tools count from 0, some from 1.
        missing = (number for number in range(first, first + total) if number not in found)
        for number in itertools.islice(missing, 100_000):
            yield f"{before}{number:0{digits}}{after}"
