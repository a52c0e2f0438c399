"""Gives a source's files their classes, splits and annotations, once all have been listed."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from readers.files import split_folders as splitting
from readers.files.annotations.files import AnnotationFiles
from readers.files.annotations.join import Join, NamedInput
from readers.files.inputs import Census
from readers.inventory.listing import Listing
from readers.inventory.samples import Item, split_name
from readers.io import storage

if TYPE_CHECKING:
    import pyarrow as pa


def label_of(name: str, labels: Mapping[str, int]) -> int | None:
    """Return the label of a file's folder, or of the folder above a split, as in `cat/train/`."""
    above, _, folder = name.rpartition("/")[0].rpartition("/")
    label = labels.get(folder)
    if label is None and above and splitting.split_of_folder(folder):
        return labels.get(above.rpartition("/")[2])
    return label


class Catalog:
    """The classes, splits and annotations of the files in finished listings.

    Building a catalog removes the files that aren't inputs from the listings.

    Args:
        reader: The reader's name if it was detected. READMEs are then removed, and files that hold
            many records are refused. With None, such files are inputs like any other.
        are_samples: Whether the files are grouped by key, and so take no class from their folders.
        annotations: The annotations to join to the files.
        split_folders: Whether each file gets the split of its folder.
        keep_splits: Whether to leave out the warning that the source's splits are read together.
    """

    def __init__(
        self,
        listings: Mapping[str, Listing],
        *,
        reader: str | None,
        are_samples: bool,
        annotations: AnnotationFiles | None,
        split_folders: bool,
        keep_splits: bool,
    ) -> None:
        census = Census(listings)
        stored = annotations.take_from(census) if annotations else []
        if reader and not are_samples:
            census.remove_containers(reader, is_annotated=bool(annotations))
        if reader:
            census.remove_documents()
        self._split_folders = splitting.split_folders({folder for _, folder in census.folders()})
        self._source_splits = splitting.splits_of_files(listings)
        self._gives_splits = split_folders
        if split_folders:
            census.remove_unsplit(lambda source, folder: self._split_of(source, folder) is not None)
        census.apply()
        found = (self._split_of(*place) for place in census.folders())
        splits = splitting.in_order(filter(None, found))
        if not (split_folders or keep_splits):
            splitting.warn_of_merged_splits(splits)
        self.splits = splits if split_folders else []
        self.class_names = (
            [] if are_samples else self._class_names_of(f for _, f in census.folders())
        )
        self.unmatched: dict[str, int] = {}
        self.feature_types: dict[str, pa.DataType] = {}
        self._join = None
        if annotations:
            join = Join(annotations, stored, list(self._named_inputs(listings, are_samples)))
            self._join, self.unmatched, self.feature_types = join, join.unmatched, join.types
            if "label" in join.types:
                self.class_names = join.class_names
            elif len(self.class_names) == 1:  # Such as `images`.
                self.class_names = []

    def join(self, item: Item, source: str) -> Item:
        """Return a file or sample of `source` with its split and its annotations filled in."""
        if self._gives_splits:
            item = item._replace(split=self._split_of(source, item.name.rpartition("/")[0]))
        if self._join:
            rows, features = self._join.of(source, item.name)
            item = item._replace(rows=rows, features=features)
        return item

    def _split_of(self, source: str, folder: str) -> str | None:
        """Return the innermost split that a folder lies in, or else the split of its source."""
        while folder and folder not in self._split_folders:
            folder = folder.rpartition("/")[0]
        return self._split_folders[folder] if folder else self._source_splits[source]

    def _class_names_of(self, folders: Iterable[str]) -> list[str]:
        """Return the sorted class names that these folders stand for."""
        names: dict[bool, set[str]] = collections.defaultdict(set)
        for folder in set(folders):
            is_split = folder in self._split_folders
            holder = folder.rpartition("/")[0] if is_split else folder
            names[is_split].add(storage.basename(holder))
        # Splits lie in their classes' folders in some sources. One such folder is just the root.
        found = names[False] | (names[True] if len(names[True]) > 1 else set())
        return sorted(found - {"", "."}, key=storage.natural_key)

    def _named_inputs(
        self, listings: Mapping[str, Listing], are_samples: bool
    ) -> Iterator[NamedInput]:
        """Yield the source, name and split of each file, or of each sample."""
        for source, listing in listings.items():
            names = (split_name(name)[0] if are_samples else name for name in listing.names())
            for name in dict.fromkeys(names):
                yield NamedInput(source, name, self._split_of(source, name.rpartition("/")[0]))
