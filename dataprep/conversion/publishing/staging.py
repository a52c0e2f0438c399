"""`OUT/_staging`: a conversion's work so far, from which the same command resumes."""

from __future__ import annotations

import contextlib
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from zlib_ng import zlib_ng

from dataprep.conversion.job import TaskResult
from dataprep.conversion.publishing import appending, commit, retention
from dataprep.conversion.publishing.locking import locked
from dataprep.conversion.request import Request
from dataprep.encoding.features import SchemaConflictError
from dataprep.history.recipe import differences
from dataprep.options import ConvertOptions
from dataprep.units import unit_name
from readers.base import Unit, digest
from readers.datasets.manifest import (
    COMMIT_FILE,
    JOB_FILE,
    STAGING,
    Manifest,
    flat_shards,
    has_manifest,
    read_manifest,
)
from readers.datasets.versions import parse_version
from readers.errors import ChangedError, DataprepError, OutputExistsError, UsageError
from readers.formats.table import DEFAULT_FORMAT
from readers.io import owned, storage

# Goes up whenever the same job would be cut into other tasks, or staged in another form.
VERSION = 5
# All that a job puts in the staging folder, with the drafts of its files.
_OURS = re.compile(r"lock|lease-.*|job\.json|commit\.json|[0-9a-f]{16}|\..*\.(tmp|next)|\.nfs\w+")

_log = logging.getLogger("dataprep")


class FutileError(DataprepError):
    """The finished tasks can never be committed, so they aren't worth keeping."""


@dataclass(frozen=True)
class Staging:
    """A job's place in its output.

    existing: the dataset that is there.
    base: what stays of that dataset, if the job appends to it.
    finished: the tasks that earlier runs of the job finished, by their names.
    check_lock: raises if another job has taken the output over.
    """

    output: str
    job_id: str
    existing: Manifest | None
    base: Manifest | None
    finished: Mapping[str, TaskResult]
    check_lock: Callable[[], None]
    options: ConvertOptions

    @property
    def folder(self) -> str:
        return storage.join(self.output, STAGING, self.job_id)

    @property
    def inside(self) -> str:
        """The job's folder, as a path from the output."""
        return f"{STAGING}/{self.job_id}"

    def holds_records(self) -> bool:
        return bool(self.existing.shards if self.existing else flat_shards(self.output))

    def clear(self) -> None:
        """End the job with no commit, and prune as a commit would."""
        retention.prune(
            self.output, self.options.keep_days, self.check_lock, sync=self.options.sync
        )
        self.check_lock()
        commit.clear_staging(self.output)

    def forget(self, tasks: Iterable[str]) -> None:
        """Take back the notes of these finished tasks."""
        owned.remove_files(self.folder, [f"{name}.json" for name in tasks])

    def remove(self, results: Iterable[TaskResult]) -> None:
        """Remove all the files of these finished tasks."""
        owned.remove_files(self.folder, [name for one in results for name in _files_of(one)])


def _read_finished(folder: str) -> dict[str, TaskResult]:
    """Return the tasks whose files are all there and whole, and remove all other files."""
    files = {storage.basename(file.path): file for file in storage.walk(folder)}
    shared: dict[object, Any] = {}

    def load(name: str) -> TaskResult | None:
        with contextlib.suppress(ValueError):  # A power cut may leave a note empty.
            result = TaskResult.from_json(json.loads(storage.read_bytes(files[name].path)))
            if _is_whole(folder, result, files):
                return result.share_values(shared)
        return None

    with ThreadPoolExecutor(8) as threads:
        loaded = threads.map(load, [name for name in files if name.endswith(".json")])
        results = {result.name: result for result in loaded if result is not None}
    kept = {name for result in results.values() for name in _files_of(result)}
    found = (name for name in owned.list_entries(folder) if not name.endswith("/"))
    owned.remove_files(folder, set(found) - kept)
    return results


def _files_of(result: TaskResult) -> list[str]:
    shards = (name for part in result.parts for name in (part.shard.path, part.shard.index_path))
    return [f"{result.name}.json", *(one.name for one in result.side_files), *filter(None, shards)]


def _is_whole(folder: str, result: TaskResult, files: Mapping[str, storage.FileInfo]) -> bool:
    shards = [part.shard for part in result.parts]
    if not all(name in files for name in _files_of(result)) or any(
        files[shard.path].size != shard.size for shard in shards
    ):
        return False
    try:
        opened = [shard.open(folder, DEFAULT_FORMAT, "none") for shard in shards]  # Never decoded.
    except DataprepError:
        return False
    # Local files aren't synced as they are written, so a power cut may have left holes.
    return storage.is_remote(folder) or (
        [file.crc32() for file in opened] == [shard.crc32 for shard in shards]
        and all(
            zlib_ng.crc32(storage.read_bytes(files[one.name].path)) == one.crc32
            for one in result.side_files
        )
    )


@contextlib.contextmanager
def staged(request: Request, units: Mapping[str, Unit], *, can_resume: bool) -> Iterator[Staging]:
    """Lock the output and begin or resume a job in it.

    If the job fails, its finished tasks stay, provided that a later job `can_resume` from them.
    """
    output = request.output
    with locked(output) as check_lock:
        staging = _begin(request, units, check_lock, can_resume)
        try:
            yield staging
        except BaseException as error:
            with contextlib.suppress(OSError, DataprepError):
                check_lock()
                useful = can_resume and not isinstance(error, SchemaConflictError | FutileError)
                if not (commit.is_pending(output) or (useful and _has_notes(staging.folder))):
                    commit.clear_staging(output)
                elif not isinstance(error, ChangedError):
                    error.add_note("Finished work is kept: the same command resumes from it.")
            raise


