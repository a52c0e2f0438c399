"""The driver's side of a conversion: run the tasks, arrange their parts into shards, commit."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dataprep.encoding import advice
from dataprep.encoding.rows import SchemaConflictError
from dataprep.execute import labels, splitting
from dataprep.execute.output import complete_schema
from dataprep.execute.rejection import after_crash, check_rejected
from dataprep.execute.task import convert_piece
from dataprep.plan import planning
from dataprep.plan.job import Job, Part, Piece, Slice, TaskResult
from dataprep.progress import OnProgress, Progress
from dataprep.publish import commit
from dataprep.publish.staging import Staging
from dataprep.runtime.engines import Engine
from dataprep.runtime.pool import AfterCrash, retry_twice
from dataprep.summary import ConvertResult
from dataprep.write.packing import Gather, gather
from readers.datasets.manifest import Manifest, Shard
from readers.errors import DataprepError
from readers.io import storage
from readers.schema import Schema, merge_schemas

_log = logging.getLogger("dataprep")


class Driver:
    """Runs one job in its staging folder. Tasks that `finished` has are not run again."""

    def __init__(
        self,
        job: Job,
        staging: Staging,
        engine: Engine,
        progress: OnProgress,
        finished: Mapping[str, TaskResult],
    ) -> None:
        self._job, self._options, self._staging = job, job.options, staging
        self._engine, self._progress, self._finished = engine, progress, finished
        self._syncing = ThreadPoolExecutor(1)
        self._syncs: list[Any] = []
        self._resumed = 0
        self._splits: list[str | None] = []

    def convert(self, pieces: Iterable[Piece], total: Callable[[], int | None]) -> list[TaskResult]:
        """Run the first stage, stopping as soon as the results so far can't be committed."""
        rejected: list[dict[str, str]] = []
        base = self._staging.base
        schema = base.schema if base and base.shards else None

        def check(result: TaskResult) -> None:
            nonlocal schema
            rejected.extend(result.rejected)
            check_rejected(rejected, self._options)
            schema = _merged(schema, result.schema, "Records of two tasks, or of an append, differ")
            self._resumed += result.inputs if result is self._finished.get(result.name) else 0

        return self._run("Converting", "inputs", convert_piece, pieces, total, check, after_crash)

    def _run(
        self,
        stage: str,
        unit: str,
        function: Callable[[Job, Any], TaskResult],
        tasks: Iterable[Piece] | Iterable[Gather],
        total: Callable[[], int | None],
        check: Callable[[TaskResult], None] = lambda _: None,
        after_crash: AfterCrash = retry_twice,
    ) -> list[TaskResult]:
        """Each task's result, in the tasks' order."""
        names: list[str] = []
        results: dict[str, TaskResult] = {}
        schemas: dict[Any, Schema] = {}
        done_before = done_now = 0

        def unfinished() -> Iterator[Piece | Gather]:
            nonlocal done_before
            for task in tasks:
                names.append(name := task.name)
                if name in self._finished:
                    done_before += task.inputs
                else:
                    yield task

        for _, result in self._engine.run(function, self._job, unfinished(), after_crash):
            results[result.name] = result.share_schema(schemas)
            check(result)
            self._sync_early(result.parts)
            done_now += result.inputs
            self._progress(Progress(stage, done_before + done_now, total(), unit))
        for name in names:
            if name not in results:
                results[name] = self._finished[name]
                check(results[name])
        return [results[name] for name in names]

    def _sync_early(self, parts: list[Part]) -> None:
        """Flush likely shards while the rest is converted, so that the commit waits less."""
        options = self._options
        if options.sync and not options.shuffle:
            for shard, *_ in parts:
                if shard.records == options.records_per_file or (
                    not options.records_per_file and 2 * shard.size > (options.shard_size or 0)
                ):
                    path = storage.join(self._job.folder, shard.path)
                    self._syncs.append(self._syncing.submit(storage.sync, path))

    def _gather(self, stage: str, tasks: Iterable[Gather], records: int) -> list[list[Part]]:
        return [r.parts for r in self._run(stage, "records", gather, tasks, lambda: records)]

    def _shards(self, parts: list[Part]) -> list[Shard]:
        options = self._options
        plans: list[list[Slice]] = []
        for side, split in enumerate(self._splits):
            mine = [part for part in parts if part.shard.split == split]
            if options.shuffle:
                from dataprep.write.shuffling import shuffle

                mine = shuffle(
                    *(mine, options.seed, side, options.shuffle_memory),
                    lambda tasks, records: self._gather("Shuffling", tasks, records),
                )
            plans += planning.plan_shards(mine, options)
        ready = [planning.is_shard_already(slices, options) for slices in plans]
        tasks = [
            Gather(slices) for slices, is_ready in zip(plans, ready, strict=True) if not is_ready
        ]
        packed = iter(
            self._gather("Packing", tasks, sum(task.inputs for task in tasks)) if tasks else ()
        )
        return [
            part.shard
            for slices, is_ready in zip(plans, ready, strict=True)
            for part in ([slices[0].part] if is_ready else next(packed))
        ]

    def commit(
        self,
        results: list[TaskResult],
        skipped: Mapping[str, int],
        class_names: list[str] | None = None,
        empty_schema: Schema | None = None,
    ) -> ConvertResult:
        """Make a dataset of the first stage's results, or an empty one with `empty_schema`."""
        options, staging, base = self._options, self._staging, self._staging.base
        rejected = [entry for result in results for entry in result.rejected]
        check_rejected(rejected, options)
        if rejected and not any(result.converted for result in results):
            raise DataprepError(
                f"Every input was rejected or dropped. The first: {rejected[0]['error']}"
            )
        schema = self._schema(results, class_names)
        schema = complete_schema(self._job, schema)
        if self._job.hook:
            class_names = labels.agreed_class_names(results)
        if options.dedup:
            from dataprep.write import dedup

            results = dedup.deduplicate(
                self._job,
                results,
                schema,
                (staging.output, base) if base else None,
                lambda stage, unit, function, tasks, total: self._run(
                    stage, unit, function, tasks, lambda: total
                ),
            )
        self._splits = splitting.split_names(self._job, [p for r in results for p in r.parts])
        advice.suggest_raw_arrays(schema)
        shards = self._shards([part for result in results for part in result.parts])
        summary = self._summary(results, shards, skipped)
        if not shards:
            _log.warning("No records came of this conversion.")
        inside = staging.folder.removeprefix(f"{staging.output}/")
        shards = [
            s._replace(
                path=f"{inside}/{s.path}", index_path=s.index_path and f"{inside}/{s.index_path}"
            )
            for s in shards
        ]
        if base is not None and base.shards:
            both = base.schema is not None and schema is not None
            schema = _merged(base.schema, schema, "") if both or not shards else None
        manifest = Manifest(
            options.format,
            options.compression,
            [*(base.shards if base else ()), *shards],
            schema if shards or base else empty_schema,
            class_names or (base.class_names if base else None),
            [n for n in self._splits if n],
            self._stage_rejected(rejected, inside),
            [*(base.conversions if base else ()), summary],
        )
        self._progress(Progress("Committing", 0, len(shards), "shards"))
        for sync in self._syncs:
            sync.result()  # The system reports a failed write only once.
        commit.commit(staging.output, manifest, base, options, staging.check_lock)
        return result_of(staging.output, summary, self._resumed)

    def close(self) -> None:
        self._syncing.shutdown(cancel_futures=True)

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
        if (base := self._staging.base) is not None and base.shards:
            _check_appendable(self._staging.output, base, schema, class_names)
        return schema

    def _summary(
        self,
        results: list[TaskResult],
        shards: list[Shard],
        skipped: Mapping[str, int],
    ) -> dict[str, Any]:
        narrowed = dict.fromkeys(name for result in results for name in result.narrowed)
        advice.warn_narrowed(narrowed, {n for r in results for n in r.plain_floats})
        return {
            "id": self._staging.job_id,
            "records": sum(shard.records for shard in shards),
            "shards": len(shards),
            "bytes": sum(shard.size for shard in shards),
            "splits": {
                name: sum(shard.records for shard in shards if shard.split == name)
                for name in self._splits
                if name
            },
            "inputs": sum(result.inputs for result in results) + sum(skipped.values()),
            "converted": sum(result.converted for result in results),
            "dropped": sum(result.dropped for result in results),
            "rejected": sum(len(result.rejected) for result in results),
            "skipped": sum(skipped.values()),
            "skipped_reasons": dict(sorted(skipped.items())),
            "duplicates": sum(r.duplicates for r in results),
            "narrowed": list(narrowed),
        }

    def _stage_rejected(self, rejected: list[dict[str, str]], inside: str) -> str | None:
        output, base = self._staging.output, self._staging.base
        earlier = base.rejected if base else None
        if not rejected:
            return earlier
        lines = storage.read_bytes(storage.join(output, earlier)) if earlier else b""
        lines += "".join(f"{json.dumps(entry)}\n" for entry in rejected).encode()
        path = f"{inside}/{commit.REJECTED}"
        storage.write_atomically(storage.join(output, path), lines, durable=False)
        return path


