"""Refuses sources that would be read twice, or that would read the output back in."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator

from readers.errors import DataprepError
from readers.io import storage


def _real(path: str) -> str:
    return path if storage.is_remote(path) else os.path.realpath(path)


def _holds(folder: str, path: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def lies_in(output: str, paths: Iterable[str]) -> bool:
    """Return True if one of the paths is the output, or is inside it."""
    real = _real(output)
    return any(_holds(real, _real(path)) for path in paths if os.path.isabs(path) or "://" in path)


def check_output_is_apart(
    output: str, folders: Iterable[str], *, may_be_one: bool, enters: Callable[[str], bool] = bool
) -> None:
    """Refuse an output inside a source folder, or inside one that a link in it leads to.

    `may_be_one` allows the folder itself, as when a dataset is rewritten in place. `enters`
    chooses the folders to look for links in.
    """
    real = _real(output)
    for folder in folders:
        if may_be_one and _real(folder) == real:
            continue
        for reached in _reached_from(folder, enters):
            if _holds(reached, real):
                raise DataprepError(
                    f"The output is inside the source {folder}, and would be read back in. "
                    "Put it elsewhere."
                )


def _reached_from(folder: str, enters: Callable[[str], bool]) -> Iterator[str]:
    """Yield the folder and the targets of its links to folders. The reader has refused loops."""
    yield _real(folder)
    if not storage.is_remote(folder):
        yield from (_real(one.path) for one in subfolders(folder, enters) if one.is_symlink())


def subfolders(folder: str, enters: Callable[[str], bool] = bool) -> Iterator[os.DirEntry[str]]:
    """Yield the folders below a local one that pass `enters`, even if empty. Links are followed."""
    waiting = list(filter(enters, [folder]))
    while waiting:
        with os.scandir(waiting.pop()) as entries:
            for entry in entries:
                if entry.is_dir() and enters(entry.path):
                    waiting.append(entry.path)
                    yield entry


def check_distinct(units: Iterable[str]) -> None:
    """Refuse a local file or folder that is reached by two names."""
    seen: dict[str, str] = {}
    for name in units:
        if os.path.isabs(name) and (first := seen.setdefault(_real(name), name)) != name:
            raise DataprepError(
                f"{first} and {name} are the same, through a link, so its records would be "
                "repeated. Name the sources with a pattern that leaves one of them out."
            )
