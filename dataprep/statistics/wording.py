"""Figures and shares as people read them."""

from __future__ import annotations

from typing import Any


def figure(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if isinstance(value, int) or 1000 <= abs(value) < 1e15:
        return f"{round(value):,}"
    return f"{value:.4g}"


def share(count: int, total: int) -> str:
    """Only all is 100%, and only none is 0%."""
    if count in (0, total):
        return "100%" if count else "0%"
    percent = 100 * count / total
    return "<0.1%" if percent < 0.1 else ">99.9%" if percent > 99.9 else f"{percent:.1f}%"
