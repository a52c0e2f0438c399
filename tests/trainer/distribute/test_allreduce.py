"""Two real workers against one process, and both against Keras's `fit`.

One group runs every scenario, to start TensorFlow once.
"""

import functools
import runpy
import socket
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

import trainer
from readers import open_reader
from readers.errors import DataprepError
from tests.trainer.runs import (
    COUNTING,
    IDS,
    LIKE_FIT,
    REGRESSION,
    SMALL_WINDOWS,
    X,
    Y,
    assert_each_record_counted,
    stored,
    variant,
    write_shards,
)
from trainer.data.windows import EpochPlan, choose_layout
from trainer.distribute.cluster import Cluster
from trainer.distribute.launch import launch
from trainer.distribute.network.confine import listening_sockets
from trainer.options import TrainOptions, WorkerOptions
from trainer.store.checkpoints import CheckpointStore
from trainer.training.job import ModelJob

pytestmark = [pytest.mark.slow, pytest.mark.system, pytest.mark.timeout(900)]

# 100 records in batches of 33 leave one for the last step, and none for the second worker.
UNEVEN = {"epochs": 2, "batch_size": 33, "saved_model": False}
MASKED = """
    def custom_model():
        ids = keras.Input((4,), dtype="int64")
        rows = keras.layers.Embedding(9, 3, mask_zero=True)(ids)
        pooled = keras.layers.GlobalAveragePooling1D()(keras.layers.BatchNormalization()(rows))
        return keras.Model(ids, keras.layers.Dense(1)(pooled))

    def dataset_fn(dataset, mode):
        ids = lambda n: tf.stack([n % 8 + 1, n % 3, n % 2, n * 0])
        return dataset.map(parse).map(lambda row: (ids(row["id"]), row["y"]))
"""
CALLBACKS = """
    import os

    class Note(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            dropped = self.model.layers[1](tf.ones((1, 99)), training=True).numpy()
            dropped.tofile(f"{FOLDER}/mask-{os.getpid()}")
            # Only one worker asks to stop.
            self.model.stop_training = batch == 1 and '"index": 1' in os.environ["TF_CONFIG"]

    def custom_model():
        x = keras.Input((3,))
        return keras.Model(x, keras.layers.Dense(1)(keras.layers.Dropout(0.5)(x)))

    def callbacks():
        return [
            Note(),
            keras.callbacks.ModelCheckpoint(f"{FOLDER}/best-{os.getpid()}.keras"),
            keras.callbacks.TensorBoard(f"{FOLDER}/board-{os.getpid()}", write_graph=False),
        ]
"""
DIVERGES = """
    def optimizer():
        return keras.optimizers.SGD(1e15)
"""
OWN_STEP = """
    class Stepper(keras.Sequential):
        def train_step(self, data):
            return super().train_step(data)

    def custom_model():
        return Stepper([keras.layers.Dense(1)])
"""
# The cases of models/like_fit.py, each with the options of `train` that it needs.
CASES = {
    "plain": {},
    "EMA": {},
    "EMA swapped in for each epoch's end": {},
    "loss scaling": {},
    "gradient accumulation": {},
    "clipnorm": {},
    "global_clipnorm": {},
    "clipvalue": {},
    "weight decay": {},
    "schedules": {},
    "frozen layers": {},
    "sample weights": {},
    "class weights": {"class_weights": "0=0.5, 2=4"},
    "balanced classes": {"class_weights": "balanced"},
    "XLA": {"jit_compile": True},
}


def like_fit(case):
    return {**UNEVEN, **CASES[case], "shuffle": False, "model_params": {"case": case}}


def run_all(jobs, group, progress):
    from trainer.distribute import allreduce

    results = {}
    group.choose_transport(f"gpu {group.rank}")  # On CPUs, NCCL falls back to a ring.
    for name, job in jobs.items():
        try:
            results[name] = allreduce.train(job, group, None)
        except DataprepError as error:
            results[name] = error
    if sys.platform == "linux":
        listeners = listening_sockets(Cluster.from_environment().port)
        results["devices"] = {s.getsockopt(1, socket.SO_BINDTODEVICE, 16) for s in listeners}
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("allreduce")
    write_shards(folder / "data")
    write_shards(folder / "single", sizes=[1])
    return folder


@pytest.fixture(scope="module")
def results(folder):
    def job(name, model, data="data", **options):
        options = TrainOptions(model=model, output=folder / name, **options)
        reader = open_reader(folder / data)
        return name, ModelJob(options, reader, None if name in CASES else reader)

    callbacks = variant(folder, f"    FOLDER = {str(folder)!r}\n{CALLBACKS}", "noting.py")
    jobs = [
        job("uneven", REGRESSION, **UNEVEN),
        job("masked", variant(folder, MASKED, "masked.py"), **UNEVEN),
        job("windows", REGRESSION, **SMALL_WINDOWS),
        job("filtered", COUNTING, **SMALL_WINDOWS, epochs=2),
        job("one record", REGRESSION, "single", **UNEVEN),
        job("callbacks", callbacks, **UNEVEN),
        job("diverges", variant(folder, DIVERGES, "diverges.py"), **UNEVEN, checkpoint_steps=1),
        *(job(case, LIKE_FIT, **like_fit(case)) for case in CASES),
        job("own step", variant(folder, OWN_STEP, "stepper.py")),
    ]
    chief, other = launch(run_all, dict(jobs), WorkerOptions(workers=2, max_restarts=0))
    assert chief["uneven"] == other["uneven"]
    assert str(chief["diverges"]) == str(other["diverges"])
    return chief


