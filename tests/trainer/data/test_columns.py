"""`--label`: training with no `dataset_fn`."""

import textwrap

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataprep
import trainer
from readers.errors import DataprepError
from tests.trainer.runs import EXAMPLES, assert_same_state

pytestmark = pytest.mark.slow

WIDE_AND_DEEP = EXAMPLES / "wide_and_deep.py"
ROWS = {
    "count": [1, None, 0, 2**40],
    "price": [0.5, 1.5, None, 0.0],
    "city": ["ab", "", None, "çde"],
    "tags": [[1, 2], [], None, [5]],
    "y": [1.0, 2.0, None, 4.0],
}


def echo(folder, inputs, outputs):
    """Write a model file whose outputs show what its inputs were."""
    source = f"""
        import keras
        import tensorflow as tf
        from keras import Input, ops

        def custom_model():
            inputs = {inputs}
            return keras.Model(inputs, Echo()(inputs))

        class Echo(keras.Layer):
            def build(self, shapes):
                self.zero = self.add_weight((), "zeros")

            def call(self, x):
                return tf.concat([tf.cast(one, "float32") for one in {outputs}], 1) + self.zero

        def loss(labels, predictions):
            return labels + 0 * predictions[:, 0]

        optimizer = "sgd"
    """
    (folder / "echo.py").write_text(textwrap.dedent(source))
    return folder / "echo.py"


@pytest.fixture
def table(tmp_path):
    pq.write_table(pa.table(ROWS), tmp_path / "rows.parquet")
    return tmp_path / "rows.parquet"


def seen(folder, model, source, **options):
    result = trainer.train(model, source, folder / "out", label="y", saved_model=False, **options)
    reader_options = options.get("reader_options", {})
    output = folder / "seen.parquet"
    trainer.predict(model, folder / "out", source, output, reader_options=reader_options)
    return result, pq.read_table(output)["prediction"].to_pylist()


def test_nulls_are_told_from_zeros_and_rows_without_a_label_are_counted(tmp_path, table, caplog):
    inputs = (
        "{n: Input((1,), dtype='string' if n == 'city' else 'float32', name=n) for n in "
        "'count count_missing price price_missing city city_missing'.split()} | "
        "{'tags': Input((None,), dtype='int64', name='tags')}"
    )
    outputs = (
        "[x['count'], x['count_missing'], x['price'], x['price_missing'], "
        "tf.strings.length(x['city']), x['city_missing'], tf.reduce_sum(x['tags'], 1, True)]"
    )
    result, rows = seen(tmp_path, echo(tmp_path, inputs, outputs), table)
    assert rows == [
        [1, 0, 0.5, 0, 2, 0, 3],
        [0, 1, 1.5, 0, 0, 0, 0],
        [0, 0, 0, 1, 0, 1, 0],
        [2**40, 0, 0, 0, 4, 0, 5],
    ]
    assert result.records == 3
    assert result.metrics["loss"] == pytest.approx(7 / 3)
    assert "'y' is null are left out" in caplog.text


def test_a_null_that_the_model_cannot_see_is_an_error_unless_it_is_filled(tmp_path, table):
    model = echo(tmp_path, "Input((2,))", "[x]")
    numbers = {"reader_options": {"columns": ["count", "price", "y"]}}
    with pytest.raises(DataprepError, match=r"'count' has nulls.*'count_missing'.*--fill-nulls"):
        seen(tmp_path, model, table, **numbers)
    with pytest.raises(DataprepError, match="not numbers of a fixed size: city, tags"):
        seen(tmp_path, model, table)
    _, rows = seen(tmp_path, model, table, fill_nulls=True, **numbers)
    assert rows == [[1, 0.5], [0, 1.5], [0, 0], [2**40, 0]]


@pytest.mark.parametrize(
    ("inputs", "label", "message"),
    [
        ("[Input((1,), name='price'), Input((1,), name='cuont')]", "y", "Did you mean 'count'"),
        ("[Input((1,), name='price'), Input((1,), name='y')]", "y", "also an input"),
        ("[Input((1,), name='price'), Input((1,), name='city')]", "y", "the column's dtype"),
        ("[Input((1,), name='price')]", "z", "no column 'z'"),
    ],
)
def test_inputs_that_fit_no_column_are_named(tmp_path, table, inputs, label, message):
    with pytest.raises(DataprepError, match=message):
        trainer.train(echo(tmp_path, inputs, "x"), table, tmp_path / "out", label=label)


