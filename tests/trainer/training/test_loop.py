"""Training in one process: resuming, callbacks, evaluation and what it leaves on disk."""

import json
import logging
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataprep
import trainer
from readers.errors import DataprepError
from tests.trainer.runs import (
    COUNTING,
    EXAMPLES,
    IDS,
    KEPT,
    REGRESSION,
    SMALL_WINDOWS,
    X,
    Y,
    assert_each_record_counted,
    assert_same_state,
    plan_faults,
    stored,
    variant,
    write_shards,
)

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[2] / "fixtures"
QUICK = {"saved_model": False}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("loop") / "data")


def test_a_resumed_run_equals_an_undisturbed_one(tmp_path, data, caplog):
    options = {**SMALL_WINDOWS, "epochs": 2, "checkpoint_steps": 2}
    calm = trainer.train(COUNTING, data, tmp_path / "calm", **options)
    options["model_params"] = plan_faults(tmp_path / "faults", "7-0-raise", "20-0-raise")
    output = tmp_path / "out"
    for step in (7, 20):
        with pytest.raises(DataprepError, match=f"planned for step {step}"):
            trainer.train(COUNTING, data, output, **options)
    (output / "checkpoints/step-000000018/model.npz").write_bytes(b"torn")
    resumed = trainer.train(COUNTING, data, output, **options)
    assert "step-000000018 is damaged" in caplog.text
    assert resumed.resumed_from_step == 16
    assert resumed.history == calm.history
    assert resumed.records == 2 * KEPT.sum()
    assert_same_state(output, tmp_path / "calm")
    assert_each_record_counted(output, epochs=2)


@pytest.mark.parametrize(("fixture", "step"), [("training-v1", 5), ("training-v2", 7)])
def test_a_released_checkpoint_resumes_inside_its_epoch(tmp_path, fixture, step):
    shutil.copytree(FIXTURES / fixture, tmp_path, dirs_exist_ok=True)
    # Other sizes of batch and window apply from the next epoch on.
    result = trainer.train(COUNTING, tmp_path / "data", tmp_path / "output", epochs=2, **QUICK)
    assert result.resumed_from_step == step
    assert_each_record_counted(tmp_path / "output", epochs=2)


def test_only_the_same_data_and_model_resume(tmp_path, data):
    output = tmp_path / "out"
    first = trainer.train(REGRESSION, data, output, **QUICK)
    assert trainer.train(REGRESSION, data, output, **QUICK).history == first.history
    relu = tmp_path / "relu.py"
    relu.write_text(REGRESSION.read_text().replace("tanh", "relu"))
    for model, source, options, difference in [
        (REGRESSION, data / "part-0.recordio", {}, "other data"),
        (REGRESSION, data, {"model_params": "units=3"}, "other --model-params"),
        (relu, data, {}, "another model"),
    ]:
        with pytest.raises(DataprepError, match=f"a run with {difference}.*--init-from"):
            trainer.train(model, source, output, **options)
    frozen = variant(tmp_path, "def optimizer(): return keras.optimizers.Adam(0.0)")
    started = trainer.train(frozen, data, tmp_path / "next", init_from=output, seed=1, **QUICK)
    assert started.steps == 4
    np.testing.assert_array_equal(stored(tmp_path / "next")[0], stored(output)[0])
    shutil.rmtree(output / "checkpoints")
    with pytest.raises(DataprepError, match="no checkpoint to resume from"):
        trainer.train(REGRESSION, data, output)


def test_an_edit_inside_an_epoch_is_applied_unless_dataset_fn_uses_it(tmp_path, data):
    stop = "keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: 1 / (step - 2))"
    output, options = tmp_path / "out", {"checkpoint_steps": 1, **QUICK}
    with pytest.raises(DataprepError, match="ZeroDivisionError"):
        trainer.train(variant(tmp_path, f"callbacks = [{stop}]"), data, output, **options)
    with pytest.raises(DataprepError, match="dataset_fn, or code that it uses, has changed"):
        trainer.train(variant(tmp_path, "parse = tf.function(parse)"), data, output, **options)
    slower = variant(tmp_path, "def optimizer(): return keras.optimizers.SGD(0.25, momentum=0.5)")
    assert trainer.train(slower, data, output, **options).resumed_from_step == 2
    assert stored(output, "optimizer.npz")[1] == 0.25


def test_a_watched_run_shows_its_progress_and_its_wait_for_data(
    tmp_path, data, capsys, monkeypatch
):
    source = """
        import time
        plain = dataset_fn
        def dataset_fn(dataset, mode):
            sleep = lambda record: time.sleep(0.02) or record
            slow = lambda record: tf.numpy_function(sleep, [record], tf.string)
            return plain(dataset.map(lambda record: tf.reshape(slow(record), [])), mode)
    """
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    monkeypatch.setattr(logging.getLogger("dataprep"), "propagate", False)
    monkeypatch.setattr(logging.getLogger("dataprep"), "handlers", [])
    trainer.train(variant(tmp_path, source), data, tmp_path / "out", **QUICK)
    [timing] = json.loads((tmp_path / "out/history.json").read_text())["timing"]
    # All 100 records sleep while the steps wait, whatever else slows the machine.
    assert 1.5 < timing["data_wait"] * timing["seconds"] <= timing["seconds"]
    shown = capsys.readouterr().err
    assert "100 of 100 records" in shown
    assert re.search(r"Epoch 1 of 1, 100 examples, \d+% of the time waiting for data: loss", shown)


