"""What the launching process hands to its workers: the options, the open data and the code."""

from __future__ import annotations

import contextlib
import logging
import os
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dataprep.runtime.userfile import Bundle
from readers.base import Reader
from readers.errors import DataprepError
from readers.io import storage
from readers.registry import Source, open_reader
from trainer.data.windows import count_records
from trainer.options import Options

_TRAINING_SPLITS = ("train", "training")
_VALIDATION_SPLITS = ("val", "valid", "validation", "eval", "dev")
log = logging.getLogger("dataprep")


@dataclass(frozen=True)
class Job:
    """bundle: the model file with its siblings, for workers on other machines.
    token: a file that the launcher made in the output folder, which the chief must see too."""

    options: Any
    data: Reader
    eval_data: Reader | None = None
    bundle: Bundle | None = None
    token: Path | None = None

    @contextlib.contextmanager
    def model_path(self) -> Iterator[str]:
        if self.bundle is None:
            yield self.options.model
            return
        # An executor's working folder is cleaned by Spark even when this process is killed.
        scratch = os.environ.get("SPARK_LOCAL_DIRS", "").partition(",")[0] or None
        with tempfile.TemporaryDirectory(prefix="dataprep-model-", dir=scratch) as folder:
            yield str(self.bundle.unpack(folder))

    def check_output_is_shared(self) -> None:
        if self.token is not None and not self.token.exists():
            raise DataprepError(
                f"The workers don't see the driver's {self.token.parent}, so the checkpoints "
                "would be lost. Choose an --output on a file system that every machine mounts."
            )


@contextlib.contextmanager
def token_in(folder: Path) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    token = folder / f".launched-{uuid.uuid4().hex}"
    token.touch()
    try:
        yield token
    finally:
        token.unlink(missing_ok=True)


def open_data(source: Source, options: Options) -> Reader:
    reader = open_reader(source, **({} if _is_open(source) else options.reader_options))
    if not count_records(reader.create_shards()):
        raise DataprepError(f"{_name(source)} has no records. Check the source.")
    for reason, count in reader.skipped.items():
        log.info("%s: skipped %s: %d.", _name(source), reason, count)
    return reader


def open_for_scoring(source: Source, options: Options) -> Reader:
    reader = open_data(source, options)
    if len(_splits(reader)) > 1:
        raise _name_a_split(source, reader)
    return reader


def open_for_training(
    source: Source, eval_source: Source | None, options: Options
) -> tuple[Reader, Reader | None]:
    """The training and the evaluation data. A split dataset gives its own splits for both."""
    reader = open_data(source, options)
    if len(splits := _splits(reader)) > 1:
        training = next((name for name in _TRAINING_SPLITS if name in splits), None)
        if training is None or not isinstance(source, str | os.PathLike):
            raise _name_a_split(source, reader)
        root = storage.normalize(source)
        log.info("Training on the split %r of %s.", training, root)
        reader = open_data(storage.join(root, training), options)
        validation = next((name for name in _VALIDATION_SPLITS if name in splits), None)
        if eval_source is None and validation is not None:
            log.info("Evaluating on its split %r.", validation)
            eval_source = storage.join(root, validation)
    return reader, None if eval_source is None else open_for_scoring(eval_source, options)


def _splits(reader: Reader) -> list[str]:
    return list(dict.fromkeys(getattr(reader, "splits", ())))


def _name_a_split(source: Source, reader: Reader) -> DataprepError:
    splits = _splits(reader)
    return DataprepError(
        f"{_name(source)} has the splits {', '.join(splits)}, which must not be mixed. "
        f"Name the folder of one, such as DATASET/{splits[-1]}."
    )


def _is_open(source: Source) -> bool:
    return hasattr(source, "read_records")


def _name(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source).partition("?")[0]
    return "The data"
