"""Errors about one record of a batch. `row` is that record's index in the batch."""

from __future__ import annotations

from readers.errors import CorruptDataError, DataprepError


class RowError(DataprepError):
    """One row can't be stored, or doesn't fit the schema that it is read with."""

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = int(row)


class MalformedExample(RowError, CorruptDataError):
    """A record's bytes break the protobuf format."""


def malformed(problem: str, row: int = 0) -> MalformedExample:
    """Make the error for a record whose bytes are not an Example."""
    return MalformedExample(
        f"A record is not a valid tf.train.Example: {problem}. "
        "If the dataset holds another format, read its records as bytes.",
        row,
    )


def misfit(name: str, problem: str, row: int = 0) -> RowError:
    """Make the error for a record whose feature `name` contradicts the schema."""
    return RowError(
        f"Feature {name!r} doesn't fit the schema: {problem}. "
        "Use a schema that describes all the records.",
        row,
    )
