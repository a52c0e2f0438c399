"""Upgrades what earlier releases stored, so that no other module asks which release wrote it."""

from __future__ import annotations

import collections
import re
from typing import Any

from dataprep.units import public_name, unit_name
from readers.io import owned, storage


def upgrade_commit_plan(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the changes of a commit that was left unfinished, in today's form.

    Release 0.1 kept no old versions, and pointed an interim manifest at the staged files instead.
    """
    return {name: value for name, value in stored.items() if name != "interim"}


def upgrade_ledger(version: int, header: dict[str, Any], runs_by_page: list[list[Any]]) -> None:
    """Give today's names, in place, to the units in a ledger's header and in its pages' runs."""
    if version == 1:
        header["units"] = {upgrade_unit_name(name): one for name, one in header["units"].items()}
        for runs in runs_by_page:
            runs[:] = [run._replace(unit=upgrade_unit_name(run.unit)) for run in runs]


def upgrade_unit_name(stored: str) -> str:
    """Return today's name of a unit in a ledger of version 1, which hid fewer settings."""
    if hidden := re.fullmatch(r"(.*)(#[0-9a-f]{8})", stored):
        return public_name(hidden[1]) + hidden[2]
    return unit_name(stored)


def export_files(folder: str) -> list[str]:
    """List the files of an export that release 0.1 wrote, with no record. Others give none.

    Such a folder holds an empty `_SUCCESS` and nothing but parts of one format, numbered from 0,
    which lie either at the top or in one subfolder for each split.
    """
    success = storage.join(folder, "_SUCCESS")
    if not storage.is_file(success) or storage.info(success).size:
        return []
    parts = {name for name in owned.list_entries(folder) if not storage.is_hidden(name)}
    counts = collections.Counter(name[: name.find("/") + 1] for name in parts)
    for suffix in ("parquet", "jsonl"):
        numbered = {f"{at}part-{n:05}.{suffix}" for at in counts for n in range(counts[at])}
        if parts == numbered and (len(counts) == 1 or "" not in counts):
            return ["_SUCCESS", *parts] if parts else []
    return []
