"""Formats counts and sizes for messages, and gives class names one spelling."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Format a count with its noun, as in "1 record" or "1,200 records"."""
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def byte_size(count: float) -> str:
    """Format a number of bytes, as in "512 bytes" or "1.5 GB"."""
    if count < 1000:
        return counted(round(count), "byte")
    for unit in ("kB", "MB", "GB"):
        if (count := count / 1000) < 1000:
            return f"{count:.1f} {unit}"
    return f"{count / 1000:.1f} TB"


def figure(value: object) -> str:
    """Format a number with thousands separators or four significant digits. Text is unchanged."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if isinstance(value, int) or 1000 <= abs(value) < 1e15:
        return f"{round(value):,}"
    return f"{value:.4g}"


def share(count: int, total: int) -> str:
    """Format `count / total` as a percentage that is never rounded to 0% or 100%."""
    if count in (0, total):
        return "100%" if count else "0%"
    percent = 100 * count / total
    return "<0.1%" if percent < 0.1 else ">99.9%" if percent > 99.9 else f"{percent:.1f}%"


def first_few(names: Sequence[str], total: int | None = None, most: int = 5) -> str:
    """Join the first `most` names and count the others, as in "a, b and 3 more".

    Pass `total` if `names` is only the start of a longer list.
    """
    hidden = (len(names) if total is None else total) - most
    return ", ".join(names[:most]) + (f" and {hidden:,} more" if hidden > 0 else "")


def clean_name(name: str) -> str:
    """Return a class name without outer spaces, and with accents composed (Unicode's NFC)."""
    return unicodedata.normalize("NFC", name).strip()
