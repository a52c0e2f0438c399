"""`Estimator`: training from Python on readers, `tf.data`, Spark DataFrames and `XShards`.

The trainer does the work: `distribute.launch` starts the workers, `training.loop` runs the epochs
and `data.feeds` orders the rows. This package adds the Estimator's kinds of data.

    estimator   checks a call in the caller's process, and keeps the `state` between calls
    arguments   checks a call's numbers, and `sources` its data
    call        describes one call to its workers
    worker      carries out a call, with a model from `models` and batches from `feeds`
    creators    shares the dataset of a `data_creator` among the workers
    spool       deals Spark's rows to the workers, each of which reads its share as a table
    spark       finds the cluster, and predicts on DataFrames and `XShards`
    columns     picks features and labels, as `chunks` of NumPy arrays

Only `worker`, `models`, `feeds` and `creators` import TensorFlow, so a Spark driver loads it for
`get_model` alone.
"""

from trainer.estimator.estimator import Estimator
from trainer.estimator.xshards import XShards

__all__ = ["Estimator", "XShards"]
