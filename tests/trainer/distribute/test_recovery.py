"""Training whose workers are really killed. `test_restarts.py` has the policies' other cases."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

import trainer
from readers.errors import DataprepError
from tests import commands
from tests.trainer.runs import (
    COUNTING,
    EXAMPLES,
    KEPT,
    SMALL_WINDOWS,
    assert_each_record_counted,
    assert_same_state,
    flags,
    plan_faults,
    write_shards,
)
from trainer.distribute.cluster import Cluster
from trainer.distribute.launch.process import free_addresses
from trainer.store.checkpoints import CheckpointStore

pytestmark = [pytest.mark.slow, pytest.mark.system, pytest.mark.timeout(900)]

OPTIONS = {**SMALL_WINDOWS, "epochs": 2, "checkpoint_steps": 2}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("recovery") / "data")


def command(data, output, **options):
    return ["train", *flags(model=COUNTING, data=data, output=output, **{**OPTIONS, **options})]


def run_marked(folder, arguments):
    """Run a command, and check that no process which it started is left."""
    environment = {**os.environ, "STARTED_BY_TEST": str(folder)}
    del environment["TF_CPP_MIN_LOG_LEVEL"]
    done = commands.run(*arguments, env=environment, timeout=800)

    def left():
        found = psutil.process_iter(["environ"])
        return [p for p in found if (p.info["environ"] or {}).get("STARTED_BY_TEST") == str(folder)]

    deadline = time.monotonic() + 30
    while left() and time.monotonic() < deadline:
        time.sleep(0.2)
    assert not left()
    return done


def test_a_killed_worker_is_restarted_and_the_weights_are_an_undisturbed_runs(tmp_path, data):
    # The undisturbed run is started through TF_CONFIG, as a cluster manager would start it.
    chief, worker = free_addresses(2)
    peers = [
        subprocess.Popen(
            ["dataprep", *command(data, tmp_path / role), "--json"],
            env={**os.environ, "TF_CONFIG": Cluster(addresses, role, 0).to_json()},
            stdout=subprocess.PIPE,
        )
        for addresses in [{"chief": [chief], "worker": [worker]}]
        for role in addresses
    ]
    try:
        calm, other = (json.loads(peer.communicate(timeout=600)[0]) for peer in peers)
    finally:
        for peer in peers:
            peer.kill()
    assert [peer.returncode for peer in peers] == [0, 0]
    assert calm["history"] == other["history"]
    assert not (tmp_path / "worker").exists()

    faults = plan_faults(tmp_path / "faults", "19-1-kill")
    arguments = command(data, tmp_path / "out", workers=2, model_params=faults)
    done = run_marked(tmp_path, [*arguments, "--json"])
    assert "Worker 1 was ended by SIGKILL" in done.stderr
    assert "[worker 0] Resuming from step 18" in done.stderr
    assert "absl" not in done.stderr and ".cc:" not in done.stderr
    result = json.loads(done.stdout)
    assert result["records"] == 2 * KEPT.sum()
    assert result["metrics"] == pytest.approx(calm["metrics"], rel=1e-5)
    assert_same_state(tmp_path / "out", tmp_path / "chief")
    assert_each_record_counted(tmp_path / "out", epochs=2)


def test_each_record_counts_once_when_a_killed_job_resumes_on_other_workers(tmp_path, data):
    output = tmp_path / "out"
    faults = plan_faults(tmp_path / "faults", "5-1-job")
    two = command(data, output, workers=2, model_params=faults)
    assert run_marked(tmp_path, two).returncode == -signal.SIGKILL
    assert CheckpointStore(output).latest().state["position"]["data"]["open"]

    plan_faults(tmp_path / "faults", "21-0-kill")
    done = run_marked(tmp_path, command(data, output, model_params=faults))
    assert done.returncode == -signal.SIGKILL

    assert commands.succeed(*two, timeout=800)["resumed_from_step"] == 20
    assert_each_record_counted(output, epochs=2)


def test_a_worker_that_lives_but_keeps_the_others_waiting_is_given_up(tmp_path, data):
    faults = plan_faults(tmp_path / "faults", "5-1-hang")
    options = {"workers": 2, "model_params": faults, "worker_timeout": 30, "max_restarts": 1}
    done = run_marked(tmp_path, command(data, tmp_path / "out", **options))
    assert done.returncode == 0, done.stderr
    assert "Another worker has not answered for 30 seconds (--worker-timeout)" in done.stderr
    assert "[worker 0] Resuming from step 4" in done.stderr
    assert_each_record_counted(tmp_path / "out", epochs=2)


def test_one_workers_error_ends_the_job(tmp_path, data):
    faults = plan_faults(tmp_path / "faults", "5-1-raise")
    arguments = command(data, tmp_path / "out", workers=2, model_params=faults)
    done = run_marked(tmp_path, arguments)
    assert done.returncode == 1
    assert "Starting the workers again" not in done.stderr
    message = done.stderr.rpartition("Error: A callback failed")[2]
    assert "counting.py" in message
    assert message.rstrip().endswith("ValueError: planned for step 5")
    assert "Traceback" not in done.stderr


def test_spark_submit_trains_mnist_past_a_killed_worker(tmp_path, mnist):
    (tmp_path / "code").mkdir()
    for name, source in [("mnist", EXAMPLES / "mnist.py"), ("counting", COUNTING)]:
        (tmp_path / "code" / f"{name}.py").write_text(source.read_text())
    faults = plan_faults(tmp_path / "faults", "25-1-kill")["faults"]
    model = tmp_path / "code" / "model.py"
    model.write_text(
        "import mnist\nfrom mnist import *\nfrom counting import Faults\n"
        f"Faults.folder = {faults!r}\n"
        "def callbacks(): return [*mnist.callbacks(), Faults()]"
    )
    options = {"epochs": 3, "batch_size": 64, "checkpoint_steps": 10, "saved_model": False}
    script = Path(trainer.__file__).parents[1] / "jobs" / "train.py"
    done = subprocess.run(
        [
            *("spark-submit", "--master", "local-cluster[2,1,2048]", script, "--json"),
            *flags(model=model, data=mnist / "train", eval_data=mnist / "test", **options),
            *flags(output=tmp_path / "out", workers=2),
        ],
        capture_output=True,
        text=True,
        timeout=850,
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    # spark-submit merges the script's stderr into its stdout.
    result = json.loads(next(x for x in done.stdout.splitlines() if x.startswith('{"records"')))
    assert (result["resumed_from_step"], result["records"]) == (20, 12_000)
    assert result["metrics"]["val_accuracy"] >= 0.95


def test_on_spark_errors_reach_the_driver_and_missing_slots_are_named(tmp_path, data, spark):
    broken = tmp_path / "broken.py"
    broken.write_text("raise ValueError('no such café')")
    with pytest.raises(DataprepError, match=r"(?s)broken.py can't be loaded.*no such café$"):
        trainer.train(broken, data, tmp_path / "out", engine="spark", workers=1)
    with pytest.raises(DataprepError, match="has room for 2 tasks"):
        trainer.train(broken, data, tmp_path / "out", engine="spark", workers=3)
