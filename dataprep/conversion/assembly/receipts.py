"""Recognises a command whose earlier run was killed while committing, and so is complete.

A commit's plan holds a *receipt*: digests of the request and of the source's stamps, and what the
hook used.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping
from typing import Any
from uuid import uuid4

from dataprep.conversion.assembly.accounts import result_of_entry, with_totals
from dataprep.conversion.publishing import commit
from dataprep.conversion.publishing.locking import locked
from dataprep.conversion.request import Request
from dataprep.conversion.sources import places
from dataprep.conversion.sources.base import Source
from dataprep.runtime.engines import Engine
from dataprep.summary import ConvertResult
from readers.base import digest
from readers.datasets.manifest import dataset_root
from readers.datasets.versions import without_version
from readers.errors import ChangedError, DataprepError
from readers.io.sources import expand_sources
from readers.wording import counted


def make_receipt(request: Request, source: Source | None) -> dict[str, str]:
    """Return the digests that identify a job. A source with no stamps never gives the same."""
    receipt = {"request": digest([request.scope, request.recipe.stored, request.options.append])}
    if source is not None:
        stamps = [unit.stamp for unit in source.units.values()]
        receipt["stamp"] = digest([source.scope, stamps]) if all(stamps) else uuid4().hex
    return receipt


def finish_interrupted_commit(request: Request) -> dict[str, Any] | None:
    """Finish the commit that an earlier job began in the output, if any, and return its plan."""
    if request.options.dry_run or not commit.is_pending(request.output):
        return None
    with locked(request.output) as check_lock:
        return commit.finish_pending(request.output, check_lock)


def result_of_rewrite(
    plan: Mapping[str, Any] | None, request: Request, engine: Engine
) -> ConvertResult | None:
    """Return the result of an interrupted rewrite in place, whose source has become its result."""
    if not (plan and _reads_own_output(request)):
        return None
    if not _is_same_job(plan, request, None, engine):
        raise ChangedError(
            f"{request.output} was being rewritten by another command, whose work is now "
            "finished. Check the dataset, and run this again if it is still wanted."
        )
    return with_totals(result_of_entry(request.output, plan["summary"], "overwrite"))


def result_of_same_job(
    plan: Mapping[str, Any] | None, request: Request, source: Source, engine: Engine
) -> ConvertResult | None:
    """Return the result of the interrupted commit, if this very command began it."""
    options = request.options
    if not (plan and plan["summary"]) or options.update or options.append:
        return None
    rejected = plan["summary"]["rejected"]
    # Those inputs may have failed in a passing outage, so an overwrite goes on to convert anew.
    if (rejected and options.overwrite) or not _is_same_job(plan, request, source, engine):
        return None
    if rejected:
        logging.getLogger("dataprep").warning(
            "The interrupted run had finished converting, and rejected %s. "
            "--update tries rejected inputs again.",
            counted(rejected, "input"),
        )
    return with_totals(result_of_entry(request.output, plan["summary"], "create"))


def _reads_own_output(request: Request) -> bool:
    """Return True if a source is the output's dataset, and not the user's files beside it."""
    # An old version is the same after any commit, so it is converted like another dataset.
    names = [name for name in request.source_names if without_version(name) == name]
    if not places.lies_in(request.output, names):
        return False
    with contextlib.suppress(DataprepError):
        return any(map(dataset_root, expand_sources(names)))
    return True


def _is_same_job(
    plan: Mapping[str, Any], request: Request, source: Source | None, engine: Engine
) -> bool:
    receipt = plan.get("receipt") or {}
    is_same = make_receipt(request, source).items() <= receipt.items()
    return is_same and not request.recipe.usage_differences(receipt["used"], engine)
