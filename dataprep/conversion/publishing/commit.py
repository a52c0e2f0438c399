"""Makes a new version of a dataset. At every instant, readers get the old version or the new one.

A commit decides all its changes first, and writes them to `_staging/commit.json`. Whoever finds
that file carries it out, so a commit that was begun is finished. The steps are:

1. Keep the old version: log it, store its manifest, and give the files that the new one doesn't
   share their paths in `_versions`, where its readers look next.
2. Link, copy or rename the new files into place.
3. Write the manifest. From here on, readers get the new version.
4. Prune the versions that are past their time, and remove the old files from the shard folders.

Each step can be repeated after a kill.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from zlib_ng import zlib_ng

from dataprep.conversion.publishing import retention
from dataprep.migrations import upgrade_commit_plan
from dataprep.options import ConvertOptions
from readers.base import digest
from readers.datasets import manifest as layout
from readers.datasets.manifest import (
    COMMIT_FILE,
    JOB_FILE,
    LEDGERS,
    STAGING,
    VERSIONS,
    Commit,
    Manifest,
    Shard,
)
from readers.datasets.versions import record_of
from readers.errors import CorruptDataError, DataprepError
from readers.io import owned, storage, urls
from readers.io.ahead import map_ahead, run_in_threads

REJECTED = "rejected.jsonl"
_CHANGES_PER_CHECK = 256
# The files whose drafts a commit puts in the staging folder.
_WRITTEN = re.compile(r"(manifest|job|commit|log|[0-9]+)\.json")


@dataclass(frozen=True)
class _FileChanges:
    """All that one commit does to the output, as `commit.json` stores it. Paths are relative.

    Attributes:
        links: The present path of each new file, by its final path.
        manifest: The text of the new manifest. A flat folder has none.
        sync: Whether the changes must outlive a power cut.
        obsolete: The old files that go before the new ones are placed, as in a flat folder.
        stale: The old files that go once the new manifest is written.
        replaced: The log's entry for the old version, until that version has been put aside.
        keep_days: The option of that name.
    """

    links: dict[str, str]
    manifest: str | None
    sync: bool
    obsolete: list[str] = field(default_factory=list)
    stale: list[str] = field(default_factory=list)
    replaced: dict[str, Any] | None = None
    keep_days: int | None = None

    def paths(self) -> list[str]:
        """List every file that the commit reads, writes or removes."""
        kept = [retention.LOG, *self.replaced["files"]] if self.replaced else []
        return [*self.links, *self.links.values(), *self.obsolete, *self.stale, *kept]


def commit(
    output: str,
    staged: Manifest,
    old: Manifest | None,
    options: ConvertOptions,
    check_lock: Callable[[], None],
    receipt: dict[str, Any],
) -> None:
    """Make `staged` the newest version of the dataset in `output`.

    Args:
        output: The dataset's folder, whose lock the caller holds.
        staged: The new dataset, with its new files under their paths in staging. If its commit's
            action is "nothing", only the ledger is new, and the version keeps its number.
        old: The dataset that `staged` keeps files of, if it keeps any.
        options: The conversion's options.
        check_lock: Raises if another job has taken the output over.
        receipt: What `finish_pending` returns to a job that has to finish this commit.
    """
    final = _with_final_paths(output, staged, old, options)
    links = dict(zip(final.files(), staged.files(), strict=True))
    links = {target: source for target, source in links.items() if target != source}
    if options.flat:
        changes = _plan_flat(output, links, options)
    else:
        flat = [] if layout.has_manifest(output) else dataset_files(output, options)
        changes = _plan_version(output, final, links, options.keep_days, options.sync, flat)
    if options.sync:
        sources = [storage.join(output, path) for path in changes.links.values()]
        run_in_threads(storage.sync, [*sources, *{storage.parent(path) for path in sources}])
    _begin(output, changes, {"summary": staged.conversions[-1], "receipt": receipt}, check_lock)


def recommit(
    output: str, version: Manifest, keep_days: int | None, check_lock: Callable[[], None]
) -> None:
    """Make a kept version the newest again, unless the newest has the same files."""
    newest, kept = layout.read_manifest(output), version.kept_paths()
    if replace(version, number=newest.number, commit=newest.commit) == newest:
        retention.prune(output, keep_days, check_lock, sync=True)
        return
    in_place = set(newest.kept_paths().values())
    sources = {path: path if at in in_place else at for path, at in kept.items()}
    found = map_ahead(retention.size_of, [storage.join(output, at) for at in sources.values()])
    sizes = {shard.path: shard.size for shard in version.shards}
    for (path, at), size in zip(sources.items(), found, strict=True):
        if size is None or size != sizes.get(path, size):
            raise CorruptDataError(
                f"{storage.join(output, at)} is missing or damaged, so version {version.number} "
                "can't be restored. Restore the file from a copy, or choose another version."
            )
    added = max(version.records - newest.records, 0)
    final = replace(version, commit=Commit(action="restore", added=added, restored=version.number))
    links = {path: at for path, at in sources.items() if path != at}
    changes = _plan_version(output, final, links, keep_days, True, [])
    _begin(output, changes, {"summary": None, "receipt": None}, check_lock)


def _begin(
    output: str, changes: _FileChanges, outcome: dict[str, Any], check_lock: Callable[[], None]
) -> None:
    check_lock()
    _write(output, COMMIT_FILE, json.dumps(outcome | vars(changes)), changes.sync)
    _carry_out(output, changes, outcome, check_lock)


def _plan_version(
    output: str,
    new: Manifest,
    links: dict[str, str],
    keep_days: int | None,
    sync: bool,
    flat: list[str],
) -> _FileChanges:
    """Decide a new version's number and changes. Refuse if they touch a file that is not ours.

    `flat` are the shards of a flat folder that it replaces.
    """
    old = layout.read_manifest(output) if layout.has_manifest(output) else None
    log = retention.read_log(output)
    if old and new.commit.action == "nothing":
        new = replace(new, number=old.number, commit=old.commit)
    else:
        # Where the manifest was deleted by hand, its number is still not used again.
        last = old.number if old else log[-1].number + 1 if log else 0
        removed = (old.records if old else 0) + new.commit.added - new.records
        made = new.commit._replace(time=retention.now(), removed=removed)
        new = replace(new, number=last + 1, commit=made)
    present = old.kept_paths() if old else {}
    replaced = retention.describe_replaced(output, old, new) if old else None
    ledgers = {path for path, kept in present.items() if path == kept}  # Only pruning removes them.
    changes = _FileChanges(
        *(links, new.to_bytes().decode(), sync),
        stale=sorted({*present, *flat} - ledgers - set(new.files())),
        replaced=vars(replaced) if replaced else None,
        keep_days=keep_days,
    )
    owned.check_inside(output, changes.paths())
    needed = [*replaced.files, *[retention.LOG] * (not log)] if replaced else [layout.NAME]
    ours = {*present, *flat, *retention.kept_files(log)}
    owned.check_free(output, {*links, *needed} - ours)
    return changes


def _plan_flat(output: str, links: dict[str, str], options: ConvertOptions) -> _FileChanges:
    """Decide the changes for a flat folder, which has no manifest and so keeps no versions."""
    shards = {target: source for target, source in links.items() if "/" not in target}
    changes = _FileChanges(shards, None, options.sync, obsolete=dataset_files(output, options))
    owned.check_inside(output, changes.paths())
    owned.check_free(output, {*shards, layout.NAME} - set(changes.obsolete))
    return changes


def _with_final_paths(
    output: str, staged: Manifest, old: Manifest | None, options: ConvertOptions
) -> Manifest:
    """Give the staged files their final paths. New shards are numbered on from the old ones."""
    numbers: Counter[str | None] = Counter()
    for shard in old.shards if old else ():
        number = re.search(r"data-([0-9]+)[^/]*$", shard.path)
        numbers[shard.split] = max(numbers[shard.split], int(number[1]) + 1 if number else 0)

    def placed(shard: Shard) -> Shard:
        if not shard.path.startswith(f"{STAGING}/"):
            return shard
        number, folder = f"{numbers[shard.split]:05}", shard.split or "data"
        numbers[shard.split] += 1
        name = f"data-{number}{options.suffix}"
        index_path = shard.index_path and f"index/{folder}-{number}"
        return shard._replace(
            path=name if options.flat else f"{folder}/{name}", index_path=index_path
        )

    conversions = [
        entry | {"ledger": f"{LEDGERS}/{number:05}-{entry['ledger_crc32']:08x}"}
        if entry.get("ledger", "").startswith(f"{STAGING}/")
        else entry
        for number, entry in enumerate(staged.conversions)
    ]
    rejected_crc32 = old.rejected_crc32 if old and staged.rejected else None
    if staged.rejected and staged.rejected != REJECTED:
        rejected_crc32 = zlib_ng.crc32(storage.read_bytes(storage.join(output, staged.rejected)))
    return replace(
        staged,
        rejected_crc32=rejected_crc32,
        shards=list(map(placed, staged.shards)),
        rejected=staged.rejected and REJECTED,
        conversions=conversions,
    )


def dataset_files(output: str, options: ConvertOptions) -> list[str]:
    """List the files that an overwrite of `output` replaces, and refuse if that is in doubt."""
    if not layout.has_manifest(output):
        if not (options.flat or layout.flat_shards(output)):
            return []
        # A flat folder has no room for a record, so it must hold nothing but shards.
        return owned.check_only_ours(output, layout.SHARD_NAME.fullmatch, "--flat conversion")
    try:
        files = layout.read_manifest(output).files()
    except CorruptDataError as error:
        raise DataprepError(
            f"The files to overwrite can't be told from others: {error} Or delete {output}."
        ) from None
    owned.check_inside(output, files)
    log = retention.read_log(output)
    if not options.flat:
        return files
    return [layout.NAME, *files, *retention.kept_files(log), *[retention.LOG] * bool(log)]


def is_pending(output: str) -> bool:
    """Return True if a commit to `output` was begun and not finished."""
    return storage.is_file(storage.join(output, COMMIT_FILE))


def finish_pending(output: str, check_lock: Callable[[], None]) -> dict[str, Any] | None:
    """Finish the commit that an earlier job began, if any. Return its "summary" and "receipt"."""
    if not is_pending(output):
        return None
    stored = json.loads(storage.read_bytes(storage.join(output, COMMIT_FILE)))
    outcome = {key: stored.pop(key, None) for key in ("summary", "receipt")}
    if not stored:  # Only the staged files are left to remove.
        check_lock()
        clear_staging(output)
        return outcome
    changes = _FileChanges(**upgrade_commit_plan(stored))
    owned.check_inside(output, changes.paths())
    with contextlib.suppress(*storage.NO_SUCH_FILE):
        manifest = storage.read_bytes(storage.join(output, layout.NAME)).decode(errors="replace")
        if manifest == changes.manifest:  # Readers rely on the new files now.
            changes = replace(changes, links={}, obsolete=[], replaced=None)
    _carry_out(output, changes, outcome, check_lock)
    return outcome


def _carry_out(
    output: str, changes: _FileChanges, outcome: dict[str, Any], check_lock: Callable[[], None]
) -> None:
    def write(name: str, text: str) -> None:
        check_lock()
        _write(output, name, text, changes.sync)

    if changes.replaced:
        _put_aside(output, changes, check_lock)
    _remove(output, changes.obsolete, check_lock)
    if changes.replaced or changes.obsolete:
        # Once new files have the old ones' paths, a repeat must not take them for the old ones.
        rest = replace(changes, replaced=None, obsolete=[])
        write(COMMIT_FILE, json.dumps(outcome | vars(rest)))
    owned.remove_empty_folders(output, changes.obsolete)
    _place(output, changes.links, changes.sync, check_lock)
    if changes.manifest:
        write(layout.NAME, changes.manifest)
        # A version that isn't kept still lies in the shard folders, so it is pruned first.
        retention.prune(output, changes.keep_days, check_lock, sync=changes.sync)
        _remove(output, changes.stale, check_lock)
        owned.remove_empty_folders(output, changes.stale)
    # From here on the staged files may go, so the steps above must not be tried again.
    write(COMMIT_FILE, json.dumps(outcome))
    check_lock()
    clear_staging(output)


def _put_aside(output: str, changes: _FileChanges, check_lock: Callable[[], None]) -> None:
    """Store the version that is about to be replaced, so that it can be read from `_versions`."""
    assert changes.replaced
    old, entry = layout.read_manifest(output), retention.ReplacedVersion(**changes.replaced)
    log = [one for one in retention.read_log(output) if one.number != entry.number]
    check_lock()
    storage.make_folder(storage.join(output, VERSIONS))
    retention.write_log(output, [*log, entry], changes.sync)
    _write(output, record_of(old.number), old.to_bytes().decode(), changes.sync)
    moves = {at: path for path, at in old.kept_paths().items() if at != path and at in entry.files}
    # With no time to keep them, a store would copy the files only to delete them at once.
    if changes.keep_days == 0:
        moves = {at: path for at, path in moves.items() if path in changes.links}
    _place(output, moves, changes.sync, check_lock)


def _remove(output: str, paths: list[str], check_lock: Callable[[], None]) -> None:
    """Delete old files. A manifest among them goes before the files that it lists."""
    manifests = [path for path in paths if path == layout.NAME]
    for some in (manifests, paths):
        for batch in _checked_batches(some, check_lock):
            owned.remove_files(output, batch)


def _place(output: str, links: dict[str, str], sync: bool, check_lock: Callable[[], None]) -> None:
    """Give each file among the values of `links` the path that is its key."""

    def place(target: str) -> None:
        owned.place_file(storage.join(output, links[target]), output, target)

    folders = {storage.parent(storage.join(output, target)) for target in links}
    run_in_threads(storage.make_folder, folders)
    for batch in _checked_batches(links, check_lock):
        run_in_threads(place, batch)
    if sync:
        above = set(map(storage.parent, folders))
        run_in_threads(storage.sync, {*folders, *above, output, storage.parent(output)})


def clear_staging(output: str) -> None:
    """Remove the staged work: the folder that `job.json` names, then the files that record it."""
    folder, job_file = storage.join(output, STAGING), storage.join(output, JOB_FILE)
    with contextlib.suppress(*storage.NO_SUCH_FILE, ValueError):  # A power cut may leave it empty.
        job_id = digest(json.loads(storage.read_bytes(job_file)))[:16]
        owned.remove_tree(storage.join(folder, job_id), proof=job_file)
    records = (JOB_FILE, COMMIT_FILE)
    drafts = [
        name
        for name in storage.names_in(folder)
        if _WRITTEN.fullmatch(urls.drafted_name(name) or "")
    ]
    owned.remove_files(folder, drafts)
    for name in records:
        owned.remove_files(output, [name])


def _write(output: str, name: str, text: str, durable: bool) -> None:
    drafts = storage.join(output, STAGING)
    storage.write_atomically(
        storage.join(output, name), text.encode(), durable=durable, drafts=drafts
    )


def _checked_batches(paths: Collection[str], check_lock: Callable[[], None]) -> Iterator[list[str]]:
    """Yield the paths a few at a time, and check the lock before each batch."""
    listed = list(paths)
    for start in range(0, len(listed), _CHANGES_PER_CHECK):
        check_lock()
        yield listed[start : start + _CHANGES_PER_CHECK]
