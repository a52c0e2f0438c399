"""Training on 2 servers with 10 million distinct IDs, against the same job with 100,000.

Both jobs have as many records, and no ID twice in a record. In the first epoch of the larger one
every row is new; in the second, every row is found in a full table. Needs Linux, for /proc.
"""

from __future__ import annotations

import contextlib
import json
import re
import statistics
import subprocess
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import Bench, Row, dataprep

FIELDS = 10
MODEL = """
import json, pathlib, time
import keras
from trainer.layers import Embedding

def custom_model():
    ids = keras.Input((10,), dtype="int64", name="ids")
    rows = keras.layers.Flatten()(Embedding(16, name="table")(ids))
    return keras.Model(ids, keras.layers.Dense(1)(keras.layers.Dense(64, "relu")(rows)))

def optimizer():
    return keras.optimizers.Adagrad(0.05)

loss = keras.losses.BinaryCrossentropy(from_logits=True)

class Clock(keras.callbacks.Callback):
    epochs = []

    def on_epoch_begin(self, epoch, logs=None):
        self.ends = []

    def on_train_batch_end(self, batch, logs=None):
        self.ends.append(time.perf_counter())

    def on_epoch_end(self, epoch, logs=None):
        self.epochs.append(1000 * (self.ends[-1] - self.ends[0]) / (len(self.ends) - 1))
        figures = {"ms": self.epochs, "rows": self.model.get_layer("table").row_count}
        pathlib.Path(__file__).with_suffix(".json").write_text(json.dumps(figures))

def callbacks():
    return [Clock()]
"""


def run(bench: Bench) -> list[Row]:
    records = max(bench.scaled(1_000_000), 4096)
    counts = records * FIELDS, records * FIELDS // 100
    tables = {count: _write_table(bench.scratch, records, count) for count in counts}
    runs: dict[int, list[dict[str, float]]] = {count: [] for count in counts}
    for _ in range(bench.repeats):
        for count, table in tables.items():
            runs[count].append(_train(bench, table, count))

    def row(work: str, figure: str, unit: str) -> Row:
        many, few = (statistics.median(one[figure] for one in runs[count]) for count in counts)
        work = f"Embedding of {counts[0]:,} IDs on 2 servers: {work}"
        return Row(work, f"the same with {counts[1]:,} IDs", many, few, unit)

    return [
        row("a step that makes its rows", "first", "ms"),
        row("a step on the full table", "second", "ms"),
        row("a worker's peak memory", "worker", "MB"),
        row("a server's peak memory", "server", "MB"),
    ]


def _write_table(folder: Path, records: int, distinct: int) -> Path:
    random = np.random.default_rng(0)
    # An odd factor spreads the numbers over all of int64 and keeps them distinct.
    numbers = np.arange(records * FIELDS, dtype=np.uint64) % np.uint64(distinct)
    ids = (numbers * np.uint64(0xD1342543DE82EF95)).view(np.int64)
    columns = {
        "ids": pa.FixedSizeListArray.from_arrays(ids, FIELDS),
        "label": random.integers(0, 2, records),
    }
    path = folder / f"ids-{distinct}.parquet"
    pq.write_table(pa.table(columns), path, row_group_size=50_000)
    return path


def _train(bench: Bench, table: Path, distinct: int) -> dict[str, float]:
    model, log = bench.scratch / "model.py", bench.scratch / "log"
    model.write_text(MODEL)
    command = dataprep(
        *("train", "--model", model, "--data", table, "--label", "label", "--epochs", 2),
        *("--output", bench.fresh("out"), "--batch-size", 1024, "--no-saved-model"),
        *("--strategy", "ps", "--workers", 2, "--ps", 2, "--keep-checkpoint-max", 1),
    )
    peaks = {"worker": 0.0, "server": 0.0}
    with (
        log.open("w") as output,
        subprocess.Popen(list(map(str, command)), stdout=output, stderr=output) as job,
    ):
        while job.poll() is None:
            for role, pid in re.findall(r"Started (\w+) \d+ as process (\d+)", log.read_text()):
                peaks[role] = max(peaks[role], _peak_mb(pid))
            time.sleep(0.25)
    if job.returncode:
        raise RuntimeError(f"{command} failed:\n{log.read_text()[-4000:]}")
    figures = json.loads(model.with_suffix(".json").read_text())
    if figures["rows"] != distinct:
        raise RuntimeError(f"{distinct:,} IDs gave {figures['rows']:,} rows.")
    return {"first": figures["ms"][0], "second": figures["ms"][1], **peaks}


def _peak_mb(pid: str) -> float:
    with contextlib.suppress(OSError):
        if peak := re.search(r"VmHWM:\s*(\d+)", Path("/proc", pid, "status").read_text()):
            return int(peak[1]) * 1024 / 1e6
    return 0