def result_of(output: str, summary: Mapping[str, Any], resumed: int) -> ConvertResult:
    return ConvertResult(
        output=output, resumed=resumed, **{k: v for k, v in summary.items() if k != "id"}
    )


def _merged(earlier: Schema | None, later: Schema | None, what: str) -> Schema | None:
    if earlier is None or later is None or earlier is later:
        return later if earlier is None else earlier
    try:
        return merge_schemas(earlier, later)
    except DataprepError as error:
        raise SchemaConflictError(f"{what}. {error}") from None


def _has_feature(schema: Schema, name: str) -> bool:
    return any(feature == name or feature.startswith(f"{name}.") for feature in schema)


def _check_appendable(
    output: str, base: Manifest, schema: Schema | None, class_names: list[str] | None
) -> None:
    old_names, new_names = base.class_names or [], class_names or []
    if new_names and new_names[: len(old_names)] != old_names:
        raise SchemaConflictError(
            f"{output} numbers its classes differently. Convert to a new folder."
        )
    if base.schema is None or schema is None:
        if base.schema is not None or schema is not None:
            _log.warning("The schema can't be checked, since some records came as plain bytes.")
        return
    problems = [
        f"{n!r} is missing" for n, f in base.schema.items() if n not in schema and not f.nullable
    ]
    problems += [
        f"{n!r} is new" for n, f in schema.items() if n not in base.schema and not f.nullable
    ]
    if problems:
        raise SchemaConflictError(
            f"The records don't have the features of {output}: {', '.join(problems)}. "
            "Give them the same features, or convert to a new folder."
        )
