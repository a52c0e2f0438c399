"""Trains, evaluates and applies Keras models on what readers serve.

`api` checks a job and launches it (`launch`) without importing TensorFlow. In each worker, `runs`
builds the model from the user's file (`modelfile`), `windows` and `feeds` order the records,
`allreduce` takes the steps, and `loop` drives callbacks, evaluation and `checkpoints`.
The public names are those below; other modules are internal.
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
