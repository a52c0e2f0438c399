"""A source as its hook would convert it, for those who score data without keeping a dataset."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from dataprep.api import convert
from dataprep.summary import ConvertResult
from readers.datasets.dataset import DatasetReader
from readers.io import storage
from readers.io.drafts import Draft
from readers.registry import Source


class HookedReader(DatasetReader):
    """The hook's records, in the source's order. Other processes can open its `folder` too.

    `conversion` counts the inputs, and those for which the hook gave no record.
    """

    def __init__(self, folder: str, conversion: ConvertResult) -> None:
        super().__init__(folder)
        self.folder, self.conversion = folder, conversion


@contextlib.contextmanager
def hooked_reader(
    source: Source,
    hook: str | os.PathLike[str] | Callable[..., Any],
    *,
    scratch: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Iterator[HookedReader]:
    """Run the hook on all workers, and hold its records under `scratch` for the block.

    A reader must tell its record counts and its schema before it is read, and only the hook's last
    record settles those. `options` are those of `convert`.
    """
    parent = storage.normalize(scratch or tempfile.gettempdir())
    with Draft(parent, "dataprep-hooked") as draft:
        try:
            result = convert(source, folder := draft.new_path(), hook=hook, sync=False, **options)
            yield HookedReader(folder, result)
        except BaseException as error:
            error.__notes__ = [n for n in getattr(error, "__notes__", ()) if "resumes" not in n]
            raise
