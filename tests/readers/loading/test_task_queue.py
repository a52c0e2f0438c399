import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from readers import DataprepError
from readers.loading import task_queue
from readers.loading.task_queue import TaskQueue
from tests.readers.numbered import Numbered


def make(**options):
    return TaskQueue(Numbered(7, 0, 5), **{"records_per_task": 3, **options})


def read(queue, task):
    return [(task.epoch, int(record)) for record in queue.reader.read_records(task)]


def drain(queue, worker="last"):
    seen = []
    while task := queue.get(worker):
        seen += read(queue, task) if queue.done(task.id) else []
    return seen


def every_record(epochs):
    return [(epoch, number) for epoch in range(epochs) for number in range(12)]


@given(
    st.lists(
        st.tuples(st.sampled_from(["get", "done", "fail", "die", "restart"]), st.integers(0, 9))
    )
)
def test_each_record_counts_once_per_epoch_whatever_happens(events):
    options = {"epochs": 2, "shuffle": True, "max_retries": len(events) + 1}
    queue, handed, seen = make(**options), [], []
    for event, number in [("get", 0), *events]:
        if event == "get":
            handed += filter(None, [queue.get(number % 3)])
            continue
        task = handed[number % len(handed)]
        if event == "done" and queue.done(task.id):
            seen += read(queue, task)
        elif event == "fail":
            queue.failed(task.id)
        elif event == "die":
            queue.requeue(number % 3)
        elif event == "restart":
            state, queue = json.loads(json.dumps(queue.state_dict())), make(**options)
            queue.load_state_dict(state)
    for worker in range(3):
        queue.requeue(worker)
    assert sorted(seen + drain(queue)) == every_record(2)
    assert queue.finished


def test_each_epoch_has_its_own_order():
    assert drain(make(epochs=2)) == every_record(2)
    order = [number for _, number in drain(make(epochs=2, shuffle=True))]
    assert order[:12] != order[12:]


def test_threads_share_a_queue():
    queue = make(epochs=50, shuffle=True)
    with ThreadPoolExecutor(4) as pool:
        seen = [record for part in pool.map(drain, [queue] * 4, range(4)) for record in part]
    assert sorted(seen) == every_record(50)


def test_a_task_that_keeps_failing_stops_the_queue():
    queue = make(max_retries=1)
    queue.get("a")
    assert queue.requeue("a") == 1
    again = queue.get("b")
    assert (again.start, again.attempt) == (5, 2)
    queue.failed(again.id, ValueError("bad image"))
    for ask in (lambda: queue.get("b"), lambda: queue.finished):
        with pytest.raises(DataprepError, match=r"records 5 to 8 failed 2 .* bad image"):
            ask()
    patient = make(max_retries=2)
    patient.load_state_dict(queue.state_dict())
    assert drain(patient) == every_record(1)


def test_a_silent_worker_loses_its_task(monkeypatch):
    queue = make(timeout=60)
    held = queue.get("slow")
    assert len(drain(queue)) == 9 and not queue.finished
    later = task_queue.time.monotonic() + 61
    monkeypatch.setattr(task_queue.time, "monotonic", lambda: later)
    assert drain(queue) == [(0, 0), (0, 1), (0, 2)]
    assert not queue.done(held.id) and queue.finished


def test_state_of_another_job_or_release_is_refused():
    state = make().state_dict()
    for queue, given_state, word in [
        (make(records_per_task=4), state, "task cuts"),
        (make(shuffle=True), state, "shuffle seed"),
        (TaskQueue(Numbered(8)), state, "fingerprint"),
        (make(), state | {"version": 2}, "Upgrade"),
        (make(), {}, "isn't the state"),
    ]:
        with pytest.raises(DataprepError, match=word):
            queue.load_state_dict(given_state)


def test_version_1_state_still_loads():
    stored = json.loads((Path(__file__).parents[2] / "fixtures/task-queue-v1.json").read_text())
    queue = make(epochs=2, shuffle=True, seed=7)
    queue.load_state_dict(stored["state"])
    assert sorted([*map(tuple, stored["seen"]), *drain(queue)]) == every_record(2)
