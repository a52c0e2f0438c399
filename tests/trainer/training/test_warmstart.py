"""`--continue-from` and `--init-from`: day after day, against one Keras model fitted in turn."""

import runpy

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataprep
import trainer
from readers import open_reader
from readers.errors import DataprepError
from tests.trainer.runs import MODELS, stored
from trainer.store.card import Card

pytestmark = pytest.mark.slow

CLICKS = MODELS / "clicks.py"
DAYS = ("mon", "tue", "wed")
OPTIONS = {"batch_size": 16, "shuffle": False, "saved_model": False}


def clicks(day):
    """Return a day's rows. Each day brings new sites and items, and loses some."""
    number = DAYS.index(day)
    random = np.random.default_rng(number)
    site, item = random.integers(0, 3, 64) + number, random.integers(0, 6, 64) + 4 * number
    return {
        "site": np.char.add("s", site.astype(str)),
        "item": np.char.add("i", item.astype(str)),
        "price": random.normal(number, 1, 64).astype("float32"),
        "y": np.float32((site + item) % 3 == 0),
    }


def variant(folder, source):
    (folder / "model.py").write_text(f"{CLICKS.read_text()}\n{source}\n")
    return folder / "model.py"


def features(rows):
    import tensorflow as tf

    return {name: tf.constant(rows[name][:, None]) for name in ("site", "item", "price")}


def exported(run):
    import keras

    return keras.saving.load_model(run / "model.keras")


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    """Make a folder with each day's table, and with Monday's run."""
    folder = tmp_path_factory.mktemp("days")
    for day in DAYS:
        pq.write_table(pa.table(clicks(day)), folder / f"{day}.parquet")
    trainer.train(CLICKS, folder / "mon.parquet", folder / "mon", label="y", **OPTIONS)
    return folder


def assert_like_fit(model_file, run, days):
    """Compare a run with one Keras model that has had every value's row from the start."""
    module = runpy.run_path(model_file)
    sites, items = [f"s{n}" for n in range(5)], [f"i{n}" for n in range(14)]
    model = module["build"](sites, items, float(clicks("mon")["price"].mean()))
    model.compile(module["optimizer"](), module["loss"])
    for rows in map(clicks, days):
        model.fit(features(rows), rows["y"], batch_size=16, shuffle=False, verbose=0)
    ours = exported(run)
    for rows in map(clicks, days):
        np.testing.assert_allclose(ours(features(rows)), model(features(rows)), rtol=0, atol=1e-5)


def test_three_days_equal_one_keras_model_fitted_in_turn(days, tmp_path):
    tuesday = {"continue_from": days / "mon", "model_params": "order=True", **OPTIONS}
    assert trainer.train(CLICKS, days / "tue.parquet", tmp_path / "tue", **tuesday).steps == 8
    wednesday = (CLICKS, days / "wed.parquet", tmp_path / "wed")
    result = trainer.train(*wednesday, continue_from=tmp_path / "tue", **OPTIONS)
    assert (result.steps, result.records, result.epochs) == (12, 64, 1)
    assert_like_fit(CLICKS, tmp_path / "wed", DAYS)
    vocabularies = [
        Card.of_run(str(run)).stats["item"].vocabulary for run in (days / "mon", wednesday[2])
    ]
    assert vocabularies[1][:6] == vocabularies[0] and len(vocabularies[1]) == 14

    (tmp_path / "tue").rename(tmp_path / "gone")  # A run resumes without the one that it continued.
    more = trainer.train(*wednesday, continue_from=tmp_path / "tue", epochs=2, **OPTIONS)
    assert (more.resumed_from_step, more.steps) == (12, 16)
    with pytest.raises(DataprepError, match="did not continue"):
        trainer.train(*wednesday, continue_from=days / "mon", **OPTIONS)


def test_averaged_weights_and_moments_go_on_as_in_fit(days, tmp_path):
    model = variant(tmp_path, "def optimizer(): return keras.optimizers.Adam(0.1, use_ema=True)")
    trainer.train(model, days / "mon.parquet", tmp_path / "mon", label="y", **OPTIONS)
    options = {"continue_from": tmp_path / "mon", **OPTIONS}
    trainer.train(model, days / "tue.parquet", tmp_path / "tue", **options)
    assert_like_fit(model, tmp_path / "tue", DAYS[:2])


