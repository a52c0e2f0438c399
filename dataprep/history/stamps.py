"""The numbers by which a ledger recognises a file: its stamp, its context and its digest."""

from __future__ import annotations

import contextlib
import itertools
from array import array
from collections.abc import Iterable, Sequence
from typing import cast

import xxhash

from dataprep.history.log import content_digest, hash_sample, sample_digest
from readers.errors import UnreadableFileError
from readers.inventory.listing import Member
from readers.inventory.loader import Loader
from readers.inventory.samples import Item, Sample

# All the ways to leave files out of a sample of ten. A larger one gets those that lack the fewest.
_MOST_SMALLER_SAMPLES = 1024


def stamps_of(items: Sequence[Item], archive: int) -> array[int]:
    """Stamp each file or sample of a unit. The offset tells members of one name apart."""
    if items and isinstance(items[0], Sample):
        each = (stamps_of([*cast("Sample", one).members.values()], archive) for one in items)
        return array("Q", map(xxhash.xxh3_64_intdigest, each))
    members = cast("Sequence[Member]", items)
    if archive:
        return array("Q", [archive + member.offset for member in members])
    return array("Q", [Loader.stamp(member) + member.offset for member in members])


def contexts_of(items: Sequence[Item]) -> array[int]:
    """Hash the split and annotations of each file. Return nothing if the files have neither."""
    if not items or (items[0].split is None and items[0].rows is None):
        return array("Q")
    joined = (ascii((item.split, item.rows, item.features)).encode() for item in items)
    return array("Q", map(xxhash.xxh3_64_intdigest, joined))


def file_digests(stores: object, items: Iterable[Item]) -> array[int]:
    """Return the digest of each file's content, or 0 if it can't be read.

    `stores` carries the stores' settings to a worker, where they apply as they are unpickled.
    """
    digests = array("Q")
    with contextlib.closing(Loader()) as loader:
        for item in items:
            try:
                data = loader.load_sample(item) if isinstance(item, Sample) else loader.load(item)
                digests.append(content_digest(data))
            except UnreadableFileError:
                digests.append(0)
    return digests


def smaller_sample_digests(stores: object, items: Iterable[Item]) -> list[list[int]]:
    """Return, for each sample, the digests that it would have with only some of its files."""
    found: list[list[int]] = []
    with contextlib.closing(Loader()) as loader:
        for item in items:
            files = []
            with contextlib.suppress(UnreadableFileError):
                files = hash_sample(loader.load_sample(cast("Sample", item)))
            counts = range(len(files) - 1, 0, -1)
            smaller = itertools.chain(*(itertools.combinations(files, count) for count in counts))
            found.append([*map(sample_digest, itertools.islice(smaller, _MOST_SMALLER_SAMPLES))])
    return found
