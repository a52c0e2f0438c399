"""Casts that change a column's type and none of its values."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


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
    back = after.cast(before.type)
    if pa.types.is_floating(before.type):
        before, back = before.cast(pa.float64()), back.cast(pa.float64())
        return not pc.and_not(pc.not_equal(before, back), pc.is_nan(before)).true_count
    return back.equals(before)


def _items(lists: pa.Array) -> pa.Array:
    if pa.types.is_map(lists.type):
        lists = lists.view(pa.list_(lists.type.field(0)))
    return lists.flatten()
