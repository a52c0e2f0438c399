"""Refuses an update that would lose records because its source, or a service, is unwell.

A scheduler runs an update with no one watching. An unmounted disk looks like deleted files, and an
outage under `--on-error skip` like bad inputs.
"""

from __future__ import annotations

from collections import defaultdict

from dataprep.conversion.decisions.decision import Decision
from dataprep.conversion.job import Converted
from dataprep.conversion.publishing.staging import FutileError
from dataprep.conversion.request import Request
from dataprep.history.ledger import REJECTED, Page
from dataprep.units import unit_name
from readers.errors import SourceUnfinishedError
from readers.io import storage
from readers.wording import counted


class SourceShrinkingError(FutileError):
    """So many inputs have vanished that an update would take half of the records or more."""

    kind = "source_shrinking"


class _ZeroedArchiveError(SourceUnfinishedError, FutileError):
    """An archive seems to have lost inputs only because its end is not written yet."""


def check_vanished(converted: Converted, decision: Decision, request: Request) -> None:
    """Refuse to lose the records of inputs that may only seem to be gone."""
    if (before := decision.before) is None or request.options.allow_shrink:
        return
    inputs = converted.inputs + decision.unchanged
    # Another hook may make fewer records on purpose, so then the inputs must tell by themselves.
    has_vanished = inputs < before.inputs if before.compare else 2 * inputs <= before.inputs
    if not (has_vanished or before.has_vanished):
        return
    if archive := decision.listed.find_zeroed():
        raise _ZeroedArchiveError(
            f"{archive} ends in a long run of zeros, as a file does that is still being copied. "
            f"{request.output} stays as it is. Update once the copy is done, or give "
            "--allow-shrink if the archive is whole."
        )
    records = sum(part.shard.records for part in converted.parts)
    records += decision.kept.manifest.records - decision.removed if decision.kept else 0
    if before.records and 2 * records <= before.records:
        raise SourceShrinkingError(
            f"Inputs have vanished from the source, so {request.output} would shrink from "
            f"{counted(before.records, 'record')} to {records:,}. It stays as it is. Check that "
            "all of the source is mounted and written. If they are meant to go, give "
            "--allow-shrink."
        )


def check_rejected_anew(
    converted: Converted, decision: Decision, request: Request, folder: str
) -> None:
    """Refuse to lose unchanged inputs that the same hook converted before and rejects now."""
    if not (converted.rejected and decision.before and decision.before.compare):
        return
    import numpy as np

    states: dict[str, bytearray] = defaultdict(bytearray)
    for name in converted.pages:
        page = Page.from_bytes(storage.read_bytes(storage.join(folder, name)))
        for run, start, end in page.spans():
            states[run.unit] += page.states[start:end] if page.states else bytes(run.inputs)
    count = 0
    for unit, unchanged in decision.before.compare().unchanged.items():
        redone = unchanged[decision.wanted[unit]] if decision.wanted else unchanged
        count += int(redone[np.frombuffer(states[unit_name(unit)], np.uint8) == REJECTED].sum())
    if count:
        last = converted.rejected[-1]
        raise FutileError(
            f"{counted(count, 'input')} that converted before failed now, with the same content "
            f"and the same hook, so {request.output} stays as it is. Update again once the cause "
            "is gone, or give --overwrite to go on without them. The last input to fail was "
            f"{last['name']}: {last['error']}"
        )
