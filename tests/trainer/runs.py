"""Data, model files and stored weights for the trainer's tests."""

import io
import textwrap
from pathlib import Path

import numpy as np
import pyarrow as pa

from dataprep.encoding.columns import encode_batch
from readers.io import storage
from readers.recordio import Writer
from trainer.store.checkpoints import CheckpointStore

MODELS = Path(__file__).parent / "models"
EXAMPLES = Path(__file__).parents[2] / "examples"
COUNTING = MODELS / "counting.py"
LIKE_FIT = MODELS / "like_fit.py"
REGRESSION = MODELS / "regression.py"

IDS = np.arange(100)
X = np.random.default_rng(0).normal(size=(100, 3)).astype(np.float32)
Y = X @ np.float32([1, -2, 0.5]) + 3
KEPT = IDS % 7 != 3  # The records that the counting model's filter lets through.

# About 17 records a window, so that an epoch has several for each worker.
SMALL_WINDOWS = {"window_mb": 0.001, "records_per_task": 3, "batch_size": 8, "saved_model": False}


def write_shards(folder, sizes=(61, 2, 37)):
    rows = pa.record_batch({"id": IDS, "x": pa.array(list(X)), "y": Y})
    records = encode_batch(rows).records
    folder.mkdir()
    for number, size in enumerate(sizes):
        with Writer(str(folder / f"part-{number}.recordio")) as writer:
            writer.write_batch(records.slice(sum(sizes[:number]), size))
    return folder


def variant(folder, source, name="model.py"):
    """Write the regression model's file, with some of its functions replaced."""
    path = folder / name
    path.write_text(f"{REGRESSION.read_text()}\n{textwrap.dedent(source)}")
    return path


def stored(output, name="model.npz"):
    """Return the arrays of the newest checkpoint."""
    content = storage.read_bytes(storage.join(CheckpointStore(output).latest().path, name))
    with np.load(io.BytesIO(content)) as arrays:
        return [arrays[key] for key in arrays.files]


def assert_each_record_counted(output, epochs):
    visits, passes = (array for array in stored(output) if array.shape == IDS.shape)
    np.testing.assert_array_equal(visits, KEPT * epochs)
    np.testing.assert_array_equal(passes, KEPT * epochs)


def assert_same_state(output, other):
    for name in ("model.npz", "optimizer.npz"):
        for ours, theirs in zip(stored(output, name), stored(other, name), strict=True):
            np.testing.assert_array_equal(ours, theirs)


def plan_faults(folder, *orders):
    """Return the `model_params` with which the counting model carries out these orders."""
    folder.mkdir(exist_ok=True)
    for order in orders:
        (folder / order).touch()
    return {"faults": str(folder)}


def flags(**options):
    """Python options as the command line's."""
    for name, value in options.items():
        name = name.replace("_", "-")
        if isinstance(value, dict):
            value = ";".join(f"{key}={item!r}" for key, item in value.items())
        yield f"--no-{name}" if value is False else f"--{name}={value}"
