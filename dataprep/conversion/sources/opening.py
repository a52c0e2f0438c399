"""Opens what the user named. This is the one place that asks which kind of reader it is."""

from __future__ import annotations

import glob
import os
from collections.abc import Mapping
from typing import Any

from dataprep.conversion.request import Request
from dataprep.conversion.sources.base import IN_MEMORY, Source
from dataprep.conversion.sources.files import FileSource
from dataprep.conversion.sources.logged import LoggedSource, LoggedTable
from dataprep.conversion.sources.ranges import DatasetSource, RangeSource, TableFiles, TableSource
from dataprep.conversion.sources.reading import ReaderSource
from dataprep.conversion.sources.unfinished import check_no_local_copy, check_no_writer
from readers import registry
from readers.base import Reader
from readers.datasets.dataset import DatasetReader
from readers.datasets.versions import without_version
from readers.errors import DataprepError, SourceMissingError, UsageError
from readers.files.base import FileReader
from readers.io import storage
from readers.io.sources import expand_braces, source_list

_SOURCES: dict[type, type[ReaderSource]] = {
    FileReader: FileSource,
    LoggedTable: LoggedSource,
    TableFiles: TableSource,
    DatasetReader: DatasetSource,
    object: RangeSource,
}


def open_source(
    given: registry.Source, reader_options: Mapping[str, Any], request: Request
) -> Source:
    """Open and fingerprint a path, glob or URL, a list of those, a reader, or an Arrow stream."""
    if _is_stream(given):
        from dataprep.conversion.sources.streams import StreamSource

        return StreamSource(given, reader_options, request)
    takes_files = request.hook and request.hook.takes_files(request.options)
    opener = registry.open_for_file_hook if takes_files else registry.open_reader
    try:
        reader = opener(given, **reader_options)
        source = _as_source(reader, given, reader_options, request)
    except DataprepError as error:
        if request.options.update and isinstance(error, SourceMissingError):
            check_no_writer(request.source_names)  # Its files may only be out of sight.
        if not isinstance(error, UsageError):  # A partial copy may be what no reader could take.
            check_no_local_copy(request.source_names)
        raise
    source.check_whole()
    if request.options.update:
        source.check_finished()
    return source


def _as_source(
    reader: Reader, given: registry.Source, reader_options: Mapping[str, Any], request: Request
) -> ReaderSource:
    is_callers = hasattr(given, "read_records")
    if request.options.limit and reader is not given:  # The caller's may be read again.
        reader.expect_at_most(request.options.limit)
    return _source_type(reader)(reader, request, reader_options, is_callers=is_callers)


def name_sources(given: registry.Source) -> list[str]:
    """Return the names of what the user gave, with files by their whole paths."""
    if _is_stream(given):
        return [IN_MEMORY]
    if hasattr(given, "read_records"):
        return _source_type(given).name_reader(given)
    return [
        storage.normalize(one)
        if "://" not in one
        and (glob.has_magic(one) or os.path.exists(os.path.expanduser(without_version(one))))
        else one.rstrip("/")
        for named in source_list(given)
        for one in ([named] if "://" in named else expand_braces([named]))
    ]


def check_source(given: object) -> None:
    """Refuse, with the way to make one, an object that is no source."""
    names = given if isinstance(given, list | tuple) else [given]
    others = [one for one in names if not isinstance(one, str | os.PathLike)]
    if not others or _is_stream(given) or hasattr(given, "read_records"):
        return
    kind = type(others[0]).__name__
    if hasattr(given, "collect"):
        remedy = "Call its collect() first."
    elif _is_stream(others[0]):
        remedy = "Join the tables first, or convert each with append=True."
    else:
        remedy = "Make a table with pyarrow.table(columns) or pyarrow.Table.from_pylist(rows)."
    raise UsageError(
        "A source is a path or URL, a list of those, a reader, a Spark DataFrame, or a table with "
        f"__arrow_c_stream__ (Arrow, pandas, Polars); got {'a list of ' * (names is given)}{kind}. "
        f"{remedy}"
    )


def _is_stream(given: object) -> bool:
    return hasattr(type(given), "__arrow_c_stream__")


def _source_type(reader: object) -> type[ReaderSource]:
    return next(source for kind, source in _SOURCES.items() if isinstance(reader, kind))
