"""The driver's side of a conversion: run the tasks, check their records, and commit them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from dataprep.conversion.job import ConvertTask, Job, Part, TaskResult
from dataprep.conversion.publishing import accounts, appending, commit
from dataprep.conversion.publishing.accounts import Record
from dataprep.conversion.publishing.stages import Stages
from dataprep.conversion.publishing.staging import FutileError, Staging, allow_restart
from dataprep.conversion.tasks import labels, splitting
from dataprep.conversion.tasks.output import complete_schema
from dataprep.conversion.tasks.rejection import after_crash, check_rejected
from dataprep.encoding import advice
from dataprep.encoding.features import SchemaConflictError
from dataprep.history.decision import Decision, Kept
from dataprep.history.recipe import Recipe, warn_of_varied
from dataprep.history.task import Watched, check_task, run_task
from dataprep.hooks import usage
from dataprep.progress import OnProgress, Progress
from dataprep.runtime.engines import Engine
from dataprep.summary import ConvertResult
from readers.datasets.manifest import Manifest, Shard
from readers.errors import DataprepError
from readers.schema import Schema, merge_schemas, schema_from_json
from readers.wording import counted

_log = logging.getLogger("dataprep")


class Driver:
    """Runs one job in its staging folder. `finished` has what earlier runs of it left."""

    def __init__(
        self,
        job: Job,
        staging: Staging,
        engine: Engine,
        progress: OnProgress,
        finished: Mapping[str, TaskResult],
    ) -> None:
        self._job, self._options, self._staging = job, job.options, staging
        self._engine, self._progress = engine, progress
        self._stages = Stages(job, engine, progress, finished)
        self._used: dict[str, str] = {}
        self._resumed = 0

    def close(self) -> None:
        self._stages.close()

    def check_finished(self, tasks: Iterable[ConvertTask], recipe: Recipe) -> None:
        """Keep only the finished tasks that would come out the same now."""
        finished, output = self._stages.finished, self._staging.output
        earlier = {name: result for name, result in finished.items() if result.page}
        if not earlier:
            return
        for name in earlier:
            usage.merge(self._used, finished.pop(name).usage)
        if changes := recipe.usage_differences(self._used, self._engine):
            allow_restart(output, self._options, changes)
            self._used = {}
            self._staging.forget(earlier)
            return
        names, changed = [], {}

        def checks() -> Iterable[ConvertTask]:
            for task in tasks:
                if task.name in earlier:
                    names.append(task.name)
                    yield task._replace(earlier=earlier[task.name])

        shared = Watched(self._job, recipe.named)
        for done, (at, verdict) in enumerate(
            self._engine.run(check_task, shared, checks(), after_crash)
        ):
            if verdict.holds:
                finished[names[at]] = earlier[names[at]]
            elif verdict.changed:
                changed[at] = verdict.changed
            self._progress(Progress("Checking", done + 1, len(earlier), "tasks"))
        if changed:
            allow_restart(
                output, self._options, [f"the inputs changed, first {changed[min(changed)]}"]
            )

    def convert(
        self,
        tasks: Iterable[ConvertTask],
        total: Callable[[], int | None],
        named: Mapping[str, str] | None = None,
    ) -> list[TaskResult]:
        """Run the first stage, stopping as soon as the results so far can't be committed."""
        rejected: list[dict[str, str]] = []
        base = self._staging.base
        schema = base.schema if base and base.shards else None

        def check(result: TaskResult) -> None:
            nonlocal schema
            rejected.extend(result.rejected)
            check_rejected(rejected, self._options)
            schema = _merged(schema, result.schema, "Records of two tasks, or of an append, differ")
            usage.merge(self._used, result.usage)
            self._resumed += result.inputs * (result is self._stages.finished.get(result.name))

        shared = Watched(self._job, named or {})
        return self._stages.run(
            *("Converting", "inputs", run_task, tasks, total),
            shared=shared,
            check=check,
            after_crash=after_crash,
        )

    def commit(
        self,
        results: list[TaskResult],
        skipped: Mapping[str, int],
        class_names: list[str] | None = None,
        empty_schema: Schema | None = None,
        *,
        record: Record | None = None,
        allow_repeat: bool = False,
    ) -> ConvertResult:
        """Make a dataset of the first stage's results, or an empty one with `empty_schema`.

        With no `record` the rows are a DataFrame's. `allow_repeat` appends even a repeat of them.
        """
        job, options, staging, base = self._job, self._options, self._staging, self._staging.base
        record = record or self._record_of_dataframe()
        decision, kept = record.decision, record.decision.kept
        unchanged = decision.changes.get("unchanged", 0)
        rejected = [entry for result in results for entry in result.rejected]
        self._check_fruitful(results, rejected, unchanged)
        rejections = accounts.new_rejections(staging, rejected)
        is_all_known = unchanged and not rejections[1] and len(rejected) == _inputs(results)
        digest: dict[str, str] = {}
        if base and (is_all_known or self._repeats(results, record, base, allow_repeat, digest)):
            return self._add_nothing(results, skipped, decision)
        held = _as_results(kept, class_names) if kept else []
        if job.hook:
            class_names = labels.agreed_class_names([*held, *results])
        class_names = class_names or list(options.classes or ()) or None
        schema = self._schema([*held, *results], class_names)
        if options.dedup and results:
            from dataprep.conversion.stages.dedup import deduplicate

            appended = (staging.output, base) if base else None
            results = deduplicate(job, results, schema, appended, self._stages.run)
        parts = [part for result in results for part in result.parts]
        old = list(base.shards) if base else []
        if kept:
            old = self._stages.without(
                staging.output, kept.manifest.shards, kept.removals, staging.inside
            )
        sides = splitting.split_names(job, [*parts, *(Part(s, 0) for s in old if kept)])
        splits = [name for name in sides if name]
        if base and (parts or splits):
            appending.check_splits(staging.output, base, splits)
        shards = [shard.under(staging.inside) for shard in self._stages.shards(parts, sides)]
        added = accounts.counts(
            results, shards, splits, accounts.with_unchanged(skipped, unchanged)
        )
        entry = accounts.counts([*held, *results], old + shards, splits, skipped) if kept else added
        used = self._all_used(kept)
        entry = entry | accounts.stage_provenance(staging, record, results, used) | digest
        if base is not None and base.shards:
            both = base.schema is not None and schema is not None
            schema = _merged(base.schema, schema, "") if both or not shards else None
        manifest = Manifest(
            *(options.format, options.compression, old + shards),
            schema if old or shards or base else empty_schema,
            class_names or (base.class_names if base else None),
            list(dict.fromkeys([*(base.splits if base else ()), *splits])),
            accounts.stage_rejections(staging, *rejections),
            [*(base.conversions if base else ()), entry],
        )
        self._advise(results, manifest, added["narrowed"], is_update=kept is not None)
        self._progress(Progress("Committing", 0, len(shards), "shards"))
        self._stages.wait_for_syncs()
        receipt = record.receipt | {"used": used}
        source = kept.manifest if kept else base
        commit.commit(staging.output, manifest, source, options, staging.check_lock, receipt)
        self._progress(Progress("Committing", len(shards), len(shards), "shards"))
        removed = sum(map(len, kept.removals.values())) if kept else 0
        return accounts.result_of(
            staging.output, added, resumed=self._resumed, removed=removed, action=decision.action
        )

    def _record_of_dataframe(self) -> Record:
        staging = self._staging
        recipe = Recipe(self._options, self._job.hook, {}, staging.output)
        action = "append" if staging.base else "overwrite" if staging.existing else "create"
        return Record(recipe, ["a DataFrame"], Decision(action))

    def _check_fruitful(
        self, results: list[TaskResult], rejected: list[dict[str, str]], unchanged: int
    ) -> None:
        check_rejected(rejected, self._options)
        if unchanged or any(result.converted or result.parts for result in results):
            return
        if rejected:
            raise DataprepError(
                f"Every input was rejected or dropped. The first: {rejected[0]['error']}"
            )
        staging, options = self._staging, self._options
        inputs = _inputs(results)
        if (inputs or options.update) and not options.append and staging.holds_records():
            cause = (
                f"The hook gave no record for {counted(inputs, 'input')}: does it return one?"
                if inputs
                else "The source is empty."
            )
            raise FutileError(
                f"{cause} The dataset in {staging.output} stays as it is. To have an empty one "
                "there, delete it first."
            )

    def _repeats(
        self,
        results: list[TaskResult],
        record: Record,
        base: Manifest,
        allow_repeat: bool,
        digest: dict[str, str],
    ) -> bool:
        """Whether the dataset has these records. If their digest was taken, it goes in `digest`."""
        is_blind = record.ledger is None or not all("ledger" in one for one in base.conversions)
        if self._options.dedup or not (is_blind or record.decision.is_second_pass):
            return False
        from dataprep.history.repeats import Repeats

        output, parts = self._staging.output, [p.shard for r in results for p in r.parts]
        repeats = Repeats(self._job, self._engine, parts, output, base)
        if record.decision.is_second_pass and (stored := repeats.count_stored()):
            if stored < repeats.records:
                raise FutileError(
                    f"{output} has had these inputs with another hook or other options, and "
                    f"{stored:,} of the {counted(repeats.records, 'record')} would be repeated. "
                    "Give --update to replace the old records, or name only new inputs."
                )
            return True
        is_repeat = repeats.equals_a_conversion(only_without_ledger=record.ledger is not None)
        if "digest" in vars(repeats):
            digest["digest"] = repeats.digest
        if is_repeat and allow_repeat:
            _log.warning("%s has these very records already, and gets them again.", output)
        return is_repeat and not allow_repeat

    def _add_nothing(
        self, results: list[TaskResult], skipped: Mapping[str, int], decision: Decision
    ) -> ConvertResult:
        output = self._staging.output
        self._staging.clear()
        _log.warning("%s has all of this already. Nothing is added.", output)
        unchanged = decision.changes.get("unchanged", 0)
        unchanged += sum(result.converted + result.dropped for result in results)
        failed = [TaskResult(result.name, rejected=result.rejected) for result in results]
        counts = accounts.counts(failed, [], [], accounts.with_unchanged(skipped, unchanged))
        changes = {"added": 0, "unchanged": unchanged}
        return accounts.result_of(output, counts, action="nothing", changes=changes)

    def _schema(self, results: list[TaskResult], class_names: list[str] | None) -> Schema | None:
        schema = None
        for result in results:
            schema = _merged(schema, result.schema, "Records of two tasks differ")
        if unknown := [n for n in self._options.exact if schema and not _has_feature(schema, n)]:
            raise DataprepError(
                f"--exact names {unknown[0]!r}, which no record has. Check the name."
            )
        for name, feature in (schema or {}).items():
            if feature.shape.count(None) > 1:
                _log.warning(
                    "%r has arrays of differing shapes, and is stored flat. To rebuild them, "
                    "store each one's shape as another feature.",
                    name,
                )
        if any(result.opaque for result in results):
            schema = None
        schema = complete_schema(self._job, schema)
        base = self._staging.base
        if base is not None and base.shards and any(result.parts for result in results):
            appending.check_records(self._staging.output, base, schema, class_names)
        return schema

    def _all_used(self, kept: Kept | None) -> dict[str, str]:
        warn_of_varied(self._used)
        used = dict(kept.used) if kept else {}
        usage.merge(used, self._used)
        return dict(sorted(used.items()))

    def _advise(
        self, results: list[TaskResult], manifest: Manifest, narrowed: list[str], *, is_update: bool
    ) -> None:
        advice.warn_narrowed(narrowed, {name for one in results for name in one.plain_floats})
        if any(result.parts for result in results):
            advice.suggest_raw_arrays(manifest.schema)
        elif not is_update:
            _log.warning("No records came of this conversion.")
        filled = {shard.split for shard in manifest.shards}
        for name in manifest.splits:
            if filled and name not in filled:
                _log.warning("The split %r has no records. Check the rule that fills it.", name)


