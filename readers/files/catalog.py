"""Gives a source's files their classes, splits and annotations, once all have been listed."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from readers.errors import DataprepError
from readers.files import classes, pairing
from readers.files.annotations.files import AnnotationFiles
from readers.files.annotations.join import Join, NamedInput
from readers.files.inputs import Census
from readers.inventory import split_folders as splitting
from readers.inventory.listing import Listing
from readers.inventory.samples import Item, Sample
from readers.io import storage
from readers.wording import first_few

if TYPE_CHECKING:
    import pyarrow as pa

# The layout shows in so many sources, and in so many of the files that lie side by side.
_SOURCES_SAMPLED, _FILES_SAMPLED = 4, 20_000


class FileUse(enum.Enum):
    """What becomes of the files, which decides how much about them must be clear."""

    HOOK = "a hook makes records of them"
    ROWS = "they are served as rows, with their labels"
    RECORDS = "their rows are stored as they are"


class Catalog:
    """The classes, splits and annotations of the files in finished listings.

    Building a catalog removes the files that aren't inputs from the listings.

    Args:
        reader: The reader's name if it was detected. READMEs are then removed, and files that hold
            many records are refused. With None, such files are inputs like any other.
        are_samples: Whether the files are grouped by key, and so take no class from their folders.
        annotations: The annotations to join to the files.
        own_splits: Whether each file gets the split of its folder or annotation file.
        use: What becomes of the files. Layouts are refused only if `reader` is given too.
        known: The classes that the labels must fit.
        allow_missing: Whether a file may lack its annotations, and a sample some of its files.

    Attributes:
        found_splits: The splits that the files are in.
        splits: The same if they are kept apart, and otherwise none.
        folder_classes: The class of each folder that has one.
    """

    def __init__(
        self,
        listings: Mapping[str, Listing],
        *,
        reader: str | None,
        are_samples: bool,
        annotations: AnnotationFiles | None,
        own_splits: splitting.OwnSplits,
        use: FileUse,
        known: classes.KnownClasses,
        allow_missing: bool,
    ) -> None:
        is_whole = all(one.limit is None for one in listings.values()) or all(
            len(one) < (one.limit or 0) for one in listings.values()
        )
        census = Census(listings)
        stored = annotations.take_from(census) if annotations else []
        if reader and not are_samples:
            census.remove_containers(reader)
        if reader:
            census.remove_documents()
        self._split_folders = splitting.split_folders({folder for _, folder in census.folders()})
        self._source_splits = splitting.splits_of_files(listings)
        found = (self._split_of(*place) for place in census.folders())
        self.found_splits = splitting.in_order(filter(None, found))
        has_split_tables = any(splitting.split_of_file(one.file.path) for one in stored)
        if own_splits.keeps(self.found_splits) and (self.found_splits or not has_split_tables):
            census.remove_unsplit(lambda source, folder: self._split_of(source, folder) is not None)
        census.apply()
        self._table_splits: dict[tuple[str, str], str] = {}
        self._wants_whole = use is FileUse.RECORDS and not allow_missing
        self.folder_classes: dict[str, str] = {}
        if not are_samples:
            self.folder_classes = classes.classes_of_folders(
                {folder for _, folder in census.folders()},
                self._split_folders,
                known,
                is_whole=is_whole,
            )
        self.class_names = sorted(set(self.folder_classes.values()), key=storage.natural_key)
        self.unmatched: dict[str, int] = {}
        self.feature_types: dict[str, pa.DataType] = {}
        self._join: Join | None = None
        self._fills_labels = False
        if annotations:
            files = list(self._named_inputs(listings, are_samples))
            self._join = Join(annotations, stored, files, self.class_names)
            self._take_annotations(self._join, files)
            self._take_splits(self._join, files, own_splits)
        self.splits = self.found_splits if own_splits.keeps(self.found_splits) else []
        if reader and use is not FileUse.HOOK:
            if not (are_samples or known.is_stated):
                self._check_unpaired(census, reader, use)
                classes.check_class_folders(self.folder_classes, reader)
            if use is FileUse.RECORDS and not (are_samples or annotations):
                census.check_records(reader, self.folder_classes)
                self._check_all_have_classes(census)
        if reader or use is FileUse.RECORDS:
            classes.check_case([*known.names, *self.class_names], [known.names])

    def _take_annotations(self, join: Join, files: list[NamedInput]) -> None:
        """Let the annotations' label replace or complete the folders', and refuse gaps in them."""
        self.unmatched, self.feature_types = join.unmatched, join.types
        if "label" in join.types:
            # Tiny ImageNet has class folders for training, and a table for validation.
            self._fills_labels = bool(join.without_row) and not join.has_lists
            self._fills_labels &= not set(join.class_names).isdisjoint(self.class_names)
            if self._fills_labels:
                names = {*self.class_names, *join.class_names}
                self.class_names = sorted(names, key=storage.natural_key)
            else:
                self.class_names, self.folder_classes = join.class_names, {}
        if self._wants_whole and join.without_row:
            # A split with no rows at all, such as a competition's test set, is unlabelled.
            annotated = {file.split for file in set(files).difference(join.without_row)}
            if lone := [file.name for file in join.without_row if file.split in annotated]:
                raise DataprepError(
                    f"--annotations has no row for {first_few(lone, most=3)}. Add the rows, or "
                    "pass the reader option allow_missing=true to store what is missing as null."
                )

    def _take_splits(self, join: Join, files: list[NamedInput], own: splitting.OwnSplits) -> None:
        """Let annotation files such as `train.tsv` and `dev.tsv` give their files' splits."""
        is_only_hint = own is splitting.OwnSplits.ALWAYS and not self.found_splits
        if len(set(join.splits.values())) < 2 and not is_only_hint:
            return
        self._table_splits = join.splits
        splits = {file: join.splits.get(file[:2], file.split) for file in files}
        self.found_splits = splitting.in_order(filter(None, splits.values()))
        lone = [file.name for file, split in splits.items() if not split]
        if lone and own is not splitting.OwnSplits.NEVER:
            raise DataprepError(
                f"No annotation file named train, val or test has a row for "
                f"{first_few(lone, most=3)}, so the split is unknown. Add the rows, choose the "
                "files with the reader option members=PATTERN, or pass --split none to merge "
                "everything."
            )

    def _check_all_have_classes(self, census: Census) -> None:
        """Refuse files outside the class folders, unless their whole split has no classes."""
        splits = {place: self._split_of(*place) for place in sorted(census.folders())}
        labelled = {split for (_, folder), split in splits.items() if folder in self.folder_classes}
        for (source, folder), split in splits.items() if self._wants_whole else ():
            if split in labelled and folder not in self.folder_classes:
                names = census.listings[source].names()
                name = next(name for name in names if name.rpartition("/")[0] == folder)
                raise DataprepError(
                    f"{name} lies in no class folder, and other files do. Move it, choose the "
                    "files with the reader option members=PATTERN, or pass the reader option "
                    "allow_missing=true to store it with no label."
                )

    def _check_unpaired(self, census: Census, reader: str, use: FileUse) -> None:
        """Refuse files that pair up by their stems, since each is only a part of a record."""
        for source, listing in itertools.islice(census.listings.items(), _SOURCES_SAMPLED):
            pair: Sequence[str] | None = None
            folders = [folder for own, folder in census.folders() if own == source]
            if self.folder_classes and pairing.may_have_parts(folders):
                pair = pairing.PartFolders(listing.names()).example
            if not pair and use is FileUse.RECORDS:
                names = list(itertools.islice(listing.names(), _FILES_SAMPLED))
                pair = found[1] if (found := pairing.find_side_by_side(names)) else None
            if pair:
                raise DataprepError(
                    f"{source}: its files pair up by name, as {pair[0]} and {pair[1]} do. Pass "
                    "--group-by-key to make one record of each sample, choose some files with the "
                    f"reader option members=PATTERN, or pass --reader {reader} to make one record "
                    "of each file."
                )

    def grouper(self) -> pairing.Grouper:
        """Return a `Grouper` for this source, which refuses incomplete samples if it should."""
        return pairing.Grouper(self._split_of if self._wants_whole else None)

    def join(self, item: Item, source: str) -> Item:
        """Return a file or sample of `source` with its split and its annotations filled in."""
        folder = (item.first_file if isinstance(item, Sample) else item.name).rpartition("/")[0]
        if self.splits:
            split = self._table_splits.get((source, item.name)) or self._split_of(source, folder)
            item = item._replace(split=split)
        if self._join:
            rows, features = self._join.of(source, item.name)
            if self._fills_labels and not rows:
                features = features | {"label": self.folder_classes.get(folder)}
            item = item._replace(rows=rows, features=features)
        return item

    def _split_of(self, source: str, folder: str) -> str | None:
        """Return the innermost split that a folder lies in, or else the split of its source."""
        while folder:
            parent, _, name = folder.rpartition("/")
            if split := self._split_folders.get(folder) or pairing.split_of_part(name):
                return split
            folder = parent
        return self._source_splits[source]

    def _named_inputs(
        self, listings: Mapping[str, Listing], are_samples: bool
    ) -> Iterator[NamedInput]:
        """Yield the source, name and split of each file, or of each sample."""
        for source, listing in listings.items():
            if are_samples:
                samples = pairing.group_samples(listing, source)
                inputs = {s.name: tuple(m.name for m in s.members.values()) for s in samples}
            else:
                inputs = {name: (name,) for name in listing.names()}
            for name, files in inputs.items():
                split = self._split_of(source, files[0].rpartition("/")[0])
                yield NamedInput(source, name, split, files)
