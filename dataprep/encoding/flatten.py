"""Takes a nested Arrow column apart into features that each hold one flat list for each row.

A struct becomes a feature for each field. Inner lists add a feature of their lengths, and nulls
inside a list add a mask. docs/values.md shows the resulting layout.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from readers.arrow.buffers import (
    number_array,
    numbers_of,
    offsets_from,
    row_at,
    spread,
    validity_of,
)
from readers.errors import DataprepError
from readers.examples.errors import RowError
from readers.schema import ARRAY, FIELD, LENGTHS, LIST, MAP, MASK, MAX_NESTING

_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType)


@dataclass(frozen=True)
class Leaf:
    """The values at one place in a nested column, and how they are divided among the rows.

    Attributes:
        name: The name of the feature, such as "address.city".
        path: The column's name, and then the steps that lead to this place.
        values: The values of all rows, one after another.
        offsets: Where each row's values start. None outside lists, where each row has one value.
        present: Which rows have the feature, or None if all do.
        shape: The shape of one row's values, with None for a length that varies.
        depth: The number of lists around the values.
        is_array: Whether the values are the items of n-dimensional arrays.
    """

    name: str
    path: tuple[str, ...]
    values: pa.Array
    offsets: np.ndarray | None = None
    present: np.ndarray | None = None
    shape: tuple[int | None, ...] = ()
    depth: int = 0
    is_array: bool = False

    def error_at(self, index: int, problem: str) -> RowError:
        """Build the error for `values[index]`, with the number of the row that holds the value."""
        return RowError(f"Column {self.name!r} {problem}", row_at(self.offsets, index))


def unstorable_type(name: str, arrow_type: pa.DataType) -> DataprepError:
    return DataprepError(
        f"Column {name!r} has the type {arrow_type}, which an Example can't hold. "
        "Convert it in a hook, or leave it out with --columns."
    )


def flatten(name: str, column: pa.Array) -> Iterator[Leaf]:
    """Yield a `Leaf` for each feature that the column `name` is stored as."""
    return _flatten(Leaf(name, (name,), column))


def _flatten(at: Leaf) -> Iterator[Leaf]:
    if len(at.path) > MAX_NESTING:
        raise DataprepError(
            f"Column {at.path[0]!r} nests more than {MAX_NESTING} levels deep. "
            "Flatten it in a hook, or leave it out with --columns."
        )
    values = _unwrap(at.values)
    if pa.types.is_union(values.type):  # Arrow crashes on the buffers of an empty one.
        raise unstorable_type(at.name, values.type)
    valid = validity_of(values)
    present = valid if at.offsets is None else at.present
    at = Leaf(at.name, at.path, values, at.offsets, present, at.shape, at.depth)
    if block := _array_shape(values.type):
        yield from _flatten_arrays(at, block, valid)
    elif isinstance(values.type, pa.StructType) and values.type.num_fields:
        yield from _flatten_structs(at, valid)
    elif isinstance(values.type, (*_LIST_TYPES, pa.MapType, pa.FixedSizeListType)):
        yield from _flatten_lists(at)
    else:
        yield at
    if at.offsets is not None and valid is not None:
        yield from _null_mask(at, at.offsets, valid)


def _unwrap(values: pa.Array) -> pa.Array:
    """Remove dictionary encoding, run-end encoding, views and extension types from `values`."""
    encoding = values.type
    if isinstance(encoding, pa.DictionaryType):
        dictionary = _unwrap(values.dictionary)
        if dictionary.type in (pa.string(), pa.binary()):
            # Repeated values can outgrow 32-bit offsets.
            dictionary = dictionary.cast(f"large_{dictionary.type}")
        return dictionary.take(values.indices)
    if isinstance(encoding, pa.RunEndEncodedType):
        return _unwrap(pc.run_end_decode(values))
    if isinstance(encoding, pa.BaseExtensionType) and not _array_shape(encoding):
        return _unwrap(values.storage)
    if pa.types.is_string_view(encoding):
        return values.cast(pa.large_string())
    return values.cast(pa.large_binary()) if pa.types.is_binary_view(encoding) else values


def _array_shape(arrow_type: pa.DataType) -> tuple[int, ...]:
    """Return the shape of a type of n-dimensional arrays of plain values, or () for other types."""
    shape: list[int] = []
    if isinstance(arrow_type, pa.FixedShapeTensorType):
        shape = list(arrow_type.shape)
        arrow_type = arrow_type.value_type
    while isinstance(arrow_type, pa.FixedSizeListType):
        shape.append(arrow_type.list_size)
        arrow_type = arrow_type.value_type
    wrapped = isinstance(arrow_type, pa.BaseExtensionType | pa.DictionaryType)
    return () if wrapped or arrow_type.num_fields or 0 in shape else tuple(shape)


def _flatten_arrays(at: Leaf, block: tuple[int, ...], valid: np.ndarray | None) -> Iterator[Leaf]:
    """Yield the items of fixed-shape arrays in row-major order, and a mask if any item is null."""
    size, arrays = math.prod(block), at.values
    if isinstance(arrays.type, pa.FixedShapeTensorType):
        # pyarrow and Arrow's specification read some permutations in opposite ways.
        if (axes := arrays.type.permutation) and axes != sorted(axes):
            raise DataprepError(
                f"Column {at.name!r} is a tensor with permuted axes. "
                "Make it from numpy.ascontiguousarray(array) instead."
            )
        arrays = arrays.storage
    items = arrays.flatten()
    while isinstance(items.type, pa.FixedSizeListType):
        if items.null_count:
            raise DataprepError(
                f"Column {at.name!r} has an array in which a whole row is null. "
                "Fill that row in a hook, or cast the column to lists of lists."
            )
        items = items.flatten()
    items = _unwrap(items)
    if at.offsets is None:
        offsets = offsets_from(np.full(len(at.values), size) if valid is None else valid * size)
    else:
        offsets = at.offsets * size
        items = items if valid is None else spread(items, valid.repeat(size))
    leaf = replace(at, values=items, offsets=offsets, shape=at.shape + block)
    yield replace(leaf, is_array=True)
    if (items_valid := validity_of(items)) is not None:
        inside = replace(leaf, path=(*at.path, ARRAY), depth=at.depth + 1)
        yield from _null_mask(inside, offsets, items_valid)


def _flatten_structs(at: Leaf, valid: np.ndarray | None) -> Iterator[Leaf]:
    """Yield the leaves of each field, and a mask for the structs whose fields are all null."""
    leaves: list[Leaf] = []
    for field, values in zip(at.values.type, at.values.flatten(), strict=True):
        name, path = f"{at.name}.{field.name}", (*at.path, FIELD + field.name)
        leaves += _flatten(replace(at, name=name, path=path, values=values))
    yield from leaves
    witnesses = [leaf.present for leaf in leaves if leaf.present is not None]
    if at.offsets is None and len(witnesses) == len(leaves):
        # A struct whose fields are all null would otherwise read back as a null struct.
        hollow = ~np.any(witnesses, axis=0) & (True if valid is None else valid)
        if hollow.any():
            ones = number_array(np.ones(len(hollow), bool))
            yield Leaf(f"{at.name}.mask", (*at.path, MASK), ones, present=hollow)


def _flatten_lists(at: Leaf) -> Iterator[Leaf]:
    """Yield the leaves of the items of lists or maps, and the lengths if these are inner lists."""
    lists, step = at.values, LIST
    if isinstance(lists.type, pa.MapType):
        pair = pa.struct([("keys", lists.type.key_type), ("values", lists.type.item_type)])
        pairs = pa.StructArray.from_arrays(lists.values.flatten(), fields=list(pair))
        lists = pa.Array.from_buffers(
            pa.list_(pair), len(lists), lists.buffers()[:2], offset=lists.offset, children=[pairs]
        )
        step = MAP
    lengths = numbers_of(pc.list_value_length(lists).cast(pa.int64()), np.int64)
    if (valid := validity_of(lists)) is not None:
        lengths = lengths * valid
    offsets = offsets_from(lengths)
    if at.offsets is not None:
        offsets = offsets[at.offsets]
    path = (*at.path, step)
    yield from _flatten(
        Leaf(at.name, path, lists.flatten(), offsets, at.present, (None,), at.depth + 1)
    )
    if at.offsets is not None:
        name = _companion_name(at, "row_lengths")
        yield replace(at, name=name, path=(*at.path, LENGTHS), values=number_array(lengths))


def _null_mask(at: Leaf, offsets: np.ndarray, valid: np.ndarray) -> Iterator[Leaf]:
    """Yield the feature that marks each item of a list with 1, or with 0 if the item is null.

    Only the rows that hold a null get a mask, so that a row's bytes don't depend on its batch.
    """
    counts = np.diff(offsets)
    present = np.diff(offsets_from(valid)[offsets]) != counts
    values = number_array(valid[present.repeat(counts)])
    name, path = _companion_name(at, "mask"), (*at.path, MASK)
    yield Leaf(name, path, values, offsets_from(counts * present), present, (None,))


def _companion_name(at: Leaf, role: str) -> str:
    """Name the mask or the lengths of a feature, as in "a.mask" or, one list deeper, "a.mask_2"."""
    return f"{at.name}.{role}" if at.depth == 1 else f"{at.name}.{role}_{at.depth}"
