"""Runs that must fail, and runs that must not: divergence, --require and XLA."""

import collections
import random

import numpy as np
import pytest

import trainer
from readers.errors import DataprepError
from tests.trainer.runs import LIKE_FIT, REGRESSION, stored, variant, write_shards
from trainer.data import classweights
from trainer.options import parse_class_weights
from trainer.requirements import find_shortfall, parse_requirements
from trainer.store.checkpoints import CheckpointStore

QUICK = {"saved_model": False}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("outcomes") / "data")


@pytest.mark.parametrize(
    "given", ["0=1,1=5", " 0: 1; 1: 5.0 ", "{0: 1, '1': 5}", {0: 1, 1: np.float32(5)}]
)
def test_class_weights_are_read_as_people_write_them(given):
    weights = parse_class_weights(given)
    assert weights == parse_class_weights(weights) == {"0": 1, "1": 5}


@pytest.mark.parametrize("given", ["", "1,5", "0=1,0=2", "0=-1", "0=nan", "balance", {}, [1, 5]])
def test_unclear_class_weights_are_refused(given):
    with pytest.raises(DataprepError, match="--class-weights takes"):
        parse_class_weights(given)


def test_classes_go_by_name_before_number():
    assert classweights.by_number({"cat": 2, "0": 3}, ["cat", "0"]) == {0: 2, 1: 3}
    assert classweights.by_number({"1": 2}, ["cat", "dog"]) == {1: 2}
    for key, names in [("cow", ["cat", "dog"]), ("2", ["cat", "dog"]), ("cat", None)]:
        with pytest.raises(DataprepError, match="no class of the data"):
            classweights.by_number({key: 1}, names)


@slow
def test_every_form_of_label_gets_its_weight_and_others_are_refused():
    import tensorflow as tf

    classes, weigh = np.array([2, 0, 1, 3]), classweights.weigher({2: 4.0, 0: 0.5})
    for labels in (classes, np.float32(classes[:, None]), np.eye(4)[classes]):
        batch = None, tf.constant(labels)
        assert classweights.count_classes([batch]) == collections.Counter(classes.tolist())
        assert weigh(*batch)[2].numpy().tolist() == [4, 0.5, 1, 1]
    assert weigh(*batch, tf.constant([[2]] * 4))[2].numpy().tolist() == [8, 1, 2, 2]
    for labels in ([0.5], ["a"], [[1, 1]], [[[1]]]):
        with pytest.raises(DataprepError, match="one label for each example"):
            classweights.check_labels((None, tf.constant(labels)))


def test_requirements_are_read_and_compared():
    both = parse_requirements(["val_auc >= 0.7", "loss<1e-1"])
    assert both == parse_requirements("val_auc>=.7,loss<0.1") == parse_requirements(both)
    assert find_shortfall(both, {"val_auc": 0.7, "loss": 0.05}) is None
    for metrics in ({"val_auc": 0.7, "loss": 0.1}, {"val_auc": np.nan, "loss": 0.0}):
        assert "--require asks for" in find_shortfall(both, metrics)
    for text in ("val_auc", "val_auc=0.7", ">=1", "auc>=high", "auc>=nan"):
        with pytest.raises(DataprepError, match="quote it"):
            parse_requirements(text)


@slow
def test_require_judges_the_model_that_would_be_exported(tmp_path, data):
    source = "def optimizer(): return keras.optimizers.SGD(0.1, use_ema=True)"
    model, output = variant(tmp_path, source), tmp_path / "out"
    with pytest.raises(DataprepError, match=r"which has loss, error\. Give --eval-data"):
        trainer.train(model, data, output, require="val_error<9")
    assert CheckpointStore(output).latest() is None
    options = {"eval_data": data, **QUICK}
    # The last weights would pass. Their average, which is what is exported, is far behind them.
    with pytest.raises(DataprepError, match=r"val_loss is .* asks for val_loss<5.0") as failure:
        trainer.train(model, data, output, require=["error<9", "val_loss<5"], **options)
    assert failure.value.kind == "gate"
    assert not (output / "model.keras").exists()
    for rejected in (output, CheckpointStore(output).latest().path):
        with pytest.raises(DataprepError, match="not passed its gate: val_loss is"):
            trainer.predict(model, rejected, data, tmp_path / "p.csv")
        for start in ("init_from", "continue_from"):
            with pytest.raises(DataprepError, match="not passed its gate"):
                trainer.train(model, data, tmp_path / "next", **{start: rejected})
    result = trainer.train(model, data, output, require="val_loss<99", **options)
    assert result.metrics["val_loss"] < 5 < trainer.evaluate(model, output, data).metrics["loss"]
    assert trainer.predict(model, output, data, tmp_path / "p.csv").records == 100


