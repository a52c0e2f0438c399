"""Counts and sizes as messages spell them."""

from __future__ import annotations


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Such as "1 record" or "1,200 records"."""
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def byte_size(count: float) -> str:
    if count < 1000:
        return counted(round(count), "byte")
    for unit in ("kB", "MB", "GB"):
        if (count := count / 1000) < 1000:
            return f"{count:.1f} {unit}"
    return f"{count / 1000:.1f} TB"