def test_early_stopping_remembers_across_a_resume(tmp_path, data):
    source = f"""
        def callbacks():
            return [
                # Nothing is ever better by this much, so the first epoch stays the best.
                keras.callbacks.EarlyStopping(min_delta=1e3, patience=3, restore_best_weights=True),
                keras.callbacks.CSVLogger({str(tmp_path / "log.csv")!r}),
            ]
    """
    import keras

    model, output = variant(tmp_path, source), tmp_path / "out"
    options = {"eval_data": data, "keep_checkpoint_max": 0, **QUICK}
    trainer.train(model, data, output, epochs=3, **options)
    result = trainer.train(model, data, output, epochs=9, **options)
    assert (result.epochs, result.stopped_early) == (4, True)
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 5
    with np.load(output / "checkpoints/step-000000004/model.npz") as first_epoch:
        best = first_epoch["arr_0"]
    np.testing.assert_array_equal(keras.models.load_model(result.model).get_weights()[0], best)


def test_warm_up_and_stages_set_the_rate(tmp_path, data):
    source = f"""
        from trainer.callbacks import LearningRateWarmup, StagedLearningRate

        class Rates(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs):
                with open({str(tmp_path / "rates")!r}, "a") as file:
                    print(float(self.model.optimizer.learning_rate), logs["loss"], file=file)

        def callbacks():
            return [LearningRateWarmup(0.03, steps=3), StagedLearningRate({{2: 0.001}}), Rates()]
    """
    model = variant(tmp_path, source)
    result = trainer.train(model, data, tmp_path / "out", epochs=3, batch_size=50, **QUICK)
    rates, losses = np.loadtxt(tmp_path / "rates").T
    np.testing.assert_allclose(rates, [0.01, 0.02, 0.03, 0.03, 0.001, 0.001], rtol=1e-6)
    assert losses[-1] == result.metrics["loss"]


def test_evaluations_inside_an_epoch_are_recorded_and_change_nothing(tmp_path, data, plotting):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def run(name, **options):
        result = trainer.train(
            REGRESSION, data, tmp_path / name, eval_data=data, **QUICK, **options
        )
        history = json.loads((tmp_path / name / "history.json").read_text())
        assert history["epochs"] == result.history
        return result.metrics, [entry["step"] for entry in history["evaluations"]]

    by_steps = run("steps", evaluation_steps=2, tensorboard_log_dir=tmp_path / "board")
    by_clock = run("clock", evaluation_throttle_secs=1e-9)
    delayed = run("delayed", evaluation_throttle_secs=1e-9, evaluation_start_delay_secs=1e4)
    assert (by_steps[1], by_clock[1], delayed[1]) == ([2], [1, 2, 3], [])
    assert by_steps[0] == by_clock[0] == delayed[0]
    assert list(delayed[0]) == ["loss", "error", "val_loss", "val_error"]
    events = EventAccumulator(str(tmp_path / "board/validation")).Reload()
    assert [event.step for event in events.Tensors("loss")] == [2, 4]
    assert (tmp_path / "steps/history.png").read_bytes().startswith(b"\x89PNG")


def test_the_root_of_a_split_dataset_trains_on_its_training_split_only(tmp_path):
    table = pa.table({"id": IDS, "x": list(X), "y": Y})
    pq.write_table(table, tmp_path / "rows.parquet")
    root = tmp_path / "split"
    split = {"split": {"train": 0.7, "val": 0.3}, "split_key": "id"}
    dataprep.convert(tmp_path / "rows.parquet", root, workers=1, **split)
    result = trainer.train(REGRESSION, root, tmp_path / "out", **QUICK)
    held_out = trainer.evaluate(REGRESSION, tmp_path / "out", root / "val")
    assert 0 < held_out.records == 100 - result.records
    assert result.metrics["val_loss"] == pytest.approx(held_out.metrics["loss"])
    with pytest.raises(DataprepError, match="has the splits train, val"):
        trainer.evaluate(REGRESSION, tmp_path / "out", root)


def test_evaluation_data_that_numbers_its_classes_differently_is_refused(tmp_path):
    for name in ("train/cat/1", "train/dog/1", "test/dog/1", "test/fox/1"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(b"x")
    with pytest.raises(DataprepError, match=r"Label 0 stands for 'cat' .* for 'dog' here"):
        trainer.train(REGRESSION, tmp_path / "train", tmp_path / "out", eval_data=tmp_path / "test")


@pytest.mark.system
def test_mnist_sorted_by_class_reaches_95_percent(tmp_path, mnist):
    model = EXAMPLES / "mnist.py"
    trainer.train(model, mnist / "train", tmp_path, epochs=3, **QUICK)
    result = trainer.evaluate(model, tmp_path, mnist / "test")
    assert result.records == 1000
    assert result.metrics["accuracy"] >= 0.95
