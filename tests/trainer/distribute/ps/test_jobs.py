"""`dataprep train --strategy ps` as users run it, with processes that really get killed."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.commands import succeed
from trainer.distribute.cluster import Cluster
from trainer.distribute.launch.process import free_addresses

pytestmark = [pytest.mark.slow, pytest.mark.system, pytest.mark.timeout(900)]

DEEPFM = Path(__file__).parents[4] / "examples" / "deepfm.py"
VISITS = Path(__file__).with_name("visits.py")
RECORDS, STEPS = 320, 40
PROBE = """

class Probe(keras.callbacks.Callback):
    def note(self, moment):
        import numpy as np

        users = tf.range(-5, 45, dtype=tf.int64)[:, None]
        scores = self.model({"user": users, "item": tf.as_string(users % 7), "price": users / 9})
        sizes = self.model.get_layer("factors").table.sizes()
        np.savez(f"{moment}-{len(sizes)}.npz", scores=scores, sizes=sizes)

    def on_train_begin(self, logs=None):
        self.note("begin")

    def on_train_end(self, logs=None):
        self.note("end")


def callbacks():
    return [Probe(), keras.callbacks.LearningRateScheduler(lambda epoch: 0.02 / (epoch + 1))]
"""


def wait_until(condition, *runs):
    deadline = time.monotonic() + 150
    while not condition():
        for run in runs:
            assert run.process.poll() is None and time.monotonic() < deadline, run.log()
        time.sleep(0.05)


class Run:
    def __init__(self, log, arguments, **environment):
        self._log = log
        command = ["dataprep", "train", "--strategy", "ps", "--json", *map(str, arguments)]
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=errors, env=os.environ | environment
            )

    def log(self):
        return self._log.read_text()

    def pids(self, name=r"[\w ]+"):
        return [int(pid) for pid in re.findall(rf"Started {name} as process (\d+)", self.log())]

    def result(self):
        output = self.process.communicate()[0]
        assert self.process.returncode == 0, self.log()
        assert not [pid for pid in self.pids() if Path(f"/proc/{pid}").exists()]
        return json.loads(output)


@pytest.fixture
def start(tmp_path):
    runs = []

    def start(*arguments, **environment):
        runs.append(Run(tmp_path / f"log-{len(runs)}", arguments, **environment))
        return runs[-1]

    yield start
    for run in runs:
        with run.process:  # Leaving it closes the pipe and waits.
            run.process.kill()


def visits(folder, epochs, pauses=()):
    ids = np.arange(RECORDS)
    pq.write_table(pa.table({"id": ids, "label": ids}), folder / "ids.parquet")
    return [
        *("--model", VISITS, "--model-params", f"folder={str(folder)!r};pauses={list(pauses)}"),
        *("--data", folder / "ids.parquet", "--label", "label", "--output", folder / "out"),
        *("--batch-size", 8, "--epochs", epochs, "--checkpoint-steps", 7, "--no-saved-model"),
    ]


@contextlib.contextmanager
def paused(folder, step, run):
    wait_until((folder / f"pause-{step}").exists, run)
    yield
    (folder / f"pause-{step}").unlink()


def check_exactly_once(folder, result, epochs):
    assert (result["records"], result["steps"]) == (RECORDS * epochs, STEPS * epochs)
    for epoch in range(1, epochs + 1):
        assert json.loads((folder / f"epoch-{epoch}.json").read_text()) == {
            "rows": [epoch] * RECORDS,
            "dense": [epoch] * RECORDS,
            "seen": epoch * RECORDS,
            "iterations": epoch * STEPS,
            "metric": sum(range(RECORDS)),
        }


def test_deepfm_equals_one_process_while_its_checkpoint_goes_from_2_to_3_to_1_servers(tmp_path):
    random = np.random.default_rng(0)
    for name, count, users in (("train", 611, 40), ("val", 203, 45)):
        user, item = random.integers(0, users, count), random.integers(0, 7, count)
        columns = {"user": user, "item": item.astype(str), "price": random.random(count, "float32")}
        clicked = (user % 2 == item % 2).astype(int)
        pq.write_table(pa.table({**columns, "clicked": clicked}), tmp_path / f"{name}.parquet")
    (tmp_path / "model.py").write_text(DEEPFM.read_text() + PROBE)

    def train(output, *arguments):
        return succeed(
            *("train", "--model", "model.py", "--model-params", "hidden=[8]", "--output", output),
            *("--data", "train.parquet", "--eval-data", "val.parquet", "--label", "clicked"),
            *("--batch-size", 32, "--evaluation-steps", 15, *arguments),
            cwd=tmp_path,
            timeout=600,
        )

    def probe(name):
        return dict(np.load(tmp_path / f"{name}.npz"))

    alone = train("alone", "--epochs", 3, "--no-saved-model")
    expected = probe("end-1")["scores"]
    on_servers = ("servers", "--strategy", "ps", "--tensorboard-log-dir", "board")
    train(*on_servers, "--epochs", 1, "--ps", 2, "--workers", 2, "--no-saved-model")
    served = train(*on_servers, "--epochs", 2, "--ps", 3)["saved_model"]
    script = (
        "import sys; sys.modules.update(trainer=None, readers=None, dataprep=None)\n"
        "import numpy as np, tensorflow as tf\n"
        f"model, users = tf.saved_model.load({served!r}), np.arange(-5, 45)[:, None]\n"
        "columns = dict(user=users, item=tf.as_string(users % 7), price=np.float32(users / 9))\n"
        "np.savez('served.npz', scores=model.serve(columns))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    last = train(*on_servers, "--epochs", 3, "--ps", 1, "--grads-to-wait", 3, "--no-saved-model")

    for written, read in (("end-2", "begin-3"), ("end-3", "begin-1")):
        np.testing.assert_array_equal(probe(written)["scores"], probe(read)["scores"])
        sizes = probe(read)["sizes"]
        assert sizes.sum() == 40 + 7 and sizes.min() > 5
    np.testing.assert_allclose(probe("served")["scores"], probe("end-3")["scores"], atol=1e-6)
    np.testing.assert_allclose(probe("end-1")["scores"], expected, atol=1e-5)
    assert last["metrics"]["val_auc"] > 0.9
    for ours, theirs in zip(last["history"], alone["history"], strict=True):
        assert ours == {**theirs, "metrics": pytest.approx(theirs["metrics"], abs=1e-5)}
    assert list((tmp_path / "board").rglob("events.*"))


def test_async_counts_each_record_once_with_no_fault_a_dead_worker_and_a_dead_server(
    tmp_path, start
):
    chief, server, *workers = free_addresses(4)
    addresses = {"chief": [chief], "ps": [server], "worker": workers}
    arguments = [*visits(tmp_path, 4, [50, 75, 130]), "--use-async", "--get-model-steps", 2]

    def role(name, number):
        return start(*arguments, TF_CONFIG=Cluster(addresses, name, number).to_json())

    chief, server, *workers = role("chief", 0), role("ps", 0), role("worker", 0), role("worker", 1)
    with paused(tmp_path, 50, chief):
        os.kill(workers[1].pids()[0], signal.SIGSTOP)  # So that it dies with work in hand.
    time.sleep(0.5)
    workers[1].process.kill()
    os.kill(workers[1].pids()[0], signal.SIGKILL)
    with paused(tmp_path, 75, chief):
        workers[1] = role("worker", 1)
        wait_until(lambda: "Worker 1 is back" in chief.log(), chief, workers[1])
        # Only the worker that came back is left to do the next 55 steps.
        workers[0].process.kill()
        os.kill(workers[0].pids()[0], signal.SIGKILL)
    with paused(tmp_path, 130, chief):
        assert len(chief.pids()) == 1
        workers[0] = role("worker", 0)
        os.kill(server.pids()[0], signal.SIGKILL)
    result = chief.result()
    assert result["resumed_from_step"] == 126
    check_exactly_once(tmp_path, result, 4)
    assert re.search(r"Gradients were [1-9]\.\d\d updates old", chief.log())
    for run in (server, *workers):
        run.result()


def test_the_local_launcher_restarts_a_worker_alone_and_everything_for_a_server(tmp_path, start):
    run = start(*visits(tmp_path, 2, [10, 30]), "--workers", 2, "--sync-version-tolerance", 1)
    with paused(tmp_path, 10, run):
        os.kill(run.pids("worker 0")[0], signal.SIGKILL)
    with paused(tmp_path, 30, run):
        wait_until(lambda: len(run.pids("worker 0")) == 2, run)
        assert len(run.pids("chief")) == 1
        os.kill(run.pids("server 0")[0], signal.SIGKILL)
    result = run.result()
    assert result["resumed_from_step"] == 28 and "Server 0 was ended by SIGKILL" in run.log()
    check_exactly_once(tmp_path, result, 2)


def test_the_roles_run_in_spark_tasks(tmp_path, start):
    run = start(*visits(tmp_path, 1), "--engine", "spark", "--master", "local[2]", "--workers", 2)
    check_exactly_once(tmp_path, run.result(), 1)
