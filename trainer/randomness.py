"""Keeps the seeds that the trainer sets from reaching the program that called it."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np

from trainer.private import keras as private_keras
from trainer.private import tensorflow as private_tf


@contextlib.contextmanager
def preserving_random_state() -> Iterator[None]:
    """Restore the global random state of Python, NumPy, TensorFlow and Keras after the block.

    This imports neither TensorFlow nor Keras. If the block imports them, they are left unseeded.
    """
    python, numpy = random.getstate(), np.random.get_state()
    seed, generator = private_tf.get_seed_state() if sys.modules.get("tensorflow") else (None, None)
    keras = private_keras.get_seed_state() if sys.modules.get("keras") else {}
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        if tf := sys.modules.get("tensorflow"):
            tf.random.set_seed(seed)  # Also drops the random kernels that our seeds have advanced.
            private_tf.set_seed_state(seed, generator)
        if sys.modules.get("keras"):
            private_keras.set_seed_state(keras)
