"""Turns staged parts into the dataset. At every instant the old one or the new one is whole.

The plan is written down first, and whoever finds one carries it out, so a commit that was begun is
finished. Each step can be repeated: parts are linked or copied into place, and renamed only where
they replace nothing.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from dataprep.options import ConvertOptions
from readers.datasets import manifest as layout
from readers.datasets.manifest import COMMIT_FILE, JOB_FILE, LEDGERS, STAGING, Manifest, Shard
from readers.errors import CorruptDataError, DataprepError
from readers.io import storage

REJECTED = "rejected.jsonl"
_CHANGES_PER_CHECK = 256


def commit(
    output: str,
    staged: Manifest,
    old: Manifest | None,
    options: ConvertOptions,
    check_lock: Callable[[], None],
    receipt: dict[str, Any],
) -> None:
    """Publish `staged`, the new dataset with its new files under their paths in staging.

    `old` is the dataset that it keeps files of. `receipt` is for the job that finishes this one.
    """
    final = _published(staged, old, options)
    links = dict(zip(final.files(), staged.files(), strict=True))
    kept = {target for target, source in links.items() if target == source}
    links = {target: source for target, source in links.items() if target != source}
    if options.flat:
        links = {target: source for target, source in links.items() if "/" not in target}
    obsolete = [
        p for p in (old.files() if old else dataset_files(output, options)) if p not in kept
    ]
    _refuse_to_replace_strangers(output, links.keys() - obsolete)
    in_the_way = [path for path in obsolete if options.flat or path in links]
    if options.sync:
        sources = [storage.join(output, path) for path in links.values()]
        _for_each(storage.sync, [*sources, *{storage.parent(path) for path in sources}])
    plan = {
        "summary": staged.conversions[-1],
        "receipt": receipt,
        "sync": options.sync,
        "obsolete": in_the_way,
        "stale": sorted({*obsolete} - {*in_the_way}),
        "links": links,
        # Readers go by the staged files while the old ones make room for them.
        "interim": staged.to_bytes().decode() if in_the_way and not options.flat else None,
        "manifest": None if options.flat else final.to_bytes().decode(),
    }
    check_lock()
    _write(output, COMMIT_FILE, json.dumps(plan), options.sync)
    _carry_out(output, plan, check_lock)


def _published(staged: Manifest, old: Manifest | None, options: ConvertOptions) -> Manifest:
    """The manifest with the final paths. New shards are numbered on from the old ones."""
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
    """The files of the dataset that is there now."""
    if not layout.has_manifest(output):
        return layout.flat_shards(output)
    try:
        files = layout.read_manifest(output).files()
    except CorruptDataError as error:
        raise DataprepError(
            f"The files to overwrite can't be told from others: {error} Or delete {output}."
        ) from None
    return [layout.NAME, *files] if options.flat else files


def _refuse_to_replace_strangers(output: str, targets: Iterable[str]) -> None:
    wanted = {storage.join(output, target) for target in targets}
    if not layout.has_manifest(output):
        wanted.add(storage.join(output, layout.NAME))
    for folder in {storage.parent(path) for path in wanted}:
        for name in storage.names_in(folder):
            if (path := storage.join(folder, name)) in wanted:
                raise DataprepError(
                    f"{path} is in the way, and is not the dataset's. Move it away."
                )


def is_pending(output: str) -> bool:
    return storage.is_file(storage.join(output, COMMIT_FILE))


def finish_pending(output: str, check_lock: Callable[[], None]) -> dict[str, Any] | None:
    """Finish the commit that an earlier job began, if any, and give its plan."""
    if not is_pending(output):
        return None
    path = storage.join(output, COMMIT_FILE)
    plan = json.loads(storage.read_bytes(path))
    links = plan.get("links", {})
    for name in (*plan.get("obsolete", ()), *plan.get("stale", ()), *links, *links.values()):
        if not layout.is_inside(name):
            raise CorruptDataError(
                f"{path} names {name!r}, which is outside the dataset. Delete it."
            )
    with contextlib.suppress(*storage.NO_SUCH_FILE):
        manifest = storage.read_bytes(storage.join(output, layout.NAME)).decode(errors="replace")
        if manifest == plan.get("manifest"):  # Readers rely on the new files now.
            plan |= {"links": {}, "obsolete": [], "interim": None}
    _carry_out(output, plan, check_lock)
    return plan


def _carry_out(output: str, plan: dict[str, Any], check_lock: Callable[[], None]) -> None:
    def at(path: str) -> str:
        return storage.join(output, path)

    def checked(change: Callable[[Any], None], items: Iterable[Any]) -> None:
        _for_each(change, items, check_lock)

    if "links" in plan:
        links, durable = plan["links"], plan["sync"]
        obsolete, stale = plan["obsolete"], plan.get("stale", [])
        folders = {storage.parent(at(target)) for target in links}
        if plan["interim"]:
            checked(lambda text: _write(output, layout.NAME, text, durable), [plan["interim"]])
        checked(storage.remove, [at(path) for path in obsolete if path == layout.NAME])
        checked(storage.remove, map(at, obsolete))
        checked(storage.make_folder, folders)
        # A store may move a file only if nothing reads it, and no repeat would remove its target.
        place = storage.duplicate if obsolete else storage.publish
        checked(lambda target: place(at(links[target]), at(target)), links)
        if durable:
            _for_each(storage.sync, {*folders, output, storage.parent(output)})
        if plan["manifest"]:
            checked(lambda text: _write(output, layout.NAME, text, durable), [plan["manifest"]])
        checked(storage.remove, map(at, stale))
        if not storage.is_remote(output):
            for folder in {storage.parent(at(path)) for path in (*obsolete, *stale)} - {output}:
                with contextlib.suppress(OSError):  # It stays unless it is empty.
                    os.rmdir(folder)
        # From here on the staged files may go, so the steps above must not be tried again.
        done = json.dumps({key: plan.get(key) for key in ("summary", "receipt")})
        checked(lambda text: _write(output, COMMIT_FILE, text, durable), [done])
    check_lock()
    clear_staging(output)


def clear_staging(output: str) -> None:
    """Remove all but the lock. The files that say what the rest is go last."""
    folder = storage.join(output, STAGING)
    last = [storage.join(output, name) for name in (JOB_FILE, COMMIT_FILE)]
    for name in storage.names_in(folder):
        if (
            not name.startswith(("lock", "lease-"))
            and (path := storage.join(folder, name)) not in last
        ):
            (storage.remove_tree if storage.is_folder(path) else storage.remove)(path)
    for path in last:
        storage.remove(path)


def _write(output: str, name: str, text: str, durable: bool) -> None:
    drafts = storage.join(output, STAGING)
    storage.write_atomically(
        storage.join(output, name), text.encode(), durable=durable, drafts=drafts
    )


def _for_each(
    action: Callable[[Any], None], items: Iterable[Any], check: Callable[[], None] = lambda: None
) -> None:
    """Threads hide the wait for a disk or a store. `check` comes before each few items."""
    items = list(items)
    with ThreadPoolExecutor(8) as threads:
        for start in range(0, len(items), _CHANGES_PER_CHECK):
            check()
            list(threads.map(action, items[start : start + _CHANGES_PER_CHECK]))
