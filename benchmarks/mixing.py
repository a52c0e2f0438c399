"""How well the default shuffles mix 100 sorted classes, beside a true shuffle, from disk and S3."""

from __future__ import annotations

import io
import json
import os
import sys
import tarfile
from pathlib import Path

import numpy as np

import dataprep
from benchmarks.harness import ROOT, Bench, Row, timed
from benchmarks.slow_s3 import serving

CLASSES, BATCH, DATASET_BYTES = 100, 64, 10**9
RECORD_BYTES = {"3 kB": 3000, "100 kB": 100_000}
CONTESTANT = ROOT / "benchmarks" / "contestants" / "mixing_labels.py"


def run(bench: Bench) -> list[Row]:
    rows = []
    for name, size in RECORD_BYTES.items():
        per_class = bench.scaled(DATASET_BYTES // size // CLASSES)
        dataset = bench.fresh("bucket") / "sorted"
        write_sorted_tar(tar := bench.scratch / "sorted.tar", per_class, size)
        dataprep.convert(tar, dataset, workers=2, sync=False)
        tar.unlink()
        every = np.arange(CLASSES).repeat(per_class)
        true = count_classes(np.random.default_rng(0).permutation(every)).mean()
        with serving(bench.scratch) as server:
            command = [sys.executable, CONTESTANT, dataset, "s3://bucket/sorted"]
            served = json.loads(timed(command, server.environment).stdout.splitlines()[-1])
        for loader, epochs in served.items():
            for place, logged in zip(("disk", "S3"), epochs, strict=True):
                labels = logged[-len(every) :]  # `train` first tries the loss on a sample.
                if not np.array_equal(np.sort(labels), every):
                    raise RuntimeError(f"{loader} gave other labels from {place} than were stored")
                counts = count_classes(np.array(labels))
                work = f"classes in a batch of {BATCH}, sorted {name} records, `{loader}`, {place}"
                for kind, ours in (("mean", counts.mean()), ("worst", counts.min())):
                    figures = float(ours), true, "classes", "higher"
                    rows.append(Row(f"{work}: {kind}", "a true shuffle's mean", *figures))
    return rows


def write_sorted_tar(path: Path, per_class: int, size: int) -> None:
    """Write files of random bytes, one class after another."""
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for number in range(CLASSES * per_class):
            member = tarfile.TarInfo(f"class-{number // per_class:03}/{number}.jpg")
            member.size = size
            tar.addfile(member, io.BytesIO(os.urandom(size)))


def count_classes(labels: np.ndarray) -> np.ndarray:
    """Count the distinct labels in each whole batch."""
    batches = np.sort(labels[: len(labels) // BATCH * BATCH].reshape(-1, BATCH))
    return (np.diff(batches) > 0).sum(axis=1) + 1
