"""`dataprep.versions` and `dataprep.restore`: list, prune and bring back a dataset's versions."""

from __future__ import annotations

import os
from dataclasses import dataclass

from dataprep.conversion.publishing import commit, retention
from dataprep.conversion.publishing.locking import locked
from dataprep.conversion.publishing.staging import check_folder
from dataprep.options import check_keep_days
from readers.datasets.manifest import Manifest, dataset_root, read_manifest
from readers.datasets.origin import origins
from readers.datasets.versions import parse_version, read_version, record_of, without_version
from readers.errors import UsageError
from readers.io import storage
from readers.io.ahead import map_ahead
from readers.options import check_integer


@dataclass(frozen=True, kw_only=True)
class DatasetVersion:
    """One version of a dataset.

    Attributes:
        number: The N of `OUT@N`, counted from 1.
        time: When it was committed, in UTC, or None if an early release didn't record that.
        action: `"create"`, `"overwrite"`, `"append"`, `"update"` or `"restore"`.
        records: All its records.
        added: The records that its commit added to the version before.
        removed: The records that its commit took out of the version before. A restore counts only
            the difference, as one or the other.
        restored: For a restore, the number of the version that came back.
        hook: The file name of the hook that made its last records, if there was one.
        hook_digest: The digest of that hook's code.
        kept_until: When it may be pruned. The newest version has None.
    """

    number: int
    time: str | None
    action: str
    records: int
    added: int
    removed: int
    restored: int | None = None
    hook: str | None
    hook_digest: str | None
    kept_until: str | None


@dataclass(frozen=True, kw_only=True)
class VersionsResult:
    """What `versions` found.

    Attributes:
        versions: The versions that can be read, oldest first.
        old_bytes: The size of the files that only replaced versions need.
        pruned: The numbers of the versions that this call removed.
        freed_bytes: The size of the files that went with them.
    """

    versions: list[DatasetVersion]
    old_bytes: int
    pruned: list[int]
    freed_bytes: int


def versions(
    dataset: str | os.PathLike[str], *, prune: bool = False, keep_days: int | None = None
) -> VersionsResult:
    """List a dataset's versions, after removing those past their time if `prune` is set.

    Args:
        dataset: The dataset's folder or URL.
        prune: Delete the replaced versions whose time has passed. Every commit does so too.
        keep_days: With `prune`, a new time for all the replaced versions. 0 keeps none.

    Returns:
        The versions, and the space that the old ones hold.

    Raises:
        DataprepError: If `dataset` has no manifest, or another job is writing to it during `prune`.

    Example:
        >>> from pathlib import Path
        >>> import dataprep
        >>> for text in ("id\\n1\\n", "id\\n1\\n2\\n"):
        ...     _ = Path("ids.csv").write_text(text)
        ...     _ = dataprep.convert("ids.csv", "ids", overwrite=True, workers=1)
        >>> [(one.number, one.records) for one in dataprep.versions("ids").versions]
        [(1, 1), (2, 2)]
        >>> dataprep.versions("ids", prune=True, keep_days=0).pruned
        [1]
    """
    if check_keep_days(keep_days) is not None and not prune:
        raise UsageError("--keep-days needs --prune.")
    root, pruned, held = _find_root(dataset), [], 0
    if prune:
        check_folder(root)
        with locked(root) as check_lock:
            commit.finish_pending(root, check_lock)
            held = sum(retention.kept_files(retention.read_log(root)).values())
            pruned = retention.prune(root, keep_days, check_lock, sync=True)
    newest = read_manifest(root)
    log = [one for one in retention.read_log(root) if one.number < newest.number]

    def describe(one: retention.ReplacedVersion) -> DatasetVersion | None:
        try:
            return _describe(read_manifest(root, record_of(one.number)), one.until)
        except storage.NO_SUCH_FILE:  # It is being pruned.
            return None

    old_bytes = sum(retention.kept_files(log).values())
    return VersionsResult(
        versions=[*filter(None, map_ahead(describe, log)), _describe(newest, None)],
        old_bytes=old_bytes,
        pruned=pruned,
        freed_bytes=held - old_bytes if prune else 0,
    )


def restore(
    dataset: str | os.PathLike[str], version: int | None = None, *, keep_days: int | None = None
) -> DatasetVersion:
    """Commit an old version again, as the newest. The next update goes on from its ledger.

    The version that it replaces is kept like any other. Nothing is committed if the newest version
    has the same files already.

    Args:
        dataset: The dataset's folder or URL.
        version: The number of the version to bring back, unless `dataset` names it as `OUT@N`.
        keep_days: How long replaced versions stay, as in `convert`.

    Returns:
        The dataset's newest version.

    Raises:
        DataprepError: If the version doesn't exist, was pruned or lacks a file, or if another job
            is writing to the dataset.

    Example:
        >>> from pathlib import Path
        >>> import dataprep
        >>> for text in ("id\\n1\\n2\\n", "id\\n1\\n"):
        ...     _ = Path("ids.csv").write_text(text)
        ...     _ = dataprep.convert("ids.csv", "ids", overwrite=True, workers=1)
        >>> newest = dataprep.restore("ids", 1)
        >>> newest.number, newest.records, newest.restored
        (3, 2, 1)
    """
    check_keep_days(keep_days)
    root, named = _find_root(dataset), parse_version(storage.normalize(dataset))
    numbers = {named.number} if named else set()
    if version is not None:
        numbers.add(check_integer("version", version))
    if len(numbers) != 1:
        raise UsageError(f"Name one version to restore, such as {root}@{max(numbers, default=1)}.")
    (number,) = numbers
    check_folder(root)
    with locked(root) as check_lock:
        commit.finish_pending(root, check_lock)
        commit.recommit(root, read_version(root, number), keep_days, check_lock)
        return _describe(read_manifest(root), None)


def _find_root(dataset: str | os.PathLike[str]) -> str:
    path = without_version(storage.normalize(dataset))
    if not storage.is_folder(path):
        raise UsageError(f"{path}: no such folder. Name a dataset's folder.")
    if (root := dataset_root(path)) is None:
        raise UsageError(
            f"{path} has no manifest, and so no versions. Name a dataset that was converted "
            "without --flat."
        )
    if root != path:
        raise UsageError(f"Versions belong to a whole dataset. Name {root} instead of {path}.")
    return root


def _describe(manifest: Manifest, kept_until: str | None) -> DatasetVersion:
    made = origins(manifest)
    hook = (made[-1]["hook"] if made else None) or {}
    return DatasetVersion(
        number=manifest.number,
        records=manifest.records,
        hook=hook.get("name"),
        hook_digest=hook.get("digest"),
        kept_until=kept_until,
        **manifest.commit._asdict(),
    )
