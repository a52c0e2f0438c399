"""A conversion from end to end, for every source but a DataFrame."""

from __future__ import annotations

import contextlib
import glob
import logging
import os
import tempfile
from collections import Counter
from dataclasses import replace
from typing import Any
from uuid import uuid4

from dataprep.conversion.job import Job
from dataprep.conversion.publishing import accounts, commit
from dataprep.conversion.publishing.driver import Driver
from dataprep.conversion.publishing.locking import locked
from dataprep.conversion.publishing.staging import Staging, check_folder, find_dataset, staged
from dataprep.conversion.sources import places
from dataprep.conversion.sources.files import FileSource
from dataprep.conversion.sources.ranges import RangeSource
from dataprep.history.decision import Decision, Request, Source, decide
from dataprep.history.ledger import Ledger, UnitEntry
from dataprep.history.recipe import Recipe
from dataprep.history.units import TableFiles, fingerprints, of_file, public_name, unit_name
from dataprep.hooks.loading import HookSource
from dataprep.options import ConvertOptions
from dataprep.progress import OnProgress
from dataprep.runtime.engines import Engine, start_engine
from dataprep.summary import ConvertResult
from readers import registry
from readers.base import digest
from readers.datasets.dataset import DatasetReader
from readers.datasets.manifest import Manifest, dataset_root
from readers.errors import ChangedError, DataprepError, UsageError
from readers.files.base import FileReader
from readers.io import storage
from readers.io.sources import expand_sources, source_list
from readers.wording import counted

_log = logging.getLogger("dataprep")


def convert_source(
    uri: Any,
    output: str,
    options: ConvertOptions,
    hook: HookSource | None,
    opening: dict[str, Any],
    progress: OnProgress,
) -> ConvertResult:
    check_folder(output)
    if options.dry_run:
        options = replace(options, engine="local", master=None)
    # Local workers import while we plan, and YARN gives up on a driver that is slow to start Spark.
    with start_engine(
        options.engine, options.workers, options.master, "dataprep.history.task"
    ) as engine:
        return _Run(uri, output, options, hook, opening, engine, progress).result()


def announce_reasons(output: str, reasons: list[str]) -> list[str]:
    if reasons:
        _log.warning("All of %s must be converted again: %s.", output, "; ".join(reasons))
    return reasons


