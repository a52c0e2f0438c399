"""A model meets the preprocessing that it was trained with, or the job is refused."""

import io
import json
import shlex
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import dataprep
import trainer
from readers.errors import DataprepError
from tests import commands
from tests.archives import write_tar
from tests.trainer.runs import EXAMPLES, IDS, X, variant, write_shards

pytestmark = pytest.mark.slow

WORDS = np.array(["b", "a", "b", "c"])[IDS % 4]
TABULAR = """
    del dataset_fn, eval_metrics_fn
    loss = keras.losses.MeanSquaredError()

    def custom_model({parameters}):
        word, x = keras.Input((1,), dtype="string", name="word"), keras.Input((1,), name="x")
        words = keras.layers.StringLookup(vocabulary={vocabulary}, output_mode="one_hot")(word)
        scaled = keras.layers.Normalization({moments})(x)
        row = keras.ops.concatenate([keras.ops.cast(words, "float32"), scaled], 1)
        return keras.Model([word, x], keras.layers.Dense(1)(row))
"""
FITTED = TABULAR.format(
    parameters="stats",
    vocabulary="stats['word'].vocabulary",
    moments="axis=None, mean=stats['x'].mean, variance=stats['x'].variance",
)


def write_rows(path, words=WORDS, x=X[:, 0], **more):
    pq.write_table(pa.table({"word": words, "x": x, "y": np.float32(words == "a"), **more}), path)
    return path


def predictions(model, run, data, **options):
    trainer.predict(model, run, data, run / "p.parquet", overwrite=True, **options)
    return pq.read_table(run / "p.parquet")


def test_statistics_come_from_the_training_split_and_stay_with_the_run(tmp_path):
    import keras
    import tensorflow as tf

    is_val = IDS >= 80
    words, x = np.where(is_val, "z", WORDS), np.where(is_val, 1000, X[:, 0])
    rows = write_rows(tmp_path / "rows.parquet", words, x, side=np.where(is_val, "val", "train"))
    dataprep.convert(rows, tmp_path / "data", split_by="side", workers=1)
    model, run = variant(tmp_path, FITTED), tmp_path / "run"
    for epochs in (1, 2):
        trainer.train(model, tmp_path / "data", run, label="y", epochs=epochs, saved_model=False)
    saved = keras.saving.load_model(run / "model.keras")
    layers = {type(layer).__name__: layer for layer in saved.layers}
    assert layers["StringLookup"].get_vocabulary() == ["[UNK]", "b", "a", "c"]
    assert float(layers["Normalization"].input_mean) == pytest.approx(x[:80].mean())
    assert float(layers["Normalization"].input_variance) == pytest.approx(x[:80].var())
    [origin] = json.loads((run / "model.json").read_text())["origin"]
    assert "rows.parquet" in json.dumps(origin["conversions"])

    # The whole table has other statistics, and the saved ones are used on it.
    expected = saved([tf.constant(words[:, None]), tf.constant(x[:, None])])[:, 0]
    np.testing.assert_allclose(predictions(model, run, rows)["prediction"], expected, rtol=1e-5)


@pytest.mark.parametrize("reading", ["open({!r}).read().split()", "{!r}"], ids=["python", "native"])
def test_a_reordered_vocabulary_file_is_refused_by_name(tmp_path, reading):
    (vocabulary := tmp_path / "words.txt").write_text("a\nb\nc")
    moments, words = "mean=0, variance=2", reading.format(str(vocabulary))
    source = TABULAR.format(parameters="", vocabulary=words, moments=moments)
    model, rows = variant(tmp_path, source), write_rows(tmp_path / "rows.parquet")
    trainer.train(model, rows, tmp_path / "run", label="y", saved_model=False)
    before = trainer.evaluate(model, tmp_path / "run", rows)

    vocabulary.write_text("c\nb\na")
    with pytest.raises(DataprepError, match=r"words\.txt.*changed since training"):
        trainer.evaluate(model, tmp_path / "run", rows)
    with pytest.raises(DataprepError, match=r"words\.txt.*changed since training"):
        trainer.train(model, rows, tmp_path / "run", label="y", epochs=2)
    if "open" in reading:  # TensorFlow itself reads a file only once in a process.
        with pytest.raises(DataprepError, match="another vocabulary"):
            trainer.train(model, rows, tmp_path / "next", label="y", init_from=tmp_path / "run")
    vocabulary.write_text("a\nb\nc")
    assert trainer.evaluate(model, tmp_path / "run", rows) == before


