"""`OUT/_versions/log.json`: the files that each replaced version holds, and for how long.

A file that several versions share is listed by the last of them. The log is the proof that these
files are ours, so it gains an entry before they are put aside, and loses it after they are gone.
"""

from __future__ import annotations

import datetime
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from dataprep.options import DEFAULT_KEEP_DAYS
from readers.datasets.manifest import STAGING, VERSIONS, Manifest, is_inside, read_manifest
from readers.datasets.versions import record_of
from readers.errors import CorruptDataError, check_version
from readers.io import owned, storage
from readers.io.ahead import map_ahead

LOG = f"{VERSIONS}/log.json"
_VERSION = 1
_TIME = "%Y-%m-%dT%H:%M:%SZ"


@dataclass
class ReplacedVersion:
    """One entry of the log.

    Attributes:
        time: When the version was replaced.
        days: How long it stays after that.
        files: The size of its manifest and of each file that the next version didn't share, by the
            path where it is kept.
    """

    number: int
    time: str
    days: int
    files: dict[str, int]

    @property
    def until(self) -> str:
        end = datetime.datetime.fromisoformat(self.time) + datetime.timedelta(self.days)
        return end.strftime(_TIME)


def now() -> str:
    return datetime.datetime.now(datetime.UTC).strftime(_TIME)


def read_log(output: str) -> list[ReplacedVersion]:
    """Return the replaced versions, oldest first."""
    path = storage.join(output, LOG)
    try:
        stored = json.loads(storage.read_bytes(path))
        check_version(path, stored["version"], _VERSION)
        log = [ReplacedVersion(**entry) for entry in stored["replaced"]]
        if not all(record_of(one.number) and one.until for one in log) or not all(
            is_inside(name) and type(size) is int for name, size in kept_files(log).items()
        ):
            raise ValueError("an entry is not valid")
    except storage.NO_SUCH_FILE:
        return []
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        raise CorruptDataError(
            f"{path} is damaged, or is not dataprep's. Restore it from a copy, or move "
            f"{storage.parent(path)} away, which gives up the old versions."
        ) from None
    return log


def write_log(output: str, log: list[ReplacedVersion], durable: bool) -> None:
    text = json.dumps({"version": _VERSION, "replaced": list(map(vars, log))})
    drafts = storage.join(output, STAGING)
    storage.write_atomically(
        storage.join(output, LOG), text.encode(), durable=durable, drafts=drafts
    )


def kept_files(log: Iterable[ReplacedVersion]) -> dict[str, int]:
    """Return the size of each file that only old versions need, by its path."""
    return {name: size for one in log for name, size in one.files.items()}


def describe_replaced(output: str, old: Manifest, new: Manifest) -> ReplacedVersion:
    """Build the log's entry for `old`. It leaves out the files that have gone missing."""
    shared = set(new.kept_paths().values())
    leaving = [pair for pair in old.kept_paths().items() if pair[1] not in shared]
    sizes = map_ahead(size_of, [storage.join(output, path) for path, _ in leaving])
    files = {kept: size for (_, kept), size in zip(leaving, sizes, strict=True) if size is not None}
    files[record_of(old.number)] = len(old.to_bytes())
    return ReplacedVersion(old.number, now(), DEFAULT_KEEP_DAYS, files)


def size_of(path: str) -> int | None:
    """Return a file's size, or None if it is missing."""
    try:
        return storage.info(path).size
    except storage.NO_SUCH_FILE:
        return None


def prune(
    output: str, keep_days: int | None, check_lock: Callable[[], None], *, sync: bool
) -> list[int]:
    """Delete the versions that are past their time, and the files that no version needs any more.

    The caller holds the lock. `keep_days`, if given, becomes the time of every replaced version.
    A version's manifest goes first, so readers see it whole or pruned, and a repeat ends the work.

    Returns:
        The numbers of the versions that were pruned.
    """
    if not (log := read_log(output)):
        return []
    before, newest, time = json.dumps(list(map(vars, log))), read_manifest(output), now()
    listed = kept_files(log)
    records = {f"{VERSIONS}/{name}" for name in storage.names_in(storage.join(output, VERSIONS))}
    in_use = set(newest.kept_paths().values())
    staying: list[ReplacedVersion] = []
    going: list[ReplacedVersion] = []
    for one in log:
        one.days = one.days if keep_days is None else keep_days
        one.files = {name: size for name, size in one.files.items() if name not in in_use}
        is_kept = one.number < newest.number and record_of(one.number) in records
        if is_kept and one.days and time < one.until:
            staying.append(one)
            continue
        going.append(one)
        _hand_down(output, one.files, staying)
    unneeded = listed.keys() - kept_files(staying).keys() - set(newest.files())
    if json.dumps(list(map(vars, staying))) == before:
        return []
    for names in ([record_of(one.number) for one in going], unneeded):
        check_lock()
        owned.remove_files(output, names)
    owned.remove_empty_folders(output, unneeded)
    check_lock()
    if staying:
        write_log(output, staying, sync)
    else:
        owned.remove_files(output, [LOG])
        owned.remove_empty_folders(output, [LOG])
    return [one.number for one in going if one.number < newest.number]


def _hand_down(output: str, files: dict[str, int], staying: list[ReplacedVersion]) -> None:
    """List each of a pruned version's files under the last earlier version that shares it.

    That need not be its neighbour, since a restore brings back the files of any version.
    """
    left = dict(files)
    for earlier in reversed(staying):
        if not left:
            return
        needed = read_manifest(output, record_of(earlier.number)).kept_paths().values()
        earlier.files |= {name: left.pop(name) for name in left.keys() & needed}
