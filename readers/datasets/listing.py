"""Finds the shards that some sources name: in datasets, in their old versions, or bare."""

from __future__ import annotations

import fnmatch
import functools
import itertools
from collections.abc import Iterator, Mapping

from readers.datasets.bare import BareFolder, is_side_file
from readers.datasets.manifest import Manifest, Shard, dataset_root, is_changing, unfinished
from readers.datasets.versions import parse_version, read_version
from readers.errors import DataprepError
from readers.inventory import table_logs
from readers.inventory.split_folders import ALL
from readers.io import storage
from readers.io.sources import expand_sources


class ShardListing:
    """The shards of some sources, in reading order.

    Args:
        sources: Normalized paths and patterns.
        split: The one split to keep, if any.
        chosen: By a dataset's folder, the manifest to take where the sources name no version.

    Attributes:
        entries: By a shard's path, its dataset's folder and its entry there, or just the file.
        manifests: By a dataset's folder, the manifest of the version that is listed.
        named_roots: The datasets of which the sources name a version.
        splits: The splits of the datasets that were named whole.
    """

    def __init__(
        self, sources: list[str], split: str | None, chosen: Mapping[str, Manifest]
    ) -> None:
        self._chosen = chosen
        self.manifests: dict[str, Manifest] = {}
        self.entries: dict[str, tuple[str, Shard] | storage.FileInfo] = {}
        self.bare = BareFolder()
        self.splits: list[str] = []
        named = {source: one for source in sources if (one := parse_version(source))}
        self._numbers = {root: manifest.number for root, manifest in chosen.items()}
        self._numbers |= {one.root: one.number for one in named.values()}
        self.named_roots = {one.root for one in named.values()}
        # The files of an old version are no longer in its folders, so its manifest must tell them.
        places = {source: (one.root, one.inside) for source, one in named.items()}
        for source in set(sources) - named.keys():
            for root in (root for root in self._numbers if f"{source}/".startswith(f"{root}/")):
                places[source] = root, source[len(root) + 1 :]
        for source, (root, _) in places.items():
            number = named[source].number if source in named else None
            if root in self.named_roots and number != self._numbers[root]:
                raise DataprepError(
                    f"{source} and {root}@{self._numbers[root]} are two versions of one dataset, "
                    "which may repeat its records. Name one version."
                )
        for is_version, some in itertools.groupby(sources, places.__contains__):
            if not is_version:
                self._add_paths(expand_sources(list(some)))
            for source in some if is_version else ():
                self._add_version(source, *places[source])
        if split is not None and (split != ALL or ALL in self.splits):
            self._keep_split(split)

    def bare_files(self) -> list[storage.FileInfo]:
        return [entry for entry in self.entries.values() if isinstance(entry, storage.FileInfo)]

    def listed(self) -> Iterator[tuple[str, Manifest, Shard]]:
        """Yield the path, the manifest and the entry of each shard that a manifest lists."""
        for path, entry in self.entries.items():
            if not isinstance(entry, storage.FileInfo):
                yield path, self.manifests[entry[0]], entry[1]

    def shard_splits(self) -> dict[str, str]:
        splits = self.bare.splits | {path: shard.split for path, _, shard in self.listed()}
        return {path: split for path in self.entries if (split := splits.get(path))}

    def _add_version(self, source: str, root: str, inside: str) -> None:
        """Add a version's shards at `inside`, which is a split, a shard, a pattern or empty."""
        manifest = self._manifest(root)
        if not inside or inside in (manifest.splits or ["data"]):
            self._add_folder(storage.join(root, inside) if inside else root, root)
            return
        shards = [s for s in manifest.shards if fnmatch.fnmatchcase(s.path, inside)]
        if not shards:
            raise DataprepError(
                f"{source}: version {manifest.number} has no such split or shard. Check the path."
            )
        for shard in shards:
            self._add_shard(root, shard)

    def _add_shard(self, root: str, shard: Shard) -> None:
        if (path := storage.join(root, shard.path)) in self.entries:
            raise DataprepError(f"{path} is named twice, which would repeat its records.")
        self.entries[path] = (root, shard)

    def _add_paths(self, paths: list[str]) -> None:
        roots = functools.cache(dataset_root)
        by_path = functools.cache(lambda root: {s.path: s for s in self._manifest(root).shards})
        bare = []
        for path in paths:
            if storage.is_folder(path):
                self._add_folder(path, roots(path))
                bare += [] if roots(path) else [path]
                continue
            root = roots(storage.parent(path))
            if root and (shard := by_path(root).get(path.removeprefix(f"{root}/"))):
                self._add_shard(root, shard)
            elif root and is_changing(root):
                raise unfinished(root)
            elif storage.is_hidden(storage.basename(path)) and len(paths) > 1:
                self.bare.skipped["hidden files"] += 1
            elif is_side_file(file := storage.info(path)) and len(paths) > 1:
                self.bare.skipped["side files"] += 1
            else:
                self.entries[path] = file
                bare.append(path)
        table_logs.check_named(bare)

    def _keep_split(self, split: str) -> None:
        """Drop the shards outside `split`. Refuse a source that has no such split."""
        described = list(dict.fromkeys(self.bare.splits.values()))
        for path, _, _ in self.bare_files():
            if path not in self.bare.splits:
                raise DataprepError(f"{path} has no manifest, so no splits. Leave `split` out.")
            if split not in described:
                raise DataprepError(
                    f"{storage.parent(path)} has no split {split!r}. "
                    f"Its splits are: {', '.join(described)}."
                )
        for root, manifest in self.manifests.items():
            if split not in manifest.splits:
                known = f"Its splits are: {', '.join(manifest.splits)}."
                raise DataprepError(
                    f"{root} has no split {split!r}. "
                    f"{known if manifest.splits else 'It was converted without --split.'}"
                )
        listed = self.shard_splits()
        if listed and not self.splits and split not in listed.values():
            raise DataprepError(f"{min(listed)} is not in the split {split!r}. Name its dataset.")
        self.entries = {path: e for path, e in self.entries.items() if listed[path] == split}
        self.splits = []

    def _manifest(self, root: str) -> Manifest:
        if root not in self.manifests:
            number = self._numbers.get(root)
            self.manifests[root] = self._chosen.get(root) or read_version(root, number)
        return self.manifests[root]

    def _add_folder(self, folder: str, root: str | None) -> None:
        """Add a folder's shards. `root` is the dataset that it is or lies in, if there is one."""
        if root is not None:
            manifest = self._manifest(root)
            name = None if root == folder else storage.basename(folder)
            if name is None or name in (manifest.splits or ["data"]):
                self.splits += [] if name else manifest.splits
                for shard in manifest.shards:
                    if name in (None, shard.split or "data"):
                        self._add_shard(root, shard)
                return
            del self.manifests[root]
        bare = BareFolder.read(folder)
        self.entries |= {file.path: file for file in bare.shards}
        self.splits += dict.fromkeys(bare.splits.values())
        self.bare.add(bare)
