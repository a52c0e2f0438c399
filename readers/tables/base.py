"""The base of all table readers, which selects columns and turns batches into rows."""

from __future__ import annotations

import collections
import difflib
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from readers.base import Metadata, Reader, Task
from readers.errors import DataprepError
from readers.options import parse_flag, parse_list


class TableReader(Reader):
    """A reader of rows. Subclasses write `create_shards`, `source_schema` and `read_batches`.

    Args:
        columns: The columns to serve, in this order. By default all are served.
        as_vector: Whether `read_records` gives each row as one float32 vector, as ElasticDL does,
            instead of as a dict. Batches keep their types either way.
    """

    def __init__(
        self, *, columns: str | Sequence[str] | None = None, as_vector: bool | str = False
    ) -> None:
        self.columns = None if columns is None else parse_list(columns)
        self.as_vector = parse_flag("as_vector", as_vector)
        if self.columns is not None and (not self.columns or repeated(self.columns)):
            raise DataprepError(f"columns must name one or more columns, each once: {columns!r}.")

    @abstractmethod
    def source_schema(self) -> pa.Schema:
        """Return the source's columns, selected or not. This is called often, so cache it."""

    @abstractmethod
    def read_batches(self, task: Task) -> Iterator[pa.RecordBatch]:
        """Yield the rows of a task, in batches that have `self.schema`."""

    @property
    def schema(self) -> pa.Schema:
        """The Arrow schema of the selected columns."""
        source = self.source_schema()
        if self.columns is None:
            return source
        check_columns(self.columns, source.names)
        return pa.schema([source.field(name) for name in self.columns])

    @property
    def metadata(self) -> Metadata:
        return Metadata.of_table(self.schema)

    def read_records(self, task: Task) -> Iterator[Any]:
        for batch in self.read_batches(task):
            if self.as_vector:
                yield from to_vectors(batch)
                continue
            # Python objects take many times the room of Arrow's, so few are made at once.
            for start in range(0, batch.num_rows, 1024):
                yield from batch.slice(start, 1024).to_pylist()


def to_vectors(batch: pa.RecordBatch) -> np.ndarray:
    """Convert a batch to a float32 matrix with one row for each record. A null becomes NaN."""
    matrix = np.empty((batch.num_rows, batch.num_columns), np.float32)
    for index, (name, column) in enumerate(zip(batch.schema.names, batch.columns, strict=True)):
        try:
            values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            with np.errstate(over="raise"):
                matrix[:, index] = values
        except (pa.ArrowException, FloatingPointError) as error:
            raise DataprepError(
                f"Column {name!r} ({column.type}) doesn't fit a float32 vector: {error}. "
                "Leave it out with `columns`, or turn `as_vector` off."
            ) from None
    return matrix


def check_columns(wanted: Iterable[str], known: Sequence[str]) -> None:
    """Raise `DataprepError`, suggesting a close match, if a wanted column isn't among `known`."""
    names = set(known)
    for name in wanted:
        if name not in names:
            near = difflib.get_close_matches(name, known, 1)
            hint = f" Did you mean {near[0]!r}?" if near else ""
            listed = ", ".join(map(repr, known[:50])) + (", ..." if len(known) > 50 else "")
            raise DataprepError(f"There is no column {name!r}.{hint} The columns are: {listed}.")


def repeated(names: Iterable[str]) -> list[str]:
    """Return the names that occur more than once."""
    return [name for name, count in collections.Counter(names).items() if count > 1]
