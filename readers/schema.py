"""Describes the features of a dataset's Examples, and merges the descriptions of two datasets."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from readers.errors import DataprepError

KINDS = ("int64", "float", "bytes")

# The steps of a path: into a struct's field (this, then its name), or into the items of a list, a
# map or an n-dimensional array. A last step may say that the feature is a companion of that place.
FIELD, LIST, MAP, ARRAY = ".", "list", "map", "array"
LENGTHS, MASK = "row_lengths", "mask"
MAX_NESTING = 64

# The types that a raw array can have, each with numpy's code for its stored bytes.
RAW_DTYPES = {
    "bool": "|b1",
    **{f"int{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    "halffloat": "<f2",
    "float": "<f4",
    "double": "<f8",
}

DECIMAL = re.compile(r"decimal(32|64|128|256)\((\d+), (-?\d+)\)")
_TICKS = re.compile(r"(date|time|timestamp|duration)\d*\[\w+(, tz=)?")
MAX_DIMENSIONS = 32

# A record holds what rounding took from a feature's float64s, and the shape of its array, in
# features named by these suffixes. See `readers.examples.annexes`.
REST, SHAPE = "#rest", "#shape"
# In a path, the step into a feature list of a SequenceExample.
STEPS = "steps"


@dataclass(frozen=True)
class Feature:
    """The description of one feature of a dataset's Examples, as `Metadata.schema` lists them.

    Attributes:
        kind: The list that stores the values: "int64", "float" or "bytes". It is None if only nulls
            and empty lists of no type were seen.
        dtype: The type of a value before it was stored, as pyarrow prints it: "bool", "int32",
            "double", "timestamp[us, tz=UTC]". It is None if unknown or mixed.
        shape: () for one value, (None,) for a list of any length, (28, 28) for an array.
        nullable: Whether some record lacks the feature.
        path: For a part of a nested column, the column's name and the steps that lead to the part.
        raw: Whether a record holds all its numbers as one bytes value, little-endian and in
            row-major order. Then `kind` is "bytes", and `dtype` and `shape` are the array's.
        shaped: Whether each record holds the shape of its array, so that shapes may vary freely.

    Example:
        >>> from readers import Feature
        >>> Feature("float", "float", shape=(28, 28)).fixed
        True
        >>> Feature("int64", "int32", shape=(None, 4)).ragged_shape
        (-1, 4)
    """

    kind: str | None
    dtype: str | None = None
    shape: tuple[int | None, ...] = ()
    nullable: bool = False
    path: tuple[str, ...] = ()
    raw: bool = False
    shaped: bool = False

    @property
    def has_rest(self) -> bool:
        """Whether the values are float64s, stored as float32s and what rounding took from them."""
        return self.kind == "float" and self.dtype == "double" and self.path[1:2] != (STEPS,)

    @property
    def needs_shapes(self) -> bool:
        """Whether the arrays differ after their first axis, so each record's own shape is read."""
        return self.shaped and (not self.block or 0 in self.shape)

    @property
    def fixed(self) -> bool:
        """Whether every record that has the feature has the same, nonzero number of values."""
        return all(self.shape)

    @property
    def block(self) -> tuple[int, ...]:
        """The shape of a record's array, or of each array in its list. It is () if that varies."""
        sizes = self.shape if self.fixed else self.shape[1:]
        return tuple(size for size in sizes if size) if all(sizes) else ()

    @property
    def ragged_shape(self) -> tuple[int, ...]:
        """The argument to `numpy.reshape` for arrays in which just one axis varies, or else ()."""
        if len(self.shape) < 2 or self.shape.count(None) != 1 or 0 in self.shape:
            return ()
        return tuple(size or -1 for size in self.shape)

    @property
    def type_text(self) -> str:
        """The type and the shape as people read them, such as "uint8[28, 28]" or "string[?]"."""
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return (self.dtype or self.kind or "null") + (f"[{sizes}]" if sizes else "")

    def to_json(self) -> dict[str, Any]:
        """Return the feature as the manifest stores it."""
        stored = {**vars(self), "shape": list(self.shape), "path": list(self.path)}
        optional = ("path", "raw", "shaped")
        return {key: value for key, value in stored.items() if value or key not in optional}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Feature:
        """Build a feature from the form that `to_json` returns.

        Raises:
            ValueError, TypeError, KeyError: If `stored` is not a valid description.
        """
        shape, path = tuple(stored["shape"]), tuple(stored.get("path", ()))
        feature = cls(**{**stored, "shape": shape, "path": path})
        if not (
            feature.kind in (*KINDS, None)
            and isinstance(feature.dtype, str | None)
            and len(shape) <= MAX_DIMENSIONS
            and all(size is None or (type(size) is int and size >= 0) for size in shape)
            and math.prod(size or 1 for size in shape) < 2**31
            and len(path) <= MAX_NESTING + 2
            and all(isinstance(step, str) for step in path)
            and isinstance(feature.raw, bool)
            and isinstance(feature.shaped, bool)
            and (not feature.raw or (feature.kind == "bytes" and feature.dtype in RAW_DTYPES))
        ):
            raise ValueError(f"{stored!r:.200} describes no feature")
        return feature


Schema = dict[str, Feature]
ANNEXES = {REST: Feature("bytes"), SHAPE: Feature("int64", "int64", (None,))}


