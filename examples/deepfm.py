"""DeepFM (Guo et al., 2017) for a table of IDs, with no vocabulary to build first.

Every integer or text column is a field, whose values each get a row of their own. Float columns
feed the linear and the deep part. The label is 0 or 1, and the output a logit.

    dataprep train --model examples/deepfm.py --data clicks.parquet --label clicked \\
        --output ctr --batch-size 1024 --strategy ps --workers 2 --ps 2

Without the last three options, the same file trains in one process. For a table with nulls, add
`--fill-nulls`.
"""

import keras
import tensorflow as tf
from keras import layers, ops

from trainer.layers import Embedding


@keras.saving.register_keras_serializable(package="deepfm")
class FieldIds(keras.Layer):
    """One int64 for each field's value. The field's place is hashed with it, so that user 7 and
    item 7 differ and a single lookup serves all the fields."""

    def call(self, fields):
        texts = [one if one.dtype == tf.string else tf.as_string(one) for one in fields]
        places = [[f"{place}:" for place in range(len(fields))]]
        return tf.strings.to_hash_bucket_fast(tf.add(places, tf.concat(texts, 1)), 2**63 - 1)

    def compute_output_spec(self, fields):
        return keras.KerasTensor((None, len(fields)), dtype="int64")


def custom_model(schema, stats, width=8, hidden=(128, 64)):
    """Build DeepFM. `schema` describes every column but the label, and `stats` their values in
    the training data. Lists and arrays are not used.
    """
    dtypes = {"int64": "int64", "bytes": "string", "float": "float32"}
    scalars = {name: feature for name, feature in schema.items() if feature.shape == ()}
    scalars = {name: f for name, f in scalars.items() if f.kind != "float" or stats[name].count}
    inputs = {
        name: keras.Input(
            (1,), name=name, dtype="float32" if f.dtype == "double" else dtypes[f.kind]
        )
        for name, f in scalars.items()
    }

    ids = FieldIds()([one for one in inputs.values() if one.dtype != "float32"])
    linear = Embedding(1, embeddings_initializer="zeros", combiner="sum", name="weights")(ids)
    factors = Embedding(width, name="factors")(ids)
    # The sum over all pairs of fields of their factors' dot product, in linear time.
    pairs = ops.square(ops.sum(factors, axis=1)) - ops.sum(ops.square(factors), axis=1)
    terms = [linear, 0.5 * ops.sum(pairs, axis=1, keepdims=True)]

    deep = layers.Flatten()(factors)
    if floats := [name for name in inputs if inputs[name].dtype == "float32"]:
        numbers = layers.Normalization(
            mean=[stats[name].mean for name in floats],
            variance=[stats[name].variance or 1 for name in floats],
        )(ops.concatenate([inputs[name] for name in floats], axis=1))
        numbers = ops.arcsinh(numbers)  # They may have outliers of many standard deviations.
        terms.append(layers.Dense(1, use_bias=False)(numbers))
        deep = ops.concatenate([deep, numbers], axis=1)
    for units in hidden:
        deep = layers.Dense(units, activation="relu")(deep)
    return keras.Model(inputs, layers.add([*terms, layers.Dense(1)(deep)]))


def optimizer():
    return keras.optimizers.Adam(0.003)


loss = keras.losses.BinaryCrossentropy(from_logits=True)


def eval_metrics_fn():
    return {"auc": keras.metrics.AUC(from_logits=True)}