@pytest.mark.system
@pytest.mark.timeout(900)
@pytest.mark.parametrize("cluster", [{"workers": 2}, {"workers": 1, "strategy": "ps"}], ids=str)
def test_a_cluster_continues_as_one_worker_does(days, tmp_path, cluster):
    rows = """
from trainer.layers import Embedding
dense = build
def build(*arguments):
    model, bucket = dense(*arguments), layers.Hashing(1000)
    rows = Embedding(1, combiner="sum", embeddings_initializer="zeros", name="rows")
    return keras.Model(model.input, model.output + rows(bucket(model.input["item"])))
"""
    model = variant(tmp_path, rows)
    trainer.train(model, days / "mon.parquet", tmp_path / "mon", label="y", **OPTIONS)
    options = {"continue_from": tmp_path / "mon", "checkpoint_steps": 3, **OPTIONS}
    trainer.train(model, days / "tue.parquet", tmp_path / "alone", **options)
    result = trainer.train(model, days / "tue.parquet", tmp_path / "tue", **options, **cluster)
    assert result.steps == 8
    for name in ("model.npz", "optimizer.npz"):
        both = (stored(tmp_path / run, name) for run in ("alone", "tue"))
        for ours, theirs in zip(*both, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
    batch = features(clicks("mon"))
    np.testing.assert_allclose(
        *(exported(tmp_path / r)(batch) for r in ("alone", "tue")), atol=1e-5
    )


@pytest.mark.parametrize("start", ["init_from", "continue_from"])
def test_new_values_get_rows_and_old_ones_keep_theirs(days, tmp_path, start):
    model = variant(tmp_path, "def optimizer(): return keras.optimizers.Adagrad(0.0)")
    options = {"label": "y", start: days / "mon", **OPTIONS}
    trainer.train(model, days / "wed.parquet", tmp_path / "wed", **options)
    monday, wednesday = exported(days / "mon"), exported(tmp_path / "wed")
    batch = features(clicks("mon"))
    np.testing.assert_allclose(wednesday(batch), monday(batch), atol=1e-6)
    assert wednesday.get_layer("shared").input_dim == (1 + 5) + (1 + 12)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('stats["item"].vocabulary', 'sorted(stats["item"].vocabulary)', "old values new numbers"),
        ("Embedding(size,", "Embedding(11,", "outgrown the 11 rows"),
        ("Embedding(size,", "Embedding(99,", "treats old values differently"),
    ],
)
def test_growth_that_would_move_old_values_is_refused(days, tmp_path, old, new, message):
    (model := tmp_path / "model.py").write_text(CLICKS.read_text().replace(old, new))
    trainer.train(model, days / "mon.parquet", tmp_path / "mon", label="y", **OPTIONS)
    with pytest.raises(DataprepError, match=message):
        trainer.train(model, days / "wed.parquet", tmp_path / "b", continue_from=tmp_path / "mon")


USERS = """
import keras
from keras import layers, ops
optimizer, loss = "sgd", "binary_crossentropy"
def custom_model(stats, text=False):
    user = keras.Input((1,), dtype="string" if text else "int64", name="user")
    price = keras.Input((1,), name="price")
    lookup = layers.StringLookup if text else layers.IntegerLookup
    users = lookup(vocabulary=stats["user"].vocabulary, name="users")
    bias = layers.Embedding(users.vocabulary_size(), 1, name="bias")(users(user))
    output = ops.sum(bias, 1) + layers.Dense(1, name="slope")(price)
    return keras.Model({"user": user, "price": price}, ops.sigmoid(output))
"""


