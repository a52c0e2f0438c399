"""The task function, which both engines run: read, prepare, encode, write."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

from dataprep.encoding.rows import RowEncoder, describe_example
from dataprep.execute.hooks import Hook
from dataprep.execute.rejection import ErrorPolicy
from dataprep.execute.splitting import Splitter
from dataprep.plan.job import Job, Piece, TaskResult
from dataprep.runtime.breadcrumb import leave_breadcrumb
from dataprep.runtime.userfile import UserCodeError, user_error
from dataprep.write.parts import PartWriter, ShufflingWriter, Writer
from readers.arrow.buffers import number_array
from readers.base import Task, check_count
from readers.errors import DataprepError, UnreadableFileError
from readers.files.base import Item, Loader, file_row
from readers.files.samples import Sample
from readers.formats.blocks import check_record_size
from readers.io import storage

if TYPE_CHECKING:
    import pyarrow as pa

_RETURNS = "bytes, an Example, a dict of values, None, or a list or generator of those"
_SINGLE = (dict, bytes)  # The usual results, which need no further look.


def convert_piece(job: Job, piece: Piece) -> TaskResult:
    with Conversion(job, piece) as conversion:
        if job.loader is not None:
            with contextlib.closing(job.loader()) as loader:
                for item in cast("list[Item]", piece.content):
                    conversion.add_file(item, loader)
        else:
            assert job.reader is not None
            for task in cast("list[Task]", piece.content):
                count = 0
                for batch in job.reader.read_batches(task):
                    conversion.add_batch(batch, task.shard_name, task.start + count)
                    count += len(batch)
                check_count(task, count)
        result = conversion.finish()
    result.save(job.folder)
    return result


class Conversion:
    """One attempt at one piece. Leaving it by an error removes what it wrote."""

    def __init__(self, job: Job, piece: Piece) -> None:
        if not storage.is_remote(job.folder) and not storage.is_folder(job.folder):
            raise DataprepError(
                f"A worker can't see {job.folder}. Write to storage that all machines share."
            )
        options = job.options
        self._job = job
        self._result = TaskResult(piece.name)
        self._policy = ErrorPolicy(options)
        self._encoder = RowEncoder(options.exact)
        self._splitter = Splitter(options.split, options.split_key) if options.split else None
        self._crashes = dict(piece.crashes)
        self._place = 0
        memory = options.shuffle_memory / len(options.sides)
        self._writers: list[Writer] = [
            ShufflingWriter(job, piece.name, split, (0, side, piece.number), memory)
            if options.shuffle
            else PartWriter(job, piece.name, split)
            for side, split in enumerate(options.sides)
        ]

    def __enter__(self) -> Conversion:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            for writer in self._writers:
                writer.discard()

    def finish(self) -> TaskResult:
        self._result.parts = [part for writer in self._writers for part in writer.finish()]
        self._result.rejected = self._policy.rejected
        self._result.schema = self._encoder.schema
        self._result.narrowed = list(self._encoder.narrowed)
        return self._result

    def add_file(self, item: Item, loader: Loader) -> None:
        writer = self._writers[self._splitter.of_name(item.name) if self._splitter else 0]
        hook = self._job.hook_for("samples" if isinstance(item, Sample) else "files")
        try:
            data: Any = loader.load_sample(item) if isinstance(item, Sample) else loader.load(item)
        except UnreadableFileError as error:
            self._policy.reject(item.name, error)
            return
        if isinstance(item, Sample):
            arguments: tuple[Any, ...] = (data,)
        elif hook is None:
            arguments = (file_row(item, data, self._job.labels),)
        else:
            arguments = (io.BytesIO(data), item.name)
        self._add_input(item.name, hook, arguments, writer)

    def add_batch(self, batch: pa.Array | pa.RecordBatch, source: str, first: int) -> None:
        """Rows or records of `source`, of which the first has the number `first`."""
        import numpy as np

        if not len(batch):
            return
        rows = np.arange(len(batch))
        sides = self._splitter.of_batch(batch) if self._splitter else None
        for side, writer in enumerate(self._writers):
            chosen = rows if sides is None else rows[sides == side]
            mine = batch if sides is None else batch.take(number_array(chosen))
            if len(mine):
                self._add_rows(mine, source, chosen + first, writer)

    def _add_rows(self, batch: Any, source: str, numbers: Any, writer: Writer) -> None:
        is_table = hasattr(batch, "schema")
        hook = self._job.hook_for("rows" if is_table else "records")
        if hook is not None and not hook.takes_batches:
            noun = "row" if is_table else "record"
            for start in range(0, len(batch), 1024):
                values = batch.slice(start, 1024).to_pylist()
                for number, value in zip(numbers[start:], values, strict=False):
                    self._add_input(f"{source} {noun} {number}", hook, (value,), writer)
        elif is_table:
            self._add_table(batch, source, numbers, hook, writer)
        else:
            assert self._job.reader is not None
            if (schema := self._job.reader.metadata.schema) is None:
                self._result.opaque = True
            else:
                self._encoder.schema = schema
            writer.write_batch(batch)
            self._result.converted += len(batch)

    def _add_table(
        self, batch: pa.RecordBatch, source: str, numbers: Any, hook: Hook | None, writer: Writer
    ) -> None:
        """A batch that stays columnar. To skip only the rows at fault, a failure halves it."""
        from dataprep.encoding.columns import encode_batch

        one = len(batch) == 1
        name = (
            f"{source} row {numbers[0]}" if one else f"{source} rows {numbers[0]} to {numbers[-1]}"
        )
        try:
            self._enter_user_code(name)
            prepared = batch if hook is None else _as_batch(_call(hook, (batch,), name))
            encoded = (
                None if prepared is None else encode_batch(prepared, exact=self._job.options.exact)
            )
        except DataprepError as error:
            self._leave_user_code()
            if self._policy.skips and not one:
                half = len(batch) // 2
                self._add_table(batch[:half], source, numbers[:half], hook, writer)
                self._add_table(batch[half:], source, numbers[half:], hook, writer)
                return
            if hook is None and hasattr(error, "row"):
                name = f"{source} row {numbers[error.row]}"
            self._policy.reject(name, _named(error, name))
            return
        self._leave_user_code()
        count = 0 if encoded is None else len(encoded.records)
        if encoded is not None and count:
            try:
                self._encoder.keep_schema(encoded.schema)
            except DataprepError as error:
                raise _named(error, name) from None
            writer.write_batch(encoded.records)
        self._result.converted += min(count, len(batch))
        self._result.dropped += max(len(batch) - count, 0)

    def _enter_user_code(self, name: str) -> None:
        if self._place in self._crashes:
            how = self._crashes[self._place]
            raise UserCodeError(f"The hook crashed its process on {name}, twice: it {how}.")
        leave_breadcrumb(self._place)

    def _leave_user_code(self) -> None:
        leave_breadcrumb(None)
        self._place += 1

    def _add_input(
        self, name: str, hook: Hook | None, arguments: tuple[Any, ...], writer: Writer
    ) -> None:
        count = 0
        try:
            self._enter_user_code(name)
            result = arguments[0] if hook is None else _call(hook, arguments, name)
            records: Iterable[Any]
            if type(result) in _SINGLE:
                records = (self._serialize(result),)
            else:
                records = map(self._serialize, _outputs(result, name))
                if self._policy.skips:  # An input that fails midway must leave nothing behind.
                    records = list(records)
            for record, features in records:
                if features is None:
                    self._result.opaque = True
                else:
                    self._encoder.keep(features)
                writer.write(record)
                count += 1
        except DataprepError as error:
            self._policy.reject(name, _named(error, name))
        else:
            self._result.converted += count > 0
            self._result.dropped += count == 0
        self._leave_user_code()

    def _serialize(self, output: Any) -> tuple[bytes, Any]:
        """A hook's output as a record, and its features where we can know them."""
        features: Any = None
        if type(output) is dict or isinstance(output, Mapping):
            record, features = self._encoder.encode(output)
        elif isinstance(output, bytes | bytearray | memoryview):
            record = bytes(output)
        elif hasattr(output, "SerializeToString"):
            record = output.SerializeToString(deterministic=True)
            if output.DESCRIPTOR.name == "Example":
                features = describe_example(output)
        else:
            raise DataprepError(
                f"The hook gave a {type(output).__name__}. It must give {_RETURNS}."
            )
        check_record_size(len(record))
        return record, features


