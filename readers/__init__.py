"""Serves stored data as tasks, to any framework.

This package owns `Task`, the reader interface and registry, the byte formats, the manifest, the
built-in readers and the framework adapters. It imports pyodps, TensorFlow or PyTorch only in the
module that adapts to each. The public names are those below; other modules are internal.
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
