"""Trains, evaluates and applies Keras models on what readers serve.

The folders are layers, and each imports only those listed after it:

    orca         Orca's contexts and `read_csv`, for programs that move from it
    estimator    `Estimator`, for `tf.data`, Spark DataFrames and `XShards`
    api          checks a job, opens its data and launches it, without importing TensorFlow
    distribute   starts the workers, and shares the model by all-reduce or on parameter servers
    training     what a worker runs: the loop, callbacks, evaluation, prediction and exports
    model        the user's model file, its loss and metrics, its weights and its SavedModel
    data         turns a reader's records into one worker's batches
    store        checkpoints and `model.json`; `migrations` upgrades those of earlier releases
    options      declares each option once, for Python and for the command line

Beside `data` lie `outputs`, where predictions go, and `layers`, the Embedding with no vocabulary.
`compat` holds ElasticDL's names, and `private` every use of a library's private names.
"""

from typing import TYPE_CHECKING

from readers.lazy import lazy_exports
from trainer.mode import Mode
from trainer.results import EvaluateResult, PredictResult, TrainResult

if TYPE_CHECKING:
    from trainer import callbacks, layers
    from trainer.api import evaluate, predict, train
    from trainer.estimator import Estimator, XShards

__all__ = [
    "Estimator",
    "EvaluateResult",
    "Mode",
    "PredictResult",
    "TrainResult",
    "XShards",
    "callbacks",
    "evaluate",
    "layers",
    "predict",
    "train",
]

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
