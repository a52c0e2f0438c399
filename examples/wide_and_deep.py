"""A wide-and-deep model (Cheng et al., 2016) for any table of numbers and text.

It has no `dataset_fn`: `--label` parses a converted dataset, or a table as it is.

    dataprep train --model examples/wide_and_deep.py --data clicks.parquet --label clicked \\
        --output ctr --batch-size 512

The label is 0 or 1, and the output a logit. For a numeric label, add
`--loss squared_error --eval-metrics-fn regression_metrics`.
"""

import warnings

import keras
import numpy as np
from keras import layers, ops

# Inputs go by their keys, not their names: a column may be called "a/b" or "dense", and they can't.
warnings.filterwarnings("ignore", "When providing `inputs` as a dict")


def custom_model(schema, buckets=2048, width=8, hidden=(128, 64)):
    """`schema` describes every column but the label. Lists and arrays are not used."""
    scalars = {name: feature for name, feature in schema.items() if feature.shape == ()}
    texts = [name for name, f in scalars.items() if f.kind == "bytes" and f.dtype != "double"]
    numbers = [name for name in scalars if name not in texts]

    inputs = {name: keras.Input((1,), dtype="string") for name in texts}
    inputs |= {name: keras.Input((1,)) for name in numbers}
    # An input named COLUMN_missing is 1 where the column is null. The column then holds 0 or "".
    nullable = [f"{name}_missing" for name, feature in scalars.items() if feature.nullable]
    inputs |= {name: keras.Input((1,)) for name in nullable}

    def side_by_side(names):
        return ops.concatenate([inputs[name] for name in names], axis=1)

    dense, wide = [side_by_side(nullable)] if nullable else [], []
    if numbers:
        values = side_by_side(numbers)
        tamed = ops.sign(values) * ops.log1p(ops.abs(values))  # Counts span many magnitudes.
        dense.append(layers.BatchNormalization(momentum=0.9)(tamed))
    if dense:
        wide.append(layers.Dense(1)(ops.concatenate(dense, axis=1)))
    if texts:
        # One lookup serves all the columns, each with its own range of the table's rows.
        ids = layers.Hashing(buckets)(side_by_side(texts))
        ids = ids + np.arange(len(texts)) * buckets
        weights = layers.Embedding(buckets * len(texts), 1, embeddings_initializer="zeros")(ids)
        wide.append(ops.sum(weights, axis=1))
        dense.append(layers.Flatten()(layers.Embedding(buckets * len(texts), width)(ids)))

    deep = ops.concatenate(dense, axis=1)
    for units in hidden:
        deep = layers.Dense(units, activation="relu")(deep)
    return keras.Model(inputs, layers.add([*wide, layers.Dense(1)(deep)]))


def optimizer():
    return keras.optimizers.Adagrad(0.05)


loss = keras.losses.BinaryCrossentropy(from_logits=True)


def eval_metrics_fn():
    return {
        "auc": keras.metrics.AUC(from_logits=True),
        "accuracy": keras.metrics.BinaryAccuracy(threshold=0.0),
    }


squared_error = keras.losses.MeanSquaredError()


def regression_metrics():
    return {"mean_absolute_error": keras.metrics.MeanAbsoluteError()}
