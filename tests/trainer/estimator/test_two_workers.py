"""The Estimator on two local processes."""

import os

import numpy as np
import pytest

from tests.trainer.estimator import models
from tests.trainer.estimator.models import RECORDS, compile_args, counting
from trainer import Estimator

pytestmark = pytest.mark.slow


def from_files(config):
    import tensorflow as tf

    def parse(line):
        *features, label = tf.io.decode_csv(line, [0.0] * 4)
        return tf.stack(features), label

    def note_reader(line):
        tf.print(line, output_stream=f"file://{config['folder']}/read-by-{os.getpid()}")
        return line

    files = tf.data.Dataset.list_files(f"{config['folder']}/{config['files']}")
    lines = files.interleave(tf.data.TextLineDataset).map(note_reader)
    return lines.map(parse).shuffle(50).batch(config["batch_size"])


def write_files(folder, header=""):
    """Three files of very different sizes."""
    rows = np.column_stack(models.numbered_data())
    for number, part in enumerate(np.split(rows, [80, 98])):
        np.savetxt(folder / f"part-{number}.csv", part, delimiter=",", header=header, comments="")
    np.savetxt(folder / "all.csv", rows, delimiter=",")


def test_files_are_shared_out_and_one_file_is_shared_by_rows(tmp_path):
    write_files(tmp_path)
    (tmp_path / "validation").mkdir()

    def one_file(config):
        return from_files({**config, "folder": tmp_path / "validation", "files": "../all.csv"})

    config = {"batch_size": 16, "folder": tmp_path, "files": "part-*"}
    estimator = Estimator(counting, compile_args, config, workers_per_node=2)
    result = estimator.fit(from_files, epochs=3, validation_data=one_file)
    assert models.visits(estimator) == [3] * RECORDS
    assert result["validation_loss"] == pytest.approx(models.true_loss(estimator), rel=1e-3)
    assert result["validation_loss"] < 0.05
    # Past the look at a first batch, each worker read only the files that were its own.
    reads = [len(log.read_text().splitlines()) for log in tmp_path.glob("read-by-*")]
    assert len(reads) == 2
    assert sum(reads) <= (3 + 1 + 2) * RECORDS


def test_two_workers_equal_one_on_a_shuffled_dataset_that_has_no_files(tmp_path):
    def in_memory(config):
        import tensorflow as tf

        examples = tf.data.Dataset.from_tensor_slices(models.numbered_data())
        # The last batch has one example, so one worker has none.
        return examples.shuffle(RECORDS).batch(20)

    config = {"batch_size": 20, "seed": 7, "rate": 0.02}
    one, two = (Estimator(counting, compile_args, config, workers) for workers in (1, 2))
    assert two.fit(in_memory, epochs=2) == pytest.approx(one.fit(in_memory, epochs=2), rel=1e-4)
    assert models.visits(two) == [2] * RECORDS
    for ours, theirs in zip(two.get_model().weights, one.get_model().weights, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-5)


def test_a_table_is_trained_on_once_and_a_killed_worker_costs_nothing(tmp_path):
    import keras

    write_files(tmp_path, "a,b,number,y")

    def model_creator(config):
        return keras.Sequential([keras.Input((3,)), counting(config)])

    def die_once(epoch, logs):
        if epoch == 1 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), 9)

    estimator = Estimator(model_creator, compile_args, {"batch_size": 15}, workers_per_node=2)
    estimator.fit(
        tmp_path / "part-*.csv",
        epochs=2,
        feature_cols=["a", "b", "number"],
        label_cols=["y"],
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_begin=die_once)],
    )
    assert (tmp_path / "died").exists()
    assert estimator.get_model().layers[0].visits.numpy().tolist() == [2] * RECORDS
    assert models.true_loss(estimator) < 0.5
