"""Both strategies' restart policies, on real processes that load no TensorFlow."""

import logging
import os
import signal
import sys

import pytest

from dataprep.progress import Progress
from dataprep.runtime import supervisor
from dataprep.runtime.engines import Host
from dataprep.runtime.supervisor import WorkerLostError, with_restarts
from dataprep.runtime.worker import report
from readers.errors import DataprepError
from trainer.distribute.launch import restart_all
from trainer.distribute.launch.process import running, take_places
from trainer.distribute.ps.launch import restart_workers_alone

pytestmark = pytest.mark.timeout(120)


def act(folder, place):
    """Carries out this process's first order, a file named like `worker 1-0-kill`."""
    for order in sorted(folder.glob(f"{place.name}-*"))[:1]:
        order.unlink()
        action = order.name.rpartition("-")[2]
        if action == "raise":
            raise ValueError("planned")
        if action == "complain":
            raise WorkerLostError("A peer is gone.")
        os.kill(os.getpid(), signal.SIGSTOP if action == "freeze" else signal.SIGKILL)
    print("hello")
    report(Progress(place.name, 1, 1))
    assert "tensorflow" not in sys.modules
    return place.to_json() == os.environ["TF_CONFIG"]


@pytest.fixture
def run(tmp_path):
    def run(counts, *orders, restarts=1, timeout=60, progress=None):
        for order in orders:
            (tmp_path / order).touch()
        host = Host(range(2), cores=2, progress=progress)

        def attempt():
            places = take_places(host, counts)
            policy = restart_workers_alone(places, restarts) if "ps" in counts else restart_all
            with running(places, act, tmp_path, host, timeout, policy) as results:
                return {place.name: result for place, result in results}

        return with_restarts(attempt, restarts)

    return run


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("dataprep"), "propagate", True)
    return lambda: [record.getMessage() for record in caplog.records if record.levelno > 20]


def test_output_and_progress_reach_the_launcher(run, capsys):
    seen = []
    assert run({"worker": 2}, progress=seen.append) == {"worker 0": True, "worker 1": True}
    assert sorted(seen) == [Progress("worker 0", 1, 1), Progress("worker 1", 1, 1)]
    assert "[worker 1] hello\n" in capsys.readouterr().err


def test_all_reduce_starts_all_again_until_no_restart_is_left(run, warnings):
    with pytest.raises(WorkerLostError, match=r"Worker 1 was ended by SIGKILL.*--max-restarts 1"):
        run({"worker": 2}, "worker 1-0-kill", "worker 1-1-kill")
    assert ["Starting the workers again (restart 1 of 1)" in line for line in warnings()] == [True]


def test_a_frozen_worker_is_noticed_and_an_error_ends_the_job(run, warnings):
    with pytest.raises(DataprepError, match=r"(?s)test_restarts.py.*ValueError: planned$"):
        run({"worker": 1}, "worker 0-0-freeze", "worker 0-1-raise", restarts=3, timeout=5)
    assert ["has been frozen for 5 seconds" in line for line in warnings()] == [True]


def test_a_peers_complaint_waits_for_the_cause(run, monkeypatch):
    monkeypatch.setattr(supervisor, "_SECONDS_FOR_THE_CAUSE", 60)
    with pytest.raises(DataprepError, match="ValueError: planned"):
        run({"worker": 2}, "worker 0-0-complain", "worker 1-0-raise")
    monkeypatch.setattr(supervisor, "_SECONDS_FOR_THE_CAUSE", 0)
    with pytest.raises(WorkerLostError, match="A peer is gone"):
        run({"worker": 1}, "worker 0-0-complain", restarts=0)


SERVED = {"chief": 1, "ps": 1, "worker": 2}


def test_with_servers_a_worker_restarts_alone_and_is_then_left_out(run, warnings):
    assert set(run(SERVED, "worker 1-0-kill", "worker 1-1-kill")) == {
        "chief",
        "server 0",
        "worker 0",
    }
    assert [line.partition("memory. ")[2] for line in warnings()] == [
        "Training goes on, and it is started again.",
        "It has no restart left, and training goes on without it.",
    ]


@pytest.mark.parametrize("lost", [["server 0"], ["chief"], ["worker 0", "worker 1"]], ids=str)
def test_with_servers_any_other_loss_starts_all_again(run, lost):
    with pytest.raises(WorkerLostError, match=f"(?i)({'|'.join(lost)}) was ended.*No restart"):
        run(SERVED, *(f"{name}-0-kill" for name in lost), restarts=0)