def test_wide_and_deep_learns_the_same_from_a_table_and_from_its_dataset(tmp_path):
    random = np.random.default_rng(0)
    site, age = random.integers(0, 20, 3000), random.normal(size=3000)
    unknown = random.random(3000) < 0.2
    columns = {
        "site": pa.array([f"site-{n}" for n in site], mask=random.random(3000) < 0.02),
        "age (a/b)": pa.array(age, mask=unknown),
        "clicked": np.where(unknown, True, (site % 2 == 0) & (age > -1)),
    }
    pq.write_table(pa.table(columns), tmp_path / "clicks.parquet")
    dataprep.convert(tmp_path / "clicks.parquet", tmp_path / "clicks", workers=1)
    options = {"label": "clicked", "epochs": 2, "batch_size": 50, "model_params": "buckets=256"}
    direct = trainer.train(WIDE_AND_DEEP, tmp_path / "clicks.parquet", tmp_path / "a", **options)
    trainer.train(WIDE_AND_DEEP, tmp_path / "clicks", tmp_path / "b", saved_model=False, **options)
    assert direct.saved_model
    assert_same_state(tmp_path / "a", tmp_path / "b")
    assert (
        trainer.evaluate(WIDE_AND_DEEP, tmp_path / "a", tmp_path / "clicks").metrics["auc"] > 0.97
    )


def test_a_sequential_model_gets_the_columns_side_by_side(tmp_path, table):
    model = echo(tmp_path, "None", "[x]")
    model.write_text(
        model.read_text() + "\ndef custom_model(): return keras.Sequential([Input((2,)), Echo()])"
    )
    numbers = {"reader_options": {"columns": ["price", "count", "y"]}}
    _, rows = seen(tmp_path, model, table, fill_nulls=True, **numbers)
    assert rows == [[0.5, 1], [1.5, 0], [0, 0], [0, 2**40]]


def test_a_resume_goes_on_at_the_next_row(tmp_path):
    labels = pa.array(np.arange(50.0) ** 2, mask=np.arange(50) % 5 == 0)
    pq.write_table(pa.table({"x": np.arange(50), "y": labels}), tmp_path / "rows.parquet")
    model = echo(tmp_path, "Input((1,))", "[x]")
    stop = "keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: 1 / (step - 3))"
    failing = tmp_path / "failing.py"
    failing.write_text(f"{model.read_text()}\ncallbacks = [{stop}]")
    arguments = (tmp_path / "rows.parquet", tmp_path / "out")
    options = {"label": "y", "batch_size": 7, "checkpoint_steps": 1, "saved_model": False}
    with pytest.raises(DataprepError, match="ZeroDivisionError"):
        trainer.train(failing, *arguments, **options)
    result = trainer.train(model, *arguments, **options)
    assert (result.resumed_from_step, result.records) == (3, 40)
    assert result.metrics["loss"] == pytest.approx(np.mean(labels.drop_null().to_numpy()))


def write(path, **columns):
    pq.write_table(pa.table(columns), path)
    return path


def scores(model, run, source, **options):
    trainer.predict(model, run, source, run / "p.parquet", overwrite=True, **options)
    return pq.read_table(run / "p.parquet")


def test_doubles_and_times_reach_the_model_as_they_did_in_training(tmp_path):
    seconds = 1_709_251_200 + np.array([0.25, 30.5, 61.0])
    times = pa.array(np.int64(seconds * 1000), pa.timestamp("ms"))
    nanos = write(tmp_path / "ns.parquet", s=seconds, t=times.cast("timestamp[ns]"), y=[1.0] * 3)
    millis = write(tmp_path / "ms.parquet", s=seconds, t=times, y=[1.0] * 3)
    dataprep.convert(millis, tmp_path / "ms", workers=1)
    dataprep.convert(millis, tmp_path / "exact", exact="s", workers=1)
    inputs = (
        "{'s': Input((1,), dtype='float64', name='s'), 't': Input((1,), dtype='int64', name='t')}"
    )
    model = echo(tmp_path, inputs, "[x['s'] - 1709251200, x['t'] // 10**6 - 1709251200000]")
    # Keras would round the doubles on their way into a layer.
    model.write_text(model.read_text().replace("Echo()", "Echo(autocast=False)"))
    trainer.train(model, nanos, run := tmp_path / "run", label="y", saved_model=False)
    for source in (millis, tmp_path / "ms", tmp_path / "exact"):
        table = scores(model, run, source, key_columns="s,t")
        assert table["prediction"].to_pylist() == [[0.25, 250], [30.5, 30500], [61, 61000]]
        assert table["s"].to_pylist() == list(seconds) and table["t"].chunk(0) == times


LISTS = """
    import keras
    from trainer.layers import Embedding

    def custom_model(length=None, masked=False):
        ids = keras.Input((length,), dtype="int64", name="ids")
        rows = Embedding(1, combiner="mean", mask_zero=masked, embeddings_initializer="zeros")
        return keras.Model(ids, rows(ids))

    optimizer, loss = keras.optimizers.SGD(1.0), "mse"
"""


