"""What the launching process hands to its workers: the options, the open data and the code."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from dataprep.runtime.userfile import Bundle
from readers.base import Reader
from readers.errors import DataprepError
from readers.io import access, owned, storage
from trainer.model.starting import WarmStart
from trainer.options import ModelOptions
from trainer.store.card import Card

OptionsT = TypeVar("OptionsT", bound=ModelOptions, covariant=True)


@dataclass(frozen=True)
class ModelJob(Generic[OptionsT]):
    """One job of `train`, `evaluate` or `predict`, as each of its workers gets it.

    Attributes:
        card: What is known of the model before it is built, as from an earlier training.
        bundle: The model file and its siblings, for workers on other machines.
        token: A file that the launcher made in the output folder, which the chief must see too.
        start: The earlier model that a new training begins with.
        stores: The settings of the stores in use, which apply wherever the job is unpickled.
    """

    options: OptionsT
    data: Reader
    eval_data: Reader | None = None
    card: Card = field(default_factory=Card)
    bundle: Bundle | None = None
    token: str | None = None
    start: WarmStart | None = None
    stores: list[access.Access] = field(default_factory=access.live)

    def model_file(self) -> str:
        return str(self.options.model if self.bundle is None else self.bundle.locate())

    def data_paths(self) -> Iterator[str]:
        """Yield the names of the data's shards, which for files are their paths."""
        for reader in (self.data, self.eval_data):
            yield from reader.create_shards() if reader is not None else ()

    def check_output_is_shared(self) -> None:
        if self.token is not None and not storage.is_file(self.token):
            raise DataprepError(
                f"The workers don't see the driver's {storage.parent(self.token)}, so the "
                "checkpoints would be lost. Choose an --output in a store such as s3://, or on a "
                "file system that every machine mounts."
            )


@contextlib.contextmanager
def token_in(folder: str) -> Iterator[str]:
    storage.make_folder(folder)
    token = storage.join(folder, f".launched-{uuid.uuid4().hex}")
    storage.write_bytes(token, b"")
    try:
        yield token
    finally:
        owned.remove_files(folder, [storage.basename(token)])
