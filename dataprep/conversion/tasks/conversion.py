"""One attempt at one task: its hook, its output and its accounts, and `prepare_data`'s loop."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dataprep.conversion.job import ConvertTask, Job, TaskResult
from dataprep.conversion.tasks.inputs import RowBatch
from dataprep.conversion.tasks.labels import LabelTrace
from dataprep.conversion.tasks.output import Output
from dataprep.conversion.tasks.rejection import ErrorPolicy, crash_error
from dataprep.conversion.tasks.splitting import ABSENT, Splitter
from dataprep.history.log import InputLog
from dataprep.hooks import usage
from dataprep.hooks.loading import Hook
from dataprep.hooks.watching import calls_hook
from dataprep.runtime import journal
from dataprep.runtime.breadcrumb import leave_breadcrumb, limit_input_time
from dataprep.runtime.userfile import UserCodeError, user_error
from readers.errors import DataprepError
from readers.io import storage

_SINGLE = (dict, bytes)  # The usual results, which need no further look.
_RECORDS_AT_ONCE = 1024

Keywords = Mapping[str, Any] | None


class Conversion:
    """One attempt at a task. Leaving its `with` block by an error removes what it wrote.

    unsplit: the split of an input that has none: None, or `ABSENT` under `--split-by`.
    """

    def __init__(self, job: Job, task: ConvertTask, *, hashes_records: bool = False) -> None:
        if not storage.is_remote(job.folder) and not storage.is_folder(job.folder):
            raise DataprepError(
                f"A worker can't see {job.folder}. Write to storage that all machines share."
            )
        options = job.options
        self.job, self.task = job, task
        self.log = InputLog(hashed=hashes_records)
        self.hook: Hook | None = None
        self.result = TaskResult(task.name)
        self.output = Output(job, task, self.log)
        self.policy = ErrorPolicy(options)
        self.splitter = Splitter(options.split, options.split_key) if options.split else None
        self.unsplit = ABSENT if options.split_by else None
        self._crashes = dict(task.crashes)
        self._place = self._traced_classes = 0
        limit_input_time(options.input_timeout)

    def __enter__(self) -> Conversion:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            self.output.discard()

    def load_hook(self, inputs: str, source_classes: Collection[str] | None = None) -> str | None:
        """Load the hook for such inputs, and return its form."""
        if self.job.hook is None:
            return None
        self.hook = self.job.hook.load(inputs, self.job.options)
        own, fixed = self.hook.class_names, self.job.options.classes
        if own and fixed and own != list(fixed):
            raise DataprepError(
                "The hook's class_names differ from --classes. Make them equal, or leave one out."
            )
        self._traced_classes = 0 if own or fixed else len(source_classes or ())
        self._start_trace()
        return self.hook.form

    def _start_trace(self) -> None:
        self.output.trace = LabelTrace(self._traced_classes) if self._traced_classes else None

    def restart(self) -> None:
        """Give up the records so far. The rejections stand."""
        rejections = self.log.rejections
        self.output.discard()
        self.log.restart()
        self.log.rejections = rejections
        self.output = Output(self.job, self.task, self.log)
        self._start_trace()
        self.result = TaskResult(self.task.name)

    def finish(self, source_classes: list[str] | None = None) -> TaskResult:
        self.output.finish(self.result)
        self.result.rejected = self.policy.rejected
        own = self.hook.class_names if self.hook else None
        passed = not (self.output.trace and self.output.trace.is_lost)
        fixed = list(self.job.options.classes or ())
        self.result.class_names = fixed or own or (source_classes if passed else None)
        return self.result

    def reject(self, number: int, name: str, error: DataprepError) -> None:
        self.policy.reject(name, error)
        self.log.rejected(number)

    def enter_hook(self, name: str) -> None:
        """Note that the user's code is about to run. Each attempt calls this in the same order."""
        place, self._place = self._place, self._place + 1
        if place in self._crashes:
            raise crash_error(name, self._crashes[place])
        leave_breadcrumb(place, name)

    def call_hook(self, name: str, arguments: Sequence[Any], keywords: Keywords) -> Any:
        """Call the hook. The caller removes the breadcrumb, since a generator has yet to run."""
        self.enter_hook(name)
        if journal.current is None:
            return self._call(name, arguments, keywords)
        return self._call_with_journal(journal.current, name, arguments, keywords)

    # Apart from `call_hook`, where a closure would slow every call.
    def _call_with_journal(
        self, calls: journal.Journal, name: str, arguments: Sequence[Any], keywords: Keywords
    ) -> Any:
        def whole_result() -> Any:
            result = self._call(name, arguments, keywords)
            return list(_each(result, name)) if isinstance(result, Iterator) else result

        return calls.call(self._place, whole_result, arguments[0], usage)

    @calls_hook
    def _call(self, name: str, arguments: Sequence[Any], keywords: Keywords) -> Any:
        assert self.hook is not None
        function = self.hook.function
        try:
            return function(*arguments, **keywords) if keywords else function(*arguments)
        except (Exception, SystemExit) as error:
            raise user_error(f"{self.hook.name} failed on {name}", error) from error

    def takes_annotations(self, *, are_given: bool) -> bool:
        """Return True if the hook is to get annotations. Refuse a hook that doesn't fit them."""
        if (hook := self.hook) is None:
            return False
        if are_given and hook.annotations is None and hook.form != "batch":
            raise DataprepError(
                f"{hook.name} can't get the rows of --annotations. Give it a parameter named "
                "annotations, or leave the option out."
            )
        if (
            not are_given
            and hook.annotations
            and hook.annotations.default is inspect.Parameter.empty
        ):
            raise DataprepError(
                f"{hook.name} takes annotations. Name their file with --annotations."
            )
        return are_given and hook.annotations is not None

    def each_row(self, batch: RowBatch) -> Iterator[tuple[int, str, Any, Any]]:
        """Yield the number, name, value and split of each row or record."""
        output, column = self.output, self.job.options.split_by
        prefix, offset = f"{batch.shard} {batch.noun}", batch.offset
        split = batch.split or self.unsplit
        numbers = batch.numbers.tolist()
        if not batch.are_records:
            for number, row in zip(numbers, output.rows_of(batch.values), strict=True):
                own = row.get(column, ABSENT) if column else split
                yield number, f"{prefix} {number + offset}", row, own
            return
        output.source_schema = batch.schema
        for start in range(0, len(batch), _RECORDS_AT_ONCE):
            records = batch.values.slice(start, _RECORDS_AT_ONCE).to_pylist()
            for number, record in zip(numbers[start:], records, strict=False):
                output.given = record
                yield number, f"{prefix} {number + offset}", record, split

    def add_input(
        self,
        number: int,
        name: str,
        arguments: tuple[Any, ...],
        split: Any,
        keywords: Keywords = None,
    ) -> None:
        """Convert one input. With no hook, its one argument is its row."""
        output, count = self.output, 0
        try:
            result = self.call_hook(name, arguments, keywords) if self.hook else arguments[0]
            if type(result) is dict and output.hold(number, result, split):
                leave_breadcrumb(None)
                self.result.converted += 1
                return
            if type(result) in _SINGLE:
                record = output.serialize(result, split)
                leave_breadcrumb(None)
                output.write(number, record)
                if type(result) is dict and not self.result.converted:
                    output.expect_rows_like(result)
                self.result.converted += 1
                return
            records: Iterable[Any] = (output.serialize(v, split) for v in outputs(result, name))
            if self.policy.skips:  # An input that fails midway must leave nothing behind.
                records = list(records)
            for record in records:
                output.write(number, record)
                count += 1
        except DataprepError as error:
            self.reject(number, name, named(error, name))
        else:
            self.result.converted += count > 0
            self.result.dropped += count == 0
        leave_breadcrumb(None)


def outputs(result: Any, name: str) -> Iterable[Any]:
    """Return the values in what a hook returned: none, one or several."""
    if isinstance(result, list | tuple | Iterator):
        return _each(result, name)
    return () if result is None else (result,)


@calls_hook
def _each(results: Iterable[Any], name: str) -> Iterator[Any]:
    try:
        yield from (value for value in results if value is not None)
    except (Exception, SystemExit) as error:
        raise user_error(f"The hook failed on {name}", error) from error


def named(error: DataprepError, name: str) -> DataprepError:
    """Put the input's name in the error's message, and return the error."""
    if not isinstance(error, UserCodeError):
        error.args = (f"{name}: {error}",)
    return error
