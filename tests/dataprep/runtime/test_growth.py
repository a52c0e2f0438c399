"""Only the list of finished parts grows with a conversion's tasks.

`python -m tests.dataprep.runtime.test_growth` prints the figures for 20,000 tasks.
"""

import gc
import sys
import tempfile
from typing import NamedTuple

import psutil
import pytest

import dataprep
from readers import Reader, Task


class Usage(NamedTuple):
    threads: int
    files: int
    memory: int


class OneRecordEach(Reader):
    def __init__(self, count):
        self.count = count

    def create_shards(self):
        return {"numbers": (0, self.count)}

    def tasks(self, records_per_task=None):
        return (Task("numbers", number, number + 1) for number in range(self.count))

    def read_records(self, task):
        return [b"%d" % number for number in range(task.start, task.end)]


def usage_of(processes):
    each = [(one.num_threads(), one.num_fds(), one.memory_info().rss) for one in processes]
    return Usage(*map(sum, zip(*each, strict=True)))


def measure(tasks, output):
    """Return the driver's and the workers' usage, and the driver's objects, at 10% and 99%."""
    driver, samples = psutil.Process(), []
    others = set(driver.children())

    def sample(progress):
        if progress.stage == "Converting" and progress.done in (tasks // 10, tasks - tasks // 100):
            gc.collect()
            workers = set(driver.children()) - others
            samples.append((usage_of([driver]), usage_of(workers), sys.getallocatedblocks()))

    def hook(record):
        return {"number": int(record)}

    result = dataprep.convert(OneRecordEach(tasks), output, hook=hook, workers=2, progress=sample)
    assert result.records == tasks
    return samples


@pytest.mark.slow
@pytest.mark.timeout(240)
def test_threads_files_and_memory_stay_level(out):
    early, late = measure(1000, out)
    for before, after in zip(early[:2], late[:2], strict=True):
        # A running task has a few files open, and the first tasks to finish may start a thread.
        assert after.threads <= before.threads + 1 and after.files <= before.files + 4
        assert after.memory <= 1.1 * before.memory
    # For the commit, the driver keeps each task's part and the name of its page: 8 objects.
    assert late[2] - early[2] <= 12 * 890


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for driver, workers, objects in measure(
            int((sys.argv[1:] or [20_000])[0]), f"{folder}/out"
        ):
            print(f"driver: {driver}, {objects:,} objects; workers: {workers}")
