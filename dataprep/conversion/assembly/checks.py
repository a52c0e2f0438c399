"""Refuses, before the stages run, converted records that must not become the dataset."""

from __future__ import annotations

import contextlib
import itertools
import logging
from typing import NamedTuple

from dataprep.conversion.assembly.kept import count_kept
from dataprep.conversion.decisions.decision import Decision
from dataprep.conversion.job import Converted, Job
from dataprep.conversion.publishing import appending
from dataprep.conversion.publishing.staging import FutileError
from dataprep.conversion.runner import TaskRunner
from dataprep.conversion.sources.base import ListedSource
from dataprep.conversion.tasks.labels import check_labels, names_hold
from dataprep.conversion.tasks.rejection import check_rejected
from dataprep.conversion.tasks.splitting import check_split_names
from dataprep.encoding.features import ALL
from dataprep.hooks import usage
from readers.errors import ChangedError, DataprepError
from readers.schema import ANNEXES, Schema, join_classes
from readers.wording import counted


class RecordTypes(NamedTuple):
    """The features and class names of the new records, and of those that an update keeps."""

    schema: Schema | None
    class_names: list[str] | None
    feature_classes: dict[str, list[str]]


class _HookChangedError(ChangedError, FutileError):
    """Records were made with two forms of a file, and nothing tells which with which."""


def check_hook_held(converted: Converted, output: str) -> None:
    """Refuse the records if a file that the hook uses changed while they were made."""
    varied = [key for key, value in converted.used.items() if value == usage.VARIED]
    for key in varied:
        if key.startswith(("file:", "database:", "module:")):
            raise _HookChangedError(
                f"The {usage.describe(key)}, which the hook uses, was not the same for all inputs, "
                f"so nothing was committed to {output}. Run the command again, once it has stopped "
                "changing. If it is the hook's scratch file, make it with `tempfile`."
            )
    # These differ from machine to machine, as HOSTNAME does, so no rerun would cure a refusal.
    if key := next((key for key in varied if key.startswith(("package:", "variable:"))), ""):
        logging.getLogger("dataprep").warning(
            "The %s, which the hook uses, differs among the workers.", usage.describe(key)
        )


def check_fruitful(converted: Converted, decision: Decision, runner: TaskRunner) -> None:
    """Refuse too many rejected inputs, and a job that would replace records by none."""
    staging, options, inputs = runner.staging, runner.job.options, converted.inputs
    check_rejected(converted.rejected, options)
    if decision.unchanged or converted.converted or converted.parts:
        return
    if converted.rejected:
        first = converted.rejected[0]["error"]
        raise DataprepError(f"Every input was rejected or dropped. The first: {first}")
    may_empty = options.append or (options.allow_shrink and not inputs)
    if (inputs or options.update) and not may_empty and staging.holds_records():
        cause = (
            f"The hook gave no record for {counted(inputs, 'input')}: does it return one?"
            if inputs
            else "The source is empty."
        )
        raise FutileError(
            f"{cause} The dataset in {staging.output} stays as it is. To have an empty one "
            "there, delete it first."
        )


def check_records(converted: Converted, decision: Decision, runner: TaskRunner) -> RecordTypes:
    """Check the records against the options and against the dataset, and return their types."""
    job, base, output = runner.job, runner.staging.base, runner.staging.output
    tally = count_kept(decision)
    tally.add(converted)
    class_names = tally.class_names if job.hook else decision.listed.class_names
    # The records that an update keeps have shown what this hook does to the labels.
    is_judged = decision.kept and decision.kept.manifest.class_names
    if not (is_judged or names_hold(tally.label_counts)):
        class_names = None
    class_names = class_names or list(job.options.classes or ()) or None
    if job.options.update and runner.staging.existing:
        _check_class_numbers(runner.staging.existing.class_names or [], class_names or [], output)
    _check_features(tally.schema or {}, job)
    schema = None if tally.opaque else tally.schema
    if schema is not None and job.options.classes:
        check_labels(schema)
    if schema is not None and job.hook and not all(feature.kind for feature in schema.values()):
        schema = _fill_null_columns(schema, decision.listed, job)
    shards = [part.shard for part in converted.parts]
    kept = decision.kept.manifest.shards if decision.kept else []
    splits = list(filter(None, job.order_splits(kept + shards)))
    check_split_names(splits, job.options.split_by)
    if base and base.shards and shards:
        appending.check_records(output, base, schema, class_names)
    if base and (shards or splits):
        appending.check_splits(output, base, splits)
    return RecordTypes(schema, class_names, _feature_classes(decision.listed, runner))


def _feature_classes(listed: ListedSource, runner: TaskRunner) -> dict[str, list[str]]:
    """Return the class names of features other than `label`, and refuse a second numbering."""
    job, staging, stated = runner.job, runner.staging, listed.feature_classes or {}
    old = staging.existing if job.options.append or job.options.update else None
    known = old.feature_classes if old else {}
    joined = {
        name: join_classes(name, {staging.output: known.get(name, ()), "the source": names})
        for name, names in stated.items()
    }
    if job.hook:  # It may have given the numbers another meaning.
        joined = {}
    if staging.base and staging.base.shards:
        return {name: joined.get(name, names) for name, names in known.items()}
    return joined


def _check_class_numbers(old: list[str], new: list[str], output: str) -> None:
    """Refuse an update whose hook, table or `--classes` gives a number another meaning."""
    for number, (was, now) in enumerate(zip(old, new, strict=False)):
        if was != now:
            raise FutileError(
                f"Class {number} is {was!r} in {output}, and would become {now!r}, under the "
                "models trained on it. Put new classes last, or give --overwrite to renumber them."
            )


def _check_features(schema: Schema, job: Job) -> None:
    named = {"--exact": job.options.exact, "--float32": set(job.options.float32) - {ALL}}
    for flag, names in named.items() if schema else ():
        for name in names:
            if not any(f"{feature}.".startswith(f"{name}.") for feature in schema):
                raise DataprepError(f"{flag} names {name!r}, which no record has. Check the name.")
    for name, suffix in itertools.product(schema, ANNEXES):
        if name + suffix in schema:
            raise DataprepError(
                f"The name {name + suffix!r} is reserved for a part of the feature {name!r}, and "
                "its values don't fit that feature. Rename it or leave it out, in a hook."
            )


def _fill_null_columns(schema: Schema, listed: ListedSource, job: Job) -> Schema:
    """Give the features for which a hook had only nulls the types that the source declares."""
    import pyarrow as pa

    from dataprep.encoding.columns import schema_of
    from dataprep.encoding.declared import fill_null_columns

    table, options = listed.table_schema(), job.options

    def declared(column: str) -> Schema:
        with contextlib.suppress(DataprepError):
            if table is not None and column in table.names:
                only = pa.schema([table.field(column)])
                return schema_of(only, **options.encoding)
        return {}

    return fill_null_columns(schema, declared)
