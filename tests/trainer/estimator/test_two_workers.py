"""The Estimator on two local processes."""

import os
from types import SimpleNamespace

import numpy as np
import pytest

from tests.trainer.estimator import models
from tests.trainer.estimator.models import RECORDS, compile_args, counting
from trainer import Estimator

pytestmark = pytest.mark.slow

ROWS = np.column_stack(models.numbered_data())


def examples_of(lines):
    import tensorflow as tf

    def parse(line):
        *features, label = tf.io.decode_csv(line, [0.0] * 4)
        return tf.stack(features), label

    return lines.map(parse)


@pytest.mark.system
def test_each_worker_reads_its_own_files_however_uneven(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    for number, part in enumerate(np.split(ROWS, [80, 98])):
        np.savetxt(tmp_path / f"part-{number}.csv", part, delimiter=",")
    table = tmp_path / "all.parquet"
    pq.write_table(pa.table({"x": ROWS[:, :3].tolist(), "y": ROWS[:, 3]}), table)

    def from_files(config):
        import tensorflow as tf

        def note_reader(line):
            tf.print(line, output_stream=f"file://{tmp_path}/read-by-{os.getpid()}")
            return line

        files = tf.data.Dataset.list_files(f"{tmp_path}/part-*")
        lines = files.interleave(tf.data.TextLineDataset).map(note_reader)
        return examples_of(lines).shuffle(50).batch(config["batch_size"])

    estimator = Estimator(counting, compile_args, {"batch_size": 16}, workers_per_node=2)
    result = estimator.fit(from_files, 5, validation_data=table, feature_cols="x", label_cols="y")
    assert models.visits(estimator) == [5] * RECORDS
    assert result["validation_loss"] == pytest.approx(models.true_loss(estimator), abs=1e-5)
    assert result["validation_loss"] < 0.05
    # Five epochs, and three looks at a first batch. Reading everything twice would be over ten.
    reads = [len(log.read_text().splitlines()) for log in tmp_path.glob("read-by-*")]
    assert len(reads) == 2
    assert sum(reads) <= 8 * RECORDS


@pytest.mark.system
def test_two_workers_equal_one_on_data_that_cannot_be_shared_by_file(tmp_path):
    np.savetxt(tmp_path / "all.csv", ROWS, delimiter=",")

    def in_memory(config):
        import tensorflow as tf

        examples = tf.data.Dataset.from_tensor_slices(models.numbered_data())
        # The last batch has one example, so one worker has none.
        return examples.shuffle(RECORDS).batch(20)

    def one_file(config):
        import tensorflow as tf

        return examples_of(tf.data.TextLineDataset(str(tmp_path / "all.csv"))).batch(20)

    config = {"batch_size": 20, "seed": 7, "rate": 0.02}
    one, two = (Estimator(counting, compile_args, config, workers) for workers in (1, 2))
    results = [each.fit(in_memory, epochs=2, validation_data=one_file) for each in (one, two)]
    assert results[1] == pytest.approx(results[0], rel=1e-4)
    assert models.visits(two) == [2] * RECORDS
    for ours, theirs in zip(two.get_model().weights, one.get_model().weights, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-5)


def test_a_dataset_that_skips_is_split_by_rows_ragged_and_sparse_ones_too(tmp_path):
    import tensorflow as tf

    from trainer.estimator.call import CreatorData, EstimatorCall, ModelMaker
    from trainer.estimator.feeds import one_pass, open_feed

    for number, text in enumerate(["1\n2 2\n3\n", "4\n5 5 5\n6\n"]):
        (tmp_path / f"{number}.txt").write_text(text)

    def creator(config):
        lines = tf.data.TextLineDataset([str(tmp_path / f"{n}.txt") for n in (0, 1)])
        words = lines.skip(1).batch(3).map(tf.strings.split)
        return words.map(lambda ragged: (ragged, ragged.to_sparse()))

    call = EstimatorCall(
        maker=ModelMaker(None, None, {}, 0),
        batch_size=3,
        data={"training": CreatorData(creator, {})},
        steps={"training": None},
    )

    def rows_of(rank):
        feed = open_feed(call, "training", None, SimpleNamespace(rank=rank, size=2))
        for ragged, sparse in one_pass(feed, None):
            assert feed.spec[1].is_compatible_with(sparse)
            assert tf.RaggedTensor.from_sparse(sparse).to_list() == ragged.to_list()
            yield from (b"".join(row) for row in ragged.to_list())

    assert [list(rows_of(rank)) for rank in (0, 1)] == [[b"22", b"555"], [b"3", b"4", b"6"]]
