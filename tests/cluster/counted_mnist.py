"""The MNIST example, with a weight that counts how often each image was trained on.

A file `stall-at-STEP` on a host's disk makes a worker there rename it to `stalled` at the first
step from that one on, and wait until it is gone.
"""

import time
from pathlib import Path

import keras
import mnist
import tensorflow as tf
from mnist import eval_metrics_fn, loss, optimizer  # noqa: F401

IMAGES = 5000


class Counter(keras.Layer):
    def build(self, shape):
        self.passes = self.add_weight(
            (IMAGES,), "zeros", name="passes", trainable=False, aggregation="sum"
        )

    def call(self, logits, ids, training=False):
        if training:
            self.passes.assign_add(tf.reduce_sum(tf.one_hot(ids, IMAGES), 0))
        return tf.identity(logits)

    def compute_output_shape(self, shape):
        return shape


def custom_model():
    image, ids = keras.Input((28, 28, 1), name="image"), keras.Input((), dtype="int64", name="id")
    logits = Counter(name="counter")(mnist.custom_model()(image), ids)
    return keras.Model({"image": image, "id": ids}, logits)


def dataset_fn(dataset, mode):
    def parse(record):
        number = tf.io.FixedLenFeature([], tf.int64)
        features = {"image": tf.io.FixedLenFeature([], tf.string), "label": number, "id": number}
        row = tf.io.parse_single_example(record, features)
        image = tf.cast(
            tf.reshape(tf.io.decode_raw(row["image"], tf.uint8), [28, 28, 1]), "float32"
        )
        return {"image": image / 255, "id": row["id"]}, row["label"]

    return dataset.map(parse)


class Stall(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        for order in Path.home().glob("stall-at-*"):
            if int(self.model.optimizer.iterations) >= int(order.name.rpartition("-")[2]):
                stalled = order.rename(order.with_name("stalled"))
                while stalled.exists():
                    time.sleep(0.1)


def callbacks():
    return [*mnist.callbacks(), Stall()]
