"""Brings what earlier releases stored up to today's formats.

This is the only module of `readers` that knows how those formats differed. Each function takes
stored data of any version, refuses a version that is too new, and returns today's form.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from readers.base import Reader, digest
from readers.errors import DataprepError, check_version
from readers.redaction import HIDDEN, conceal, is_public, shown_source

MANIFEST_VERSION = 3
# In an origin of manifest 2, these options are dataprep's own. The others went to the reader.
_OWN_OPTIONS_OF_MANIFEST_2 = (
    *("format", "compression", "records_per_file", "shard_size", "flat", "shuffle", "seed"),
    *("shuffle_memory", "split", "split_key", "split_by", "exact", "limit", "batch_size", "dedup"),
    *("raw_arrays", "random_access", "classes", "reader", "columns", "annotations"),
)
DATASET_STATE_VERSION = 3


def upgrade_manifest(stored: dict[str, Any], path: str) -> dict[str, Any]:
    """Return the parsed JSON of the manifest at `path` in the form of `MANIFEST_VERSION`.

    Version 2 added only optional keys, for raw arrays and record indexes, so a manifest of
    version 1 is valid as it is. Before version 3, origins held parameters in the clear, and a
    dataset had no numbered versions, so it is its own version 1.
    """
    check_version(path, stored["version"], MANIFEST_VERSION)
    if stored["version"] < 3:
        upgrade_origins([one["origin"] for one in stored["conversions"] if "origin" in one])
        _note_rounding(stored)
    if "number" in stored:
        return stored
    times = [one["origin"]["time"] for one in stored["conversions"] if "origin" in one]
    commit = {"time": times[-1] if times else None, "added": stored["records"]}
    return stored | {"number": 1, "commit": commit, "rejected_crc32": None}


def _note_rounding(stored: dict[str, Any]) -> None:
    """List, in place, all float64 features of a manifest before version 3 as rounded."""
    features = (stored.get("schema") or {}).items()
    rounded = [name for name, f in features if (f["kind"], f.get("dtype")) == ("float", "double")]
    for conversion in stored["conversions"] if rounded else ():
        conversion["narrowed"] = rounded


def upgrade_origins(origins: list[dict[str, Any]]) -> None:
    """Conceal, in place, the values that the origins of a manifest before version 3 showed."""
    for origin in origins:
        # Each reading must give the same digests, so the salt is not a random one.
        salt = origins[0]["time"].encode().hex()
        origin["sources"] = list(map(shown_source, origin["sources"]))
        origin["options"] = {
            name: value if name in _OWN_OPTIONS_OF_MANIFEST_2 or is_public(value) else HIDDEN
            for name, value in origin["options"].items()
        }
        if parameters := (origin["hook"] or {}).get("parameters"):
            parameters |= conceal({n: v for n, v in parameters.items() if v != HIDDEN}, salt)


def released_fingerprint(reader: Any) -> str:
    """Return the fingerprint that the releases up to 0.1 gave a reader.

    For archives and folders it covered only the files' base names, and so missed a file that moved
    to another class. Today's fingerprint of such a reader never equals a released one.
    """
    if not hasattr(reader, "named_files"):
        return reader.fingerprint()
    stored = [*(file for _, file in reader.named_files()), *reader.annotation_files()]
    files = [(file.path.rpartition("/")[2], file.size, file.stamp) for file in stored]
    added = {k: v for k, v in reader.selection.changed().items() if k != "dot_files"}
    return digest([reader.group_by_key, reader.selection.dot_files, files, *added.items()])


def upgrade_versions(saved: Any) -> Any:
    """Return the versions that a state or a checkpoint names. A released one, with None, has none.

    Its datasets were those of that release, and each of them is its own version 1.
    """
    return itertools.repeat((1, None)) if saved is None else saved


def upgrade_source_versions(state: Mapping[str, Any], sources: int) -> list[Any]:
    """Return the versions of each source that a `TaskDataset` state goes back to.

    A released state names none, and needs its old data only if it is from inside an epoch.
    """
    if "data versions" in state:
        return state["data versions"]
    return [upgrade_versions(None)] * sources if any(state["left"]) else []


def upgrade_settings(saved: Mapping[str, Any], readers: Sequence[Reader]) -> Mapping[str, Any]:
    """Put today's fingerprint in a state's settings, if they have the readers' released one."""
    if saved.get("data fingerprint") != " ".join(map(released_fingerprint, readers)):
        return saved
    return {**saved, "data fingerprint": " ".join(reader.fingerprint() for reader in readers)}


