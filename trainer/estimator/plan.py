"""One call of an Estimator, as its workers get it."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cloudpickle

from readers.base import Reader
from readers.errors import DataprepError
from trainer.estimator.chunks import Chunk
from trainer.estimator.columns import Columns
from trainer.estimator.state import State

Config = dict[str, Any]

# With no checkpoints inside a call, a restart does the whole call again.
RESTARTS = 3


class ReaderData(NamedTuple):
    reader: Reader
    columns: Columns
    dataset_fn: Callable[..., Any] | None


class CreatorData(NamedTuple):
    creator: Callable[[Config], Any]
    config: Config


class Spool(NamedTuple):
    """A worker's share of Spark's data: pickled chunks in a private file that its task wrote.

    `sample` is the first example of all the data, since a share may be empty.
    """

    path: str
    offsets: list[int]
    sample: Chunk | None

    def read(self, numbers: Sequence[int]) -> Iterator[Chunk]:
        with open(self.path, "rb") as file:
            for number in numbers:
                file.seek(self.offsets[number])
                yield pickle.load(file)


class SparkData(NamedTuple):
    """The data itself stays behind: it reaches a worker as a `Spool`."""

    columns: Columns
    spool: Spool | None = None


Data = ReaderData | CreatorData | SparkData


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`data` is by role, "training" or "evaluation" or "prediction"; so is `steps`."""

    model_creator: Callable[[Config], Any]
    compile_args_creator: Callable[[Config], dict[str, Any]] | None
    config: Config
    state: State | None
    seed: int
    verbose: bool
    batch_size: int = 32
    epochs: int = 0
    shuffle: bool = False
    callbacks: Sequence[Any] = ()
    data: dict[str, Data] = field(default_factory=dict)
    steps: dict[str, int | None] = field(default_factory=dict)

    @property
    def epochs_done(self) -> int:
        return self.state.epochs if self.state else 0

    def pack(self) -> Packed:
        try:
            return Packed(sys.path, cloudpickle.dumps(self))
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise DataprepError(
                f"The creators, config and callbacks can't be sent to the workers: {error}. "
                "Make models, datasets and open files inside the creators, not outside them."
            ) from error


class Packed(NamedTuple):
    """A plan that a Spark task can pass on without importing what the plan needs."""

    path: list[str]
    content: bytes

    def unpack(self) -> Plan:
        # The creators' module may lie beside the caller's script.
        sys.path += [folder for folder in self.path if folder not in sys.path]
        return pickle.loads(self.content)


class Outcome(NamedTuple):
    metrics: dict[str, Any]
    state: State | None = None
