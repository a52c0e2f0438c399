"""Nothing in a loader or a task queue grows with the number of tasks or epochs."""

import gc
import os
import threading
import tracemalloc

import pytest

from readers import TaskQueue
from readers.recordio import Writer
from tests.readers.numbered import Numbered


def assert_steady(epoch, epochs=40):
    def usage():
        gc.collect()
        files = len(os.listdir("/dev/fd"))
        return threading.active_count(), files, tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        for number in range(epochs):
            epoch(number)
            if number == epochs // 10:
                early = usage()
        late = usage()
    finally:
        tracemalloc.stop()
    assert late[0] <= early[0] and late[1] <= early[1]
    assert late[2] - early[2] < 16_000


@pytest.mark.slow
def test_a_loader_stays_steady(tmp_path):
    from readers.torch import TaskDataset

    for shard in range(4):
        with Writer(str(tmp_path / f"{shard}.recordio")) as writer:
            for number in range(50):
                writer.write(b"%d %d" % (shard, number))
    dataset = TaskDataset(tmp_path, shuffle=True, records_per_task=2, shuffle_window=40)

    def epoch(number):
        dataset.set_epoch(number)
        assert len(set(dataset)) == 200

    assert_steady(epoch)


def test_a_queue_stays_steady_while_tasks_of_old_epochs_come_back():
    queue = TaskQueue(Numbered(100), records_per_task=1, epochs=200, shuffle=True)

    def four_epochs(_):
        slow = queue.get("slow")
        for _ in range(399):
            assert queue.done(queue.get("fast").id)
        assert queue.failed(slow.id) and queue.done(queue.get("fast").id)

    assert_steady(four_epochs)