@slow
def test_averaged_weights_resume_exactly(tmp_path, data):
    options = {"model_params": {"case": "EMA swapped in for each epoch's end"}, **QUICK}
    trainer.train(LIKE_FIT, data, tmp_path, epochs=2, **options)
    calm = stored(tmp_path)
    (tmp_path / "checkpoints/step-000000008/model.npz").unlink()
    assert trainer.train(LIKE_FIT, data, tmp_path, epochs=2, **options).resumed_from_step == 4
    for ours, theirs in zip(stored(tmp_path), calm, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@slow
def test_a_checkpoint_without_a_loss_scale_resumes_with_one(tmp_path, data):
    source = """
        plain = optimizer
        def optimizer():
            return keras.optimizers.LossScaleOptimizer(plain())
    """
    trainer.train(REGRESSION, data, tmp_path / "out", **QUICK)
    result = trainer.train(variant(tmp_path, source), data, tmp_path / "out", epochs=2, **QUICK)
    assert result.resumed_from_step == 4
    # The scale is a power of two, so the momentum and the weights go on exactly.
    trainer.train(REGRESSION, data, tmp_path / "plain", epochs=2, **QUICK)
    np.testing.assert_equal(stored(tmp_path / "out"), stored(tmp_path / "plain"))


@slow
@pytest.mark.parametrize(
    ("fault", "options", "message", "kept"),
    [
        ("error * tf.where(late(5), np.inf, 1.0)", {}, "step 8: the loss is nan", 4),
        # The loss stays finite, and the gradient doesn't.
        (
            "error + tf.sqrt(error * tf.where(late(2), 0.0, 1.0))",
            {"checkpoint_steps": 1},
            "step 3: .*kernel holds NaN",
            2,
        ),
        ("error * np.nan", {"batch_size": 1}, "step 100: the loss is nan", None),
    ],
)
def test_a_run_that_diverges_keeps_its_last_good_checkpoint(
    tmp_path, data, fault, options, message, kept
):
    source = f"""
        import numpy as np

        optimizer = keras.optimizers.SGD(0.01)

        def loss(labels, predictions):
            late = lambda step: optimizer.iterations >= step
            error = tf.square(labels - predictions)[:, 0]
            return {fault}
    """
    output = tmp_path / "out"
    with pytest.raises(DataprepError, match=f"diverged by {message}"):
        trainer.train(variant(tmp_path, source), data, output, epochs=3, **options)
    last = CheckpointStore(output).latest()
    assert (last and last.state["progress"]["step"]) == kept
    assert last is None or all(np.isfinite(array).all() for array in stored(output))
    assert not {"model.keras", "saved_model"} & {path.name for path in output.iterdir()}


@slow
def test_xla_that_was_not_asked_for_never_fails_a_job(tmp_path, data, caplog):
    source = """
        class Subclassed(keras.Model):
            def __init__(self, text=False):
                super().__init__()
                self.dense, self.text = keras.layers.Dense(1), text
                self.compile(jit_compile=True)  # As Keras decides on a GPU.

            def call(self, inputs):
                x = inputs["x"]
                return self.dense(x if self.text else tf.strings.to_number(tf.as_string(x)))

        def custom_model(text):
            global TEXT
            TEXT = {"unused": "text"} if text else {}
            return Subclassed(text)

        def dataset_fn(dataset, mode):
            return dataset.map(parse).map(lambda row: ({"x": row["x"], **TEXT}, row["y"]))
    """
    model = variant(tmp_path, source)
    caplog.set_level("INFO", "dataprep")
    for text in (True, False):
        output, options = tmp_path / str(text), {"model_params": {"text": text}, **QUICK}
        trainer.train(model, data, output, **options)
        assert int(stored(output, "optimizer.npz")[0]) == 4
        assert ("XLA can't compile" in caplog.text) != text
        with pytest.raises(DataprepError, match=r"XLA can't compile.*Leave out --jit-compile"):
            trainer.train(model, data, output, epochs=2, jit_compile=True, **options)


@slow
def test_the_callers_random_numbers_go_on_undisturbed(tmp_path, data):
    import keras
    import tensorflow as tf

    def draw():
        numbers = random.random(), np.random.rand(), tf.random.uniform(()), keras.random.uniform(())
        return list(map(float, numbers))

    keras.utils.set_random_seed(7)
    expected = [draw() for _ in range(4)]
    keras.utils.set_random_seed(7)
    drawn = [draw()]
    trainer.train(REGRESSION, data, tmp_path, **QUICK)
    drawn.append(draw())
    trainer.evaluate(REGRESSION, tmp_path, data)
    drawn.append(draw())
    trainer.predict(REGRESSION, tmp_path, data, tmp_path / "p.csv")
    assert [*drawn, draw()] == expected
