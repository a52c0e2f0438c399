"""`--append`: leaves out the inputs that the dataset has had, and replaces those that grew."""

from __future__ import annotations

from dataprep.conversion.decisions.decision import Decision, UpToDate, find_same_stamps
from dataprep.conversion.request import Request
from dataprep.conversion.sources.base import Source, Workspace
from dataprep.history.ledger import Ledger
from readers.datasets.manifest import Manifest
from readers.errors import ChangedError


def decide_append(
    request: Request, source: Source, base: Manifest, workspace: Workspace
) -> Decision | UpToDate:
    ledgers = {
        number: Ledger.read(request.output, entry)
        for number, entry in enumerate(base.conversions)
        if "ledger" in entry
    }
    same = {
        unit: entry
        for unit, entry, present in find_same_stamps(source, [*ledgers.values()])
        if present + entry.known == entry.inputs
    }
    choose_unread = None if request.options.limit else lambda *_: same
    listed = source.list_inputs(workspace, base.class_names or (), choose_unread)
    unread = {unit: same[unit] for unit in listed.unread}
    match = listed.find_new([*ledgers.values()])
    unchanged = sum(map(len, match.wanted.values())) - match.inputs
    unchanged += sum(entry.inputs or 0 for entry in unread.values())
    changes = {"added": max(match.inputs - match.changes["changed"], 0), "unchanged": unchanged}
    if unchanged and not match.inputs:
        return UpToDate(listed, changes=changes, unread=unread)
    if match.gone and request.options.limit:
        raise ChangedError(
            f"An input has grown, and --limit would replace its records in {request.output} by "
            "only some. Leave --limit out."
        )
    for page in (page for ledger in ledgers.values() for page in ledger.pages):
        if id(page) in match.gone and match.splits_a_record(page):
            raise ChangedError(
                f"An input of {page.runs[0].unit} has grown, and the hook made its records "
                "together with those of inputs that this source lacks. Give --update, with all "
                "the dataset's sources."
            )
    amended = {
        number: match.amend(ledger)
        for number, ledger in ledgers.items()
        if any(id(page) in match.gone for page in ledger.pages)
    }
    return Decision(
        *(listed, "append", match.wanted),
        changes=changes | +match.changes,
        unread=unread,
        amended=amended,
    )
