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
# In a description, the dtype of Python's own floats. The schema calls them "double".
PLAIN_FLOAT = "plain float"

_DESCRIPTIONS_REMEMBERED = 4096


class SchemaConflictError(DataprepError):
    """Two records disagree on a feature's type.

    Neither record is more wrong than the other, so `on_error="skip"` never skips this error.
    """

    kind = "schema"


def describe_schema(schema: Schema, *, plain_floats: bool = False) -> tuple[Description, ...]:
    """Turn a schema into descriptions. Set `plain_floats` if its float64s were Python floats."""
    return tuple(
        (
            name,
            *vars(replace(f, dtype=PLAIN_FLOAT) if plain_floats and is_narrowed(f) else f).values(),
        )
        for name, f in schema.items()
    )


def is_narrowed(feature: Feature) -> bool:
    """Return True if the feature's float64 values were rounded to float32."""
    return feature.dtype == "double" and feature.kind == "float"


class SchemaBuilder:
    """Merges the features of a task's records into one schema.

    The cost of adding a record depends only on its own features, however many the others have.

    Attributes:
        narrowed: The names of the features that were rounded from float64, as an ordered set.
        plain_floats: The names of the features whose values were Python floats.
    """

    def __init__(self) -> None:
        self.narrowed: dict[str, None] = {}
        self.plain_floats: set[str] = set()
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
        for name, kind, dtype, *rest in features:
            if name in schema:
                raise SchemaConflictError(
                    f"Two values would both be the feature {name!r}. Rename one."
                )
            if dtype == PLAIN_FLOAT:
                dtype = "double"
                self.plain_floats.add(name)
            schema[name] = Feature(kind, dtype, *rest)
        self.add_schema(schema)

    def add_schema(self, schema: Schema, inherited: Collection[str] = ()) -> None:
        """Add the features of a batch of records.

        The `inherited` features were copied from another dataset. This conversion did not round
        them, so they are left out of `narrowed`.

        Raises:
            SchemaConflictError: A feature's type disagrees with that of earlier records.
        """
        for name, feature in schema.items():
            if is_narrowed(feature) and name not in inherited:
                self.narrowed[name] = None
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
