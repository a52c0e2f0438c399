"""All-reduce on two workers, beside a plain `strategy.run` loop and beside `--open-ports`.

The workers run on this machine under `TF_CONFIG`, ours with a key and so through the link. The
models do little but exchange their gradients, and the links share the workers' cores, so this is
the link's worst case. The figure is from the median epoch, leaving out the first, and excludes the
checkpoints between epochs. In every epoch, the labels trained on must add up to the table's.
"""

from __future__ import annotations

import functools
import os
import random
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import Bench, Row, dataprep
from trainer.distribute.cluster import Cluster
from trainer.distribute.launch.process import free_addresses

EPOCHS, BATCH_SIZE = 4, 64
_PLAIN = [sys.executable, Path(__file__).with_name("contestants") / "plain_allreduce.py"]
_PEER = "a plain `strategy.run` loop"
_MODEL = """
import time, keras

@keras.saving.register_keras_serializable()
class Labels(keras.metrics.Sum):
    def update_state(self, labels, predictions, sample_weight=None):
        self.total.value.assign_add(keras.ops.sum(labels))

def custom_model():
    hidden = [keras.layers.Dense(1580, activation="relu") for _ in range(HIDDEN)]
    model = keras.Sequential([keras.Input((1,)), *hidden, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-3), "mse", metrics=[Labels("labels")])
    return model

class Clock(keras.callbacks.Callback):
    chief_only = True

    def on_epoch_begin(self, epoch, logs):
        self.began = time.perf_counter()

    def on_epoch_end(self, epoch, logs):
        with open("epochs.txt", "a") as file:
            print(time.perf_counter() - self.began, logs["labels"], file=file)

def callbacks():
    return [Clock()]
"""


def run(bench: Bench) -> list[Row]:
    ours = dataprep("train", "--model=model.py", "--data=table.csv", "--label=y")
    ours += ["--output=output", "--no-saved-model", "--epochs", EPOCHS, "--batch-size", BATCH_SIZE]
    commands = {"ours": ours, "plain": [*_PLAIN, EPOCHS, BATCH_SIZE]}
    small = _rates(bench, commands, hidden=0, steps=bench.scaled(1000))
    commands["open"] = [*ours, "--open-ports"]
    large = _rates(bench, commands, hidden=2, steps=bench.scaled(40))
    return [
        Row(f"all-reduce of {model} on 2 workers", peer, *rates, "steps/s", "higher")
        for model, peer, *rates in (
            ("one Dense layer", _PEER, small["ours"], small["plain"]),
            ("a 10 MB model", _PEER, large["ours"], large["plain"]),
            ("a 10 MB model", "`--open-ports`, without the link", large["ours"], large["open"]),
        )
    ]


def _rates(
    bench: Bench, commands: dict[str, list[object]], hidden: int, steps: int
) -> dict[str, float]:
    """Return each command's steps per second, on a model with that many hidden layers."""
    (bench.scratch / "model.py").write_text(f"HIDDEN = {hidden}\n{_MODEL}")
    numbers = random.Random(0)
    # Sums of these are exact in float32, in any order.
    labels = [numbers.randint(1, 512) / 512 for _ in range(steps * BATCH_SIZE)]
    rows = (f"{numbers.random():.6f},{label}\n" for label in labels)
    (bench.scratch / "table.csv").write_text("x,y\n" + "".join(rows))

    def rate(command: Sequence[object]) -> float:
        seconds, sums = zip(*_train(bench, command), strict=True)
        if sums != (sum(labels),) * EPOCHS:
            raise RuntimeError(f"{command} trained on other records than the table's")
        return steps / statistics.median(seconds[1:])

    return bench.medians({name: functools.partial(rate, one) for name, one in commands.items()})


def _train(bench: Bench, command: Sequence[object]) -> list[list[float]]:
    """Run a command as both workers, and return each epoch's seconds and sum of labels."""
    bench.fresh("output")
    (epochs := bench.scratch / "epochs.txt").unlink(missing_ok=True)
    threads = str(max((os.cpu_count() or 1) // 2, 1))
    settings = {**os.environ, "DATAPREP_JOB_KEY": "benchmark", "TF_NUM_INTRAOP_THREADS": threads}
    with open(log := bench.scratch / "log.txt", "w") as output:
        workers = [
            subprocess.Popen(
                list(map(str, command)),
                cwd=bench.scratch,
                env=settings | {"TF_CONFIG": place.to_json()},
                stdout=output,
                stderr=output,
            )
            for place in Cluster({"worker": free_addresses(2)}, "worker", 0).places("worker")
        ]
    codes = [worker.wait() for worker in workers]
    if any(codes):
        raise RuntimeError(f"{command} failed:\n{log.read_text()[-4000:]}")
    return [list(map(float, line.split())) for line in epochs.read_text().splitlines()]
