"""Keras layers for models that train with `trainer`.

`embedding` is the layer, `table` stores and shards its rows, `initial` gives a new row its first
value, `rules` holds the optimizers' arithmetic, and `rows` joins them to a training loop.
"""

from readers.errors import require

require("tensorflow", "train")

from trainer.layers.embedding import Embedding  # noqa: E402

__all__ = ["Embedding"]
