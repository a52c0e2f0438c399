"""Serves stored data as tasks, to any framework.

Start with `open_reader`, which returns a `Reader` for a path or URL. The public names are those in
`__all__` and the modules `odps`, `recordio`, `tfrecord`, `tensorflow`, `torch` and `testing`.
pyodps, TensorFlow and PyTorch are imported only by the module that adapts to each.

The rest is internal. It forms layers, each of which imports only those below it:

    loading                 epoch order and decoding, shared by the framework adapters
    registry, detect        which reader a source needs
    datasets, files, odps   the readers of shards, of whole files and of ODPS tables
    tables                  the readers of table files, and the base of all table readers
    inventory               which files a source holds, and how to open them
    formats, examples       the bytes of shards, and of the Examples in them
    base, migrations        the reader interface; formats that earlier releases stored
    io, arrow, schema       stores; operations on Arrow arrays; descriptions of features
"""

from typing import TYPE_CHECKING

from readers.base import Metadata, Reader, Task
from readers.errors import CorruptDataError, DataprepError
from readers.lazy import lazy_exports
from readers.registry import open_reader, register_reader
from readers.schema import Feature

if TYPE_CHECKING:
    from readers.loading.access import RandomAccess
    from readers.loading.arrow import to_arrow
    from readers.loading.task_queue import Assignment, TaskQueue

__all__ = [
    "Assignment",
    "CorruptDataError",
    "DataprepError",
    "Feature",
    "Metadata",
    "RandomAccess",
    "Reader",
    "Task",
    "TaskQueue",
    "open_reader",
    "register_reader",
    "to_arrow",
]

_PUBLIC_MODULES = ("recordio", "tensorflow", "testing", "tfrecord", "torch")

__getattr__ = lazy_exports(
    __name__,
    {
        "Assignment": "loading.task_queue",
        "RandomAccess": "loading.access",
        "TaskQueue": "loading.task_queue",
        "to_arrow": "loading.arrow",
    }
    | {name: name for name in _PUBLIC_MODULES},
)
