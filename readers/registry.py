"""Opens a source with the reader that its name, its URL scheme or its files call for."""

from __future__ import annotations

import inspect
import os
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, cast

from readers.base import Metadata, Paths, Reader, Task, check_reader_options
from readers.errors import DataprepError
from readers.io import storage
from readers.io.access import Access
from readers.io.numbering import check_named_files, check_numbering
from readers.io.sources import expand_braces, expand_sources, source_list
from readers.options import parse_flag
from readers.tables import TABLE_READERS

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "dataprep.readers"
# Any of these says that a `.txt` file is a table.
_CSV_OPTIONS = ("delimiter", "header", "names", "skip_rows", "quote", "types", "decimal", "ragged")

Source = Paths | Reader


class ReaderLike(Protocol):
    """Any object with the two methods that a `Reader` must have, such as an ElasticDL reader."""

    def create_shards(self) -> dict[str, tuple[int, int]]: ...

    def read_records(self, task: Task) -> Iterable[Any]: ...


ReaderFactory = Callable[..., ReaderLike]

_factories: dict[str, str | ReaderFactory] = {
    "dataset": "readers.datasets.dataset:DatasetReader",
    "tar": "readers.files.archive:TarReader",
    "zip": "readers.files.archive:ZipReader",
    "folder": "readers.files.folder:FolderReader",
    **TABLE_READERS,
    "delta": "readers.tables.lakehouse.delta:DeltaReader",
    "iceberg": "readers.tables.lakehouse.iceberg:IcebergReader",
    "odps": "readers.odps:OdpsReader",
}


def register_reader(name: str, factory: ReaderFactory) -> None:
    """Add a reader to this process, or replace the one of the same name.

    To make a reader available to the command line, declare it as an entry point in the group
    `dataprep.readers` instead.

    Args:
        name: The value of `open_reader`'s `reader`, and the scheme of URLs that choose this reader.
        factory: A class or function that is called as `factory(uri, **options)`. It returns a
            `Reader`, or any object with `create_shards` and `read_records`.

    Example:
        >>> import readers
        >>> class Letters(readers.Reader):
        ...     def __init__(self, uri):
        ...         self.text = uri.removeprefix("letters://")
        ...
        ...     def create_shards(self):
        ...         return {"text": (0, len(self.text))}
        ...
        ...     def read_records(self, task):
        ...         return [letter.encode() for letter in self.text[task.start : task.end]]
        >>> readers.register_reader("letters", Letters)
        >>> readers.open_reader("letters://abc").tasks()
        [Task(shard_name='text', start=0, end=3)]
    """
    _factories[name] = factory


def open_reader(
    uri: Source,
    *,
    reader: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
    **options: Any,
) -> Reader:
    """Open a source of data: a dataset, archives, a folder of files, a table, or a plugin's URL.

    The storage and cache settings hold for the source's whole bucket, in this process and in any
    that gets a pickled copy, for as long as the reader is open.

    Args:
        uri: A path, glob or URL, or a list of them that are all of one kind. It may also be an open
            reader, or any object with `create_shards` and `read_records`.
        reader: The name of the reader to use, such as "csv" or "folder". By default it is chosen
            from the URL's scheme, or from the files' names and first bytes.
        storage_options: Options for the client of the store that holds the source.
        cache_dir: A folder on this machine in which to keep the remote data that is read.
        cache_size: The most that the cache holds, in bytes or as text such as "20GB".
        **options: The reader's own options, such as `columns` or `split`. docs/sources.md and
            docs/tables.md list them.

    Returns:
        A `Reader` of the source.

    Raises:
        DataprepError: If the source is missing, mixes several kinds of data or is in a format that
            no reader reads, or if the reader or one of its options is unknown.

    Example:
        >>> import pathlib, readers
        >>> _ = pathlib.Path("pets.csv").write_text("name,age\\nTom,3\\nRex,5\\n")
        >>> reader = readers.open_reader("pets.csv", columns=["age"])
        >>> [row for task in reader.tasks() for row in reader.read_records(task)]
        [{'age': 3}, {'age': 5}]
    """
    return _open(uri, False, reader, storage_options, cache_dir, cache_size, **options)


def open_for_file_hook(uri: Source, **options: Any) -> Reader:
    """Open a source for a hook that takes `(file_object, filename)`, and so reads any format."""
    return _open(uri, True, **options)


def read_as(reader: Reader) -> str:
    """Say what a source was taken for, such as "files in 3 tars" or "CSV in 1 zip"."""
    return reader._read_as()


