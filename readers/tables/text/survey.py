"""Runs the survey of a text table, in this process or over groups of files in parallel."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Generic, Self, TypeVar

import pyarrow as pa

from readers.inventory.stored import StoredFile
from readers.tables.files import ParallelMap
from readers.tables.text.blocks import SurveyedBatch, TextFile

# Small files are surveyed together, since a column's first values cost the most.
_GROUP_BYTES = 8 << 20

T = TypeVar("T", bound=TextFile)


class Findings(ABC, Generic[T]):
    """What a survey has learned about the columns so far. It is pickled between processes."""

    @abstractmethod
    def begin_file(self, info: StoredFile) -> T:
        """Return a file with no blocks yet."""

    @abstractmethod
    def scan(self, file: T, limit: int | None) -> Iterator[SurveyedBatch | None]:
        """Survey one more file, at least up to row `limit`, and yield each batch once it is added.

        The batches are those of `in_batches`. None stands for one that `reuse` can't take.
        """

    @abstractmethod
    def merge(self, later: Self) -> bool:
        """Add the findings of later files. If the two disagree, change nothing and return False."""

    @abstractmethod
    def settle(self, files: list[T]) -> None:
        """Give the files the types that fit all values so far, or say why there are none."""

    @abstractmethod
    def reuse(self, file: T, batch: SurveyedBatch) -> pa.RecordBatch | None:
        """Return the rows that reading a settled file gives for a batch, if that is cheap."""

    def survey(self, info: StoredFile, limit: int | None) -> T:
        """Survey one more file, at least up to row `limit`."""
        for _ in self.scan(file := self.begin_file(info), limit):
            pass
        return file


F = TypeVar("F", bound=Findings[Any])


def survey_files(
    files: list[StoredFile], begin: Callable[[], F], run: ParallelMap | None, limit: int | None
) -> tuple[list[Any], F]:
    """Survey files, and return them with the combined findings. `begin()` makes empty findings.

    With `limit`, only as many files are surveyed as hold that many rows.
    """
    if run is None or limit is not None:
        return _survey_in_order(begin, files, limit)
    groups = list(group_small_files(files))
    results = dict(run(_survey_in_order, begin, groups))
    surveyed: list[Any] = []
    findings = begin()
    for number, group in enumerate(groups):
        own, found = results.pop(number)
        # Only a pass that knows the earlier files can name the line that is at odds with them.
        surveyed += own if findings.merge(found) else [findings.survey(f, None) for f in group]
    return surveyed, findings


def _survey_in_order(
    begin: Callable[[], F], files: list[StoredFile], limit: int | None = None
) -> tuple[list[Any], F]:
    surveyed, findings = [], begin()
    for info in files:
        surveyed.append(file := findings.survey(info, limit))
        if limit is not None and (limit := limit - file.first_rows[-1]) <= 0:
            break
    return surveyed, findings


def group_small_files(files: list[StoredFile]) -> Iterator[list[StoredFile]]:
    group, size = [], 0
    for file in files:
        group.append(file)
        if (size := size + file.size) >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
