"""The task function, which both engines run: it reads the inputs and gives them to the hook."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

from dataprep.conversion.job import ConvertTask, Job, TaskResult
from dataprep.conversion.planning import FILES_PER_BATCH
from dataprep.conversion.tasks.conversion import Conversion
from dataprep.conversion.tasks.inputs import (
    FileBatch,
    RowBatch,
    by_split,
    numbered,
    read_ranges,
    resized,
)
from dataprep.conversion.tasks.splitting import ABSENT, MissingSplitError
from dataprep.conversion.tasks.stream import Input, Stream, add_streams
from dataprep.history.log import InputLog
from readers.base import Task
from readers.errors import DataprepError
from readers.files.base import file_row
from readers.inventory.loader import Loader
from readers.inventory.samples import Item, Sample

if TYPE_CHECKING:
    import pyarrow as pa

_BYTES_PER_BATCH = 64 << 20


def convert_task(job: Job, task: ConvertTask, log: InputLog | None = None) -> TaskResult:
    with Conversion(job, task, log or InputLog()) as conversion:
        if job.loader is not None:
            with contextlib.closing(job.loader()) as loader:
                _add_files(conversion, cast("list[Item]", task.content), loader)
            return conversion.finish(list(job.labels) or None)
        assert job.reader is not None
        classes = job.reader.metadata.class_names
        _add_rows(conversion, read_ranges(job, cast("list[Task]", task.content)), bool(classes))
        return conversion.finish(classes)


def convert_batches(
    job: Job, task: ConvertTask, batches: Iterable[pa.RecordBatch], source: str
) -> TaskResult:
    """A task whose rows come from elsewhere than a reader, as a DataFrame's partition does."""
    with Conversion(job, task, InputLog()) as conversion:
        _add_rows(conversion, numbered(batches, source, 0, 0), has_classes=False)
        return conversion.finish()


def _add_files(conversion: Conversion, items: list[Item], loader: Loader) -> None:
    form = conversion.load_hook("samples" if isinstance(items[0], Sample) else "files")
    annotated = _takes_annotations(conversion, getattr(items[0], "rows", None) is not None)
    if form == "stream":
        add_streams(conversion, _file_streams(conversion, items, loader, annotated))
    elif form == "batch":
        from dataprep.conversion.tasks.batches import add_batch

        for batch in _file_batches(conversion, items, loader):
            add_batch(conversion, batch, has_classes=bool(conversion.job.labels))
    else:
        labels = conversion.job.labels
        for number, item in enumerate(items):
            if (file := conversion.load(number, item, loader)) is not None:
                arguments = file.arguments() if form else (file_row(item, file.data, labels),)
                keywords = {"annotations": getattr(item, "rows", None)} if annotated else {}
                conversion.add_input(number, item.name, arguments, file.split, keywords)


def _takes_annotations(conversion: Conversion, are_given: bool) -> bool:
    """Refuse annotations that the hook can't get, and a hook that needs some and gets none."""
    if (hook := conversion.hook) is None:
        return False
    if are_given and hook.annotations is None and hook.form != "batch":
        raise DataprepError(
            f"{hook.name} can't get the rows of --annotations. Give it a parameter named "
            "annotations, or leave the option out."
        )
    if not are_given and hook.annotations and hook.annotations.default is inspect.Parameter.empty:
        raise DataprepError(f"{hook.name} takes annotations. Name their file with --annotations.")
    return are_given and hook.annotations is not None


def _batch_labels(conversion: Conversion) -> Mapping[str, int]:
    """The hook's `class_names` number the class folders, unless they are other names for them."""
    folders = conversion.job.labels
    names = (conversion.hook and conversion.hook.class_names) or []
    if folders.keys().isdisjoint(names):
        return folders
    if missing := [name for name in folders if name not in names]:
        raise DataprepError(f"The hook's class_names lack the class {missing[0]!r}. Add it.")
    return {name: label for label, name in enumerate(names)}


