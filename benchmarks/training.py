"""Training on one worker, beside `keras.Model.fit` over `TFRecordDataset`.

Both sides train the same model on the same TFRecord files, in processes of their own. The clock
runs from the end of the first epoch, which pays for tracing, to the end of the last, so it covers
each epoch's start and our checkpoints.
"""

from __future__ import annotations

import functools
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import clicklog
from benchmarks.harness import ROOT, Bench, Row, dataprep, timed

EPOCHS = 3
_CLOCK = """
def callbacks():
    import json, time, keras

    class Clock(keras.callbacks.Callback):
        ends = []

        def on_epoch_end(self, epoch, logs):
            self.ends.append(time.perf_counter())
            with open({path!r}, "w") as file:
                json.dump(dict(seconds=self.ends[-1] - self.ends[0], loss=logs["loss"]), file)

    return [Clock()]
"""
_SMALL_NETWORK = """
def custom_model():
    from keras import Input, Sequential, layers

    hidden = layers.Dense(128, activation="relu")
    return Sequential([Input((SIDE, SIDE, 1)), layers.Flatten(), hidden, layers.Dense(10)])
"""


def run(bench: Bench) -> list[Row]:
    digits = (ROOT / "examples" / "mnist.py").read_text()
    tabular = (ROOT / "examples" / "wide_and_deep.py").read_text()
    few, many, clicks = bench.scaled(20_000), bench.scaled(200_000), bench.scaled(400_000)
    plain = "`keras.Model.fit` over `TFRecordDataset`"
    return [
        Row(
            "training the example's convolutional network, batches of 64",
            plain,
            *_rates(bench, digits, _images(bench, few), few, 64),
            unit="examples/s",
            better="higher",
        ),
        Row(
            "training a small dense network, batches of 64",
            plain,
            *_rates(bench, digits + _SMALL_NETWORK, _images(bench, many), many, 64),
            unit="examples/s",
            better="higher",
        ),
        Row(
            "tabular training with `--label`, 40 columns, batches of 512",
            "`fit` with `parse_single_example`",
            *_rates(bench, tabular, _clicks(bench, clicks), clicks, 512, "--label=label"),
            unit="examples/s",
            better="higher",
        ),
    ]


def _images(bench: Bench, count: int) -> Path:
    pixels = np.random.default_rng(0).integers(0, 256, (count, 784), np.uint8)
    table = pa.table({"image": list(map(bytes, pixels)), "label": pixels[:, 0] % 10})
    pq.write_table(table, bench.scratch / "table.parquet")
    return _convert(bench)


def _clicks(bench: Bench, count: int) -> Path:
    clicklog.write_parquet(bench.scratch / "table.parquet", count)
    return _convert(bench)


def _convert(bench: Bench) -> Path:
    data = bench.fresh("data")
    plain = ("--format=tfrecord", "--compression=none")
    timed(dataprep("convert", bench.scratch / "table.parquet", data, *plain))
    return data


def _rates(
    bench: Bench, source: str, data: Path, records: int, batch_size: int, *label: str
) -> tuple[float, float]:
    model, clock = bench.scratch / "model.py", bench.scratch / "clock.json"
    model.write_text(source + _CLOCK.format(path=str(clock)))

    def rate(command: list[object]) -> float:
        bench.fresh("output")
        output = timed(command, {"PYTHONPATH": str(ROOT)}).stdout
        assert json.loads(output.splitlines()[-1])["records"] == EPOCHS * records
        measured = json.loads(clock.read_text())
        assert np.isfinite(measured["loss"])
        return (EPOCHS - 1) * records / measured["seconds"]

    ours = dataprep("train", "--model", model, "--data", data, "--output", bench.scratch / "output")
    ours += [*label, "--epochs", EPOCHS, "--batch-size", batch_size, "--no-saved-model", "--json"]
    theirs = [sys.executable, "-m", "benchmarks.training", model, data, batch_size]
    rates = bench.medians(
        {"dataprep": functools.partial(rate, ours), "keras": functools.partial(rate, theirs)}
    )
    return rates["dataprep"], rates["keras"]


def _fit_with_keras(model_file: str, data: str, batch_size: int) -> None:
    import tensorflow as tf

    from dataprep.statistics.fitted import fit_stats
    from readers import open_reader

    file, reader = runpy.run_path(model_file), open_reader(data)
    count = sum(count for _, count in reader.create_shards().values())
    records = tf.data.TFRecordDataset(list(reader.create_shards())).shuffle(10_000)
    if "dataset_fn" in file:
        model, examples = file["custom_model"](), file["dataset_fn"](records, "training")
    else:
        columns = {name: f for name, f in reader.metadata.schema.items() if name != "label"}
        model = file["custom_model"](columns, fit_stats(reader))
        examples = records.map(_row_parser(columns), num_parallel_calls=tf.data.AUTOTUNE)
    metrics = list(file["eval_metrics_fn"]().values())
    model.compile(file["optimizer"](), file["loss"], metrics=metrics)
    # It fails unless each epoch has exactly this many records.
    examples = examples.apply(tf.data.experimental.assert_cardinality(count))
    batches = examples.batch(batch_size).prefetch(tf.data.AUTOTUNE)
    model.fit(batches, epochs=EPOCHS, callbacks=file["callbacks"](), verbose=0, shuffle=False)
    print(json.dumps({"records": EPOCHS * count}))


def _row_parser(columns):
    """Give the model the same inputs as `--label`, a record at a time."""
    import tensorflow as tf

    types = {"int64": (tf.int64, -(2**62)), "float": (tf.float32, -1e38), "bytes": (tf.string, "")}
    spec = {
        name: tf.io.FixedLenFeature([1], types[f.kind][0], [types[f.kind][1]])
        for name, f in columns.items()
    }
    spec["label"] = tf.io.FixedLenFeature([], tf.int64)

    def parse(record):
        row = tf.io.parse_single_example(record, spec)
        for name, feature in columns.items():
            if feature.nullable:
                missing = tf.equal(row[name], types[feature.kind][1])
                row[f"{name}_missing"] = tf.cast(missing, tf.float32)
                if feature.kind != "bytes":
                    row[name] = tf.where(missing, tf.zeros_like(row[name]), row[name])
        label = row.pop("label")
        return row, label

    return parse


if __name__ == "__main__":
    _fit_with_keras(sys.argv[1], sys.argv[2], int(sys.argv[3]))
