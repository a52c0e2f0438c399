"""Reads a feature's *annexes*, `NAME#rest` and `NAME#shape`, as parts of the feature itself.

A record holds them as features of their own, right after `NAME`. A schema never lists them, and no
decoder but Arrow's, which has no type for arrays of any shape, shows one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from readers.arrow.buffers import bytes_of, number_array, numbers_of, offsets_from
from readers.examples.features import Stored
from readers.examples.rests import apply_rests
from readers.schema import ANNEXES, MAX_DIMENSIONS, REST, SHAPE, Feature, Schema


def with_annexes(schema: Mapping[str, Feature]) -> Schema:
    """Return all the features that records of this schema may hold, in their stored order."""
    stored = {}
    for name, feature in schema.items():
        stored[name] = feature
        if feature.has_rest and name + REST not in schema:
            stored[name + REST] = ANNEXES[REST]
        if (feature.shaped or len(feature.shape) > 1) and name + SHAPE not in schema:
            stored[name + SHAPE] = ANNEXES[SHAPE]
    return stored


def join_annexes(name: str, feature: Feature, stored: Mapping[str, Stored]) -> Stored:
    """Return a feature's values as float64s if it has a rest, and with its records' shapes."""
    part = stored[name]
    rest = stored.get(name + REST) if feature.has_rest else None
    if rest is not None and len(rest.values) and rest.values.type == "large_binary":
        data, offsets = bytes_of(rest.values)
        floats = numbers_of(part.values, "<f4")
        exact = apply_rests(floats, part.counts, data, offsets[offsets_from(rest.counts)])
        part = part._replace(values=number_array(exact))
    return part._replace(shapes=stored[name + SHAPE]) if feature.needs_shapes else part


def record_shapes(shapes: Stored) -> list[list[int]]:
    """Return each record's stored shape, which is empty if the record has none."""
    sizes, bounds = shapes.values.to_pylist(), offsets_from(shapes.counts).tolist()
    return list(map(sizes.__getitem__, map(slice, bounds, bounds[1:])))


def reshaped(values: np.ndarray, shape: list[int]) -> np.ndarray:
    """Give one record's values their stored shape, unless another tool has changed their number."""
    return values.reshape(shape) if _fits(shape, values.size) else values


def absorb_annexes(schema: Schema, read: Callable[[Schema], Mapping[str, Stored]]) -> Schema:
    """Turn a schema that lists annexes as features into one that describes them in their owners.

    `read` collects the stored values of some features from the records that `schema` describes.
    """
    schema = dict(schema)
    for annex in [name for name in schema if name.endswith(tuple(ANNEXES))]:
        name, suffix = annex[: annex.rindex("#")], annex[annex.rindex("#") :]
        owner = schema.get(name)
        if owner is None or schema[annex].kind != ANNEXES[suffix].kind:
            continue
        if suffix == REST and owner.kind == "float":
            schema[name] = replace(owner, dtype="double")
            del schema[annex]
        elif suffix == SHAPE:
            stored = read({name: owner, annex: ANNEXES[SHAPE]})
            if (shape := _common_shape(stored[name], stored[annex])) is not None:
                schema[name] = replace(owner, shape=shape, shaped=True)
                del schema[annex]
    return schema


def _common_shape(values: Stored, shapes: Stored) -> tuple[int | None, ...] | None:
    """Return the shape that describes all records, or None if one's values don't fit its own."""
    pairs = zip(record_shapes(shapes), values.counts.tolist(), values.present, strict=True)
    found = {(tuple(shape or [count]), count) for shape, count, present in pairs if present}
    if not all(_fits(list(shape), count) for shape, count in found):
        return None
    if len({len(shape) for shape, _ in found}) != 1:
        return (None,)
    axes = zip(*(shape for shape, _ in found), strict=True)
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes)


def _fits(shape: list[int], count: int) -> bool:
    is_valid = 0 < len(shape) <= MAX_DIMENSIONS and all(0 <= size < 2**31 for size in shape)
    return is_valid and math.prod(shape) == count
