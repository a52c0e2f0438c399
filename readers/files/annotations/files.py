"""Finds the annotation files, which lie at a path of their own or among the source's files."""

from __future__ import annotations

import glob
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from readers.errors import DataprepError, UsageError
from readers.files.inputs import Census
from readers.inventory.listing import Member, path_of
from readers.inventory.scanning import matches
from readers.inventory.stored import StoredFile
from readers.io import storage
from readers.io.sources import expand_braces
from readers.options import parse_params


class FoundAnnotations(NamedTuple):
    """One annotation file. If it lies inside the source, `source` and `folder` say where."""

    file: StoredFile
    source: str | None = None
    folder: str = ""


@dataclass(frozen=True)
class AnnotationFiles:
    """The reader options about annotations.

    Attributes:
        patterns: The paths or globs that `--annotations` gave, with their braces expanded.
        stored: The files that they match on a disk or store. With none, they name source files.
        key: The column that holds the files' names. With None, the column is found by its values.
        label: The column that becomes the label.
        options: The options of the table reader that reads the annotations.
    """

    patterns: list[str]
    stored: list[storage.FileInfo]
    key: str | None
    label: str | None
    options: dict[str, Any]

    @classmethod
    def parse(
        cls,
        pattern: str | os.PathLike[str] | None,
        key: str | None,
        label: str | None,
        options: str | Mapping[str, object] | None,
    ) -> AnnotationFiles | None:
        """Check the options and look for the files. Return None if there is no `pattern`."""
        if pattern is None:
            if key or label or options:
                raise UsageError("The annotation_ reader options need --annotations.")
            return None
        texts = expand_braces([os.fspath(pattern)])
        paths = list(map(storage.normalize, texts))
        try:
            found = dict.fromkeys(one for path in paths for one in storage.expand(path))
            stored = [storage.info(one) for one in found if storage.is_file(one)]
        except DataprepError:  # It may be a name inside the source.
            stored = []
        if isinstance(options, str):
            options = parse_params("annotation_options", options)
        patterns = paths if storage.is_remote(paths[0]) else texts
        return cls(patterns, stored, key, label, dict(options or {}))

    def names(self, name: str) -> bool:
        """Return True if the source's file of this name is an annotation file."""
        return not self.stored and any(_fits(name, pattern) for pattern in self.patterns)

    def take_from(self, census: Census) -> list[FoundAnnotations]:
        """Return all the annotation files, and remove those in the source from its inputs."""
        outside = {file.path: FoundAnnotations(StoredFile(*file)) for file in self.stored}

        def is_wanted(member: Member) -> bool:
            return storage.join(member.path, member.name) in outside or self.names(member.name)

        inside, taken = {}, census.take(is_wanted, "annotation files")
        for source, member in taken:
            path = path_of(source, member)
            file = outside[path].file if path in outside else StoredFile.of(path, member)
            inside[path] = FoundAnnotations(file, source, member.name.rpartition("/")[0])
        missing = [p for p in self.patterns if not any(_fits(m.name, p) for _, m in taken)]
        if missing and not outside:
            raise DataprepError(
                f"--annotations {min(missing, key=os.path.exists)}: there is no such file, and no "
                "table of that name in the source. Check the path."
            )
        return list((outside | inside).values())


def _fits(name: str, pattern: str) -> bool:
    return matches(name, [pattern, glob.escape(pattern)])