class _Run:
    def __init__(
        self,
        uri: Any,
        output: str,
        options: ConvertOptions,
        hook: HookSource | None,
        opening: dict[str, Any],
        engine: Engine,
        progress: OnProgress,
    ) -> None:
        self._uri, self._output, self._options, self._hook = uri, output, options, hook
        self._opening, self._engine, self._progress = opening, engine, progress
        self._recipe, self._sources = Recipe(options, hook, opening, output), _source_names(uri)
        self._scope = digest([public_name(source) for source in self._sources])
        self._receipt = {"request": digest([self._scope, self._recipe.stored, options.append])}

    def result(self) -> ConvertResult:
        output, options = self._output, self._options
        pending = None
        if commit.is_pending(output) and not options.dry_run:
            with locked(output) as check_lock:
                pending = commit.finish_pending(output, check_lock)
        # The source of a rewrite in place has become its result, and must not be read again.
        if pending and places.lies_in(output, self._sources) and not self._is_beside():
            if self._made(pending):
                return self._result_of(pending["summary"], action="overwrite")
            raise ChangedError(
                f"{output} was being rewritten by another command, whose work is now finished. "
                "Check the dataset, and run this again if it is still wanted."
            )
        self._open()
        stamps = [one.stamp for one in self._units.values()]
        self._receipt["stamp"] = digest([self._scope, stamps]) if all(stamps) else uuid4().hex
        if pending and not (options.update or options.append) and self._made(pending):
            rejected = pending["summary"]["rejected"]
            if not rejected:
                return self._result_of(pending["summary"])
            # They may have failed in a passing outage, so an overwrite goes on to convert anew.
            if not options.overwrite:
                _log.warning(
                    "The interrupted run had finished converting, and rejected %s. "
                    "--update tries rejected inputs again.",
                    counted(rejected, "input"),
                )
                return self._result_of(pending["summary"])
        if options.dry_run:
            return self._dry_run()
        outlines = {unit_name(unit): one.outline for unit, one in self._units.items()}
        with staged(output, options, {"inputs": outlines, **self._recipe.stored}) as staging:
            return self._convert(staging)

    def _is_beside(self) -> bool:
        """Whether the sources in the output are the user's own files, not its dataset's."""
        with contextlib.suppress(DataprepError):
            return not any(map(dataset_root, expand_sources(self._sources)))
        return False

    def _made(self, plan: dict[str, Any]) -> bool:
        """Whether a commit's plan is that of this very job, as far as is known yet."""
        receipt = plan.get("receipt") or {}
        return self._receipt.items() <= receipt.items() and not self._recipe.usage_differences(
            receipt["used"], self._engine
        )

    def _result_of(self, entry: dict[str, Any], **fields: Any) -> ConvertResult:
        return accounts.result_of(self._output, entry, resumed=entry["inputs"], **fields)

    def _open(self) -> None:
        takes_files = self._hook and self._hook.takes_files(self._options)
        opener = registry.open_for_file_hook if takes_files else registry.open_reader
        self._reader = reader = opener(self._uri, **self._opening)
        if self._options.limit and reader is not self._uri:  # The caller's may be read again.
            reader.expect_at_most(self._options.limit)
        self._check_places()
        self._units = fingerprints(reader, self._scope)
        places.check_distinct(self._units)
        if isinstance(reader, FileReader):
            joined = [of_file(file).stamp for file in reader.annotation_files()]
            self._scope = digest([self._scope, joined, self._opening.get("annotations")])
        if hasattr(self._uri, "read_records"):  # Only its fingerprint tells of its own options.
            own = reader.fingerprint()
            self._units = {
                name: one._replace(stamp=one.stamp and digest([one.stamp, own]))
                for name, one in self._units.items()
            }

    def _check_places(self) -> None:
        reader, output, options = self._reader, self._output, self._options
        if isinstance(reader, FileReader):
            if options.split_key:
                raise UsageError("Files are split by their names, so leave --split-key out.")
            places.check_output_is_apart(output, reader.folders, may_be_one=False)
        elif isinstance(reader, DatasetReader | TableFiles) and reader is not self._uri:
            folders = filter(storage.is_folder, expand_sources(self._uri))
            is_dataset = isinstance(reader, DatasetReader)
            places.check_output_is_apart(output, folders, may_be_one=is_dataset)
        if isinstance(reader, DatasetReader) and places.lies_in(output, reader.checksums()):
            if options.update and reader.manifests:
                raise UsageError(f"{output} can't be updated from itself. Give --overwrite.")
            if not places.lies_in(output, self._sources):
                raise UsageError(
                    f"The source's pattern also matches the output {output}, which would be read "
                    "back in. Put the output elsewhere."
                )

    def _source(self, job: Job) -> Source:
        if isinstance(self._reader, FileReader):
            return FileSource(self._reader, self._units, job, self._engine, self._progress)
        return RangeSource(self._reader, self._units, job, self._engine, self._progress)

    def _decide(self, manifest: Manifest | None, job: Job, source: Source) -> Decision:
        request = Request(
            self._output, manifest, job, self._recipe, self._scope, source, self._engine
        )
        return decide(request)

    def _dry_run(self) -> ConvertResult:
        manifest = find_dataset(self._output, self._options)
        with tempfile.TemporaryDirectory(prefix="dataprep-") as folder:
            job = Job(self._options, folder, self._hook)
            with contextlib.closing(self._source(job)) as source:
                decision = self._decide(manifest, job, source)
                changes = decision.changes or {"added": sum(t.inputs for t in source.tasks())}
        return ConvertResult(
            output=self._output,
            action=decision.action,
            reasons=decision.reasons,
            changes=changes,
            removed=sum(map(len, decision.kept.removals.values())) if decision.kept else 0,
            read_as=registry.read_as(self._reader),
            dry_run=True,
        )

    def _convert(self, staging: Staging) -> ConvertResult:
        job, reader = Job(self._options, staging.folder, self._hook), self._reader
        finished = staging.finished_tasks()
        before = reader.fingerprint() if isinstance(reader, FileReader) else None
        driver = Driver(job, staging, self._engine, self._progress, finished)
        with contextlib.closing(driver):
            with contextlib.closing(self._source(job)) as source:
                decision = self._decide(staging.existing, job, source)
                announce_reasons(self._output, decision.reasons)
                results = []
                if decision.action != "nothing":
                    if staging.base and (known := decision.changes["unchanged"]):
                        had = counted(known, "input")
                        _log.warning(
                            "%s has %s already, which it won't get again.", self._output, had
                        )
                    driver.check_finished(source.tasks(), self._recipe)
                    results = driver.convert(
                        source.tasks(), lambda: source.total, self._recipe.named
                    )
            if before and reader.fingerprint() != before:
                raise ChangedError(
                    "A source changed while it was read. Convert again with --overwrite."
                )
            skipped = sum(map(Counter, source.skipped().values()), Counter[str]())
            skipped = sum((Counter(entry.skipped) for entry in decision.unread.values()), skipped)
            if decision.action == "nothing" and decision.kept is None:
                result = self._nothing(staging, decision, skipped)
            else:
                ledger = None if self._options.flat else self._ledger(source, decision)
                record = accounts.Record(
                    self._recipe, self._sources, decision, ledger, self._receipt
                )
                result = driver.commit(
                    results, skipped, source.class_names, source.empty_schema(), record=record
                )
        return replace(
            result,
            reasons=decision.reasons,
            changes=result.changes or decision.changes,
            read_as=registry.read_as(reader),
            unmatched=source.unmatched,
        )

    def _nothing(
        self, staging: Staging, decision: Decision, skipped: Counter[str]
    ) -> ConvertResult:
        staging.clear()
        if staging.base is not None:
            _log.warning("%s has all of this already. Nothing is added.", self._output)
            # A retry of the last append gets that append's own result.
            last, is_stamped = (
                staging.base.conversions[-1],
                all(u.stamp for u in self._units.values()),
            )
            if last["id"] == staging.job_id and is_stamped:
                return self._result_of(last, action="nothing")
        skipped = accounts.with_unchanged(skipped, decision.changes["unchanged"])
        counts = accounts.counts([], [], [], skipped)
        return accounts.result_of(self._output, counts, action="nothing")

    def _ledger(self, source: Source, decision: Decision) -> Ledger:
        """An append's ledger has only the units that it opened."""
        skipped, units = source.skipped(), {}
        entries = decision.unread if decision.kept else {}
        counts = source.counts()
        for unit, one in self._units.items():
            if unit in counts:
                inputs = None if self._options.limit else counts[unit]
                known, passed = decision.known.get(unit, 0), dict(skipped.get(unit, {}))
                entry = UnitEntry(one.stamp, source.context(unit), one.root, inputs, known, passed)
                units[unit_name(unit)] = entry
            elif unit in entries:
                units[unit_name(unit)] = entries[unit]
        return Ledger(self._recipe.stored, {}, self._scope, source.class_names, units)


def _source_names(uri: Any) -> list[str]:
    """What the user named, with files by their whole paths."""
    if isinstance(uri, DatasetReader):
        return list(uri.manifests or uri.checksums())
    if isinstance(uri, FileReader):
        return uri.sources
    if isinstance(uri, TableFiles):
        return [file.path for file in uri.input_files()]
    if hasattr(uri, "read_records"):
        return [f"a {type(uri).__qualname__}"]
    return [
        storage.normalize(one)
        if "://" not in one and (glob.has_magic(one) or os.path.exists(os.path.expanduser(one)))
        else one.rstrip("/")
        for one in source_list(uri)
    ]
