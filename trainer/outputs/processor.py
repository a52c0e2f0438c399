"""Hands predictions to the model file's `PredictionOutputsProcessor`."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dataprep.runtime.userfile import user_error
from readers.errors import DataprepError
from trainer.outputs.columns import Outputs, Predicted
from trainer.outputs.destination import Destination, Written


class ProcessorDestination(Destination):
    """Calls `process(predictions, worker_id)` on one instance of the class in each process.

    What the user's code has done can't be taken back, so a part that is retried is seen twice.
    """

    def __init__(self, processor: type) -> None:
        if not isinstance(processor, type) or not callable(getattr(processor, "process", None)):
            raise DataprepError(
                "PredictionOutputsProcessor must be a class with a method "
                f"process(self, predictions, worker_id); got {processor!r}."
            )
        self._class: type | None = processor
        self._module, self._name = processor.__module__, processor.__qualname__
        self._instance: Any = None

    def __getstate__(self) -> dict[str, Any]:
        # A worker may unpickle this before it has loaded the model file.
        return vars(self) | {"_class": None, "_instance": None}

    def write_part(self, number: int, chunks: Iterable[Predicted], *, worker_id: int = 0) -> int:
        processor = self._class or getattr(importlib.import_module(self._module), self._name)
        rows = 0
        for chunk in chunks:
            if chunk.keys is not None:
                raise DataprepError(
                    f"{self._name}.process takes no key columns. "
                    "Give --output, or have the model return its keys."
                )
            try:
                if self._instance is None:
                    self._instance = processor()
                self._instance.process(_with_numpy_method(chunk.values), worker_id)
            except Exception as error:
                raise user_error(f"{self._name} failed", error) from error
            rows += len(chunk.named_arrays()[0][1])
        return rows

    def commit(self, numbers: Iterable[int]) -> Written:
        return Written(None)


class _Array(np.ndarray):
    """An array that also serves code written for a tensor, as ElasticDL's processors are."""

    def numpy(self) -> np.ndarray:
        return np.asarray(self)

    def __array_wrap__(
        self, array: np.ndarray, context: object = None, return_scalar: bool = False
    ) -> Any:
        return np.asarray(array)[()]


def _with_numpy_method(values: Outputs) -> Outputs:
    if isinstance(values, Mapping):
        return {name: _with_numpy_method(one) for name, one in values.items()}
    if isinstance(values, list | tuple):
        return type(values)(map(_with_numpy_method, values))
    return values.view(_Array)