def assert_close(arrays, expected):
    for ours, theirs in zip(arrays, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=0, equal_nan=False)


@pytest.mark.parametrize(
    ("name", "model", "data"),
    [
        ("uneven", REGRESSION, "data"),
        ("masked", "masked.py", "data"),
        ("one record", REGRESSION, "single"),
    ],
)
def test_two_workers_give_the_weights_of_one_process(tmp_path, folder, results, name, model, data):
    alone = trainer.train(
        folder / model, folder / data, tmp_path, eval_data=folder / data, **UNEVEN
    )
    assert_close(stored(folder / name), stored(tmp_path))
    assert results[name].metrics == pytest.approx(alone.metrics, rel=1e-4)
    assert (results[name].records, results[name].steps) == (alone.records, alone.steps)


@functools.cache
def fitted(case):
    """Return the weights after Keras's own `fit` on the batches of `like_fit`."""
    import keras
    from sklearn.utils.class_weight import compute_class_weight

    file = runpy.run_path(str(LIKE_FIT))
    labels = np.digitize(Y, file["BOUNDS"])
    balanced = compute_class_weight("balanced", classes=np.arange(3), y=labels)
    arguments = {
        "sample weights": {"sample_weight": IDS % 4},
        "class weights": {"class_weight": {0: 0.5, 2: 4}},
        "balanced classes": {"class_weight": dict(enumerate(balanced))},
    }.get(case, {})
    keras.utils.set_random_seed(0)
    model = file["custom_model"](case)
    model.compile(file["optimizer"](), file["loss"](), jit_compile=case == "XLA")
    callbacks = file["callbacks"]()
    model.fit(X, labels, 33, epochs=2, shuffle=False, callbacks=callbacks, verbose=0, **arguments)
    return model.get_weights()


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_the_saved_weights_are_those_of_keras_fit(tmp_path, folder, results, case, workers):
    import keras

    result = results[case]
    if workers == 1:
        result = trainer.train(LIKE_FIT, folder / "data", tmp_path, **like_fit(case))
    assert not isinstance(result, DataprepError), result
    assert_close(keras.saving.load_model(result.model).get_weights(), fitted(case))
    if case not in ("plain", "XLA"):  # The case does change what is learned.
        assert abs(fitted(case)[0] - fitted("plain")[0]).max() > 1e-4


def test_all_workers_stop_when_training_diverges(folder, results):
    assert "Training diverged by step 2" in str(results["diverges"])
    assert CheckpointStore(folder / "diverges").latest().state["progress"]["step"] == 1
    assert not (folder / "diverges/model.keras").exists()


def test_several_windows_give_the_weights_of_plain_keras_on_the_same_batches(folder, results):
    import keras

    file = runpy.run_path(str(REGRESSION))
    keras.utils.set_random_seed(0)
    model = file["custom_model"]()
    model.compile(file["optimizer"](), "mse")
    shards = open_reader(folder / "data").create_shards()
    firsts = dict(zip(shards, (0, 61, 63), strict=True))
    layout = choose_layout(
        100, capacity=17, task_records=3, workers=2, batch_size=8, seed=0, shuffle=True
    )
    plan = EpochPlan(shards, layout, 0)
    lanes = [[], []]
    for stripe in range(plan.stripe_count):
        tasks, places = plan.stripe(stripe)
        read = [firsts[t.shard_name] + i for t in tasks for i in range(t.start, t.end)]
        lanes[stripe % 2] += np.array(read)[places].tolist()
    assert len(lanes[0]) < len(lanes[1])
    for at in range(0, len(lanes[1]), 4):
        batch = lanes[0][at : at + 4] + lanes[1][at : at + 4]
        model.train_on_batch(X[batch], Y[batch])
    assert results["windows"].records == 100
    assert_close(stored(folder / "windows"), model.get_weights())


def test_a_filter_and_a_shuffle_buffer_neither_drop_nor_repeat(folder, results):
    assert results["filtered"].metrics["val_mean_label"] == pytest.approx(Y.mean())
    assert_each_record_counted(folder / "filtered", epochs=2)


def test_dropout_differs_between_workers(folder, results):
    first, second = (path.read_bytes() for path in folder.glob("mask-*"))
    assert first != second


def test_only_the_chief_writes_and_any_worker_can_stop_all(folder, results):
    assert len(list(folder.glob("best-*"))) == len(list(folder.glob("board-*"))) == 1
    assert (results["callbacks"].steps, results["callbacks"].stopped_early) == (2, True)


def test_a_models_own_train_step_is_refused(folder, results):
    assert "Stepper has its own train_step" in str(results["own step"])
    assert CheckpointStore(folder / "own step").latest() is None


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties a socket to a device")
def test_local_workers_listen_on_loopback_only(results):
    assert results["devices"] == {b"lo\0"}


def test_two_workers_predict_what_one_does_in_the_same_order(tmp_path, folder, results):
    tables = []
    for workers in (1, 2):
        output = tmp_path / f"{workers}.parquet"
        options = {"workers": workers, "key_columns": "id"}
        trainer.predict(REGRESSION, folder / "uneven", folder / "data", output, **options)
        tables.append(pq.read_table(output))
    np.testing.assert_array_equal(tables[1]["id"], IDS)
    assert_close([tables[1]["prediction"]], [tables[0]["prediction"]])
