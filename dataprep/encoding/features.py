"""Collects the schema of the records that a task writes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from readers.errors import DataprepError
from readers.schema import Feature, Schema, merge_schemas

# A feature's name, then the leading fields of its Feature: cheaper to build and to hash than one.
Description = tuple[Any, ...]
# Among the names that `--float32` takes, every feature.
ALL = "all"

_DESCRIPTIONS_REMEMBERED = 4096


class SchemaConflictError(DataprepError):
    """Two records disagree on a feature's type.

    Neither record is more wrong than the other, so `on_error="skip"` never skips this error.
    """

    kind = "schema"


def describe_schema(schema: Schema) -> tuple[Description, ...]:
    return tuple((name, *vars(feature).values()) for name, feature in schema.items())


def is_rounded(name: str, float32: Collection[str]) -> bool:
    """Return True if the option `float32` covers this feature, or the column that it is part of."""
    return any(one == ALL or f"{name}.".startswith(f"{one}.") for one in float32)


def round_schema(schema: Schema, float32: Collection[str]) -> Schema:
    """Declare the float64 features that the option `float32` covers as float32."""
    return {
        name: replace(f, dtype="float") if f.has_rest and is_rounded(name, float32) else f
        for name, f in schema.items()
    }


class SchemaBuilder:
    """Merges the features of a task's records into one schema.

    The cost of adding a record depends only on its own features, however many the others have.
    """

    def __init__(self) -> None:
        self._features: Schema = {}
        self._schemas = 0
        self._occurrences: Counter[str] = Counter()
        self._seen: set[tuple[Description, ...]] = set()

    def add_record(self, features: tuple[Description, ...]) -> None:
        """Add one record's features. A combination that was seen recently costs one lookup."""
        if features in self._seen:
            return
        if len(self._seen) >= _DESCRIPTIONS_REMEMBERED:
            self._seen.clear()
        self._seen.add(features)
        schema: Schema = {}
        for name, *fields in features:
            if name in schema:
                raise SchemaConflictError(
                    f"Two values would both be the feature {name!r}. Rename one."
                )
            schema[name] = Feature(*fields)
        self.add_schema(schema)

    def add_schema(self, schema: Schema) -> None:
        """Add the features of a batch of records.

        Raises:
            SchemaConflictError: A feature's type disagrees with that of earlier records.
        """
        for name, feature in schema.items():
            known = self._features.setdefault(name, feature)
            if known is not feature and known != feature:
                try:
                    self._features |= merge_schemas({name: known}, {name: feature})
                except DataprepError as error:
                    raise SchemaConflictError(str(error)) from None
        self._occurrences.update(schema.keys())
        self._schemas += 1

    def schema(self) -> Schema | None:
        """Return the merged schema, or None if nothing was added.

        A feature that some records lack is marked as nullable.
        """
        if not self._schemas:
            return None
        return {
            name: f
            if f.nullable or self._occurrences[name] == self._schemas
            else replace(f, nullable=True)
            for name, f in self._features.items()
        }
