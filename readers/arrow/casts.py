"""Casts that change a column's type and none of its values."""

from __future__ import annotations

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from readers.arrow.buffers import number_array, numbers_of, offsets_from, validity_of

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_PLAIN_FORMS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def map_leaves(values: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Rebuild a nested column with `change` applied to the plain values inside it."""
    kind = values.type
    if isinstance(kind, pa.RunEndEncodedType):
        ends = pa.RunEndEncodedArray.from_arrays(values.run_ends, map_leaves(values.values, change))
        return pc.run_end_decode(ends.slice(values.offset, len(values)))
    if isinstance(kind, pa.DictionaryType):
        dictionary = map_leaves(values.dictionary, change)
        return pa.DictionaryArray.from_arrays(values.indices, dictionary, ordered=kind.ordered)
    if not kind.num_fields or pa.types.is_union(kind):
        return change(values)
    nulls = values.is_null() if values.null_count else None
    if isinstance(kind, pa.StructType):
        fields = [map_leaves(field, change) for field in values.flatten()]
        return pa.StructArray.from_arrays(fields, [field.name for field in kind], mask=nulls)
    if isinstance(kind, pa.FixedSizeListType):
        size = kind.list_size
        items = map_leaves(values.values.slice(values.offset * size, len(values) * size), change)
        return pa.FixedSizeListArray.from_arrays(items, size, mask=nulls)
    lists = values.view(pa.list_(kind.field(0))) if isinstance(kind, pa.MapType) else values
    lengths = numbers_of(pc.list_value_length(lists).cast(pa.int64()), "i8")
    valid = validity_of(lists)
    offsets = number_array(offsets_from(lengths if valid is None else lengths * valid))
    items = map_leaves(lists.flatten(), change)
    if isinstance(kind, pa.MapType):
        return pa.MapArray.from_arrays(offsets.cast(pa.int32()), *items.flatten(), mask=nulls)
    if isinstance(kind, pa.LargeListType | pa.LargeListViewType):
        return pa.LargeListArray.from_arrays(offsets, items, mask=nulls)
    return pa.ListArray.from_arrays(offsets.cast(pa.int32()), items, mask=nulls)


def without_views(values: pa.Array) -> pa.Array:
    """Replace views and run-end encoding by plain types, since most kernels don't take them."""
    if not _has_views(values.type):
        return values
    if isinstance(values.type, pa.BaseExtensionType):
        return without_views(values.storage)

    def plain(leaf: pa.Array) -> pa.Array:
        if isinstance(leaf.type, pa.BaseExtensionType):
            return without_views(leaf)
        return leaf.cast(_PLAIN_FORMS[leaf.type]) if leaf.type in _PLAIN_FORMS else leaf

    return map_leaves(values, plain)


def type_without_views(kind: pa.DataType) -> pa.DataType:
    """Return the type that `without_views` gives a column of this type."""
    return without_views(pa.nulls(0, kind)).type if _has_views(kind) else kind


def _has_views(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.BaseExtensionType):
        return _has_views(kind.storage_type)
    if isinstance(kind, pa.DictionaryType):
        return _has_views(kind.value_type)
    if isinstance(kind, pa.ListViewType | pa.LargeListViewType | pa.RunEndEncodedType):
        return True
    if not kind.num_fields or pa.types.is_union(kind):
        return kind in _PLAIN_FORMS
    return any(_has_views(kind.field(at).type) for at in range(kind.num_fields))


def cast_exactly(column: pa.Array, target: pa.DataType) -> pa.Array | None:
    """Cast a column to `target`, or return None if that would change any of its values."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.type == target:
        return column
    try:
        cast = column.cast(target)
        return cast if _same(column, cast) else None
    except pa.ArrowException:
        return None


def _same(before: pa.Array, after: pa.Array) -> bool:
    """Return True if a cast kept every value.

    Arrow's safe cast still reads "007" as 7, rounds a double to a float, and drops fields.
    """
    if before.type == after.type or before.null_count == len(before):
        return True
    if isinstance(before.type, _LISTS) and isinstance(after.type, _LISTS):
        return _same(_items(before), _items(after))
    if pa.types.is_struct(before.type):
        return before.type.names == after.type.names and all(
            map(_same, before.flatten(), after.flatten())
        )
    if pa.types.is_time(before.type) and after.type in (pa.string(), pa.large_string()):
        return True  # The text has every digit, and Arrow has no cast back from it.
    back = after.cast(before.type)
    if pa.types.is_floating(before.type):
        before, back = before.cast(pa.float64()), back.cast(pa.float64())
        return not pc.and_not(pc.not_equal(before, back), pc.is_nan(before)).true_count
    return back.equals(before)


def _items(lists: pa.Array) -> pa.Array:
    if pa.types.is_map(lists.type):
        lists = lists.view(pa.list_(lists.type.field(0)))
    return lists.flatten()
