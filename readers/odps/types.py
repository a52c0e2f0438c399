"""Maps ODPS column types to and from Arrow's, correcting pyodps where it would change values."""

from __future__ import annotations

import functools

import pyarrow as pa
from odps import types

from readers.errors import DataprepError
from readers.odps.private import arrow_type_of

_WIDEST_DECIMAL = 38


@functools.cache
def arrow_type(sql: str, *, text_as_bytes: bool = False) -> pa.DataType | None:
    """Return the Arrow type in which a SQL type is served, or None if the tunnel can't send it.

    Its memory layout is that of `wire_type`, so `Array.view` turns either into the other.
    """
    try:
        wire_type(sql)
    except TypeError:
        return None

    def meant(kind: types.DataType) -> pa.DataType:
        if isinstance(kind, types.Array):
            return pa.list_(meant(kind.value_type))
        if isinstance(kind, types.Map):
            return pa.map_(meant(kind.key_type), meant(kind.value_type))
        if isinstance(kind, types.Struct):
            return pa.struct({name: meant(inner) for name, inner in kind.field_types.items()})
        wire = arrow_type_of(kind)
        if isinstance(kind, types.Decimal) and kind.precision and not kind.scale:
            return pa.decimal128(kind.precision, 0)  # pyodps takes a scale of 0 for "none given".
        if pa.types.is_timestamp(wire) and kind != types.timestamp_ntz:
            return pa.timestamp(wire.unit, "UTC")
        return pa.binary() if text_as_bytes and wire == pa.string() else wire

    return meant(types.validate_data_type(sql))


@functools.cache
def wire_type(sql: str) -> pa.DataType:
    """Return the Arrow type in which pyodps downloads and uploads a SQL type."""
    return arrow_type_of(types.validate_data_type(sql))


def sql_type(name: str, kind: pa.DataType) -> str:
    """Return the SQL type for a new table's column. Refuse an Arrow type that has none."""
    if pa.types.is_dictionary(kind):
        return sql_type(name, kind.value_type)
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return f"array<{sql_type(name, kind.value_type)}>"
    if pa.types.is_decimal(kind) and kind.precision <= _WIDEST_DECIMAL:
        return f"decimal({kind.precision},{kind.scale})"
    if pa.types.is_timestamp(kind):
        return "timestamp" if kind.tz else "timestamp_ntz"
    for sql, tests in {
        "boolean": [pa.types.is_boolean],
        "bigint": [pa.types.is_integer],
        "double": [pa.types.is_float64],
        "float": [pa.types.is_floating],
        "date": [pa.types.is_date],
        "string": [pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view],
        "binary": [pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary],
    }.items():
        if any(test(kind) for test in tests):
            return sql
    raise DataprepError(
        f"Column {name!r} is {kind}, for which no ODPS column is made. "
        "Create the table yourself, or leave the column out."
    )
