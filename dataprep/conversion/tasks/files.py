"""Feeds the files of archives and folders to a hook: one by one, in batches or as a stream."""

from __future__ import annotations

import contextlib
import functools
import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from dataprep.conversion.job import TaskResult
from dataprep.conversion.tasks.conversion import Conversion
from dataprep.conversion.tasks.inputs import File, FileBatch, hook_arguments
from dataprep.conversion.tasks.splitting import ABSENT
from dataprep.conversion.tasks.stream import Input, Stream, add_streams
from dataprep.conversion.tasks.task import InputIdentities
from dataprep.history.ledger import InputRun, Page
from dataprep.history.log import InputLog, content_digest
from dataprep.history.stamps import contexts_of, file_digests, stamps_of
from readers.errors import DataprepError, UnreadableFileError
from readers.inventory.loader import Loader
from readers.inventory.samples import Item, Sample, file_row
from readers.wording import clean_name


class UnitShare(NamedTuple):
    """So many neighbouring files of a task come from one unit. `archive` is the `Unit`'s."""

    unit: str
    inputs: int
    archive: int


class TaskFiles(NamedTuple):
    """The content of a task: the places of its files or samples, and the units that they are in.

    For a batch hook, `batches` has the number of files in each call.
    """

    items: Sequence[Item]
    shares: Sequence[UnitShare] = ()
    batches: Sequence[int] = ()

    def runs(self) -> list[InputRun]:
        return [InputRun(share.unit, share.inputs) for share in self.shares]

    def stamps(self) -> array[int]:
        stamps = array("Q")
        for share in self.shares:
            stamps += stamps_of(self.items[len(stamps) : len(stamps) + share.inputs], share.archive)
        return stamps


@dataclass(frozen=True)
class FileFeed:
    """The `InputFeed` of files.

    Attributes:
        labels: Each class's number, where the records or the hook's batches have a label.
        folder_classes: The class of each folder that has one.
        named_folders: The names of the source folders, where those begin their files' names.
    """

    labels: Mapping[str, int]
    folder_classes: Mapping[str, str]
    named_folders: frozenset[str]

    def convert(self, conversion: Conversion, content: TaskFiles) -> TaskResult:
        with contextlib.closing(Loader()) as loader:
            _FileTask(self, conversion, content.items, content.batches, loader).run()
        return conversion.finish(list(self.labels) or None)

    def identify(self, content: TaskFiles, log: InputLog) -> InputIdentities:
        items = content.items
        digests = array("Q", map(log.digests.get, range(len(items)), itertools.repeat(0)))
        names = [item.name for item in items]
        stamps, contexts = content.stamps(), contexts_of(items)
        return InputIdentities(content.runs(), names, digests, stamps, contexts, content.batches)

    def find_change(self, content: TaskFiles, page: Page) -> str | None:
        if page.runs != content.runs():
            return content.shares[0].unit
        old, contexts = page.columns(), contexts_of(content.items)
        for number, (item, stamp) in enumerate(zip(content.items, content.stamps(), strict=True)):
            if item.name != old.names[number]:
                return old.names[number]
            if contexts[number : number + 1] != old.contexts[number : number + 1] or (
                stamp != old.stamps[number] and file_digests(None, [item])[0] != old.digests[number]
            ):
                return item.name
        return None

    def select(self, content: TaskFiles, numbers: list[int]) -> TaskFiles:
        return TaskFiles([content.items[number] for number in numbers], (), [1] * len(numbers))


class _FileTask(NamedTuple):
    """One attempt at converting `items`."""

    feed: FileFeed
    conversion: Conversion
    items: Sequence[Item]
    batches: Sequence[int]
    loader: Loader

    def run(self) -> None:
        conversion, first, labels = self.conversion, self.items[0], self.feed.labels
        form = conversion.load_hook("samples" if isinstance(first, Sample) else "files", labels)
        annotated = conversion.takes_annotations(are_given=first.rows is not None)
        if form == "stream":
            add_streams(conversion, self._streams(annotated))
        elif form == "batch":
            from dataprep.conversion.tasks.batches import add_batch

            for batch in self._batches():
                add_batch(conversion, batch)
        else:
            add, classes = conversion.add_input, self.feed.folder_classes
            for number, item, data, split in self._load(range(len(self.items))):
                arguments = (
                    hook_arguments(item, data) if form else (file_row(item, data, labels, classes),)
                )
                keywords = {"annotations": item.rows} if annotated else None
                add(number, item.name, arguments, split, keywords)

    def _load(self, numbers: Iterable[int]) -> Iterator[tuple[int, Item, Any, Any]]:
        """Yield the fields of a `File` for each of these inputs, and reject the unreadable."""
        conversion, items, digests = self.conversion, self.items, self.conversion.log.digests
        are_samples, is_split = isinstance(items[0], Sample), conversion.splitter is not None
        load: Callable[[Any], Any] = self.loader.load_sample if are_samples else self.loader.load
        digest: Callable[[Any], int] = content_digest if are_samples else xxh3_64_intdigest
        for number in numbers:
            item = items[number]
            try:
                data = load(item)
            except UnreadableFileError as error:
                conversion.reject(number, item.name, error)
                continue
            digests[number] = digest(data)
            if not item.name.isascii():
                conversion.output.encoder.name_letters.update(item.name)
            split = self._split_of(item) if is_split else item.split or conversion.unsplit
            yield number, item, data, split

    def _split_of(self, item: Item) -> Any:
        if (splitter := self.conversion.splitter) is None:
            return item.split or self.conversion.unsplit
        # A name gains its folder's once a second folder is given, and that must move no file.
        folder, _, inside = item.name.partition("/")
        name = inside if folder in self.feed.named_folders else item.name
        return splitter.names[splitter.of_name(name)]

    def _batch_labels(self) -> Mapping[str, int]:
        """Give the class folders their numbers in the hook's `class_names`, if it has them."""
        folders, hook = self.feed.labels, self.conversion.hook
        names = list(map(clean_name, (hook and hook.class_names) or ()))
        if folders.keys().isdisjoint(names):
            return folders
        if missing := [name for name in folders if name not in names]:
            raise DataprepError(f"The hook's class_names lack the class {missing[0]!r}. Add it.")
        return {name: label for label, name in enumerate(names)}

    def _batches(self) -> Iterator[FileBatch]:
        labels, classes = self._batch_labels(), self.feed.folder_classes
        for start, end in itertools.pairwise(itertools.accumulate(self.batches, initial=0)):
            by_split: dict[str | None, FileBatch] = {}
            for file in itertools.starmap(File, self._load(range(start, end))):
                split = None if file.split is ABSENT else file.split
                batch = by_split.setdefault(split, FileBatch([], [], split))
                batch.files.append(file)
                batch.rows.append(file_row(file.item, file.data, labels, classes))
            yield from by_split.values()

    def _streams(self, annotated: bool) -> list[Stream]:
        items = self.items
        splits: dict[object, list[int]] = {}
        for number, item in enumerate(items):
            splits.setdefault(self._split_of(item), []).append(number)
        return [
            Stream(
                functools.partial(self._read, numbers),
                split,
                {"annotations": {items[n].name: items[n].rows for n in numbers}}
                if annotated
                else {},
            )
            for split, numbers in splits.items()
        ]

    def _read(self, numbers: list[int], start: int, end: int) -> Iterator[Input]:
        rejected = set(self.conversion.log.rejections)
        wanted = (number for number in numbers if start <= number < end and number not in rejected)
        for number, item, data, split in self._load(wanted):
            arguments = hook_arguments(item, data)
            yield number, item.name, arguments if len(arguments) > 1 else arguments[0], split
