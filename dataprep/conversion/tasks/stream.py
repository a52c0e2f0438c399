"""Runs `prepare_stream`: one generator over all of a task's inputs of one split.

A generator that raises is finished, and one that batches fails long after it took the input at
fault. So `--on-error skip` tries the hook on ever fewer inputs, with its records thrown away, until
it has those that fail alone. Then the task begins again without them, and gives what it would have
given had they never been there.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from dataprep.conversion.tasks.conversion import Conversion, named
from dataprep.conversion.tasks.output import Serialized
from dataprep.encoding.features import SchemaConflictError
from dataprep.hooks.watching import calls_hook
from dataprep.runtime.breadcrumb import leave_breadcrumb
from dataprep.runtime.userfile import user_error
from readers.errors import DataprepError

_RECORDS_PER_WRITE, _BYTES_PER_WRITE = 1024, 4 << 20
_END = 1 << 62

# An input's number in the task, its name, its value for the hook, and its split.
Input = tuple[int, str, Any, Any]


@dataclass(frozen=True)
class Stream:
    """The inputs of one split of a task.

    Attributes:
        read: Gives the inputs whose numbers are from `start` up to `end`. It is called only once,
            unless the job skips errors.
        split: The split of the records that the hook makes.
        keywords: More arguments for the hook.
    """

    read: Callable[[int, int], Iterable[Input]]
    split: Any
    keywords: Mapping[str, Any] = field(default_factory=dict)


class _Interruption(BaseException):
    """Carries an error of ours out through the hook's frames, where `except Exception` may be."""


def add_streams(conversion: Conversion, streams: list[Stream]) -> None:
    conversion.log.streamed = True
    while True:
        for stream in streams:
            run = _StreamCall(conversion, stream, 0, _END, writes=True)
            if run.error is not None:
                _reject_culprits(conversion, stream, run)
                conversion.restart()
                break
        else:
            return


def _reject_culprits(conversion: Conversion, stream: Stream, run: _StreamCall) -> None:
    """Reject the inputs that made `run` fail, and then those that fail later in the stream.

    Finding all of them now spares the task a restart for each one.
    """
    while run.error is not None:
        taken, searched = run.taken, len(run.taken)
        # The inputs taken since the last record are the likeliest. Then look ever further back.
        size, found = max(searched - run.taken_at_last_record, 1), False
        while searched and not found:
            suspects = taken[max(searched - size, 0) : searched]
            found = _bisect(conversion, stream, suspects)
            searched, size = searched - len(suspects), 2 * size
        if not found and not run.writes:  # It may come of where this run began.
            return
        if not found:
            run.error.args = (f"{run.error}\nNo input fails by itself, so none can be skipped.",)
            raise run.error
        run = _StreamCall(conversion, stream, taken[-1] + 1, _END, writes=False)
        if not run.taken:
            return


def _bisect(conversion: Conversion, stream: Stream, numbers: list[int]) -> bool:
    """Reject each input in `numbers` that fails alone, and return True if there was one."""
    run = _StreamCall(conversion, stream, numbers[0], numbers[-1] + 1, writes=False)
    if run.error is None or not run.taken:
        return False
    if len(numbers) == 1:
        conversion.reject(numbers[0], run.name, run.error)
        return True
    halves = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
    return sum(_bisect(conversion, stream, half) for half in halves) > 0


