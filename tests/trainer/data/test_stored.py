"""What `--label` makes of rests and of JPEGs, in graph operations."""

import io

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageOps

from dataprep.encoding.columns import encode_batch
from tests.dataprep.encoding.test_annexes import HARD, bits

pytestmark = pytest.mark.slow


def test_old_specs_give_float32_and_the_rests_give_every_bit():
    import tensorflow as tf

    from trainer.data.stored import with_rests

    lists = [HARD[:n] for n in range(len(HARD))]
    pairs = [[x, 0.3] for x in HARD]
    table = pa.table({"x": HARD, "many": lists, "pair": pa.array(pairs, pa.list_(pa.float64(), 2))})
    specs = {
        "x": tf.io.FixedLenFeature([], tf.float32),
        "many": tf.io.RaggedFeature(tf.float32),
        "pair": tf.io.FixedLenFeature([2], tf.float32),
    }
    records = encode_batch(table).records.to_pylist()
    floats = tf.io.parse_example(records, specs)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(floats["x"], np.array(HARD).astype(np.float32))
    rests = {f"{name}#rest": tf.io.FixedLenFeature([], tf.string, b"") for name in specs}
    rests = tf.io.parse_example(records, rests)
    exact = {name: tf.function(with_rests)(floats[name], rests[f"{name}#rest"]) for name in specs}
    assert bits(exact["x"]) == bits(HARD)
    assert bits(exact["pair"]) == bits(pairs)
    assert [bits(row) for row in exact["many"].numpy()] == list(map(bits, lists))


def test_a_float64_input_gets_the_exact_value(tmp_path):
    import keras
    import pyarrow.parquet as pq

    import readers
    from trainer.data.columns import LabelPipeline
    from trainer.data.sources import schema_of_reader
    from trainer.mode import Mode

    table = pa.table({"id": [16777217.0, 0.1], "y": [0.1, 0.2]})
    pq.write_table(table, tmp_path / "t.parquet")
    reader = readers.open_reader(tmp_path / "t.parquet")
    given = keras.Input((), dtype="float64", name="id")
    model = keras.Model({"id": given}, keras.ops.cast(given, "float32"))
    columns = {"id": schema_of_reader(reader)["id"]}
    pipeline = LabelPipeline(reader, Mode.TRAINING, model, columns, label="y", fill_nulls=False)
    features, labels = pipeline.parse(encode_batch(table).records.to_pylist())
    assert features["id"].numpy().tolist() == [16777217.0, 0.1]
    assert labels.dtype == "float32"


@pytest.mark.parametrize("order", ["<", ">"])
def test_jpegs_are_turned_as_pillow_turns_them(order):
    import keras
    import tensorflow as tf

    from trainer.data.stored import decode_images

    target = keras.Input((None, None, 3))
    decode = tf.function(lambda files: decode_images(files, target))
    picture = Image.fromarray(np.arange(0, 216, 12, "u1").reshape(2, 3, 3)).resize((24, 16), 0)
    for orientation in (None, *range(10)):
        exif, file = Image.Exif(), io.BytesIO()
        exif.endian, exif[271], exif[274] = order, "maker", orientation or 0
        tags = {} if orientation is None else {"exif": exif}
        picture.save(file, "JPEG", quality=100, subsampling=0, **tags)
        expected = np.asarray(ImageOps.exif_transpose(Image.open(file)))
        np.testing.assert_allclose(decode(tf.constant([file.getvalue()]))[0], expected, atol=4)
