"""Turns staged parts into the dataset. At every instant the old one or the new one is whole.

A commit decides all its changes first, and writes them to `_staging/commit.json`. Whoever finds
that file carries it out, so a commit that was begun is finished. The steps are:

1. If old files have names that new ones need, point the manifest at the staged files, and retire
   those old files.
2. Link, copy or rename the staged files into place.
3. Write the manifest. From here on, readers get the new dataset.
4. Retire the other old files.

Each step can be repeated after a kill. Only `_retire` takes a file away from a dataset.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from dataprep.options import ConvertOptions
from readers.base import digest
from readers.datasets import manifest as layout
from readers.datasets.manifest import COMMIT_FILE, JOB_FILE, LEDGERS, STAGING, Manifest, Shard
from readers.errors import CorruptDataError, DataprepError
from readers.io import owned, storage, urls
from readers.io.ahead import run_in_threads

REJECTED = "rejected.jsonl"
_CHANGES_PER_CHECK = 256


@dataclass(frozen=True)
class _FileChanges:
    """All that one commit does to the output, as `commit.json` stores it. Paths are relative.

    Attributes:
        links: The staged path of each new file, by its final path.
        manifest: The text of the new manifest. A flat folder has none.
        sync: Whether the changes must outlive a power cut.
        obsolete: The old files that go before the new ones are placed.
        interim: The manifest that readers use meanwhile, which names the staged files.
        stale: The old files that go once the new manifest is written.
    """

    links: dict[str, str]
    manifest: str | None
    sync: bool
    obsolete: list[str]
    interim: str | None
    stale: list[str] = field(default_factory=list)

    def paths(self) -> list[str]:
        """List every file that the commit reads, writes or retires."""
        return [*self.links, *self.links.values(), *self.obsolete, *self.stale]


def commit(
    output: str,
    staged: Manifest,
    old: Manifest | None,
    options: ConvertOptions,
    check_lock: Callable[[], None],
    receipt: dict[str, Any],
) -> None:
    """Make `staged` the dataset in `output`.

    Args:
        output: The dataset's folder, whose lock the caller holds.
        staged: The new dataset, with its new files under their paths in staging.
        old: The dataset that `staged` keeps files of, if it keeps any.
        options: The conversion's options.
        check_lock: Raises if another job has taken the output over.
        receipt: What `finish_pending` returns to a job that has to finish this commit.
    """
    changes = _plan_changes(output, staged, old, options)
    if options.sync:
        sources = [storage.join(output, path) for path in changes.links.values()]
        run_in_threads(storage.sync, [*sources, *{storage.parent(path) for path in sources}])
    outcome = {"summary": staged.conversions[-1], "receipt": receipt}
    check_lock()
    _write(output, COMMIT_FILE, json.dumps(outcome | vars(changes)), options.sync)
    _carry_out(output, changes, outcome, check_lock)


def _plan_changes(
    output: str, staged: Manifest, old: Manifest | None, options: ConvertOptions
) -> _FileChanges:
    """Decide what the commit does, and refuse if it would touch a file that is not ours."""
    final = _with_final_paths(staged, old, options)
    links = dict(zip(final.files(), staged.files(), strict=True))
    kept = {target for target, source in links.items() if target == source}
    links = {target: source for target, source in links.items() if target != source}
    if options.flat:
        links = {target: source for target, source in links.items() if "/" not in target}
    present = old.files() if old else dataset_files(output, options)
    replaced = [path for path in present if path not in kept]
    in_the_way = [path for path in replaced if options.flat or path in links]
    changes = _FileChanges(
        links,
        manifest=None if options.flat else final.to_bytes().decode(),
        sync=options.sync,
        obsolete=in_the_way,
        interim=staged.to_bytes().decode() if in_the_way and not options.flat else None,
        stale=sorted({*replaced} - {*in_the_way}),
    )
    owned.check_inside(output, changes.paths())
    owned.check_free(output, links.keys() - replaced)
    if not layout.has_manifest(output):
        owned.check_free(output, [layout.NAME])
    return changes


def _with_final_paths(staged: Manifest, old: Manifest | None, options: ConvertOptions) -> Manifest:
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

    *earlier, last = staged.conversions
    if "ledger" in last:
        last = last | {"ledger": f"{LEDGERS}/{len(earlier):05}-{last['ledger_crc32']:08x}"}
    return replace(
        staged,
        shards=list(map(placed, staged.shards)),
        rejected=staged.rejected and REJECTED,
        conversions=[*earlier, last],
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
    return [layout.NAME, *files] if options.flat else files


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
    changes = _FileChanges(**stored)
    owned.check_inside(output, changes.paths())
    with contextlib.suppress(*storage.NO_SUCH_FILE):
        manifest = storage.read_bytes(storage.join(output, layout.NAME)).decode(errors="replace")
        if manifest == changes.manifest:  # Readers rely on the new files now.
            changes = replace(changes, links={}, obsolete=[], interim=None)
    _carry_out(output, changes, outcome, check_lock)
    return outcome


def _carry_out(
    output: str, changes: _FileChanges, outcome: dict[str, Any], check_lock: Callable[[], None]
) -> None:
    def write(name: str, text: str) -> None:
        check_lock()
        _write(output, name, text, changes.sync)

    if changes.interim:
        write(layout.NAME, changes.interim)
    _retire(output, changes.obsolete, check_lock)
    _place(output, changes, check_lock)
    if changes.manifest:
        write(layout.NAME, changes.manifest)
    _retire(output, changes.stale, check_lock)
    owned.remove_empty_folders(output, [*changes.obsolete, *changes.stale])
    # From here on the staged files may go, so the steps above must not be tried again.
    write(COMMIT_FILE, json.dumps(outcome))
    check_lock()
    clear_staging(output)


def _retire(output: str, paths: list[str], check_lock: Callable[[], None]) -> None:
    """Take old files out of the dataset. A manifest among them goes before the files it lists."""
    manifests = [path for path in paths if path == layout.NAME]
    for some in (manifests, paths):
        for batch in _checked_batches(some, check_lock):
            owned.remove_files(output, batch)


def _place(output: str, changes: _FileChanges, check_lock: Callable[[], None]) -> None:
    """Give each staged file its final path."""

    def place(target: str) -> None:
        # A store may rename a file only if nothing reads it, and no repeat would retire its target.
        source = storage.join(output, changes.links[target])
        owned.place_file(source, output, target, keep_source=bool(changes.obsolete))

    folders = {storage.parent(storage.join(output, target)) for target in changes.links}
    run_in_threads(storage.make_folder, folders)
    for batch in _checked_batches(changes.links, check_lock):
        run_in_threads(place, batch)
    if changes.sync:
        run_in_threads(storage.sync, {*folders, output, storage.parent(output)})


def clear_staging(output: str) -> None:
    """Remove the staged work: the folder that `job.json` names, then the files that record it."""
    folder, job_file = storage.join(output, STAGING), storage.join(output, JOB_FILE)
    with contextlib.suppress(*storage.NO_SUCH_FILE, ValueError):  # A power cut may leave it empty.
        job_id = digest(json.loads(storage.read_bytes(job_file)))[:16]
        owned.remove_tree(storage.join(folder, job_id), proof=job_file)
    records = (JOB_FILE, COMMIT_FILE)
    written = {layout.NAME, *map(storage.basename, records)}
    drafts = [name for name in storage.names_in(folder) if urls.drafted_name(name) in written]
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
