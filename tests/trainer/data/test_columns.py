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
