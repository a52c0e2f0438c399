"""Prints the labels of one epoch of each source, as `TaskDataset` and `train` serve them."""

import json
import sys
import tempfile

BATCH = 64


def dataset_fn(dataset, mode):
    import tensorflow as tf

    def parse(records):
        labels = tf.io.parse_example(records, {"label": tf.io.FixedLenFeature([], tf.int64)})
        return (tf.cast(labels["label"][:, None], tf.float32),) * 2

    return dataset.batch(BATCH).map(parse).unbatch()


def custom_model():
    import keras

    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])


def loss(labels, predictions):
    import tensorflow as tf

    tf.print(labels[:, 0], summarize=-1, output_stream="file://labels.txt")
    return tf.square(labels - predictions)


def optimizer():
    import keras

    return keras.optimizers.SGD(0.0)


def streamed(source):
    from readers.torch import TaskDataset

    batches = TaskDataset(source, decode=True, shuffle=True, batch_size=BATCH)
    return [label for batch in batches for label in batch["label"].tolist()]


def trained(source):
    import contextlib
    import re

    import trainer

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        trainer.train(model=__file__, data=source, output="run", batch_size=BATCH)
        with open("labels.txt") as file:
            return list(map(int, re.findall(r"\d+", file.read())))


if __name__ == "__main__":
    loaders = {"TaskDataset": streamed, "train": trained}
    print(json.dumps({name: list(map(serve, sys.argv[1:])) for name, serve in loaders.items()}))