class _StreamCall:
    """One call of the hook, on the inputs from `start` up to `end` that haven't been rejected.

    Attributes:
        error: The failure, if the job skips errors and an input may be at fault. Others are raised.
        taken: The numbers of the inputs that the hook took.
        name: The name of the last input that it took.
    """

    def __init__(
        self, conversion: Conversion, stream: Stream, start: int, end: int, *, writes: bool
    ) -> None:
        self.error: DataprepError | None = None
        self.taken: list[int] = []
        self.taken_at_last_record = 0
        self.name = "its start"
        self._conversion, self._stream, self.writes = conversion, stream, writes
        self._waiting: list[tuple[int, Serialized]] = []
        self._waiting_bytes = 0
        rejected = set(conversion.log.rejections)
        inputs = (one for one in stream.read(start, end) if one[0] not in rejected)
        try:
            self._run(inputs)
        except _Interruption as interruption:
            raise interruption.args[0] from interruption.args[0].__cause__
        except DataprepError as error:
            named(error, f"prepare_stream, after it took {self.name}")
            is_final = isinstance(error, SchemaConflictError) or (writes and not self.taken)
            if is_final or not conversion.policy.skips:
                raise
            self.error = error
        else:
            if writes:
                conversion.result.converted += len(self.taken)
                conversion.result.dropped += sum(1 for _ in inputs)
        finally:
            leave_breadcrumb(None)

    def _run(self, inputs: Iterator[Input]) -> None:
        with contextlib.closing(self._results(inputs)) as results:
            for value in results:
                if value is not None:
                    self._add(value)
                    self.taken_at_last_record = len(self.taken)
                if self.taken:
                    self._conversion.enter_hook(self.name)
        leave_breadcrumb(None)
        self._write_waiting()

    @calls_hook
    def _results(self, inputs: Iterator[Input]) -> Generator[Any]:
        hook = self._conversion.hook
        assert hook is not None
        try:
            results = hook.function(self._given(inputs), **self._stream.keywords)
            is_generator = isinstance(results, Iterator | list | tuple)
            yield from results if is_generator else ()
        except _Crashed as crashed:
            raise crashed.args[0] from None
        except (Exception, SystemExit) as error:
            when = f"after it took {self.name}" if self.taken else "before it took any input"
            raise user_error(f"prepare_stream failed {when}", error) from error
        if not is_generator:
            problem = f"prepare_stream returned a {type(results).__name__}. It must yield records."
            raise _Interruption(DataprepError(problem))

    def _given(self, inputs: Iterator[Input]) -> Iterator[Any]:
        conversion = self._conversion
        while True:
            leave_breadcrumb(None)
            try:
                one = next(inputs, None)
            except Exception as error:
                raise _Interruption(error) from None
            if one is not None:
                number, self.name, value, _ = one
                self.taken.append(number)
                if type(value) is bytes:
                    conversion.output.earlier.add(hash(value))
            try:
                conversion.enter_hook(self.name)
            except DataprepError as error:
                raise _Crashed(error) from None
            if one is None:
                return
            yield value

    def _add(self, value: Any) -> None:
        conversion, split = self._conversion, self._stream.split
        if type(value) is not dict and hasattr(value, "columns"):  # Arrow's tables, and pandas's.
            from dataprep.conversion.tasks.batches import encode_table
            from dataprep.encoding.objects import as_table

            records = encode_table(conversion, as_table(value), split, {})
            leave_breadcrumb(None)
            if self.writes:
                self._write_waiting()
                if trace := conversion.output.trace:
                    trace.is_lost = True
                conversion.output.write_batch(self._span(), split, records, one_to_one=False)
            return
        serialized = conversion.output.serialize(value, split)
        if self.writes:
            self._waiting.append((self._span()[1], serialized))
            self._waiting_bytes += len(serialized[0])
            if len(self._waiting) >= _RECORDS_PER_WRITE or self._waiting_bytes >= _BYTES_PER_WRITE:
                leave_breadcrumb(None)
                self._write_waiting()

    def _write_waiting(self) -> None:
        if self._waiting:
            self._conversion.output.write_group(*self._span(), self._waiting)
            self._waiting, self._waiting_bytes = [], 0

    def _span(self) -> tuple[int, int]:
        return (self.taken[0], self.taken[-1]) if self.taken else (0, 0)


class _Crashed(BaseException):
    """Stands in for the crash or the hang that an earlier attempt met at this point."""
