"""HTML in which every string is text, unless it was made here."""

from __future__ import annotations

import html
from collections.abc import Iterable
from typing import Any

_VOID = ("img", "meta")


class Markup(str):
    """HTML that is not escaped again."""


def tag(element: str, *children: Any, **attributes: Any) -> Markup:
    """An element, written `name.class`. Children are strings, None, or iterables of children."""
    name, *classes = element.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    listed = "".join(
        f' {key.replace("_", "-")}="{html.escape(str(value))}"' for key, value in attributes.items()
    )
    return Markup(f"<{name}{listed}>" + ("" if name in _VOID else f"{_joined(children)}</{name}>"))


def _joined(children: Iterable[Any]) -> str:
    parts = []
    for child in children:
        if isinstance(child, str):
            parts.append(child if isinstance(child, Markup) else html.escape(child))
        elif child is not None:
            parts.append(_joined(child))
    return "".join(parts)
