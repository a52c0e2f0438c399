"""Model creators. They import Keras when called, as workers load this module by name."""

import numpy as np

RECORDS = 101


def line_data(count=RECORDS):
    """Features, and labels that a linear model can fit exactly."""
    x = np.random.default_rng(0).uniform(-1, 1, (count, 2)).astype("float32")
    return x, x @ np.float32([2, -3]) + 1


def linear(config):
    import keras

    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])


def compile_args(config):
    import keras

    optimizer = keras.optimizers.SGD(config.get("rate", 0.1), momentum=0.5)
    return {"optimizer": optimizer, "loss": "mse", "metrics": ["mae"]}


def identity(config):
    import keras

    return keras.Sequential([keras.Input(config["shape"]), keras.layers.Identity()])


def counting(config):
    """Build a linear model of the first two features. The third is the record's number, and the
    weight `visits` counts how often each number was trained on.
    """
    import keras
    import tensorflow as tf

    class Counting(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1)
            self.visits = self.add_weight(
                shape=(RECORDS,), initializer="zeros", trainable=False, aggregation="sum"
            )

        def call(self, features, training=False):
            if isinstance(features, tuple):
                features = tf.concat(
                    [tf.reshape(one, [tf.shape(one)[0], -1]) for one in features], 1
                )
            if training:
                numbers = tf.one_hot(tf.cast(features[:, 2], "int32"), RECORDS)
                self.visits.assign_add(tf.reduce_sum(numbers, 0))
            return self.dense(features[:, :2])

    return Counting()


def numbered_data():
    x, y = line_data()
    return np.column_stack([x, np.arange(RECORDS, dtype="float32")]), y


def visits(estimator):
    return estimator.get_model().visits.numpy().tolist()


def true_loss(estimator):
    x, y = numbered_data()
    return float(np.mean((estimator.get_model()(x).numpy()[:, 0] - y) ** 2))