def _as_results(kept: Kept, source_classes: list[str] | None) -> list[TaskResult]:
    """What an update keeps, as if tasks had just made it. Its parts stand for "some records"."""
    old = kept.manifest
    class_names = source_classes if old.class_names == kept.classes else old.class_names
    some: list[Any] = [Part(Shard("", 0, 0, 0), 0)]
    results = [TaskResult("", duplicates=sum(one.get("duplicates", 0) for one in old.conversions))]
    for page in kept.pages:
        result = TaskResult("", converted=page.converted, dropped=page.dropped)
        if any(page.records.values()):
            schema = schema_from_json(page.schema)
            result = replace(result, parts=some, schema=schema, opaque=page.opaque)
            result.narrowed, result.class_names = page.narrowed, class_names
        results.append(result)
    return results


def _inputs(results: list[TaskResult]) -> int:
    return sum(result.inputs for result in results)


def _merged(earlier: Schema | None, later: Schema | None, what: str) -> Schema | None:
    if earlier is None or later is None or earlier is later:
        return later if earlier is None else earlier
    try:
        return merge_schemas(earlier, later)
    except DataprepError as error:
        raise SchemaConflictError(f"{what}. {error}") from None


def _has_feature(schema: Schema, name: str) -> bool:
    return any(feature == name or feature.startswith(f"{name}.") for feature in schema)
