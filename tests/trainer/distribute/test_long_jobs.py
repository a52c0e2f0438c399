"""Nothing grows with steps, checkpoints, evaluations or epochs, in any process of a job.

The jobs run under TF_CONFIG with a key, so their links are measured too. For the long form:
`LONG_JOB_STEPS=20000 pytest -s tests/trainer/distribute/test_long_jobs.py`.
"""

import json
import os
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.trainer.runs import flags
from trainer.distribute.cluster import Cluster
from trainer.distribute.launch.process import free_addresses

STEPS = int(os.environ.get("LONG_JOB_STEPS", "400"))
EPOCHS, BATCH_SIZE = 20, 2
pytestmark = [pytest.mark.slow, pytest.mark.system, pytest.mark.timeout(600 + STEPS)]

MODEL = """
import json, os, time, keras, psutil

def custom_model():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model

def measure(process):
    # A probe's thread or socket may be passing, so the least of a few looks counts.
    looks = [(time.sleep(0.02), process.num_threads(), process.num_fds()) for _ in range(3)]
    _, threads, files = zip(*looks)
    # The kernel may drop pages of libraries meanwhile, which would hide growth.
    memory = process.memory_info()
    return {"threads": min(threads), "files": min(files), "MB": (memory.rss - memory.shared) / 1e6}

def note(epoch, logs):
    if epoch + 1 in (2, 20):
        sizes = {}
        for name, pid in json.load(open("pids.json")).items():
            first = psutil.Process(pid)
            for number, process in enumerate([first, *first.children(recursive=True)]):
                sizes[f"{name}, process {number}"] = measure(process)
        json.dump(sizes, open(f"epoch-{epoch + 1}.json", "w"))

def callbacks():
    callback = keras.callbacks.LambdaCallback(on_epoch_end=note)
    callback.chief_only = True
    return [callback]
"""


@pytest.mark.parametrize(
    ("strategy", "roles"),
    [("allreduce", ["chief", "worker"]), ("ps", ["chief", "ps", "worker", "worker"])],
    ids=["allreduce", "ps"],
)
def test_threads_files_and_memory_stay_as_they_were_at_a_tenth(tmp_path, strategy, roles):
    (tmp_path / "model.py").write_text(MODEL)
    x = np.linspace(0, 1, STEPS * BATCH_SIZE // EPOCHS, dtype="float32")
    pq.write_table(pa.table({"x": x, "y": 2 * x}), tmp_path / "train.parquet")
    pq.write_table(pa.table({"x": x[:4], "y": 2 * x[:4]}), tmp_path / "test.parquet")
    options = flags(
        model="model.py",
        data="train.parquet",
        eval_data="test.parquet",
        label="y",
        output="out",
        strategy=strategy,
        saved_model=False,
        epochs=EPOCHS,
        batch_size=BATCH_SIZE,
        checkpoint_steps=100,
    )
    command, addresses = ["dataprep", "train", "--json", *options], {}
    for role, address in zip(roles, free_addresses(len(roles)), strict=True):
        addresses.setdefault(role, []).append(address)
    processes = {
        place.name: subprocess.Popen(
            command,
            env=os.environ | {"TF_CONFIG": place.to_json(), "DATAPREP_JOB_KEY": "sesame"},
            cwd=tmp_path,
            stdout=subprocess.PIPE,
        )
        for place in Cluster(addresses, "chief", 0).places(*addresses)
    }
    try:
        (tmp_path / "pids.json").write_text(json.dumps({n: p.pid for n, p in processes.items()}))
        outputs = []
        for process in processes.values():
            outputs.append(process.communicate()[0])
            assert process.returncode == 0
    finally:
        for process in processes.values():
            with process:  # Leaving it closes the pipe and waits.
                process.kill()
    assert json.loads(outputs[0])["steps"] == STEPS
    early, late = (json.loads((tmp_path / f"epoch-{n}.json").read_text()) for n in (2, EPOCHS))
    assert early.keys() == late.keys()
    for name in early:
        print(name, *(f"{n} {early[name][n]:.0f} -> {late[name][n]:.0f}," for n in early[name]))
    for name in early:
        assert all(late[name][n] <= 1.1 * early[name][n] for n in early[name]), name
