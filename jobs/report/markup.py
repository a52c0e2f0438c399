"""Builds HTML in which every string is escaped unless it is marked as `Markup`."""

from __future__ import annotations

import html
from collections.abc import Iterable
from typing import TypeAlias

Child: TypeAlias = "str | Iterable[Child] | None"

_VOID = ("img", "meta")


class Markup(str):
    """A string of HTML, which `tag` inserts without escaping it."""


def tag(element: str, *children: Child, **attributes: object) -> Markup:
    """Build an HTML element, and escape its text and the values of its attributes.

    Args:
        element: The element's name and classes, as in "div.chart.paired".
        *children: Strings, iterables of children, or None, which is left out.
        **attributes: The attributes. An underscore in a name becomes a hyphen.
    """
    name, *classes = element.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    listed = "".join(
        f' {key.replace("_", "-")}="{html.escape(str(value))}"' for key, value in attributes.items()
    )
    return Markup(
        f"<{name}{listed}>" + ("" if name in _VOID else f"{_join_children(children)}</{name}>")
    )


def _join_children(children: Iterable[Child]) -> str:
    parts = []
    for child in children:
        if isinstance(child, str):
            parts.append(child if isinstance(child, Markup) else html.escape(child))
        elif child is not None:
            parts.append(_join_children(child))
    return "".join(parts)