def schema_to_json(schema: Schema | None) -> dict[str, Any] | None:
    return None if schema is None else {name: f.to_json() for name, f in schema.items()}


def schema_from_json(stored: Mapping[str, Any] | None) -> Schema | None:
    return None if stored is None else {name: Feature.from_json(f) for name, f in stored.items()}


def merge_schemas(earlier: Schema, later: Schema) -> Schema:
    """Return the schema of two non-empty sets of records taken together.

    Raises:
        DataprepError: If a feature has types in the two that can't share one description.
    """
    merged = {}
    for name, feature in (earlier | later).items():
        if name in earlier and name in later:
            merged[name] = _merge_features(name, earlier[name], later[name])
        else:
            merged[name] = replace(feature, nullable=True)
    return merged


def join_classes(feature: str, stated: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the longest of the class names that some files or datasets state for a feature.

    Raises:
        DataprepError: If two of them give one number different names.
    """
    longest = max(stated, key=lambda place: len(stated[place]))
    for place, names in stated.items():
        for number, (own, other) in enumerate(zip(names, stated[longest], strict=False)):
            if own != other:
                raise DataprepError(
                    f"Class {number} of {feature!r} is {own!r} in {place}, and {other!r} in "
                    f"{longest}. Write them with one numbering, keep them in separate datasets, "
                    "or leave that column out with --columns."
                )
    return list(stated[longest])


def _merge_features(name: str, a: Feature, b: Feature) -> Feature:
    if a == b:
        return a
    if a.kind and b.kind and (a.raw or b.raw) and (a.raw, a.dtype) != (b.raw, b.dtype):
        before, here = (f"a raw array of {f.dtype}" if f.raw else f.dtype or f.kind for f in (a, b))
        raise DataprepError(
            f"Feature {name!r} is {before} in earlier records and {here} here. Give it one type "
            "in the hook, and convert all of a dataset with --raw-arrays or all of it without."
        )
    if a.kind and b.kind and a.kind != b.kind:
        raise DataprepError(
            f"Feature {name!r} is {a.kind} in earlier records and {b.kind} here. "
            "A feature keeps one type: convert it to one in the hook."
        )
    if a.kind and b.kind:
        dtype, path = _merge_dtypes(name, a, b), a.path
        if a.path != b.path:
            raise DataprepError(
                f"Feature {name!r} is nested in one way in earlier records and in another here. "
                "A feature keeps one type: give it the same nesting in the hook."
            )
    else:
        typed = max(a, b, key=lambda feature: (bool(feature.kind), len(feature.path)))
        dtype, path = typed.dtype, typed.path
    shape, nullable = _merge_shapes(a, b), a.nullable or b.nullable
    merged = Feature(a.kind or b.kind, dtype, shape, nullable, path, a.raw or b.raw)
    # Records without their own shapes rely on the schema's, in which only one axis may vary.
    relying = [f for f in (a, b) if not f.shaped and len(f.shape) > 1 and _tells_shape(f)]
    if relying and not (len(shape) > 1 and _tells_shape(merged)):
        raise DataprepError(
            f"Feature {name!r} is {a.type_text} in earlier records and {b.type_text} here, and "
            "not all of them hold their own shape. Convert them all anew, with a hook that gives "
            "each as a numpy array."
        )
    return replace(merged, shaped=(a.shaped or b.shaped) and not relying)


def _tells_shape(feature: Feature) -> bool:
    return feature.fixed or bool(feature.ragged_shape)


def _merge_shapes(a: Feature, b: Feature) -> tuple[int | None, ...]:
    for untyped, other in ((a, b), (b, a)):
        # Nulls fit any shape, and empty lists fit any whose first size is free.
        if not untyped.kind and (not untyped.shape or other.shape[:1] == (None,)):
            return other.shape
    if len(a.shape) != len(b.shape):
        return (None,)
    return tuple(x if x == y else None for x, y in zip(a.shape, b.shape, strict=True))


def _merge_dtypes(name: str, a: Feature, b: Feature) -> str | None:
    """Return a dtype that describes the stored values of both features, or None if mixed."""
    if a.dtype == b.dtype:
        return a.dtype
    if a.kind == "float" and "double" in (a.dtype, b.dtype):
        return "double"
    if a.dtype is None or b.dtype is None:
        return None
    if (x := DECIMAL.fullmatch(a.dtype)) and (y := DECIMAL.fullmatch(b.dtype)):
        scale = max(int(x[3]), int(y[3]))
        digits = scale + max(int(x[2]) - int(x[3]), int(y[2]) - int(y[3]))
        return (
            f"decimal{128 if digits <= 38 else 256}({digits}, {scale})"
            if digits <= 76
            else "string"
        )
    if (meaning := _stored_meaning(a.kind, a.dtype)) != _stored_meaning(b.kind, b.dtype):
        raise DataprepError(
            f"Feature {name!r} is {a.dtype} in earlier records and {b.dtype} here, so equal "
            "stored values would mean different things. Convert it to one type in the hook."
        )
    return f"{meaning}UTC]" if meaning.endswith("tz=") else None


def _stored_meaning(kind: str | None, dtype: str) -> str:
    """Return what decoding a stored value depends on: its time unit or its binary number type."""
    if ticks := _TICKS.match(dtype):
        return ticks[0]
    return dtype if kind == "bytes" and dtype in ("double", "uint64") else ""
