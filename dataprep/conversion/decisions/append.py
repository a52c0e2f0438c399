"""`--append`: leaves out the inputs that an earlier conversion added."""

from __future__ import annotations

import logging

from dataprep.conversion.decisions.decision import Decision, UpToDate, find_same_stamps
from dataprep.conversion.request import Request
from dataprep.conversion.sources.base import Source, Workspace
from dataprep.history.ledger import Ledger
from dataprep.history.recipe import differences
from dataprep.runtime.engines import Engine
from readers.datasets.manifest import Manifest
from readers.wording import counted


def decide_append(
    request: Request, source: Source, base: Manifest, workspace: Workspace
) -> Decision | UpToDate:
    ledgers = [Ledger.read(request.output, one) for one in base.conversions if "ledger" in one]
    alike = _with_the_same_recipe(request, ledgers, workspace.engine)
    same = {
        unit: entry
        for unit, entry, present in find_same_stamps(source, ledgers)
        if present + entry.known == entry.inputs
    }
    can_skip = len(alike) == len(ledgers) and not request.options.limit
    listed = source.list_inputs(
        workspace, base.class_names or (), (lambda *_: same) if can_skip else None
    )
    match, is_second_pass = listed.find_new(ledgers), False
    if len(alike) < len(ledgers):
        own = listed.find_new(alike)
        if not match.inputs:
            match, is_second_pass = own, True
        elif others := own.inputs - match.inputs:
            logging.getLogger("dataprep").warning(
                "%s converted with another hook or other options, and will stay as they are. "
                "--update would convert them again.",
                counted(others, "input was", "inputs were"),
            )
    unread = {unit: same[unit] for unit in listed.unread}
    unchanged = sum(map(len, match.wanted.values())) - match.inputs
    unchanged += sum(entry.inputs or 0 for entry in unread.values())
    changes = {"added": match.inputs, "unchanged": unchanged}
    if unchanged and not match.inputs:
        return UpToDate(listed, changes=changes, unread=unread)
    return Decision(
        *(listed, "append", match.wanted),
        changes=changes,
        unread=unread,
        is_second_pass=is_second_pass,
    )


def _with_the_same_recipe(request: Request, ledgers: list[Ledger], engine: Engine) -> list[Ledger]:
    """Return the ledgers whose hook would make the same records as this job's does."""
    recipe, holds = request.recipe, {}
    alike = [
        one for one in ledgers if not differences(one.recipe, recipe.stored, records_only=True)
    ]
    for used in {tuple(one.used.items()) for one in alike}:
        holds[used] = not recipe.usage_differences(dict(used), engine)
    return [one for one in alike if holds[tuple(one.used.items())]]
