"""One call of an Estimator, as its workers get it."""

from __future__ import annotations

import contextlib
import logging
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import cloudpickle

from readers.base import Reader
from readers.errors import DataprepError
from trainer.estimator.chunks import Chunk
from trainer.estimator.columns import Columns
from trainer.estimator.state import State
from trainer.randomness import preserving_random_state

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


def work(payload: tuple[Packed, dict[str, Spool]], group: Any, progress: Any) -> Outcome:
    """What each launched worker runs."""
    from trainer.estimator.worker import carry_out

    packed, spools = payload
    plan = packed.unpack()
    spooled = {role: SparkData(one.columns, spools[role]) for role, one in _on_spark(plan)}
    with _logging(plan.verbose):
        return carry_out(replace(plan, data=plan.data | spooled), group)


def _on_spark(plan: Plan) -> list[tuple[str, SparkData]]:
    return [(role, one) for role, one in plan.data.items() if isinstance(one, SparkData)]


def work_here(plan: Plan) -> Outcome:
    """One worker needs no process of its own, which would spend seconds on imports."""
    from trainer.distribute.group import Group
    from trainer.estimator.worker import carry_out

    with _logging(plan.verbose):
        return carry_out(plan, Group())


as_a_guest = preserving_random_state


@contextlib.contextmanager
def _logging(verbose: bool) -> Iterator[None]:
    log = logging.getLogger("dataprep")
    level, handler = log.level, logging.StreamHandler()
    log.setLevel(logging.INFO if verbose else logging.WARNING)
    if not log.hasHandlers():
        log.addHandler(handler)
    try:
        yield
    finally:
        log.setLevel(level)
        log.removeHandler(handler)
