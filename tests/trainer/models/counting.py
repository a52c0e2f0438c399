"""A model file whose weights count each record's visits, beside a network that really learns.

`visits` is trained: the optimizer adds one for each record that has a gradient. `passes` is
counted in the forward pass, which also shows a record that comes twice in one batch.

A file named `STEP-RANK-ACTION` in the folder `faults` makes that happen, once.
"""

import json
import os
import signal
from pathlib import Path

import keras
import tensorflow as tf

RECORDS = 100


class Counter(keras.Layer):
    def build(self, shape):
        self.visits = self.add_weight((RECORDS,), "zeros", name="visits")
        self.passes = self.add_weight(
            (RECORDS,), "zeros", name="passes", trainable=False, aggregation="sum"
        )

    def call(self, ids, training=False):
        hot = tf.one_hot(ids, RECORDS)
        if training:
            self.passes.assign_add(tf.reduce_sum(hot, 0))
        return tf.linalg.matvec(hot, self.visits)

    def compute_output_shape(self, shape):
        return shape


class CountingAdam(keras.optimizers.Adam):
    def update_step(self, gradient, variable, learning_rate):
        if "visits" in variable.name:
            self.assign_add(variable, tf.sign(gradient))
        else:
            super().update_step(gradient, variable, learning_rate)


def custom_model(dropout=0.3, faults=None):
    Faults.folder = faults
    ids, x = keras.Input((), dtype="int64", name="id"), keras.Input((3,), name="x")
    hidden = keras.layers.BatchNormalization()(keras.layers.Dense(4, use_bias=False)(x))
    y = keras.layers.Dense(1)(keras.layers.Dropout(dropout)(hidden))
    return keras.Model({"id": ids, "x": x}, {"count": Counter(name="counter")(ids), "y": y})


def dataset_fn(dataset, mode):
    def parse(record):
        floats = {
            "x": tf.io.FixedLenFeature([3], tf.float32),
            "y": tf.io.FixedLenFeature([], tf.float32),
        }
        row = tf.io.parse_single_example(
            record, {"id": tf.io.FixedLenFeature([], tf.int64), **floats}
        )
        return {"id": row["id"], "x": row["x"]}, row["y"]

    examples = dataset.map(parse)
    if mode == "training":
        examples = examples.filter(lambda features, _: features["id"] % 7 != 3).shuffle(10)
    return examples


def loss(labels, predictions):
    count = predictions["count"]
    return tf.square(predictions["y"][:, 0] - labels) + count - tf.stop_gradient(count)


def optimizer():
    return CountingAdam(0.01)


def eval_metrics_fn():
    return {"mean_label": lambda labels, predictions: labels}


class Faults(keras.callbacks.Callback):
    folder = None

    def on_train_batch_end(self, batch, logs=None):
        rank = json.loads(os.environ.get("TF_CONFIG", '{"task": {"index": 0}}'))["task"]["index"]
        step = int(self.model.optimizer.iterations)
        for order in Path(self.folder).glob(f"{step}-{rank}-*"):
            order.unlink()
            action = order.name.rpartition("-")[2]
            if action == "raise":
                raise ValueError(f"planned for step {step}")
            if action == "hang":
                signal.pause()
            elif action == "job":
                os.kill(os.getppid(), signal.SIGKILL)
            else:
                os.kill(os.getpid(), signal.SIGSTOP if action == "freeze" else signal.SIGKILL)


def callbacks():
    slower = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9)
    return [slower, Faults()] if Faults.folder else [slower]
