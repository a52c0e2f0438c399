"""All-reduce of a 10 MB model through the link, beside the same job with `--open-ports`.

Two workers run on this machine under `TF_CONFIG`, with a key. The model does little but exchange
its gradients, and the links share the workers' cores, so this is the link's worst case. The figure
is from the median epoch, leaving out the first, and excludes the checkpoints between epochs.
"""

from __future__ import annotations

import functools
import json
import os
import statistics
import subprocess

from benchmarks.harness import Bench, Row, dataprep
from trainer.distribute.cluster import Cluster
from trainer.distribute.launch.process import free_addresses

EPOCHS, BATCH_SIZE = 6, 64
_MODEL = """
import time, keras

def custom_model():
    hidden = [keras.layers.Dense(1580, activation="relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((1,)), *hidden, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-3), "mse")
    return model

class Clock(keras.callbacks.Callback):
    chief_only = True

    def on_epoch_begin(self, epoch, logs):
        self.began = time.perf_counter()

    def on_epoch_end(self, epoch, logs):
        with open("output/seconds.txt", "a") as file:
            print(time.perf_counter() - self.began, file=file)

def callbacks():
    return [Clock()]
"""


def run(bench: Bench) -> list[Row]:
    steps = bench.scaled(20)
    (bench.scratch / "model.py").write_text(_MODEL)
    rows = (f"{n / steps / BATCH_SIZE},{n % 2}.0\n" for n in range(steps * BATCH_SIZE))
    (bench.scratch / "table.csv").write_text("x,y\n" + "".join(rows))
    rate = functools.partial(_steps_per_second, bench, steps)
    rates = bench.medians({"link": rate, "open": functools.partial(rate, "--open-ports")})
    work = "all-reduce of a 10 MB model on 2 workers, through the link"
    return [Row(work, "`--open-ports`", rates["link"], rates["open"], "steps/s", "higher")]


def _steps_per_second(bench: Bench, steps: int, *options: str) -> float:
    command = dataprep("train", "--model=model.py", "--data=table.csv", "--label=y", *options)
    command += ["--output", bench.fresh("output"), "--no-saved-model", "--json"]
    command += ["--epochs", EPOCHS, "--batch-size", BATCH_SIZE]
    threads = str(max((os.cpu_count() or 1) // 2, 1))
    settings = {**os.environ, "DATAPREP_JOB_KEY": "benchmark", "TF_NUM_INTRAOP_THREADS": threads}
    workers = [
        subprocess.Popen(
            list(map(str, command)),
            cwd=bench.scratch,
            env=settings | {"TF_CONFIG": place.to_json()},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        for place in Cluster({"worker": free_addresses(2)}, "worker", 0).places("worker")
    ]
    outputs = [worker.communicate()[0] for worker in workers]
    if any(worker.returncode for worker in workers):
        raise RuntimeError(f"{command} failed: {outputs}")
    assert json.loads(outputs[0])["records"] == EPOCHS * steps * BATCH_SIZE
    _, *seconds = map(float, (bench.scratch / "output" / "seconds.txt").read_text().split())
    return steps / statistics.median(seconds)
