"""Tells whether a file may have changed, without reading it."""

from __future__ import annotations

import os
import time

import xxhash

from readers.io import storage

_SECOND = 10**9


def exact_info(path: str) -> storage.FileInfo:
    """Describe a file for use as the key of a cache, which must not outlive the file's bytes."""
    file = storage.info(path)
    return file if storage.is_remote(path) else file._replace(stamp=str(stamp_of(file)))


def stamp_of(file: storage.FileInfo) -> int:
    """Compute a positive 63-bit number that stays the same only while the file does.

    Size and modification time aren't enough, since `cp -p`, `tar x` and `mv` can put other bytes
    behind both. So a local file's inode and its time of change, which no one can set, count too.
    """
    if storage.is_remote(file.path):
        facts = f"{file.size} {file.stamp or time.time_ns()}"
    else:
        status = os.stat(file.path)
        changed = status.st_ctime_ns
        # On a disk that keeps whole seconds, a file this new can still change unnoticed.
        if not changed % _SECOND and (now := time.time_ns()) - changed < 2 * _SECOND:
            changed = now
        facts = f"{status.st_size} {status.st_mtime_ns} {changed} {status.st_ino}"
    return xxhash.xxh3_64_intdigest(facts.encode()) >> 1 | 1
