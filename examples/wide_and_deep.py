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


def custom_model(schema, stats, buckets=2048, width=8, hidden=(128, 64)):
    """Build the model. `schema` describes every column but the label, and `stats` their values
    in the training data. A text column keeps its `buckets` commonest values. Lists and arrays
    are not used.
    """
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
        known = [stats[name] if stats[name].count else None for name in numbers]
        values = layers.Normalization(
            mean=[one.mean if one else 0 for one in known],
            variance=[(one and one.variance) or 1 for one in known],
        )(side_by_side(numbers))
        dense.append(ops.arcsinh(values))  # Counts have outliers of many standard deviations.
    if dense:
        wide.append(layers.Dense(1)(ops.concatenate(dense, axis=1)))
    if texts:
        # One table serves all the columns, each with its own range of the rows.
        lookups = [lookup(stats[name].most_common(buckets)) for name in texts]
        sizes = [one.vocabulary_size() for one in lookups]
        ids = [one(inputs[name]) for one, name in zip(lookups, texts, strict=True)]
        ids = ops.concatenate(ids, axis=1) + np.cumsum([0, *sizes[:-1]])
        weights = layers.Embedding(sum(sizes), 1, embeddings_initializer="zeros")(ids)
        wide.append(ops.sum(weights, axis=1))
        dense.append(layers.Flatten()(layers.Embedding(sum(sizes), width)(ids)))

    deep = ops.concatenate(dense, axis=1)
    for units in hidden:
        deep = layers.Dense(units, activation="relu")(deep)
    return keras.Model(inputs, layers.add([*wide, layers.Dense(1)(deep)]))


def lookup(values):
    """Keras takes neither an empty vocabulary, nor bytes, nor its own word for the unknown."""
    words = [value for value in values if isinstance(value, str) and value != "[UNK]"]
    return layers.StringLookup(vocabulary=words or [""])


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
