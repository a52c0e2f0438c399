"""Converts inputs that the driver cuts into tasks, and resumes where an earlier run stopped."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping

from dataprep.conversion.job import Converted, ConvertTask, Tally, TaskResult
from dataprep.conversion.publishing.staging import allow_restart
from dataprep.conversion.request import Request
from dataprep.conversion.runner import TaskRunner
from dataprep.conversion.sources.base import ListedSource, Masks
from dataprep.conversion.tasks.rejection import after_crash, check_rejected
from dataprep.conversion.tasks.task import InputFeed, TaskSetup, check_task, run_task
from dataprep.hooks import usage
from dataprep.progress import Progress
from dataprep.runtime.engines import ENGINES


class PlannedSource(ListedSource):
    """A listed source whose tasks depend on the data and the options alone.

    Attributes:
        feed: Reads the tasks' content in the workers.
        ready: The results that this run got while it listed, by their tasks' names.
    """

    feed: InputFeed
    ready: Mapping[str, TaskResult] = {}

    def __init__(self, request: Request) -> None:
        self.request = request

    @abstractmethod
    def tasks(self, wanted: Masks) -> Iterator[ConvertTask]:
        """Cut the wanted inputs into tasks. Every call gives the same ones."""

    @abstractmethod
    def estimate_inputs(self) -> int | None:
        """Return the number of inputs, as far as it is known yet, for showing progress."""

    def count_inputs(self) -> int:
        return sum(task.inputs for task in self.tasks(None))

    def convert(self, runner: TaskRunner, wanted: Masks) -> Converted:
        setup = TaskSetup(runner.job, self.feed, self.request.recipe.named)
        converted = Converted(used=self._check_finished(runner, setup, wanted))
        resumed = set(runner.finished)
        runner.finished.update(self.ready)
        chosen = wanted and sum(int(mask.sum()) for mask in wanted.values())
        base = runner.staging.base
        so_far = Tally(schema=base.schema if base and base.shards else None)

        def report(done: int) -> None:
            total = chosen or self.estimate_inputs()
            runner.progress(Progress("Converting", done, total, "inputs"))

        def check(result: TaskResult) -> None:
            """Stop as soon as the results so far can't be committed."""
            if ENGINES[runner.job.options.engine].is_remote:
                usage.check_variables(result.usage)
            so_far.add(result)
            check_rejected(so_far.rejected, runner.job.options)

        for result in runner.run(run_task, setup, self.tasks(wanted), report, check, after_crash):
            converted.add(result)
            converted.parts += result.parts
            converted.pages += filter(None, [result.page])
            converted.resumed += result.inputs if result.name in resumed else 0
            usage.merge(converted.used, result.usage)
        return converted

    def _check_finished(
        self, runner: TaskRunner, setup: TaskSetup, wanted: Masks
    ) -> dict[str, str]:
        """Leave in `runner.finished` only the tasks that would come out the same now.

        Returns:
            What the hook used in all the earlier tasks, since a worker may name a file only once.
        """
        output, options = self.request.output, self.request.options
        earlier = {name: result for name, result in runner.finished.items() if result.page}
        used: dict[str, str] = {}
        if not earlier:
            return used
        for name in earlier:
            usage.merge(used, runner.finished.pop(name).usage)
        if changes := self.request.recipe.usage_differences(used, runner.engine):
            allow_restart(output, options, changes)
            runner.staging.forget(earlier)
            return {}
        names, changed = [], {}

        def checks() -> Iterator[ConvertTask]:
            for task in self.tasks(wanted):
                if task.name in earlier:
                    names.append(task.name)
                    yield task._replace(earlier=earlier[task.name])

        checked = runner.engine.run(check_task, setup, checks(), after_crash)
        for done, (at, recheck) in enumerate(checked, 1):
            if recheck.holds:
                runner.finished[names[at]] = earlier[names[at]]
            elif recheck.changed:
                changed[at] = recheck.changed
            runner.progress(Progress("Checking", done, len(earlier), "tasks"))
        if changed:
            allow_restart(output, options, [f"the inputs changed, first {changed[min(changed)]}"])
        return used
