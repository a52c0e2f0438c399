"""Will a flight that has just left arrive late? From a CSV file to a served model, in one file.

The table is `flights` of nycflights13 (Wickham; US Bureau of Transportation Statistics). The model
learns from January to September, and is judged on the months after them.

    dataprep convert flights.csv.gz flights --hook examples/flights.py --split-by side
    dataprep train --model examples/flights.py --data flights --label late --output delays \\
        --epochs 2 --batch-size 512 --require "val_auc>=0.85"
    dataprep predict --model examples/flights.py --checkpoint delays --data flights/val \\
        --key-columns carrier,flight,late --output late.parquet

Keras is imported inside the functions that need it, so converting doesn't wait for it.
"""

import pyarrow.compute as pc

TEXTS = ("carrier", "origin", "dest")
NUMBERS = ("dep_delay", "sched_dep_time", "distance")
LATE_MINUTES = 15


def prepare_batch(batch):
    """Leaves out the flights that never left. `late` is null where the arrival isn't known."""
    batch = batch.filter(batch["dep_delay"].is_valid())
    return {
        **{name: batch[name] for name in ("flight", *TEXTS, *NUMBERS)},
        "late": pc.greater(batch["arr_delay"], LATE_MINUTES),
        "side": pc.if_else(pc.less_equal(batch["month"], 9), "train", "val"),
    }


def custom_model(stats, width=4, buckets=32):
    """`stats` describes the training split, and is saved with the model."""
    import keras
    from keras import layers

    inputs = {name: keras.Input((1,), dtype="string", name=name) for name in TEXTS}
    inputs |= {name: keras.Input((1,), name=name) for name in NUMBERS}

    def embedded(ids, count):
        return layers.Flatten()(layers.Embedding(count, width)(ids))

    parts = []
    for name in TEXTS:
        # Rare values share the row for unknown ones, which is trained that way.
        lookup = layers.StringLookup(vocabulary=stats[name].most_common(min_count=20))
        parts.append(embedded(lookup(inputs[name]), lookup.vocabulary_size()))
    for name in NUMBERS:
        fitted = stats[name]
        scale = layers.Normalization(axis=None, mean=fitted.mean, variance=fitted.variance)
        bucket = layers.Discretization(fitted.quantiles(buckets))
        parts += [scale(inputs[name]), embedded(bucket(inputs[name]), buckets)]

    hidden = layers.Dense(32, activation="relu")(layers.concatenate(parts))
    model = keras.Model(inputs, layers.Dense(1, activation="sigmoid")(hidden))
    # Keras's default of 200 thresholds only approximates the AUC.
    auc = keras.metrics.AUC(num_thresholds=20_000, name="auc")
    model.compile(keras.optimizers.Adam(0.005), "binary_crossentropy", metrics=[auc])
    return model
