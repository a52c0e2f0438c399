"""Reads CSV files as `XShards` of pandas DataFrames."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from readers.errors import DataprepError, require
from readers.io import storage
from trainer.estimator import XShards
from trainer.orca import OrcaContext

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["read_csv"]

_Path = str | os.PathLike[str]


def read_csv(file_path: _Path | Sequence[_Path], **options: Any) -> XShards:
    r"""Read each CSV file as one shard, lazily, on Spark's executors.

    Args:
        file_path: A file, a folder or a pattern, or a list of those.
        **options: Arguments for `pandas.read_csv`.

    Returns:
        `XShards` with a pandas DataFrame for each file, in the natural order of the names.

    Raises:
        DataprepError: A path names no file.

    Example:
        >>> from pathlib import Path
        >>> from trainer.orca import stop_orca_context
        >>> from trainer.orca.data.pandas import read_csv
        >>> _ = Path("clicks.csv").write_text("user,item\n1,7\n2,9\n")
        >>> [shard["item"].tolist() for shard in read_csv("clicks.csv").collect()]
        [[7, 9]]
        >>> stop_orca_context()
    """
    given = [file_path] if isinstance(file_path, str | os.PathLike) else file_path
    files = [file for path in given for file in _files(storage.normalize(path))]
    if not files:
        raise DataprepError(f"{file_path} holds no files. Check the path.")

    def read(file: str) -> pd.DataFrame:
        return require("pandas", "spark").read_csv(file, **options)

    return XShards(OrcaContext.get_spark_context().parallelize(files, len(files)).map(read))


def _files(pattern: str) -> Iterator[str]:
    """Yield the files that a path names, less hidden ones such as Spark's `_SUCCESS`."""
    for path in storage.expand(pattern):
        if path != pattern and storage.is_hidden(storage.basename(path)):
            continue
        if storage.is_folder(path):
            found = (file.path for file in storage.walk(path))
            yield from (one for one in found if not storage.is_hidden(one[len(path) + 1 :]))
        else:
            yield path