def _call(hook: Hook, arguments: tuple[Any, ...], name: str) -> Any:
    try:
        return hook.function(*arguments)
    except (Exception, SystemExit) as error:
        raise user_error(f"{hook.name} failed on {name}", error) from error


def _outputs(result: Any, name: str) -> Iterable[Any]:
    if isinstance(result, list | tuple | Iterator):
        return _each(result, name)
    return () if result is None else (result,)


def _each(results: Iterable[Any], name: str) -> Iterator[Any]:
    try:
        yield from (output for output in results if output is not None)
    except (Exception, SystemExit) as error:
        raise user_error(f"The hook failed on {name}", error) from error


def _as_batch(result: Any) -> pa.RecordBatch | pa.Table | None:
    import pyarrow as pa

    if result is None or isinstance(result, pa.RecordBatch | pa.Table):
        return result
    try:
        if hasattr(result, "iloc"):
            return pa.Table.from_pandas(result, preserve_index=False)
        return pa.table(result)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise DataprepError(
            f"prepare_batch gave a {type(result).__name__} that is not a table ({error}). "
            "It must give a RecordBatch, a Table, a DataFrame, a dict of columns, or None."
        ) from None


def _named(error: DataprepError, name: str) -> DataprepError:
    if not isinstance(error, UserCodeError):
        error.args = (f"{name}: {error}",)
    return error