class _StoredBlock(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def records(self) -> int: ...


class _StreamedSource(Protocol):
    """What the released orders depended on. A source that is no dataset has no bytes or blocks."""

    count: int
    stored_bytes: int

    def blocks(self) -> Iterable[Sequence[_StoredBlock]]: ...


def upgrade_dataset_state(
    state: Mapping[str, Any], sources: Sequence[_StreamedSource], rank: int | None, world_size: int
) -> Mapping[str, Any]:
    """Return a `TaskDataset` state in the form of `DATASET_STATE_VERSION`.

    Versions 1 and 2 shuffled tasks without strata, and began windows anew in each rank's share.
    The result lists those tasks and windows, so today's code finishes the epoch in its old order.
    """
    check_version("This TaskDataset state", state["version"], DATASET_STATE_VERSION)
    if state["version"] == DATASET_STATE_VERSION:
        return state
    saved = state["settings"]
    ranks, uneven = saved["world_size"], saved["uneven"]
    if state["left"] and uneven == "keep" and (saved["rank"], ranks) != (rank, world_size):
        raise DataprepError(
            f"An earlier release saved this state with uneven='keep', so it serves only rank "
            f"{saved['rank']} of {ranks}. Finish the epoch on {ranks} ranks, each with its own."
        )
    options = saved["shuffle (seed, records_per_task, shuffle_window)"]
    shuffle, quotas = saved.get("mix (shuffle, records from each source)", (bool(options), None))
    records = sum(source.count for source in sources)
    upgraded = {
        **state,
        "settings": {
            "data fingerprint": saved["data fingerprint"],
            "shuffle": shuffle,
            "seed": options and options[0],
            "uneven": uneven,
            "records from each source": quotas,
        },
        "order": None,  # Records that aren't shuffled have the same order in any windows.
        "pool": [[0, records]],
        "world_size": ranks,
        "left": [state["left"]],
    }
    if not (options and state["left"] and records):
        return upgraded
    cuts = [_released_cut(one, state["version"] == 2, *options[1:]) for one in sources]
    draws = zip(cuts, quotas or [records], strict=False)  # Other data is refused afterwards.
    window = max(min(size * records // quota for (_, size), quota in draws if quota), 1)
    positions = records + {"pad": -records % ranks, "drop": -(records % ranks), "keep": 0}[uneven]
    bounds = {positions, max(positions, records)}
    for first, end in itertools.pairwise(positions * n // ranks for n in range(ranks + 1)):
        starts = [first, *(first + at for at in state.get("cuts", ())), end]
        for start, stop in itertools.pairwise(starts):
            bounds.update(range(start, stop, window))
    order = {
        "tasks": [tasks for tasks, _ in cuts],
        # A window of all the records makes each task a stratum, which is a plain shuffle.
        "window": [max(source.count, 1) for source in sources],
        "bounds": sorted(bounds),
    }
    # Padding was shuffled into the last window, so it is part of the pool.
    return upgraded | {"order": order, "pool": [[0, max(positions, records)]]}


def _released_cut(
    source: _StreamedSource, by_blocks: bool, records_per_task: int, window: int
) -> tuple[int | list[int], int]:
    """Return a source's tasks and the size of its windows, as the releases chose them."""
    if not by_blocks or records_per_task != 64 or window < 2048 or source.stored_bytes <= 2 << 20:
        return records_per_task, window
    task_bytes = min(source.stored_bytes // 64, 1 << 20)
    firsts, first, total = [], 0, 0
    for blocks in source.blocks():
        size = task_bytes
        for block in blocks:
            if size >= task_bytes:
                firsts.append(first)
                size = 0
            weight = max(block.size, 256 << 10)
            first, size, total = first + block.records, size + weight, total + weight
    least = max(source.count * (32 << 20) // total, source.count * 8 // len(firsts))
    return firsts, least if window == 2048 else max(window, least)
