"""A conversion from end to end, for every kind of source."""

from __future__ import annotations

import contextlib
import functools
import itertools
import tempfile
from collections.abc import Callable
from dataclasses import replace

from dataprep.conversion.assembly import accounts, receipts
from dataprep.conversion.assembly.checks import check_fruitful, check_hook_held, check_records
from dataprep.conversion.assembly.dataset import Outcome, commit_dataset
from dataprep.conversion.assembly.replaced import remove_replaced
from dataprep.conversion.decisions import decide
from dataprep.conversion.decisions.decision import Decision, UpToDate
from dataprep.conversion.decisions.losses import check_rejected_anew, check_vanished
from dataprep.conversion.decisions.repeats import find_repeat
from dataprep.conversion.job import Converted, Job
from dataprep.conversion.publishing.staging import check_folder, find_dataset, staged
from dataprep.conversion.request import Request
from dataprep.conversion.runner import TaskRunner
from dataprep.conversion.sources.base import Source, Workspace
from dataprep.conversion.sources.unfinished import cuts_as_unfinished
from dataprep.conversion.stages import apply_stages
from dataprep.conversion.stages.base import StageContext
from dataprep.runtime.engines import Engine
from dataprep.summary import ConvertResult


def run_conversion(
    request: Request, open_source: Callable[[], Source], engine: Engine
) -> ConvertResult:
    """Open the source, decide what to redo, run the tasks, apply the stages, and commit."""
    # A run that was killed while committing is complete. It may have been this very command.
    check_folder(request.output)
    interrupted = receipts.finish_interrupted_commit(request)
    if result := receipts.result_of_rewrite(interrupted, request, engine):
        return result

    # 1. Open the source, and take its fingerprints.
    reading = cuts_as_unfinished if request.options.update else contextlib.nullcontext
    with reading():
        source = open_source()
    if result := receipts.result_of_same_job(interrupted, request, source, engine):
        return result
    if request.options.dry_run:
        with reading():
            return _preview(request, source, engine)

    with (
        staged(request, source.units, can_resume=source.is_repeatable) as staging,
        contextlib.ExitStack() as running,
    ):
        engine.check_paths(itertools.chain(request.source_names, source.units), staging.folder)

        @functools.cache
        def open_runner(splits: tuple[str, ...]) -> TaskRunner:
            job = Job(request.options, staging.folder, request.hook, splits)
            runner = TaskRunner(job, staging, engine, request.progress)
            running.callback(runner.close)
            return runner

        with reading(), contextlib.ExitStack() as listing:
            # 2. Decide which inputs to convert, and which records to keep.
            workspace = Workspace(staging.folder, engine, listing, open_runner)
            decision = decide(request, source, staging.existing, workspace)
            if isinstance(decision, UpToDate):
                return accounts.end_up_to_date(staging, source, decision)
            decision.announce(request.output)

            # 3. Run the tasks, which call the hook and write parts.
            runner = open_runner(decision.listed.splits)
            runner.staging = remove_replaced(decision, runner)
            converted = decision.listed.convert(runner, decision.wanted)
            check_hook_held(converted, request.output)
            check_rejected_anew(converted, decision, request, staging.folder)
            check_vanished(converted, decision, request)

        check_fruitful(converted, decision, runner)
        repeat = find_repeat(converted, request, source, decision, runner)
        if repeat.is_known:
            return accounts.end_as_repeat(staging, source, decision, converted)
        records = check_records(converted, decision, runner)

        # 4. Apply the stages, which turn the parts into shards.
        context = StageContext(runner, records.schema, converted.narrowed)
        parts, removed = apply_stages(converted.parts, context)
        converted = replace(converted, parts=parts, duplicates=removed.get("Dedup", 0))

        # 5. Commit the new shards, together with those that stay.
        outcome = Outcome(request, source, decision, converted, records, repeat.digest)
        return commit_dataset(outcome, runner)


def _preview(request: Request, source: Source, engine: Engine) -> ConvertResult:
    """Make the decision for `--dry-run`, which takes no lock and writes nothing to the output."""
    existing = find_dataset(request.output, request.options)
    with tempfile.TemporaryDirectory(prefix="dataprep-") as folder, contextlib.ExitStack() as stack:
        decision = decide(request, source, existing, Workspace(folder, engine, stack))
        if (
            isinstance(decision, Decision)
            and decision.kept
            and not any(mask.any() for mask in (decision.wanted or {}).values())
        ):  # With nothing to convert, the outcome is known.
            check_vanished(Converted(), decision, request)
        return accounts.describe_plan(request.output, source, decision)