def test_a_layer_that_was_never_adapted_is_refused(tmp_path):
    model = variant(tmp_path, TABULAR.format(parameters="", vocabulary=["a"], moments=""))
    with pytest.raises(DataprepError, match=r"Normalization layer .* never adapted"):
        trainer.train(model, write_rows(tmp_path / "rows.parquet"), tmp_path / "run", label="y")


def test_a_changed_variable_is_refused(tmp_path, monkeypatch):
    model, data = variant(tmp_path, "import os; os.environ['SCALE']"), write_shards(tmp_path / "d")
    monkeypatch.setenv("SCALE", "1")
    trainer.train(model, data, tmp_path / "run", saved_model=False)
    monkeypatch.setenv("SCALE", "2")
    with pytest.raises(DataprepError, match=r"variable SCALE.*changed since training"):
        trainer.evaluate(model, tmp_path / "run", data)


@pytest.mark.system
def test_pictures_train_as_files_or_arrays_and_are_scored_through_a_hook(tmp_path):
    import keras

    pixels, files = np.random.default_rng(0).integers(0, 256, (12, 4, 4, 3), np.uint8), []
    for number, picture in enumerate(pixels):
        Image.fromarray(picture).save(png := io.BytesIO(), "png")
        files.append((f"{'cat' if number < 6 else 'dog'}/{number}.png", png.getvalue()))
    tar = write_tar(tmp_path / "pets.tar", files)
    model = variant(
        tmp_path,
        """
        import numpy, PIL.Image
        del dataset_fn, eval_metrics_fn
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

        def custom_model():
            layers = keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(2)
            return keras.Sequential([keras.Input((4, 4, 3)), *layers])

        def prepare_data(file, name):
            return {"image": numpy.asarray(PIL.Image.open(file)), "label": int("dog" in name)}
        """,
    )
    dataprep.convert(tar, tmp_path / "files", workers=1)
    dataprep.convert(tar, tmp_path / "arrays", hook=model, raw_arrays=True, workers=1)
    for name in ("files", "arrays"):
        trainer.train(model, tmp_path / name, tmp_path / f"on-{name}", label="label")
    expected = keras.saving.load_model(tmp_path / "on-files/model.keras")(pixels).numpy()
    named = predictions(model, tmp_path / "on-files", tmp_path / "files", class_names=True)
    hooked = predictions(model, tmp_path / "on-arrays", tar, hook=model)
    for table in (named, hooked):
        np.testing.assert_allclose(table["prediction"].to_pylist(), expected, atol=1e-5)
    assert named.column(-1).to_pylist() == [("cat", "dog")[n] for n in expected.argmax(1)]
    scores = [
        trainer.evaluate(model, tmp_path / "on-arrays", tar, hook=model),
        trainer.evaluate(model, tmp_path / "on-arrays", tmp_path / "arrays"),
    ]
    assert scores[0] == scores[1]


@pytest.mark.system
def test_the_flights_go_from_the_csv_to_a_served_model(tmp_path, shared_data):
    import tensorflow as tf
    from sklearn.metrics import roc_auc_score

    from tests.stored import records_of

    shutil.copytree(EXAMPLES, tmp_path / "examples")
    shutil.copy(shared_data / "real" / "flights.csv.gz", tmp_path)
    manual = (EXAMPLES / "flights.py").read_text().replace("\\\\\n", "")
    lines = [line for line in manual.splitlines() if line.startswith("    dataprep ")]
    results = [commands.succeed(*shlex.split(line)[1:], cwd=tmp_path) for line in lines]
    table = pq.read_table(tmp_path / "late.parquet")
    known = table.filter(table["late"].is_valid())
    auc = roc_auc_score(known["late"], known["prediction"])
    assert results[1]["metrics"]["val_auc"] == pytest.approx(auc, abs=1e-4)

    served = tf.saved_model.load(tmp_path / "delays" / "saved_model")
    answers = served.serve_examples(records_of(tmp_path / "flights", "val")[:1000])["prediction"]
    np.testing.assert_allclose(answers[:, 0], table["prediction"][:1000], atol=1e-5)
