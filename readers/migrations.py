"""Brings what earlier releases stored up to today's formats.

This is the only module of `readers` that knows how those formats differed. Each function takes
stored data of any version, refuses a version that is too new, and returns today's form.
"""

from __future__ import annotations

from typing import Any

from readers.errors import check_version

MANIFEST_VERSION = 2


def upgrade_manifest(stored: dict[str, Any], path: str) -> dict[str, Any]:
    """Return the parsed JSON of the manifest at `path` in the form of `MANIFEST_VERSION`.

    Version 2 added only optional keys, for raw arrays and record indexes, so a manifest of
    version 1 is valid as it is.
    """
    check_version(path, stored["version"], MANIFEST_VERSION)
    return stored
