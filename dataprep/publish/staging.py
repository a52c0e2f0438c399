"""`OUT/_staging`: a conversion's work so far, from which the same command resumes."""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from dataprep.encoding.rows import SchemaConflictError
from dataprep.options import ConvertOptions
from dataprep.plan.job import TaskResult
from dataprep.publish import commit
from dataprep.publish.locking import locked
from readers.base import digest
from readers.datasets.manifest import (
    JOB_FILE,
    STAGING,
    Manifest,
    Shard,
    has_manifest,
    read_manifest,
)
from readers.errors import DataprepError
from readers.formats.table import DEFAULT_FORMAT
from readers.io import storage
from readers.schema import Schema

# Goes up whenever the same job would be cut into other tasks, or staged in another form.
VERSION = 2

_log = logging.getLogger("dataprep")


@dataclass(frozen=True)
class Staging:
    """A job's place in its output.

    base: the dataset that it appends to.
    committed: the job's summary, if it turns out to be done already.
    check_lock: raises if another job has taken the output over.
    """

    output: str
    job_id: str
    base: Manifest | None
    committed: dict[str, Any] | None
    check_lock: Callable[[], None]

    @property
    def folder(self) -> str:
        return storage.join(self.output, STAGING, self.job_id)

    def finished_tasks(self) -> dict[str, TaskResult]:
        """The tasks whose parts are all there and whole. All other files are removed."""
        files = {storage.basename(file.path): file for file in storage.walk(self.folder)}
        schemas: dict[Any, Schema] = {}

        def load(name: str) -> TaskResult | None:
            with contextlib.suppress(ValueError):  # A power cut may leave a note empty.
                result = TaskResult.from_json(json.loads(storage.read_bytes(files[name].path)))
                if all(self._is_whole(part.shard, files) for part in result.parts):
                    return result.share_schema(schemas)
            return None

        with ThreadPoolExecutor(8) as threads:
            loaded = threads.map(load, [name for name in files if name.endswith(".json")])
            results = {result.name: result for result in loaded if result is not None}
            shards = [part.shard for result in results.values() for part in result.parts]
            kept = {f"{name}.json" for name in results}
            kept.update(path for shard in shards for path in (shard.path, shard.index_path) if path)
            list(threads.map(storage.remove, (f.path for n, f in files.items() if n not in kept)))
        return results

    def _is_whole(self, shard: Shard, files: dict[str, storage.FileInfo]) -> bool:
        if shard.path not in files or files[shard.path].size != shard.size:
            return False
        try:
            file = shard.open(self.folder, DEFAULT_FORMAT, "none")  # Only its bytes are read.
        except DataprepError:
            return False
        # Local parts aren't synced as they are written, so a power cut may have left holes.
        return storage.is_remote(self.folder) or file.crc32() == shard.crc32


@contextlib.contextmanager
def staged(output: str, options: ConvertOptions, identity: dict[str, Any]) -> Iterator[Staging]:
    """Lock the output and begin or resume a job in it. If it fails, its finished tasks stay."""
    if storage.is_file(output):
        raise DataprepError(f"{output} is a file. The output, which comes last, must be a folder.")
    with locked(output) as check_lock:
        staging = begin(output, options, identity, check_lock)
        try:
            yield staging
        except BaseException as error:
            with contextlib.suppress(OSError, DataprepError):
                check_lock()
                # Tasks whose records conflict can never be committed, so they aren't worth keeping.
                useful = not isinstance(error, SchemaConflictError)
                if commit.is_pending(output) or (useful and _has_finished_tasks(staging.folder)):
                    error.add_note("Finished work is kept: the same command resumes from it.")
                else:
                    commit.clear_staging(output)
            raise


def begin(
    output: str,
    options: ConvertOptions,
    identity: dict[str, Any],
    check_lock: Callable[[], None],
) -> Staging:
    """`identity` has a digest of the job's "inputs" and one of its "hook"."""
    job = json.loads(json.dumps({"version": VERSION, **identity, "options": options.identity()}))
    job_id = digest(job)[:16]
    if (pending := commit.finish_pending(output, check_lock)) and pending["id"] == job_id:
        return Staging(output, job_id, None, pending, check_lock)
    base = read_manifest(output) if options.append and has_manifest(output) else None
    if base is not None and base.conversions and base.conversions[-1]["id"] == job_id:
        _log.warning("This very append was the last one made to %s. Nothing is added.", output)
        commit.clear_staging(output)
        return Staging(output, job_id, base, base.conversions[-1], check_lock)
    _check_output(output, options, base)
    staging = Staging(output, job_id, base, None, check_lock)
    job_file = storage.join(output, JOB_FILE)
    earlier = json.loads(storage.read_bytes(job_file)) if storage.is_file(job_file) else None
    if earlier != job:
        if earlier and _has_finished_tasks(storage.join(output, STAGING, digest(earlier)[:16])):
            _allow_restart(output, options, _changes(earlier, job))
        commit.clear_staging(output)
        storage.write_atomically(job_file, json.dumps(job).encode(), durable=options.sync)
    storage.make_folder(staging.folder)
    return staging


def _check_output(output: str, options: ConvertOptions, base: Manifest | None) -> None:
    if base is not None:
        splits = [name for name, _ in options.split]
        for what, old, new in (
            ("format", base.format, options.format),
            ("compression", base.compression, options.compression),
            ("splits", base.splits, splits),
        ):
            if old != new:
                raise DataprepError(
                    f"{output} has the {what} {old!r}, and this append {new!r}. Give the same."
                )
    elif options.overwrite:
        commit.dataset_files(output, options)  # What would stop the commit shows before the work.
    elif names := [n for n in storage.names_in(output) if n != STAGING and not n.startswith(".")]:
        if options.append:
            raise DataprepError(f"{output} has files but no manifest, so it can't be appended to.")
        raise DataprepError(
            f"{output} already exists, with {min(names)} in it. Give --overwrite to replace the "
            "dataset there, --append to add to it, or another folder."
        )


def _has_finished_tasks(folder: str) -> bool:
    return any(name.endswith(".json") for name in storage.names_in(folder))


def _changes(earlier: dict[str, Any], job: dict[str, Any]) -> str:
    if earlier.get("version") != VERSION:
        return "it was begun by another version of dataprep"
    changes = [f"the {key} changed" for key in ("inputs", "hook") if earlier[key] != job[key]]
    changes += [
        f"the option {name} changed from {earlier['options'].get(name)!r} to {value!r}"
        for name, value in job["options"].items()
        if earlier["options"].get(name) != value
    ]
    return "; ".join(changes)


def _allow_restart(output: str, options: ConvertOptions, changes: str) -> None:
    problem = f"{output} holds an unfinished conversion that this one can't resume: {changes}."
    if not options.overwrite:
        remedy = f"delete {storage.join(output, STAGING)}" if options.append else "give --overwrite"
        raise DataprepError(f"{problem} Run it as it was, or {remedy} to start afresh.")
    _log.warning("%s Starting afresh.", problem)
