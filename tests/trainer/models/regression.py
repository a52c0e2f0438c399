"""A small model file. Tests make variants of it by appending definitions."""

import keras
import tensorflow as tf


def custom_model(units=4):
    x = keras.Input((3,), name="x")
    hidden = keras.layers.Dense(units, "tanh", kernel_regularizer="l2")(x)
    return keras.Model(x, keras.layers.Dense(1)(keras.layers.BatchNormalization()(hidden)))


def parse(record):
    features = {
        "id": tf.io.FixedLenFeature([], tf.int64),
        "x": tf.io.FixedLenFeature([3], tf.float32),
        "y": tf.io.FixedLenFeature([1], tf.float32),
    }
    return tf.io.parse_single_example(record, features)


def dataset_fn(dataset, mode):
    rows = dataset.map(parse)
    return rows.map(lambda row: row["x"] if mode == "prediction" else (row["x"], row["y"]))


def loss(labels, predictions):
    return tf.square(labels - predictions)[:, 0]


def optimizer():
    return keras.optimizers.SGD(0.05, momentum=0.5, global_clipnorm=1.0)


def eval_metrics_fn():
    return {"error": keras.metrics.MeanAbsoluteError()}
