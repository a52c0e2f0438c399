"""Converts Arrow values to Python values that JSON can hold and people can read."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from readers.arrow.buffers import numbers_of

PlainValue = bool | int | float | str

_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


def plain_values(values: pa.Array) -> list[PlainValue]:
    """Return `values` as a list, in which times, decimals and bytes have become text."""
    if pa.types.is_temporal(values.type):
        ticks = numbers_of(values, f"i{values.type.byte_width}").tolist()
        return [time_text(tick, values.type) for tick in ticks]
    if pa.types.is_decimal(values.type):
        return [f"{value:f}" for value in values.to_pylist()]
    if values.type == pa.float32():
        # The shortest digits that give this float32: 0.1, and not 0.10000000149.
        return [float(str(value)) for value in numbers_of(values, np.float32)]
    return [
        value.decode(errors="backslashreplace") if isinstance(value, bytes) else value
        for value in values.to_pylist()
    ]


def time_text(ticks: int, kind: pa.DataType) -> str:
    """Format the ticks of a date, time or timestamp as ISO 8601, or a duration's with their unit.

    This uses numpy, because Python's own dates end with the year 9999.
    """
    if pa.types.is_duration(kind):
        return f"{ticks} {kind.unit}"
    ticks = min(ticks, 2**63 - 1)
    moment: Any = np.array(ticks).astype(f"M8[{getattr(kind, 'unit', 'D')}]")
    if getattr(kind, "unit", None) and ticks * _NANOSECONDS[kind.unit] % 10**9 == 0:
        moment = moment.astype("M8[s]")
    text = str(np.datetime_as_string(moment))
    if pa.types.is_time(kind):
        return text.partition("T")[2]
    return text + "Z" if getattr(kind, "tz", None) else text
