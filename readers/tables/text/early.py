"""Serves a text table's rows during its survey, so that the text is inflated and parsed once.

The rows come with the types that fit all values so far, and with a digest of those types. Only the
finished survey tells which digests were right. Rows with a right one are the very batches that
`read_batches` gives.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from readers.base import digest
from readers.errors import DataprepError
from readers.inventory.stored import StoredFile
from readers.tables import files
from readers.tables.files import FileTableReader, ParallelMap, conform
from readers.tables.text.blocks import SurveyedBatch, TextFile
from readers.tables.text.csv import CsvReader
from readers.tables.text.jsonl import JsonLinesReader
from readers.tables.text.lines import LinesReader
from readers.tables.text.survey import Findings

# A subclass may read its rows in another way.
READERS = (CsvReader, JsonLinesReader, LinesReader)

_Partition: TypeAlias = dict[str, pa.Scalar]
_Surveyed: TypeAlias = tuple[list[TextFile], Findings[Any]]


class EarlyBatch(NamedTuple):
    """Rows of a file whose survey is still going on.

    Attributes:
        start: The first row of the reader's task that these rows belong to.
        is_stream: Whether the file looks like one that can only be read from its start.
        types: The digest that `types_of` gives for the file, unless later values change a type.
        rows: None if these rows can't be had without reading them again.
    """

    path: str
    start: int
    is_stream: bool
    types: str = ""
    rows: pa.RecordBatch | None = None


def types_of(reader: FileTableReader[Any], path: str) -> str:
    """Return a digest of the types that a file is read with, once the table is surveyed."""
    plan = reader._plan
    return _digest_types(plan.files[path], plan.schema, plan.partitions[path])


def _digest_types(file: TextFile, schema: pa.Schema, partition: _Partition) -> str:
    columns = [[(field.name, str(field.type)) for field in one] for one in (schema, file.schema)]
    return digest([columns, file.parsing(), {key: repr(one) for key, one in partition.items()}])


def prepare_reading(
    reader: FileTableReader[Any],
    run: ParallelMap,
    use: Callable[[Iterator[EarlyBatch]], Any],
    on_used: Callable[[list[StoredFile], Any], None],
    ignored: Iterable[str] = (),
) -> None:
    """Survey the table as `reader.prepare(run)` does, and serve its rows meanwhile.

    Args:
        use: Takes the batches of some files in a worker. It must pickle.
        on_used: Gets those files and the result of `use`, in this process.
        ignored: The files whose rows aren't wanted.
    """

    def survey(plain: Any, begin: Any, groups: Any) -> Iterator[tuple[int, _Surveyed]]:
        try:
            partitions = reader.folders.values([file.path for file in reader.input_files()])
            start = _Start(plain(begin, groups[0], 1)[1])
        except DataprepError:  # The survey has its own order of errors.
            yield from run(plain, begin, groups)
            return
        shared = _EarlySurvey(reader, partitions, frozenset(ignored), plain, begin, use)
        items = ((group, start.findings) for group in groups)
        for number, (surveyed, used) in run(_EarlySurvey.run, shared, items):
            start.extend(number, surveyed[1])
            if used is not None:
                on_used(groups[number], used)
            yield number, surveyed

    reader.prepare(survey)


class _Start:
    """The findings of the table's start, from which each later group's survey goes on.

    So a group guesses the types of the whole table, even if it lacks a key or has only nulls.
    """

    def __init__(self, findings: Findings[Any]) -> None:
        self.findings, self._next = findings, 0
        self._waiting: dict[int, Findings[Any]] = {}

    def extend(self, number: int, findings: Findings[Any]) -> None:
        self._waiting[number] = findings
        while self._next in self._waiting:
            # An engine may be pickling `self.findings` on another thread.
            merged, later = copy.deepcopy((self.findings, self._waiting.pop(self._next)))
            if merged.merge(later):
                self.findings, self._next = merged, self._next + 1


class _EarlySurvey(NamedTuple):
    """What the workers share. `plain(begin, files)` is the survey that serves no rows."""

    reader: FileTableReader[Any]
    partitions: dict[str, _Partition]
    ignored: frozenset[str]
    plain: Callable[[Any, list[StoredFile]], _Surveyed]
    begin: Callable[[], Findings[Any]]
    use: Callable[[Iterator[EarlyBatch]], Any]

    def run(self, item: tuple[list[StoredFile], Findings[Any]]) -> tuple[_Surveyed, Any]:
        """Survey a group of files, and return that with the result of `use`, if it holds."""
        group, findings, surveyed = item[0], copy.deepcopy(item[1]), []

        def batches() -> Generator[EarlyBatch, None, None]:
            with contextlib.suppress(DataprepError):
                for info in group:
                    if info.path in self.ignored:
                        surveyed.append(findings.survey(info, None))
                        continue
                    yield from self._scan(findings, file := findings.begin_file(info))
                    info.check_unchanged()
                    surveyed.append(file)

        with contextlib.closing(batches()) as served:
            used = self.use(served)
        if len(surveyed) < len(group):  # An error's words must not depend on the earlier groups.
            return self.plain(self.begin, group), None
        return (surveyed, findings), used

    def _scan(self, findings: Findings[Any], file: TextFile) -> Iterator[EarlyBatch]:
        """Survey a file, and yield its batches that have rows."""
        start = first = size = 0
        for batch in findings.scan(file, None):
            if file.first_rows[-1] > file.first_rows[first]:
                # A task that begins with blocks of no rows skips them, and so has other batches.
                is_aligned = file.first_rows[first + 1] > start
                yield self._serve(findings, file, start, batch if is_aligned else None)
            first, size = len(file.sizes), size + sum(file.sizes[first:])
            if size >= files.TASK_BYTES:
                start, size = file.first_rows[-1], 0

    def _serve(
        self, findings: Findings[Any], file: TextFile, start: int, surveyed: SurveyedBatch | None
    ) -> EarlyBatch:
        path = file.info.path
        batch = EarlyBatch(path, start, not file.seekable and len(file.entries) == 1)
        if surveyed is None:
            return batch
        try:
            findings.settle([file])
            schema = self.reader.common_schema({path: file}, self.partitions)
            if (rows := findings.reuse(file, surveyed)) is None:
                return batch
            rows = conform(rows, schema, path, self.partitions[path])
        except DataprepError:  # Later values may settle what is ambiguous so far.
            return batch
        return batch._replace(types=_digest_types(file, schema, self.partitions[path]), rows=rows)