def _file_batches(conversion: Conversion, items: list[Item], loader: Loader) -> Iterator[FileBatch]:
    labels, size = _batch_labels(conversion), conversion.job.options.batch_size
    waiting: dict[Any, FileBatch] = {}
    count = total_bytes = 0
    for number, item in enumerate(items):
        if (file := conversion.load(number, item, loader)) is not None:
            split = None if file.split is ABSENT else file.split
            batch = waiting.setdefault(split, FileBatch([], [], split))
            batch.files.append(file)
            batch.rows.append(file_row(item, file.data, labels))
        count, total_bytes = count + 1, total_bytes + item.size
        is_large = size is None and total_bytes >= _BYTES_PER_BATCH
        if is_large or count == (size or FILES_PER_BATCH) or number == len(items) - 1:
            yield from waiting.values()
            waiting, count, total_bytes = {}, 0, 0


def _file_streams(
    conversion: Conversion, items: list[Item], loader: Loader, annotated: bool
) -> list[Stream]:
    def read(numbers: list[int], start: int, end: int) -> Iterator[Input]:
        rejected = set(conversion.log.rejections)
        for number in numbers:
            is_wanted = start <= number < end and number not in rejected
            if is_wanted and (file := conversion.load(number, items[number], loader)):
                arguments = file.arguments()
                value = arguments if len(arguments) > 1 else arguments[0]
                yield number, file.item.name, value, file.split

    splits: dict[Any, list[int]] = {}
    for number, item in enumerate(items):
        splits.setdefault(conversion.split_of(item), []).append(number)
    return [
        Stream(
            functools.partial(read, numbers),
            split,
            {"annotations": {items[n].name: getattr(items[n], "rows", None) for n in numbers}}
            if annotated
            else {},
        )
        for split, numbers in splits.items()
    ]


def _add_rows(conversion: Conversion, batches: Iterator[RowBatch], has_classes: bool) -> None:
    if (first := next(batches, None)) is None:
        return
    form = conversion.load_hook("records" if first.are_records else "rows")
    _takes_annotations(conversion, False)
    size = conversion.job.options.batch_size if form == "batch" else None
    batches = by_split(resized(itertools.chain([first], batches), size), conversion.splitter)
    if form == "stream":
        _add_row_streams(conversion, batches)
    elif form == "data":
        for batch in batches:
            for number, name, value, split in conversion.each_row(batch):
                conversion.add_input(number, name, (value,), split)
    else:
        from dataprep.conversion.tasks.batches import add_batch

        for batch in batches:
            add_batch(conversion, batch, has_classes=has_classes)


def _add_row_streams(conversion: Conversion, batches: Iterable[RowBatch]) -> None:
    """The batches are held only if they may be needed twice, or out of order."""

    def read(mine: Iterable[RowBatch], start: int, end: int) -> Iterator[Input]:
        for batch in mine:
            first, last = batch.numbers.searchsorted([start, end])
            if first < last:
                yield from conversion.each_row(batch[first:last])

    def streams(batches: Iterable[RowBatch]) -> list[Stream]:
        splits: dict[Any, list[RowBatch]] = {}
        for batch in batches:
            splits.setdefault(batch.split or conversion.unsplit, []).append(batch)
        return [Stream(functools.partial(read, mine), split) for split, mine in splits.items()]

    job = conversion.job
    if job.splits == [None] and not (conversion.policy.skips or job.options.split_by):
        add_streams(conversion, [Stream(functools.partial(read, batches), None)])
        return
    batches = list(batches)
    try:
        add_streams(conversion, streams(batches))
    except MissingSplitError:
        from dataprep.conversion.tasks.batches import divided

        if job.options.split_by not in batches[0].table().schema.names:
            raise
        conversion.restart()
        add_streams(conversion, streams(part for b in batches for part in divided(conversion, b)))
