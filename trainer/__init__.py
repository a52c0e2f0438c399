"""Trains, evaluates and applies Keras models on what readers serve.

`api` checks a job and launches it (`distribute`) without importing TensorFlow. In each worker,
`model` builds the model from the user's file, `data` orders and parses the records, and `training`
takes the steps, with callbacks, evaluation and checkpoints.
"""

from readers.lazy import lazy_exports
from trainer.mode import Mode

__all__ = ["Estimator", "Mode", "XShards", "callbacks", "evaluate", "layers", "predict", "train"]

__getattr__ = lazy_exports(
    __name__,
    {
        "train": "api",
        "evaluate": "api",
        "predict": "api",
        "Estimator": "estimator",
        "XShards": "estimator",
        "callbacks": "callbacks",
        "layers": "layers",
    },
)
