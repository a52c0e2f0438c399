"""Shards -> batches in tf.data, with checksums on."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf

import dataprep
import readers
from benchmarks import clicklog, content
from benchmarks.harness import Bench, Row
from readers import recordio

_BATCH_SIZE = 256


def _rate(make: Callable[[], tf.data.Dataset]) -> float:
    options = tf.data.Options()
    options.autotune.enabled = False  # Its thread can hold up the end of a pass for as long again.
    began = time.perf_counter()
    records = make().with_options(options).reduce(0, lambda total, batch: total + tf.size(batch))
    return int(records) / (time.perf_counter() - began)


def _checksum(dataset: tf.data.Dataset) -> list[bytes]:
    return list(
        dataset.map(lambda batch: tf.fingerprint(batch[None])[0])
        .map(tf.io.serialize_tensor)
        .as_numpy_iterator()
    )


def run(bench: Bench) -> list[Row]:
    with recordio.Writer(bench.scratch / "source") as writer:
        for text in itertools.islice(content.documents(650, 750), bench.scaled(2_000_000)):
            writer.write(text.encode())
    rows = clicklog.write_parquet(bench.scratch / "rows.parquet", bench.scaled(1_000_000))
    return [
        *_compare(bench, bench.scratch / "source", "700-byte texts"),
        *_compare(bench, rows, "40-column rows"),
    ]


def _compare(bench: Bench, source: Path, records: str) -> list[Row]:
    for format in ("recordio", "tfrecord"):
        dataprep.convert(source, bench.fresh(format), format=format)
    files = sorted(map(str, (bench.scratch / "tfrecord" / "data").iterdir()))

    def ours(format: str) -> tf.data.Dataset:
        return readers.tensorflow.as_dataset(
            readers.open_reader(bench.scratch / format), _BATCH_SIZE
        )

    datasets = {
        "RecordIO": lambda: ours("recordio"),
        "TFRecord": lambda: ours("tfrecord"),
        "theirs": lambda: tf.data.TFRecordDataset(files).batch(_BATCH_SIZE),
    }
    first, *others = (_checksum(make()) for make in datasets.values())
    if any(other != first for other in others):
        raise RuntimeError("the batches differ")
    rates = bench.medians({name: functools.partial(_rate, make) for name, make in datasets.items()})
    return [
        Row(
            f"{name} -> `tf.data`, {records}",
            "`TFRecordDataset`",
            rates[name],
            rates["theirs"],
            "records/s",
            "higher",
        )
        for name in ("RecordIO", "TFRecord")
    ]
