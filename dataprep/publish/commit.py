"""Turns staged parts into the dataset. At every instant the old one or the new one is whole.

The plan is written down first, and whoever finds one carries it out, so a commit that was begun is
finished. Parts are linked or copied into place, never renamed: each step can be repeated.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from dataprep.options import ConvertOptions
from readers.datasets import manifest as layout
from readers.datasets.manifest import COMMIT_FILE, JOB_FILE, STAGING, Manifest, Shard
from readers.errors import CorruptDataError, DataprepError
from readers.io import storage

REJECTED = "rejected.jsonl"


def commit(
    output: str,
    staged: Manifest,
    base: Manifest | None,
    options: ConvertOptions,
    check_lock: Callable[[], None],
) -> None:
    """Publish `staged`, the new dataset with its new files under their paths in staging."""
    old_shards = base.shards if base else []
    numbers = Counter(shard.split for shard in old_shards)
    shards = list(old_shards)
    for shard in staged.shards[len(old_shards) :]:
        shards.append(_published(shard, numbers[shard.split], options))
        numbers[shard.split] += 1
    final = replace(staged, shards=shards, rejected=staged.rejected and REJECTED)
    links = dict(zip(final.files(), staged.files(), strict=True))
    links = {target: source for target, source in links.items() if target != source}
    if options.flat:
        links = {target: source for target, source in links.items() if "/" not in target}
    obsolete = [REJECTED] if base and base.rejected and REJECTED in links else []
    if base is None:
        obsolete = dataset_files(output, options)
    _refuse_to_replace_strangers(output, links.keys() - obsolete)
    if options.sync:
        sources = [storage.join(output, path) for path in links.values()]
        _for_each(storage.sync, [*sources, *{storage.parent(path) for path in sources}])
    plan = {
        "summary": staged.conversions[-1],
        "sync": options.sync,
        "obsolete": obsolete,
        "links": links,
        # Readers go by the staged files while the old ones make room for them.
        "interim": staged.to_bytes().decode() if obsolete and not options.flat else None,
        "manifest": None if options.flat else final.to_bytes().decode(),
    }
    check_lock()
    _write(output, COMMIT_FILE, json.dumps(plan), options.sync)
    _carry_out(output, plan, check_lock)


def _published(shard: Shard, number: int, options: ConvertOptions) -> Shard:
    name, folder = f"data-{number:05}", shard.split or "data"
    path = f"{name}{options.suffix}" if options.flat else f"{folder}/{name}{options.suffix}"
    return shard._replace(path=path, index_path=shard.index_path and f"index/{folder}-{number:05}")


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
    """Finish the commit that an earlier job began, if any, and give that job's summary."""
    if not is_pending(output):
        return None
    path = storage.join(output, COMMIT_FILE)
    plan = json.loads(storage.read_bytes(path))
    for name in (*plan.get("obsolete", ()), *(links := plan.get("links", {})), *links.values()):
        if not layout.is_inside(name):
            raise CorruptDataError(
                f"{path} names {name!r}, which is outside the dataset. Delete it."
            )
    _carry_out(output, plan, check_lock)
    return plan["summary"]


def _carry_out(output: str, plan: dict[str, Any], check_lock: Callable[[], None]) -> None:
    def at(path: str) -> str:
        return storage.join(output, path)

    def checked(change: Callable[[Any], None], items: Iterable[Any]) -> None:
        check_lock()
        _for_each(change, items)

    if "links" in plan:
        links, durable = plan["links"], plan["sync"]
        folders = {storage.parent(at(target)) for target in links}
        if plan["interim"]:
            checked(lambda text: _write(output, layout.NAME, text, durable), [plan["interim"]])
        checked(storage.remove, [at(path) for path in plan["obsolete"] if path == layout.NAME])
        checked(storage.remove, map(at, plan["obsolete"]))
        checked(storage.make_folder, folders)
        checked(lambda target: storage.duplicate(at(links[target]), at(target)), links)
        if durable:
            _for_each(storage.sync, {*folders, output, storage.parent(output)})
        if plan["manifest"]:
            checked(lambda text: _write(output, layout.NAME, text, durable), [plan["manifest"]])
        if not storage.is_remote(output):
            for folder in {storage.parent(at(path)) for path in plan["obsolete"]} - {output}:
                with contextlib.suppress(OSError):  # It stays unless it is empty.
                    os.rmdir(folder)
        # From here on the staged files may go, so the steps above must not be tried again.
        _write(output, COMMIT_FILE, json.dumps({"summary": plan["summary"]}), durable)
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


def _for_each(action: Callable[[Any], None], items: Iterable[Any]) -> None:
    """Threads hide the wait for a disk or a store."""
    items = list(items)
    with ThreadPoolExecutor(8) as threads:
        for start in range(0, len(items), 1024):
            list(threads.map(action, items[start : start + 1024]))
