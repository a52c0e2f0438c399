"""Serves what a model file's `custom_data_reader` makes as one of our readers."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from dataprep.runtime.userfile import Bundle
from readers.base import Metadata, Reader, Task, digest
from readers.errors import DataprepError
from readers.inventory.split_folders import ALL, mixed_splits
from readers.registry import Source
from trainer.compat.readers import CoveredReader
from trainer.usercode import blame

ROLE = "custom_data_reader"
_FAILED = f"The {ROLE} failed"
# ElasticDL's readers cut their shards by this. Ours are cut again, so any size serves.
_RECORDS_PER_TASK = 4096


def open_custom(bundle: Bundle, origin: Source, options: Mapping[str, Any]) -> Reader:
    """Open `origin` with the model file's `custom_data_reader`, as one of our readers."""
    if not isinstance(origin, str | os.PathLike):
        raise DataprepError(f"{ROLE} takes one source, and several are given.")
    reader = _CustomReader(bundle, os.fspath(origin), options)
    methods = (getattr(type(reader.made), name) for name in ("create_shards", "read_records"))
    if all(method in vars(CoveredReader).values() for method in methods):
        return reader.made.inner
    return reader


class _CustomReader(Reader):
    """Wraps the user's reader, which needn't pickle: each process makes its own."""

    def __init__(self, bundle: Bundle, origin: str, options: Mapping[str, Any]) -> None:
        self._bundle, self._origin, self._options = bundle, origin, dict(options)
        self.serves_all_splits = options.get("split") == ALL
        with blame(_FAILED):
            shards = self.made.create_shards()
            # ElasticDL's last readers give a list of (name, start, count).
            if not isinstance(shards, Mapping):
                shards = {f"{name}\0{start}": (start, count) for name, start, count in shards}
            self._shards = {name: (int(at), int(count)) for name, (at, count) in shards.items()}
        self._metadata = self._describe()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "made"}

    @functools.cached_property
    def made(self) -> Any:
        make = getattr(self._bundle.load(), ROLE)
        with blame(_FAILED):
            made = make(self._origin, **{"records_per_task": _RECORDS_PER_TASK, **self._options})
        if not all(hasattr(made, name) for name in ("create_shards", "read_records")):
            raise DataprepError(
                f"{ROLE} must give an object with create_shards and read_records; "
                f"it gave a {type(made).__name__}."
            )
        return made

    def create_shards(self) -> dict[str, tuple[int, int]]:
        return self._shards

    def read_records(self, task: Task) -> Iterator[Any]:
        name = task.shard_name.partition("\0")[0]
        shard = SimpleNamespace(name=name, start=task.start, end=task.end, indices=None)
        theirs = SimpleNamespace(shard_name=name, start=task.start, end=task.end, shard=shard)
        with blame(_FAILED):
            for record in self.made.read_records(theirs):
                yield record.tolist() if isinstance(record, np.ndarray) else record

    @property
    def metadata(self) -> Metadata:
        return self._metadata

    def own_splits(self) -> list[str]:
        return mixed_splits(getattr(self.made, "inner", None))

    def fingerprint(self) -> str:
        inner = getattr(self.made, "inner", None)
        return digest([self._shards, isinstance(inner, Reader) and inner.fingerprint()])

    def _describe(self) -> Metadata:
        """Name the cells of rows that come as lists, by the reader's columns or by position."""
        tasks = (Task(name, at, at + 1) for name, (at, count) in self._shards.items() if count)
        first = next((record for task in tasks for record in self.read_records(task)), None)
        if not isinstance(first, list | tuple):
            return Metadata()
        names = getattr(getattr(self.made, "metadata", None), "column_names", None) or ()
        self.as_vector = all(isinstance(cell, int | float) for cell in first)
        return Metadata(list(names if len(names) == len(first) else map(str, range(len(first)))))
