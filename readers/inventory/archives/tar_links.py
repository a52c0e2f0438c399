"""Finds the files that a tar's hard and symbolic links stand for, inside the archive alone."""

from __future__ import annotations

import bisect
import posixpath
from collections import defaultdict
from collections.abc import Iterable

from readers.errors import corrupt
from readers.inventory.archives.tar_headers import HARD_LINK, Entry
from readers.inventory.listing import Member, decode_name
from readers.io.limits import MAX_LINK_DEPTH


def _normalize_name(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")


def resolve_links(links: list[Entry], files: Iterable[Member], path: str) -> dict[int, Member]:
    """Return the file that each link stands for, by the link's offset. Leave out broken links."""
    symlinks = {
        _normalize_name(decode_name(name)): decode_name(target)
        for kind, name, target, _, _ in links
        if kind != HARD_LINK
    }
    targets: dict[int, str | None] = {}
    for kind, name, target, offset, _ in links:
        hard_target = _normalize_name(decode_name(target))
        if kind != HARD_LINK:
            folder = posixpath.dirname(_normalize_name(decode_name(name)))
            targets[offset] = _follow_symlinks(
                posixpath.join(folder, decode_name(target)), symlinks
            )
        else:
            targets[offset] = hard_target

    # A name may come more than once: a hard link means the last before it, a symlink the last.
    wanted = set(targets.values())
    versions: dict[str | None, list[tuple[int, Member]]] = defaultdict(list)
    for file in files:
        if (clean := _normalize_name(file.name)) in wanted:
            bisect.insort(versions[clean], (file.offset, file))
    resolved = {}
    for kind, name, target, offset, _ in links:
        if kind != HARD_LINK:
            continue
        if earlier := bisect.bisect(versions[targets[offset]], (offset,)):
            resolved[offset] = file = versions[targets[offset]][earlier - 1][1]
            bisect.insort(versions[_normalize_name(decode_name(name))], (offset, file))
        elif targets[offset] not in symlinks:
            problem = f"a hard link names {decode_name(target)!r}, which isn't in the archive"
            raise corrupt(path, offset - 512, problem)
    for kind, _, _, offset, _ in links:
        if kind != HARD_LINK and versions[targets[offset]]:
            resolved[offset] = versions[targets[offset]][-1][1]
    return resolved


def _follow_symlinks(name: str, symlinks: dict[str, str]) -> str | None:
    """Resolve every symlink in a path. Return None if the path leaves the archive or loops."""
    done: list[str] = []
    waiting = name.split("/")[::-1]
    hops = 0
    if name.startswith("/"):
        return None
    while waiting:
        step = waiting.pop()
        if step == "..":
            if not done:
                return None
            done.pop()
        elif step not in ("", "."):
            target = symlinks.get("/".join([*done, step]))
            if target is None:
                done.append(step)
                continue
            hops += 1
            if hops > MAX_LINK_DEPTH or target.startswith("/"):
                return None
            waiting += target.split("/")[::-1]
        if len(done) + len(waiting) > 2048:  # Deeper than any file system allows.
            return None
    return "/".join(done)
