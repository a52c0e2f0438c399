"""A model file that Keras's `fit` can train too. `case` turns on one thing that `fit` does."""

import keras
import tensorflow as tf

BOUNDS = [2.5, 6.0]  # They cut `y` into three classes of unequal size.
CASE = None


def custom_model(case):
    global CASE
    CASE = case
    keras.config.set_dtype_policy("mixed_float16" if case == "loss scaling" else "float32")
    layers = [keras.layers.Dense(4, "tanh")]
    if case == "frozen layers":
        layers += [keras.layers.BatchNormalization(trainable=False)]
        layers += [keras.layers.Dense(4, trainable=False)]
    model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(3)])
    keras.config.set_dtype_policy("float32")
    if case == "loss scaling":
        model.compile(jit_compile=False)  # The file's optimizer then replaces this one's.
    return model


def dataset_fn(dataset, mode):
    def parse(record):
        features = {
            "id": tf.io.FixedLenFeature([], tf.int64),
            "x": tf.io.FixedLenFeature([3], tf.float32),
            "y": tf.io.FixedLenFeature([], tf.float32),
        }
        row = tf.io.parse_single_example(record, features)
        label = tf.reduce_sum(tf.cast(row["y"] >= BOUNDS, tf.int64))
        return (row["x"], label, row["id"] % 4) if CASE == "sample weights" else (row["x"], label)

    return dataset.map(parse)


def loss():
    # Without loss scaling, every float16 gradient of so small a loss would be zero.
    size = 1e-7 if CASE == "loss scaling" else 1

    def per_example(labels, logits):
        return size * keras.losses.sparse_categorical_crossentropy(labels, logits, True)

    if CASE == "class weights":
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return per_example


def optimizer():
    if CASE == "weight decay":
        decaying = keras.optimizers.AdamW(0.01, weight_decay=0.5, epsilon=1e-4)
        decaying.exclude_from_weight_decay(var_names=["bias"])
        return decaying
    settings = {
        "EMA": {"use_ema": True, "ema_momentum": 0.8},
        "EMA swapped in for each epoch's end": {"use_ema": True, "ema_overwrite_frequency": 3},
        "loss scaling": {"learning_rate": 1e4},
        "gradient accumulation": {"gradient_accumulation_steps": 3, "clipnorm": 0.2},
        "clipnorm": {"clipnorm": 0.1},
        "global_clipnorm": {"global_clipnorm": 0.1},
        "clipvalue": {"clipvalue": 0.05},
        "schedules": {"learning_rate": keras.optimizers.schedules.CosineDecay(0.2, 8)},
    }.get(CASE, {})
    return keras.optimizers.SGD(**{"learning_rate": 0.1, "momentum": 0.5, **settings})


def callbacks():
    return [keras.callbacks.SwapEMAWeights(swap_on_epoch=True)] if "swapped" in CASE else []
