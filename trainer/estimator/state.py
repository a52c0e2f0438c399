"""What an Estimator has learnt, and its file: a zip of a header and a checkpoint's files."""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from readers.errors import DataprepError, check_version
from readers.io import storage

FORMAT_VERSION = 1
_HEADER = "estimator.json"


@dataclass(frozen=True)
class EstimatorState:
    """The files of a checkpoint, held in memory so that workers need no shared disk.

    Attributes:
        epochs: The number of epochs trained so far.
        features: The types and shapes with which to build a model that doesn't declare its input.
        files: The content of each file that `Learner.save` wrote, by name.
    """

    epochs: int
    features: Any
    files: dict[str, bytes] = field(repr=False)

    @contextlib.contextmanager
    def folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="dataprep-") as folder:
            for name, content in self.files.items():
                Path(folder, name).write_bytes(content)
            yield Path(folder)

    def save(self, path: str | os.PathLike[str]) -> None:
        target = storage.normalize(path)
        if storage.is_folder(target):
            raise DataprepError(f"{target} is a folder. Give a file's name.")
        header = {"version": FORMAT_VERSION, "epochs": self.epochs, "features": self.features}
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in {_HEADER: json.dumps(header).encode(), **self.files}.items():
                archive.writestr(name, content)
        if not storage.is_remote(target):
            storage.make_folder(storage.parent(target))
        storage.write_atomically(target, buffer.getvalue())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> EstimatorState:
        source = storage.normalize(path)
        if not storage.is_file(source):
            raise DataprepError(f"{source}: no such file. Give the path that `save` was given.")
        try:
            with zipfile.ZipFile(io.BytesIO(storage.read_bytes(source))) as archive:
                header = json.loads(archive.read(_HEADER))
                check_version(source, header["version"], FORMAT_VERSION)
                names = [name for name in archive.namelist() if name != _HEADER]
                if strange := [name for name in names if not re.fullmatch(r"\w[\w.-]*", name)]:
                    raise ValueError(f"it holds {strange[0]!r}")
                files = {name: archive.read(name) for name in names}
            return cls(int(header["epochs"]), header["features"], files)
        except (zipfile.BadZipFile, zlib.error, LookupError, ValueError, TypeError) as error:
            raise DataprepError(
                f"{source} is damaged, or was not written by Estimator.save: {error}. "
                "Restore it from a copy. To start from a Keras file, load it in model_creator."
            ) from None
