"""What a dataset was made from, as its manifest records it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from readers.base import Reader
from readers.datasets.dataset import DatasetReader
from readers.datasets.manifest import Manifest
from readers.redaction import describe_values, shown_source
from readers.wording import first_few


def origins(manifest: Manifest) -> list[dict[str, Any]]:
    """Return the origin of each conversion that recorded one."""
    return [entry["origin"] for entry in manifest.conversions if "origin" in entry]


def data_origin(reader: Reader) -> list[dict[str, Any]]:
    """Return the path, version, size, fingerprint and origins of each of a reader's datasets.

    For a Delta or Iceberg table, return its path and the snapshot that is read.
    """
    from readers.tables.lakehouse.base import LoggedTableReader

    if isinstance(reader, LoggedTableReader):
        return [{"path": shown_source(reader.source), **reader.origin(), "conversions": []}]
    manifests = reader.manifests if isinstance(reader, DatasetReader) else {}
    return [
        {
            "path": shown_source(root),
            "version": manifest.number,
            "records": manifest.records,
            "fingerprint": manifest.fingerprint(),
            "conversions": origins(manifest),
        }
        for root, manifest in manifests.items()
    ]


def describe_origin(origin: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Describe an origin for people, as (label, text) pairs."""
    hook = origin["hook"] or {}
    snapshot = origin.get("snapshot", "")
    lines = {
        "made": f"{origin['time']} by dataprep {origin['version']}",
        "sources": first_few(origin["sources"], origin["source_count"]),
        "snapshot": snapshot and f"{snapshot['id']} ({snapshot['format']})",
        "partitions": first_few(origin["partitions"]),
        "hook": hook and f"{hook['name']} ({hook['digest'][:12]})",
        "hook parameters": describe_values(hook.get("parameters", {})),
        "hook used": hook and first_few(hook["used"], hook["used_count"]),
        "not tracked": ", ".join(hook.get("unseen", ())),
        "options": describe_values(origin["options"]),
    }
    return [(label, text) for label, text in lines.items() if text]