def _open(
    uri: Source,
    for_file_hook: bool,
    /,
    reader: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
    **options: Any,
) -> Reader:
    if callable(getattr(uri, "read_records", None)):  # A DataFrame may take any name for a column.
        if reader or options or storage_options or cache_dir or cache_size:
            raise DataprepError("Reader options apply to a path or URL, not to an open reader.")
        return _as_reader(cast(ReaderLike, uri))
    uris = source_list(uri)
    scheme_reader = _reader_of_scheme(uris[0])
    cache = None
    if cache_dir is not None or cache_size is not None:
        from readers.io.cache import open_cache

        cache = open_cache(cache_dir, cache_size)
    # A plugin's URL is no file's, and may hold what the stores refuse, such as a password.
    is_plugin = scheme_reader or (reader and reader not in _built_in_names())
    uris = uris if is_plugin else expand_braces(uris)
    is_stored = not is_plugin or storage_options or cache
    access = Access(uris if is_stored else (), storage_options or {}, cache)
    source: Paths = uris[0] if len(uris) == 1 else uris
    name = reader or scheme_reader
    if name in (None, "dataset") and len(uris) == 1 and options.keys() <= {"split", "columns"}:
        from readers.datasets.shortcut import find_dataset

        if found := find_dataset(storage.normalize(uris[0])):
            name, source = "dataset", found
    name = name or _detect(uris, for_file_hook, options)
    factory = _load_factory(name)
    # A plugin that declares options of these names gets them too.
    own = {"storage_options": storage_options, "cache_dir": cache_dir, "cache_size": cache_size}
    taken = inspect.signature(factory).parameters
    options |= {key: value for key, value in own.items() if key in taken and value is not None}
    # Every reader serves all splits if it has no way to choose one.
    if wants_all := options.get("split") == "all" and "split" not in taken:
        del options["split"]
    check_reader_options(name, factory, options)
    opened = _as_reader(factory(source, **options))
    if not (reader or scheme_reader or for_file_hook) and hasattr(opened, "is_strict"):
        opened.is_strict = True
    if not (reader or scheme_reader) and hasattr(opened, "input_files"):
        opened.input_files()  # A missing file is refused on opening.
    if wants_all:
        vars(opened)["serves_all_splits"] = True
    if access.urls:
        vars(opened)["_access"] = access
    return opened


def _built_in_names() -> list[str]:
    from readers.formats.table import FORMATS

    return [*FORMATS, *(name for name, made in _factories.items() if isinstance(made, str))]


def _plugins() -> dict[str, EntryPoint]:
    """Return the entry points of the installed reader plugins by name, without importing them."""
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


def _reader_of_scheme(uri: str) -> str | None:
    """Return the scheme of a URL if a reader has that name, or else None."""
    scheme, is_url, _ = uri.partition("://")
    return scheme if is_url and (scheme in _factories or scheme in _plugins()) else None


def _detect(uris: list[str], for_file_hook: bool, options: Mapping[str, Any]) -> str:
    """Return the name of the reader for these paths, and check that no numbered file is missing."""
    from readers.datasets.versions import parse_version
    from readers.detect import SourceUse, detect_reader
    from readers.inventory.scanning import FileSelection
    from readers.inventory.table_logs import reader_of_table

    if any(parse_version(storage.normalize(uri)) for uri in uris):
        return "dataset"
    selection = FileSelection.parse(
        **{k: v for k, v in options.items() if hasattr(FileSelection, k)}
    )
    are_samples = parse_flag("group_by_key", options.get("group_by_key", False))
    wanted = SourceUse.WHOLE_FILES if for_file_hook else SourceUse.ANYTHING
    if selection.nested or are_samples or options.get("annotations"):
        wanted = SourceUse.FILES
    elif wanted is SourceUse.ANYTHING and not options.keys().isdisjoint(_CSV_OPTIONS):
        wanted = SourceUse.COLUMNS
    paths = expand_sources(uris)
    if table := reader_of_table(paths[0]):
        return table
    if partition := options.get("partition"):
        from readers.tables.folders import PartitionFolders
        from readers.tables.partitions import PartitionFilter

        folders = PartitionFolders(paths, PartitionFilter(partition))
        inside = [path for path in paths if not folders.leaves_out(path)]
        name = detect_reader(inside or paths, wanted, selection, folders.walk)
    else:
        name = detect_reader(paths, wanted, selection)
    if name != "folder":
        named = set(paths)
        patterns = [uri for uri in map(storage.normalize, uris) if uri not in named]
        for pattern in patterns:
            check_numbering(paths, pattern)
        if not patterns:
            check_named_files(paths, name)
    return name


def _load_factory(name: str) -> ReaderFactory:
    """Import and return the class or function that opens the reader called `name`."""
    from readers.formats.table import FORMATS

    if name in _factories:
        factory = _factories[name]
        return pkgutil.resolve_name(factory) if isinstance(factory, str) else factory
    if name in FORMATS:
        from readers.datasets.dataset import format_reader

        return format_reader(name)
    plugins = _plugins()
    if name not in plugins:
        known = ", ".join(sorted({*_factories, *FORMATS, *plugins}))
        raise DataprepError(f"There is no reader named {name!r}. The readers are: {known}.")
    try:
        return plugins[name].load()
    except ImportError as error:
        raise DataprepError(f"The reader plugin {name!r} can't be imported: {error}") from error


class _ForeignReader(Reader):
    """A `Reader` around an object with only `create_shards` and `read_records`, as ElasticDL's."""

    def __init__(self, inner: ReaderLike) -> None:
        self._inner = inner

    def create_shards(self) -> dict[str, tuple[int, int]]:
        return self._inner.create_shards()

    def read_records(self, task: Task) -> Iterable[Any]:
        return self._inner.read_records(task)

    @property
    def metadata(self) -> Metadata:
        theirs = getattr(self._inner, "metadata", None)
        if isinstance(theirs, Metadata):
            return theirs
        return Metadata(*(getattr(theirs, key, None) for key in ("column_names", "column_dtypes")))

    def _read_as(self) -> str:
        return f"{type(self._inner).__module__}:{type(self._inner).__name__}"


def _as_reader(reader: ReaderLike) -> Reader:
    return reader if isinstance(reader, Reader) else _ForeignReader(reader)
