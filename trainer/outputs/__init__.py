"""Where predictions go: a Parquet or CSV file, an ODPS table, or the model file's processor.

The driver opens a destination, any process writes numbered parts to a copy of it, and the driver
commits once. Nothing here imports TensorFlow.
"""

from __future__ import annotations

import logging
import os

from readers.errors import DataprepError
from trainer.outputs.columns import Predicted
from trainer.outputs.destination import Destination, Written
from trainer.outputs.files import FileDestination
from trainer.outputs.processor import ProcessorDestination

__all__ = ["Destination", "Predicted", "Written", "open_destination"]


def open_destination(
    output: str | os.PathLike[str] | None, *, processor: type | None = None, overwrite: bool = False
) -> Destination:
    """Open the file or table that `output` names or, with no `output`, the `processor` class."""
    if output is None:
        if processor is None:
            raise DataprepError(
                "The predictions have nowhere to go. Give --output (a .parquet or .csv file, or "
                "odps://project/table), or define PredictionOutputsProcessor in the model file."
            )
        return ProcessorDestination(processor)
    if processor is not None:
        logging.getLogger("dataprep").info(
            "%s is not called, because --output is given.", processor.__name__
        )
    if os.fspath(output).startswith("odps://"):
        from trainer.outputs.odps import open_table

        return open_table(os.fspath(output), overwrite)
    return FileDestination(output, overwrite)
