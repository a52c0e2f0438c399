"""Handwritten digits: the hook and the model in one file.

The tars hold images as `.../DIGIT/NAME.png`.

    dataprep convert mnist-train.tar.gz train-data --hook examples/mnist.py
    dataprep convert mnist-test.tar.gz test-data --hook examples/mnist.py
    dataprep train --model examples/mnist.py --data train-data --output digits --epochs 4
    dataprep evaluate --model examples/mnist.py --checkpoint digits --data test-data

TensorFlow is imported inside the functions that need it, so converting doesn't wait for it.
"""

from pathlib import PurePosixPath

import numpy as np
from PIL import Image

SIDE = 28


def prepare_data(file, filename):
    image = Image.open(file).convert("L").resize((SIDE, SIDE))
    return {"image": np.asarray(image).tobytes(), "label": int(PurePosixPath(filename).parent.name)}


def dataset_fn(dataset, mode):
    import tensorflow as tf

    features = {"image": tf.io.FixedLenFeature([], tf.string)}
    if mode != "prediction":
        features["label"] = tf.io.FixedLenFeature([], tf.int64)

    def parse(record):
        example = tf.io.parse_single_example(record, features)
        image = tf.reshape(tf.io.decode_raw(example["image"], tf.uint8), [SIDE, SIDE, 1])
        image = tf.cast(image, tf.float32) / 255
        return image if mode == "prediction" else (image, example["label"])

    return dataset.map(parse)


def custom_model(filters=16, dropout=0.25):
    import keras
    from keras import layers

    return keras.Sequential(
        [
            keras.Input((SIDE, SIDE, 1)),
            layers.Conv2D(filters, 5, strides=2, padding="same", use_bias=False),
            layers.BatchNormalization(momentum=0.9),
            layers.ReLU(),
            layers.Conv2D(2 * filters, 5, strides=2, padding="same", use_bias=False),
            layers.BatchNormalization(momentum=0.9),
            layers.ReLU(),
            layers.Conv2D(4 * filters, 3, activation="relu"),
            layers.MaxPooling2D(3, strides=2),
            layers.Flatten(),
            layers.Dropout(dropout),
            layers.Dense(10),
        ]
    )


def loss(labels, logits):
    import keras

    return keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)


def optimizer():
    import keras

    return keras.optimizers.Adam(0.003)


def callbacks():
    from trainer.callbacks import StagedLearningRate

    return [StagedLearningRate({2: 0.0005})]


def eval_metrics_fn():
    import keras

    return {"accuracy": keras.metrics.SparseCategoricalAccuracy()}