def test_a_score_never_depends_on_the_other_lists_of_its_batch(tmp_path):
    import tensorflow as tf

    lists = [[1], [1, 2, 3], [2, 3], [3]]
    rows = write(tmp_path / "rows.parquet", ids=lists, y=[1.0, 2, 3, 4])
    (model := tmp_path / "lists.py").write_text(textwrap.dedent(LISTS))
    # The first weights are zeros, so only the trained ones show it.
    with pytest.raises(DataprepError, match=r"'ids' are padded.*mask_zero=True"):
        trainer.train(model, rows, tmp_path / "a", label="y", saved_model=False)
    with pytest.raises(DataprepError, match="'ids' are padded"):
        scores(model, tmp_path / "a", rows)
    with pytest.raises(DataprepError, match="longer than its input 'ids'"):
        trainer.train(model, rows, tmp_path / "b", label="y", model_params="length=2")
    run = tmp_path / "fixed"
    trainer.train(model, rows, run, label="y", model_params="length=5", saved_model=False)
    assert scores(model, run, rows) == scores(model, run, rows, batch_size=1)
    run = tmp_path / "masked"
    served = tf.saved_model.load(
        trainer.train(model, rows, run, label="y", model_params="masked=True").saved_model
    )
    online = [float(served.serve(tf.constant([one], tf.int64))[0, 0]) for one in lists]
    assert scores(model, run, rows)["prediction"].to_pylist() == pytest.approx(online)


WEIGHTED = """
    import keras
    import tensorflow as tf

    def custom_model():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "ones")])
        model.compile(keras.optimizers.SGD(0.0), "mse", metrics=["mae"])
        return model

    def forms():
        return {
            "mae": keras.metrics.MeanAbsoluteError(),
            "each": lambda labels, predictions: abs(labels - predictions[:, 0]),
            "mean": lambda labels, predictions: tf.reduce_mean(abs(labels - predictions[:, 0])),
        }
"""


def test_weights_apply_to_the_loss_and_to_every_form_of_metric(tmp_path):
    x, w = np.float32([1, 2, 4, 8, 16]), np.float32([1, 20, 0, 3, 1])
    rows = write(tmp_path / "rows.parquet", x=x, w=w, y=x * 0)
    (model := tmp_path / "weighted.py").write_text(textwrap.dedent(WEIGHTED))
    run, options = tmp_path / "run", {"label": "y", "weight": "w", "saved_model": False}
    loss, error = np.mean(w * x**2), np.average(x, weights=w)
    trained = trainer.train(model, rows, run, batch_size=2, **options)
    assert trained.metrics == pytest.approx({"loss": loss, "mae": error})
    found = trainer.evaluate(model, run, rows, eval_metrics_fn="forms", batch_size=2).metrics
    assert found == pytest.approx({"loss": loss, "mae": error, "each": error, "mean": error})
    plain = write(tmp_path / "plain.parquet", x=x, y=x * 0)
    assert trainer.evaluate(model, run, plain).metrics["mae"] == pytest.approx(x.mean())
    with pytest.raises(DataprepError, match="no column 'w'"):
        trainer.evaluate(model, run, plain, weight="w")
    for wrong in (-1.0, None):
        bad = write(tmp_path / "bad.parquet", x=[1.0, 1.0], w=[1.0, wrong], y=[0.0, 0.0])
        with pytest.raises(DataprepError, match=f"has the weight {wrong}"):
            trainer.evaluate(model, run, bad)

    hook = tmp_path / "sampling.py"
    hook.write_text("def prepare_data(row): return row if row['w'] > 1 else None")
    with pytest.raises(DataprepError, match="no record for 3 of 5 inputs"):
        trainer.predict(model, run, rows, tmp_path / "p.csv", hook=hook, workers=1)
    sampled = trainer.evaluate(model, run, rows, hook=hook, workers=1)
    assert (sampled.records, sampled.dropped) == (2, 3)
    nan = write(tmp_path / "nan.parquet", x=[np.nan], y=[0.0])
    with pytest.raises(DataprepError, match="val_loss at step 1 is nan"):
        trainer.train(model, rows, tmp_path / "nan", eval_data=nan, **options)


def test_arrays_whose_rows_vary_are_not_padded_into_other_rows():
    import keras

    from readers import Feature
    from trainer.data.model_inputs import InputColumns

    def columns(stored, taken):
        frames = keras.Input(taken, name="frames")
        model = keras.Model(frames, keras.layers.Identity()(frames))
        return InputColumns(model, {"frames": Feature("float", "float", stored, shaped=True)}, "y")

    assert columns((None, 3), (10, 3)).columns == columns((1, None), (1, 10)).columns == ["frames"]
    with pytest.raises(DataprepError, match=r"'frames' are float\[3, \?\].*transpose"):
        columns((3, None), (3, 10))
