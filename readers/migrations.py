"""Brings what earlier releases stored up to today's formats.

This is the only module of `readers` that knows how those formats differed. Each function takes
stored data of any version, refuses a version that is too new, and returns today's form.
"""

from __future__ import annotations

from typing import Any

from readers.errors import check_version
from readers.redaction import HIDDEN, conceal, is_public, shown_source

MANIFEST_VERSION = 3
# In an origin of manifest 2, these options are dataprep's own. The others went to the reader.
_OWN_OPTIONS_OF_MANIFEST_2 = (
    *("format", "compression", "records_per_file", "shard_size", "flat", "shuffle", "seed"),
    *("shuffle_memory", "split", "split_key", "split_by", "exact", "limit", "batch_size", "dedup"),
    *("raw_arrays", "random_access", "classes", "reader", "columns", "annotations"),
)


def upgrade_manifest(stored: dict[str, Any], path: str) -> dict[str, Any]:
    """Return the parsed JSON of the manifest at `path` in the form of `MANIFEST_VERSION`.

    Version 2 added only optional keys, for raw arrays and record indexes, so a manifest of
    version 1 is valid as it is. Before version 3, origins held parameters in the clear.
    """
    check_version(path, stored["version"], MANIFEST_VERSION)
    if stored["version"] < 3:
        upgrade_origins([one["origin"] for one in stored["conversions"] if "origin" in one])
    return stored


def upgrade_origins(origins: list[dict[str, Any]]) -> None:
    """Conceal, in place, the values that the origins of a manifest before version 3 showed."""
    for origin in origins:
        # Each reading must give the same digests, so the salt is not a random one.
        salt = origins[0]["time"].encode().hex()
        origin["sources"] = list(map(shown_source, origin["sources"]))
        origin["options"] = {
            name: value if name in _OWN_OPTIONS_OF_MANIFEST_2 or is_public(value) else HIDDEN
            for name, value in origin["options"].items()
        }
        if parameters := (origin["hook"] or {}).get("parameters"):
            parameters |= conceal({n: v for n, v in parameters.items() if v != HIDDEN}, salt)
