"""Puts columns together again from flat features, by the paths in the schema."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from readers.arrow.buffers import number_array, numbers_of, offsets_from, spread
from readers.examples.errors import misfit
from readers.examples.features import Stored
from readers.examples.sequences import is_feature_list
from readers.examples.values import MAX_OFFSET, compact, restore
from readers.schema import ANNEXES, ARRAY, FIELD, LENGTHS, LIST, MAP, MASK, SHAPE, Feature


@dataclass
class _Node:
    """A place in a column's type: the feature stored there, if any, and the steps that go on."""

    name: str
    feature: Feature | None = None
    steps: dict[str, _Node] = field(default_factory=dict)


def nest(schema: Mapping[str, Feature], stored: Mapping[str, Stored]) -> dict[str, pa.Array]:
    """Rebuild the columns that the stored features were flattened from.

    Arrays whose shapes vary become flat lists, followed by the column `NAME#shape`.
    """
    root, features, stored = _Node(""), {}, dict(stored)
    for name, feature in schema.items():
        features[name] = feature
        if (shapes := stored[name].shapes) is not None and not feature.block:
            features[name + SHAPE], stored[name + SHAPE] = ANNEXES[SHAPE], shapes
    for name, feature in features.items():
        path = feature.path or (name,)
        if is_feature_list(feature):
            path = (path[0], LIST, *path[2:])
        if not feature.fixed and LIST not in path and MAP not in path and path[-1] != MASK:
            path += (LIST,)
        node = root
        for step in path:
            node = node.steps.setdefault(step, _Node(name))
        node.name, node.feature = name, feature
    columns = {}
    for column, node in root.steps.items():
        part = _build(node, stored, in_list=False)
        columns[column] = _stretch(node.name, part, np.ones(len(part.counts), np.int64))
    return columns


def check_counts(name: str, stored: Stored, size: int, repeated: bool) -> None:
    """Refuse a record that doesn't hold `size` values or, if `repeated`, a multiple of it."""
    wrong = stored.counts % size != 0 if repeated else stored.counts != stored.present * size
    if np.count_nonzero(wrong):
        row = wrong.argmax()
        wanted = f"a multiple of {size}" if repeated else size
        raise misfit(name, f"it has {stored.counts[row]} values, not {wanted}", row)


def _build(node: _Node, stored: Mapping[str, Stored], in_list: bool) -> Stored:
    """Build the values at a node. Outside any list a record has one, or none where it is null."""
    forms = {FIELD if step.startswith(FIELD) else step for step in node.steps} & {FIELD, LIST, MAP}
    if len(forms) + bool(node.feature and node.feature.kind) > 1:
        raise misfit(node.name, "its column is nested differently in different records")
    if forms & {LIST, MAP}:
        part = _lists(node, stored, in_list)
    elif forms:
        part = _structs(node, stored, in_list)
    elif node.feature is not None:
        part = _leaves(node, node.feature, stored, in_list)
    else:
        raise misfit(node.name, "the feature that it belongs to is missing from the schema")
    if forms and node.feature:
        # Where a list was empty, its items had no type yet, and were stored under this name.
        part = part._replace(present=part.present | stored[node.name].present)
    return _masked(node, part, stored)


def _leaves(node: _Node, feature: Feature, stored: Mapping[str, Stored], in_list: bool) -> Stored:
    part = stored[node.name]
    part = part._replace(values=compact(restore(node.name, feature, part)))
    if ARRAY in node.steps:
        part = _masked(node.steps[ARRAY], part, stored)
    block = feature.block
    size = math.prod(block)
    check_counts(node.name, part, size, in_list)
    if not block:
        return part
    arrays = pa.FixedSizeListArray.from_arrays(part.values, size)
    if len(block) > 1:
        tensor = pa.fixed_shape_tensor(part.values.type, block)
        arrays = pa.ExtensionArray.from_storage(tensor, arrays)
    return Stored(part.present, part.counts // size, arrays)


def _structs(node: _Node, stored: Mapping[str, Stored], in_list: bool) -> Stored:
    steps = {step: child for step, child in node.steps.items() if step.startswith(FIELD)}
    parts = [_build(child, stored, in_list) for child in steps.values()]
    witnesses = parts + ([_companion(node, MASK, stored)] if MASK in node.steps else [])
    counts = np.max([part.counts for part in witnesses], axis=0)
    present = np.any([part.present for part in witnesses], axis=0)
    fields = [_stretch(c.name, p, counts) for c, p in zip(steps.values(), parts, strict=True)]
    return Stored(present, counts, pa.StructArray.from_arrays(fields, [s[1:] for s in steps]))


def _lists(node: _Node, stored: Mapping[str, Stored], in_list: bool) -> Stored:
    step = MAP if MAP in node.steps else LIST
    items = _build(node.steps[step], stored, in_list=True)
    if in_list:
        part = _companion(node, LENGTHS, stored)
        # A hook's empty list shows no nesting, so its record has the items' feature alone.
        part = part._replace(present=part.present | items.present)
        lengths = numbers_of(part.values, np.int64)
        # Clipping keeps the sums from overflowing; a clipped length can't match the items.
        offsets = offsets_from(np.where(lengths < 0, MAX_OFFSET, lengths.clip(max=MAX_OFFSET)))
        wrong = np.diff(offsets[offsets_from(part.counts)]) != items.counts
        if wrong.any():
            raise misfit(node.name, "its row lengths don't add up to its values", wrong.argmax())
    else:
        part = items._replace(counts=items.present.astype(np.int64))
        offsets = offsets_from(items.counts[items.present])
    if offsets[-1] > MAX_OFFSET:
        return part._replace(
            values=pa.LargeListArray.from_arrays(number_array(offsets), items.values)
        )
    bounds = number_array(offsets.astype(np.int32))
    if step == LIST:
        return part._replace(values=pa.ListArray.from_arrays(bounds, items.values))
    halves = items.values.flatten() if pa.types.is_struct(items.values.type) else []
    if len(halves) != 2 or halves[0].null_count:
        raise misfit(node.name, "a map needs a key for each value")
    return part._replace(values=pa.MapArray.from_arrays(bounds, *halves))


def _companion(node: _Node, step: str, stored: Mapping[str, Stored]) -> Stored:
    """Return the stored mask or row lengths that belong to a node."""
    child = node.steps.get(step)
    if child is None or child.feature is None or child.feature.kind != "int64":
        raise misfit(node.name, f"the schema lacks its {step}")
    return stored[child.name]


def _masked(node: _Node, part: Stored, stored: Mapping[str, Stored]) -> Stored:
    """Put back the nulls that the node's mask marks."""
    if MASK not in node.steps:
        return part
    mask = _companion(node, MASK, stored)
    counts = np.where(mask.present, mask.counts, part.counts)
    values = _stretch(node.name, part, counts)
    valid = np.ones(len(values), bool)
    valid[mask.present.repeat(counts)] = numbers_of(mask.values, np.int64) != 0
    values = values.take(number_array(np.arange(len(values)), pa.int64(), valid))
    return Stored(part.present | mask.present, counts, values)


def _stretch(name: str, part: Stored, counts: np.ndarray) -> pa.Array:
    """Return the values, with as many nulls as `counts` asks for in the records that have none."""
    whole = part.counts == counts
    if whole.all():
        return part.values
    wrong = ~whole & (part.counts != 0)
    if wrong.any():
        row = wrong.argmax()
        raise misfit(name, f"it has {part.counts[row]} values, not {counts[row]}", row)
    return spread(part.values, whole.repeat(counts))
