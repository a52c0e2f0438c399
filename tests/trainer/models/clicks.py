"""A click model whose tables grow with its vocabularies, and whose first weights are constants."""

import keras
from keras import layers, ops


def custom_model(stats, order=False):
    return build(stats["site"].vocabulary, stats["item"].vocabulary, stats["price"].mean, order)


def build(sites, items, mean, order=False):
    inputs = {name: keras.Input((1,), dtype="string", name=name) for name in ("site", "item")}
    inputs["price"] = keras.Input((1,), name="price")
    site, item = layers.StringLookup(vocabulary=sites), layers.StringLookup(vocabulary=items)
    first = keras.initializers.Constant(0.1)
    # New sites land in the middle of the table that both columns share, and of the Dense kernel.
    ids = [site(inputs["site"]), item(inputs["item"]) + site.vocabulary_size()]
    size = site.vocabulary_size() + item.vocabulary_size()
    shared = layers.Embedding(size, 1, first, name="shared")(ops.concatenate(ids, 1))
    hot = layers.StringLookup(vocabulary=sites, output_mode="one_hot")(inputs["site"])
    price = layers.Normalization(axis=None, mean=mean, variance=1)(inputs["price"])
    row = ops.concatenate([ops.cast(hot, "float32"), price], 1)
    parts = [
        ops.sum(shared, axis=1),
        layers.Dense(1, kernel_initializer=first, name="wide")(row),
        *(layers.Dense(1, "tanh", kernel_initializer=first, name=n)(price) for n in "ab"),
    ]
    parts[-1] = 2 * parts[-1]
    return keras.Model(inputs, layers.add(parts[::-1] if order else parts))


def optimizer():
    return keras.optimizers.Adagrad(0.3)


loss = keras.losses.BinaryCrossentropy(from_logits=True)
