"""The byte layout of a float64's *rest*: what its float32 in the `float_list` leaves out.

A record in which rounding changes some value of `NAME` has the feature `NAME#rest`, with one bytes
value. That holds the low four bytes of each float64, which fix the value together with the float32.
If a changed value is outside float32's normal range, it holds all eight bytes of each instead.

A rest counts only where it fits: the exact value must round to the float32 beside it. So a tool
that rewrites the `float_list` and copies the other features gets the values that it wrote.

Each direction has a function for one record's few values, which needs no numpy, and one for arrays.
"""

from __future__ import annotations

import math
import struct
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING

from readers.arrow.buffers import offsets_from, windows

if TYPE_CHECKING:
    import numpy as np

_SMALLEST_NORMAL = 2.0**-126


def split_floats(values: Sequence[float]) -> tuple[bytes, bytes]:
    """Return the values as packed float32s, and their rest, which is empty if nothing is lost."""
    floats, exact = array("f", values), array("d", values).tobytes()
    rounded = array("d", floats).tobytes()
    if rounded == exact:
        return floats.tobytes(), b""
    for at, value in enumerate(floats):
        if not _SMALLEST_NORMAL <= abs(value) < math.inf:
            place = slice(8 * at, 8 * at + 8)
            if rounded[place] != exact[place]:
                return floats.tobytes(), exact
    return floats.tobytes(), array("I", exact)[::2].tobytes()


def join_floats(floats: Sequence[float], rest: bytes) -> list[float]:
    """Return the exact values of one record's float32s."""
    if len(rest) == 4 * len(floats):
        rounded = array("Q", array("d", floats).tobytes())
        bits = [
            (near + (low - near + 2**31) % 2**32 - 2**31) % 2**64
            for near, low in zip(rounded, array("I", rest), strict=True)
        ]
        rest = array("Q", bits).tobytes()
    if len(rest) != 8 * len(floats):
        return list(floats)
    exact = struct.unpack(f"<{len(floats)}d", rest)
    return [
        value if again == stored or (again != again and stored != stored) else stored
        for value, again, stored in zip(exact, array("f", exact), floats, strict=True)
    ]


def find_rests(
    exact: np.ndarray, floats: np.ndarray, offsets: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the bytes of some records' rests, and their offsets, or None if nothing is lost.

    Args:
        exact: The records' float64s, one after another.
        floats: The same values as float32s.
        offsets: Where each record's values start, or None if each record has one.
    """
    import numpy as np

    def in_records(flags: np.ndarray) -> np.ndarray:
        return flags if offsets is None else np.diff(offsets_from(flags)[offsets]) > 0

    exact = np.ascontiguousarray(exact, "<f8")
    with np.errstate(invalid="ignore"):
        lost = floats.astype("<f8").view("<i8") != exact.view("<i8")
        if not lost.any():
            return None
        abnormal = lost & ~((np.abs(floats) >= _SMALLEST_NORMAL) & np.isfinite(floats))
    counts = 1 if offsets is None else np.diff(offsets)
    words, has_low = exact.view("<u4").reshape(-1, 2), in_records(lost)
    if abnormal.any():
        kept = np.stack([has_low, in_records(abnormal)], axis=1)
        data, widths = words[kept.repeat(counts, axis=0)], kept.sum(axis=1)
    else:
        low = words[:, 0]
        data, widths = low.copy() if has_low.all() else low[has_low.repeat(counts)], has_low
    return data.view(np.uint8), offsets_from(widths * (4 * counts))


def apply_rests(
    floats: np.ndarray, counts: np.ndarray, data: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Return the float64s of some records.

    Args:
        floats: The records' float32s, one after another.
        counts: The number of values in each record.
        data: The bytes of the records' rests.
        offsets: Where each record's rest starts in `data`. One without a rest has an empty one.
    """
    import numpy as np

    with np.errstate(invalid="ignore", over="ignore"):
        exact, sizes = floats.astype("<f8"), np.diff(offsets)
        bits, is_short = exact.view("<i8"), sizes == 4 * counts
        if len(data) < 4:
            return exact
        if (is_short | (sizes == 0)).all():
            short = slice(None) if is_short.all() else is_short.repeat(counts)
            low = data.view("<u4")
        else:
            widths = (4 * is_short + 8 * (sizes == 8 * counts)).repeat(counts)
            index = np.arange(len(floats)) - offsets_from(counts)[:-1].repeat(counts)
            places, short = offsets[:-1].repeat(counts) + index * widths, widths == 4
            low = windows(data, "<u4")[places[short]]
            if (whole := widths == 8).any():
                bits[whole] = windows(data, "<i8")[places[whole]]
        bits[short] += (low - bits[short].astype("<u4")).view("<i4")
        if (stale := exact.astype("<f4") != floats).any():
            stale &= ~(np.isnan(exact) & np.isnan(floats))
            exact[stale] = floats[stale]
    return exact
