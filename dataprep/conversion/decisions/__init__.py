"""Decides, from what a dataset records, which inputs a job must convert. Nothing else asks."""

from __future__ import annotations

from dataprep.conversion.decisions.append import decide_append
from dataprep.conversion.decisions.decision import Decision, UpToDate
from dataprep.conversion.decisions.update import decide_update
from dataprep.conversion.request import Request
from dataprep.conversion.sources.base import Source, Workspace
from readers.datasets.manifest import Manifest


def decide(
    request: Request, source: Source, existing: Manifest | None, workspace: Workspace
) -> Decision | UpToDate:
    """List as much of the source as it takes to compare it with the `existing` dataset."""
    options = request.options
    if existing is None:
        return Decision(source.list_inputs(workspace), "create")
    if options.update or options.append:
        workspace = workspace._replace(open_runner=None)
    if options.update:
        return decide_update(request, source, existing, workspace)
    if options.append and source.is_repeatable:
        return decide_append(request, source, existing, workspace)
    return Decision(source.list_inputs(workspace), "append" if options.append else "overwrite")