def check_folder(output: str) -> None:
    """Refuse an output that is a file or a version, or whose `_staging` is someone else's."""
    if named := parse_version(output):
        raise UsageError(
            f"{output} names a version, which never changes. Write to {named.root}, or bring the "
            f"version back with `dataprep restore {named.root} {named.number}`."
        )
    if storage.is_file(output):
        raise UsageError(f"{output} is a file. The output, which comes last, must be a folder.")
    folder = storage.join(output, STAGING)
    strangers = [name for name in storage.names_in(folder) if not _OURS.fullmatch(name)]
    for name, key in ((JOB_FILE, "options"), (COMMIT_FILE, "summary")):
        with contextlib.suppress(*storage.NO_SUCH_FILE):
            # A power cut may leave ours empty.
            if (text := storage.read_bytes(storage.join(output, name))) and key not in _parsed(
                text
            ):
                strangers.append(storage.basename(name))
    if strangers or storage.is_file(folder):
        raise OutputExistsError(
            f"{storage.join(folder, min(strangers)) if strangers else folder} is not dataprep's, "
            f"and a conversion empties {STAGING} in its output. Move it, or choose another folder."
        )


def _parsed(text: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    return {}


def _begin(
    request: Request, units: Mapping[str, Unit], check_lock: Callable[[], None], can_resume: bool
) -> Staging:
    """Name the job by its recipe and its units' outlines, and clear away any other job's work."""
    output, options = request.output, request.options
    inputs = {unit_name(name): unit.outline or unit.stamp for name, unit in units.items()}
    job = {"version": VERSION, "inputs": inputs, **request.recipe.stored, "append": options.append}
    job = json.loads(json.dumps(job))
    commit.finish_pending(output, check_lock)
    existing = find_dataset(output, options)
    job_file = storage.join(output, JOB_FILE)
    earlier = _parsed(storage.read_bytes(job_file)) if storage.is_file(job_file) else {}
    if digest(earlier) != digest(job):
        # A table in memory or a DataFrame can't be run again as it was, so it starts over.
        starts_over = not can_resume and earlier.get("inputs", {}).keys() == inputs.keys()
        earlier_folder = storage.join(output, STAGING, digest(earlier)[:16])
        if earlier and not starts_over and _has_notes(earlier_folder):
            was_append = earlier.get("version") == VERSION and earlier["append"]
            has_all = was_append and earlier["inputs"].keys() <= inputs.keys()
            allow_restart(output, options, _changes(earlier, job), has_its_inputs=has_all)
        commit.clear_staging(output)
        storage.write_atomically(job_file, json.dumps(job).encode(), durable=options.sync)
    job_id, base = digest(job)[:16], existing if options.append else None
    storage.make_folder(folder := storage.join(output, STAGING, job_id))
    return Staging(output, job_id, existing, base, _read_finished(folder), check_lock, options)


def find_dataset(output: str, options: ConvertOptions) -> Manifest | None:
    """Return the dataset in the output, if any, and refuse an output that the job can't use."""
    if options.overwrite:
        commit.dataset_files(output, options)
    if (options.overwrite or options.append or options.update) and has_manifest(output):
        existing = read_manifest(output)
        owned.check_inside(output, [*existing.files(), retention.LOG])
        retention.read_log(output)  # A damaged one is refused before the work, not after it.
        if options.append:
            appending.check_options(output, existing, options)
        return existing
    names = [n for n in storage.names_in(output) if n != STAGING and not n.startswith(".")]
    if names and (options.append or options.update):
        done = "appended to" if options.append else "updated"
        raise OutputExistsError(f"{output} has files but no manifest, so it can't be {done}.")
    if names and not options.overwrite:
        raise OutputExistsError(
            f"{output} already exists, with {min(names)} in it. Give --overwrite to replace the "
            "dataset there, --update to redo what changed, --append to add to it, or another "
            "folder."
        )
    return None


def _has_notes(folder: str) -> bool:
    """Return True if some task has finished."""
    return any(name.endswith(".json") for name in storage.names_in(folder))


def _changes(earlier: dict[str, Any], job: dict[str, Any]) -> list[str]:
    if earlier.get("version") != VERSION:
        return ["it was begun by another version of dataprep"]
    old, new = earlier["inputs"], job["inputs"]
    changes = ["the inputs changed"] * (old != new) + differences(earlier, job)
    if old != new:
        unit = next(name for name in (*new, *old) if old.get(name) != new.get(name))
        changes.append(f"{unit} is {'new' if unit not in old else 'not as it was'}")
    if earlier["append"] != job["append"]:
        changes.append("it was an append" if earlier["append"] else "it was no append")
    return changes or ["the inputs are in another order"]


def allow_restart(
    output: str, options: ConvertOptions, changes: list[str], *, has_its_inputs: bool = True
) -> None:
    """Refuse to give up unfinished work, unless this job replaces the dataset or does that work.

    An append does the work of an unfinished append only if it `has_its_inputs`. Otherwise those
    would be missing from the dataset, and no one would know.
    """
    problem = (
        f"{output} holds an unfinished conversion that this one can't resume: {'; '.join(changes)}."
    )
    if not (options.overwrite or options.update or (options.append and has_its_inputs)):
        remedy = f"delete {storage.join(output, STAGING)}" if options.append else "give --overwrite"
        raise ChangedError(f"{problem} Run it as it was, or {remedy} to start afresh.")
    _log.warning("%s Starting afresh.", problem)
