"""The interface of a stage."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from dataprep.conversion.job import Job, Part
from dataprep.conversion.parts import PartSink, PartWriter
from readers.schema import Schema

if TYPE_CHECKING:  # Workers import this module, and need none of the driver's.
    from dataprep.conversion.runner import TaskRunner


class StageContext(NamedTuple):
    """What a stage may use beside its parts and its own options.

    Attributes:
        runner: Runs the stage's tasks on the workers, and resumes them after a kill.
        schema: The features of the records, or None if some came as plain bytes.
        narrowed: The features whose float64 values were rounded to float32.
    """

    runner: TaskRunner
    schema: Schema | None
    narrowed: list[str]

    @property
    def job(self) -> Job:
        return self.runner.job


class Stage(ABC):
    """One step from the tasks' parts toward shards. A subclass holds its own options.

    Attributes:
        hindrance: Why `--update` must convert everything once an input has changed. It is None
            only for a stage that keeps all records in their order.
        needs_ranks: True to get `Part.ranks` where a task writes to several splits.
    """

    hindrance: ClassVar[str | None] = "a stage rearranges the records"
    needs_ranks: ClassVar[bool] = False

    @abstractmethod
    def apply(self, parts: list[Part], context: StageContext) -> list[Part]:
        """Return the parts that replace `parts`. This runs on the driver."""

    def open_sink(self, job: Job, name: str, task: int, split: str | None) -> PartSink:
        """Open the writer for one split of the task with this name and number.

        Only a job's first stage is asked. It can spare itself a pass by beginning its work here.
        """
        return PartWriter(job, name, split)


def count_records(parts: Iterable[Part]) -> int:
    return sum(part.records for part in parts)


def group_by_split(job: Job, parts: list[Part]) -> list[list[Part]]:
    """Return the parts of each split, in the order of `Job.order_splits`."""
    splits = job.order_splits(part.shard for part in parts)
    groups: dict[str | None, list[Part]] = {split: [] for split in splits}
    for part in parts:
        groups[part.shard.split].append(part)
    return list(groups.values())
