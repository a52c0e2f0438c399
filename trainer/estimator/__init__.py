"""`Estimator`: training from Python on readers, `tf.data`, Spark DataFrames and `XShards`.

The caller's process holds a `state` between calls. Each call is a `plan` that workers carry out
(`worker`, `feeds`) with the trainer's own loop. `spark` deals Spark's data to those workers as
`chunks`. The modules that the caller's side imports (`estimator`, `plan`, `spark`, `state`) leave
TensorFlow alone, so a Spark driver loads it only for `get_model`.
"""

from trainer.estimator.estimator import Estimator
from trainer.estimator.xshards import XShards

__all__ = ["Estimator", "XShards"]
