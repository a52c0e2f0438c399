"""What the features of a dataset's Examples are, and how two such descriptions combine."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from readers.errors import DataprepError

KINDS = ("int64", "float", "bytes")


@dataclass(frozen=True)
class Feature:
    """One feature of an Example.

    kind: the list that stores it, one of `KINDS`; None while only untyped empty lists were seen.
    dtype: the type of a value before it was stored, as pyarrow prints it ("bool", "int32",
        "double", "string", "timestamp[us, tz=UTC]"); None when unknown or mixed.
    shape: () for one value, (None,) for a list of any length, (28, 28) for an array.
    nullable: whether some record lacks the feature.
    """

    kind: str | None
    dtype: str | None = None
    shape: tuple[int | None, ...] = ()
    nullable: bool = False

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "shape": list(self.shape)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Feature:
        return cls(**{**stored, "shape": tuple(stored["shape"])})


Schema = dict[str, Feature]


def schema_to_json(schema: Schema | None) -> dict[str, Any] | None:
    return None if schema is None else {name: f.to_json() for name, f in schema.items()}


def schema_from_json(stored: Mapping[str, Any] | None) -> Schema | None:
    return None if stored is None else {name: Feature.from_json(f) for name, f in stored.items()}


def merge_schemas(earlier: Schema, later: Schema) -> Schema:
    """The schema of both sets of records together. Neither set may be empty."""
    merged = {}
    for name, feature in (earlier | later).items():
        if name in earlier and name in later:
            merged[name] = _merge_features(name, earlier[name], later[name])
        else:
            merged[name] = replace(feature, nullable=True)
    return merged


def _merge_features(name: str, a: Feature, b: Feature) -> Feature:
    if a == b:
        return a
    if a.kind and b.kind and a.kind != b.kind:
        raise DataprepError(
            f"Feature {name!r} is {a.kind} in earlier records and {b.kind} here. "
            "A feature keeps one type: convert it to one in the hook."
        )
    if not a.kind or not b.kind:
        dtype = a.dtype if a.kind else b.dtype
    else:
        dtype = a.dtype if a.dtype == b.dtype else None
    shape: tuple[int | None, ...] = (None,)
    if len(a.shape) == len(b.shape):
        shape = tuple(x if x == y else None for x, y in zip(a.shape, b.shape, strict=True))
    return Feature(a.kind or b.kind, dtype, shape, a.nullable or b.nullable)