def test_the_warehouse_changes_the_types_of_columns(tmp_path):
    (model := tmp_path / "model.py").write_text(USERS)

    def night(name, user, price, zone="UTC", **options):
        unused = pa.array([1, 2], pa.timestamp("ms", zone))
        rows = pa.table({"user": user, "price": price, "unused": unused, "y": [0.0, 1.0]})
        dataprep.convert(rows, data := tmp_path / f"{name}-data", workers=1)
        trainer.train(model, data, tmp_path / name, label="y", **OPTIONS | options)
        return exported(tmp_path / name).get_layer("users").get_vocabulary()[1:]

    assert night("a", [1, 2], [3, 4], zone=None) == [1, 2]
    served = {"continue_from": tmp_path / "a", "saved_model": True}
    assert night("b", [2.0, 3.0], [3.5, 4.25], **served) == [1, 2, 3]
    trainer.predict(model, tmp_path / "b", tmp_path / "b-data", tmp_path / "p.parquet")
    expected = exported(tmp_path / "b")({"user": np.c_[[2, 3]], "price": np.c_[[3.5, 4.25]]})
    scores = pq.read_table(tmp_path / "p.parquet")["prediction"]
    np.testing.assert_allclose(scores, expected[:, 0], atol=1e-6)
    assert night("c", [4.0, 4.0], [3, 4], init_from=tmp_path / "b") == [1, 2, 3, 4]
    assert night("d", [5.0, 1.0], [3, 4], continue_from=tmp_path / "c") == [1, 2, 3, 4, 5]
    with pytest.raises(DataprepError, match="'user' was int64 in the training data"):
        night("e", [1.5, 2.0], [3, 4], continue_from=tmp_path / "a")
    with pytest.raises(DataprepError, match="'user' was int64 in the training data"):
        night("f", ["u", "v"], [3, 4], continue_from=tmp_path / "a")
    changed = {"init_from": tmp_path / "a", "model_params": "text=True"}
    assert night("g", ["u", "v"], [3, 4], **changed) == ["u", "v"]


def test_an_open_reader_is_converted_each_time_that_it_is_scored(tmp_path):
    (model := tmp_path / "model.py").write_text(
        "import keras\noptimizer, loss = keras.optimizers.SGD(0.0), 'mse'\n"
        "def custom_model(): return keras.Sequential([keras.layers.Dense(1)])"
    )
    times = pa.array([1, 2], pa.timestamp("s"))
    for unit in ("s", "ms"):
        rows = pa.table({"t": times.cast(pa.timestamp(unit)), "y": [0.0, 1.0]})
        dataprep.convert(rows, tmp_path / unit, workers=1)
    trainer.train(model, tmp_path / "s", run := tmp_path / "run", label="y", **OPTIONS)
    reader = open_reader(tmp_path / "ms")
    scores = [trainer.evaluate(model, run, one).metrics for one in (tmp_path / "s", reader, reader)]
    assert scores == scores[:1] * 3


def test_a_run_that_failed_its_gate_does_not_go_on_with_data_that_was_mended(days, tmp_path):
    job = (CLICKS, data := tmp_path / "data", tmp_path / "run")
    dataprep.convert(days / "mon.parquet", data, workers=1)
    with pytest.raises(DataprepError, match="falls short"):
        trainer.train(*job, label="y", require="loss<0", **OPTIONS)
    with pytest.raises(DataprepError, match=r"other data.*Choose another --output\.$"):
        trainer.train(CLICKS, days / "tue.parquet", job[2], label="y", **OPTIONS)
    dataprep.convert(days / "tue.parquet", data, workers=1, overwrite=True)
    with pytest.raises(DataprepError, match=r"failed its gate.*another --output.*data@1"):
        trainer.train(*job, label="y", require="loss<9", epochs=2, **OPTIONS)
    assert trainer.train(CLICKS, f"{data}@1", job[2], label="y", **OPTIONS).resumed_from_step == 4


def test_only_a_finished_run_of_the_same_model_is_continued(days, tmp_path):
    def refuse(message, source="", run=days / "mon"):
        with pytest.raises(DataprepError, match=message):
            trainer.train(variant(tmp_path, source), table, tmp_path / "out", continue_from=run)

    table = days / "tue.parquet"
    refuse("no optimizer state", run=days / "mon/model.keras")
    refuse("state of Adagrad, and the model file gives SGD", "optimizer = 'sgd'")
    deeper = "m = build(s['site'].vocabulary, s['item'].vocabulary, s['price'].mean)"
    head = "keras.Model(m.input, layers.Dense(1, name='head')(m.output))"
    refuse("fits head.*--init-from", f"def custom_model(stats): s = stats; {deeper}; return {head}")
    stop = "keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: 1 / (1 - epoch))"
    model = variant(tmp_path, f"callbacks = [{stop}]")
    with pytest.raises(DataprepError, match="ZeroDivisionError"):
        trainer.train(model, table, tmp_path / "cut", label="y", epochs=2, **OPTIONS)
    refuse("has not finished", run=tmp_path / "cut")
