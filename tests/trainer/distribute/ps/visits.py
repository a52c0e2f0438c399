"""A model whose weights count the visits of each record: in our rows, and in a Keras variable.

At each step named in `pauses` the chief writes a file and waits until the test removes it.
"""

import json
import time
from pathlib import Path

import keras
import numpy as np

from trainer.layers import Embedding

RECORDS, BATCH, STRIDE = 320, 8, 2**40 + 1


class Visits(keras.Model):
    def __init__(self, folder, pauses=(), **kwargs):
        super().__init__(**kwargs)
        self.folder, self.pauses = folder, list(pauses)
        self.rows = Embedding(1, embeddings_initializer="zeros")
        self.dense = keras.layers.Embedding(RECORDS, 1, embeddings_initializer="zeros")
        self.seen = self.add_weight((), "zeros", "int64", trainable=False, aggregation="sum")

    def call(self, columns, training=False):
        if training:
            self.seen.assign_add(keras.ops.shape(columns["id"])[0])
        return self.rows(columns["id"] * STRIDE) + self.dense(columns["id"])

    def get_config(self):
        return {"folder": self.folder, "pauses": list(self.pauses)}


class Watch(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        step = int(self.model.optimizer.iterations)
        pause, passed = (Path(self.model.folder, f"{name}-{step}") for name in ("pause", "passed"))
        if step in self.model.pauses and not passed.exists():
            passed.touch()
            pause.touch()
            while pause.exists():
                time.sleep(0.02)

    def on_epoch_end(self, epoch, logs=None):
        model, ids = self.model, np.arange(RECORDS)
        counts = {
            "rows": model.rows(ids * STRIDE).numpy().ravel().tolist(),
            "dense": model.dense(ids).numpy().ravel().tolist(),
            "seen": int(model.seen.numpy()),
            "iterations": int(model.optimizer.iterations),
            "metric": float(logs["ids"]),
        }
        Path(model.folder, f"epoch-{epoch + 1}.json").write_text(json.dumps(counts))


custom_model = Visits


def loss(labels, predictions):
    return -predictions


def optimizer():
    return keras.optimizers.SGD(float(BATCH))


class SumOfLabels(keras.metrics.Sum):
    def update_state(self, labels, predictions):
        super().update_state(labels)


def eval_metrics_fn():
    return {"ids": SumOfLabels()}


def callbacks():
    return [Watch()]
