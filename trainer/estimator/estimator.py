"""The Estimator in the caller's process: it checks a call, and picks where it runs."""

from __future__ import annotations

import os
import random
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dataprep.runtime.supervisor import WorkerLostError
from readers.errors import DataprepError
from readers.options import check_integer
from trainer.data.sources import open_for_training
from trainer.distribute.launch import EntryPoint, launch
from trainer.estimator import arguments, spark, spool
from trainer.estimator.call import (
    CallOutcome,
    Config,
    EstimatorCall,
    ModelMaker,
    OrcaMetrics,
    ReaderData,
    SparkData,
)
from trainer.estimator.columns import ColumnChoice, Names
from trainer.estimator.sources import DatasetFn, UserData, is_stored, open_source
from trainer.estimator.state import EstimatorState
from trainer.mode import Mode
from trainer.options import WorkerOptions
from trainer.randomness import preserving_random_state
from trainer.results import Metrics

if TYPE_CHECKING:
    import keras

_BATCH_SIZE = 32
_PREDICTION_BATCH_SIZE = 256


class Estimator:
    """Trains, evaluates and applies a Keras model from Python, on one worker or on many.

    The weights, the optimizer's state and the count of epochs carry over from one `fit` to the
    next. A call that fails leaves the Estimator as it was.

    Args:
        model_creator: A function that takes `config` and returns a Keras model. Each worker
            calls it.
        compile_args_creator: A function that takes `config` and returns the keyword arguments
            for `model.compile`. Leave it out if `model_creator` compiles the model.
        config: The values that the creators get. Its `"batch_size"` is the default batch size,
            and its `"seed"` fixes the first weights and the order of the data.
        workers_per_node: The number of local workers, or of workers for each Spark executor.
        backend: `"tf"`, or Orca's `"tf2"` or `"horovod"`. All three run the same all-reduce, and
            Horovod itself isn't used.
        verbose: Whether to log a line for each epoch.
        open_ports: Whether to let anyone reach the workers' TensorFlow, on a trusted network.

    Raises:
        DataprepError: An argument is invalid.

    Example:
        >>> import keras
        >>> import pyarrow as pa, pyarrow.parquet as pq
        >>> from trainer import Estimator
        >>> pq.write_table(pa.table({"x": [0.0, 1.0], "y": [1.0, 3.0]}), "line.parquet")
        >>> def model_creator(config):
        ...     model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        ...     model.compile(keras.optimizers.SGD(0.5), "mse")
        ...     return model
        >>> estimator = Estimator(model_creator, config={"batch_size": 2})
        >>> columns = {"feature_cols": "x", "label_cols": "y"}
        >>> list(estimator.fit("line.parquet", epochs=30, **columns))
        ['train_loss']
        >>> estimator.evaluate("line.parquet", **columns)["validation_loss"] < 0.01
        True
        >>> estimator.predict("line.parquet", feature_cols="x").round().tolist()
        [[1.0], [3.0]]
        >>> other = Estimator(model_creator)
        >>> other.load(estimator.save("line.estimator"))
        >>> int(other.get_model().optimizer.iterations)
        30
    """

    def __init__(
        self,
        model_creator: Callable[[Config], keras.Model],
        compile_args_creator: Callable[[Config], dict[str, Any]] | None = None,
        config: Mapping[str, Any] | None = None,
        workers_per_node: int = 1,
        backend: str = "tf",
        verbose: bool = False,
        *,
        open_ports: bool = False,
    ) -> None:
        if backend not in ("tf", "tf2", "horovod"):
            raise DataprepError(f'backend must be "tf", "tf2" or "horovod"; got {backend!r}.')
        if not callable(model_creator) or hasattr(model_creator, "compile"):
            raise DataprepError(
                "model_creator must be a function that takes the config and makes a Keras model, "
                f"since each worker makes its own; got a {type(model_creator).__name__}."
            )
        self._workers_per_node = check_integer("workers_per_node", workers_per_node, least=1)
        self._verbose = verbose
        self._open_ports = open_ports
        config = dict(config or {})
        seed = config.get("seed")
        seed = random.getrandbits(31) if seed is None else check_integer("seed", seed) % 2**31
        self._maker = ModelMaker(model_creator, compile_args_creator, config, seed)

    @classmethod
    def from_keras(cls, **options: Any) -> Estimator:
        """Return `Estimator(**options)`, under the name that Orca's programs call."""
        return cls(**options)

    @property
    def num_workers(self) -> int:
        """The number of workers that `fit` starts: `workers_per_node` for each Spark executor."""
        return self._workers_per_node * spark.count_nodes()

    def fit(
        self,
        data: UserData,
        epochs: int = 1,
        batch_size: int | None = None,
        verbose: bool | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        validation_data: UserData = None,
        class_weight: Mapping[int, float] | None = None,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_freq: int | Container[int] = 1,
        data_config: Mapping[str, Any] | None = None,
        feature_cols: Names = None,
        label_cols: Names = None,
        *,
        shuffle: bool = True,
        dataset_fn: DatasetFn | None = None,
    ) -> Metrics:
        """Train the model for `epochs` more epochs.

        Args:
            data: A path, URL or reader; a function `data_creator(config, batch_size)` or
                `data_creator(config)` that returns a `tf.data.Dataset`; a Spark DataFrame; or
                `XShards`.
            epochs: The number of epochs to add.
            batch_size: The examples in a step, over all workers. The default is the
                `"batch_size"` of `data_config`, or else of the Estimator's config, or else 32.
            verbose: Whether to log a line for each epoch. The default is the Estimator's.
            callbacks: Keras callbacks. Workers in other processes run copies of them.
            validation_data: Data to evaluate on after each epoch. For a split dataset, the
                default is its validation split.
            class_weight: The weight in the training loss of each class, by its number. Other
                classes weigh 1.
            steps_per_epoch: The most batches in an epoch. The next epoch goes on from there.
            validation_steps: The most batches in an evaluation.
            validation_freq: Evaluate every so many epochs, or after the epochs in this list. They
                count from 1, over all calls.
            data_config: Values that a `data_creator` gets on top of the Estimator's config.
            feature_cols: The columns that the model takes.
            label_cols: The columns that the model learns to give.
            shuffle: Whether to shuffle the rows. A `data_creator` does its own shuffling.
            dataset_fn: For a path or a reader, a function `(dataset, mode)` as in a model file,
                in place of `feature_cols` and `label_cols`.

        Returns:
            The last epoch's `train_loss` and other metrics. With validation data, there are also
            `validation_loss` and the like, from the call's last evaluation.

        Raises:
            DataprepError: An argument or the data is invalid, the user's code failed, the
                training diverged, or workers were lost more than three times.
        """
        if is_stored(data):
            data, own_split = open_for_training(data)
            validation_data = own_split if validation_data is None else validation_data
        sources = {Mode.TRAINING: data}
        if validation_data is not None:
            sources[Mode.EVALUATION] = validation_data
        steps = {
            Mode.TRAINING: arguments.limit("steps_per_epoch", steps_per_epoch),
            Mode.EVALUATION: arguments.limit("validation_steps", validation_steps),
        }
        columns = ColumnChoice.of(feature_cols, label_cols)
        call = replace(
            self._call(sources, steps, batch_size, data_config, columns, dataset_fn, verbose),
            epochs=check_integer("epochs", epochs, least=1),
            shuffle=shuffle,
            callbacks=callbacks or (),
            class_weight=arguments.class_weights(class_weight),
            validated_epochs=arguments.validated_epochs(validation_freq),
        )
        outcome = self._launch(call, sources, columns)
        self._maker = replace(self._maker, state=outcome.state)
        return OrcaMetrics(
            (f"validation_{name[4:]}" if name.startswith("val_") else f"train_{name}", value)
            for name, value in outcome.metrics.items()
        )

    def evaluate(
        self,
        data: UserData,
        batch_size: int | None = None,
        num_steps: int | None = None,
        verbose: bool | None = None,
        *,
        steps: int | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        data_config: Mapping[str, Any] | None = None,
        feature_cols: Names = None,
        label_cols: Names = None,
        dataset_fn: DatasetFn | None = None,
    ) -> Metrics:
        """Compute the model's loss and metrics on `data`.

        Args:
            data: Any kind of data that `fit` takes.
            batch_size: As in `fit`.
            num_steps: Orca's name for `steps`.
            verbose: As in `fit`.
            steps: The most batches to evaluate. The default is all of them.
            callbacks: Keras callbacks, whose `on_test_*` methods are called.
            data_config: As in `fit`.
            feature_cols: As in `fit`.
            label_cols: As in `fit`.
            dataset_fn: As in `fit`.

        Returns:
            `validation_loss`, and each metric under its name with the same prefix.

        Raises:
            DataprepError: An argument or the data is invalid, or the user's code failed.
        """
        if steps is not None and num_steps is not None:
            raise DataprepError("steps and num_steps mean the same. Give one of them.")
        steps = arguments.limit("steps", steps) or arguments.limit("num_steps", num_steps)
        sources, limits = {Mode.EVALUATION: data}, {Mode.EVALUATION: steps}
        columns = ColumnChoice.of(feature_cols, label_cols)
        call = self._call(sources, limits, batch_size, data_config, columns, dataset_fn, verbose)
        outcome = self._launch(replace(call, callbacks=callbacks or ()), sources, columns)
        return OrcaMetrics((f"validation_{name}", one) for name, one in outcome.metrics.items())

    def predict(
        self,
        data: UserData,
        batch_size: int | None = None,
        verbose: bool | None = None,
        steps: int | None = None,
        *,
        data_config: Mapping[str, Any] | None = None,
        feature_cols: Names = None,
        dataset_fn: DatasetFn | None = None,
    ) -> Any:
        """Compute the model's outputs for `data`.

        Args:
            data: Any kind of data that `fit` takes.
            batch_size: As in `fit`, or 256 if no config has one.
            verbose: Taken for Orca's programs. Predicting logs nothing.
            steps: The most batches to predict, for data that is not on Spark.
            data_config: As in `fit`.
            feature_cols: As in `fit`.
            dataset_fn: As in `fit`.

        Returns:
            For a DataFrame, the same rows with a column `prediction`, and for `XShards`, the same
            shards with that key. Spark computes both lazily. For other data, NumPy arrays in the
            order of the data, arranged as the model arranges its outputs.

        Raises:
            DataprepError: An argument or the data is invalid, or the user's code failed.
        """
        sources, limits = (
            {Mode.PREDICTION: data},
            {Mode.PREDICTION: arguments.limit("steps", steps)},
        )
        columns = ColumnChoice.of(feature_cols, None, predicting=True)
        call = self._call(sources, limits, batch_size, data_config, columns, dataset_fn, verbose)
        if spark.holds(data):
            if steps is not None:
                raise DataprepError("Every row on Spark gets a prediction. Leave `steps` out.")
            return spark.predict(call, data, columns)
        with preserving_random_state():
            from trainer.estimator.worker import predict

            return predict(call)

    def get_model(self) -> keras.Model:
        """Return a new Keras model in this process, with the weights and optimizer state so far.

        Raises:
            DataprepError: The loaded state belongs to another model or optimizer.
        """
        with preserving_random_state():
            from trainer.estimator.models import restored_model

            return restored_model(self._maker, with_optimizer=True)

    def save(self, path: str | os.PathLike[str]) -> str:
        """Write the weights, the optimizer's state and the count of epochs to one file.

        Args:
            path: The file's path or URL.

        Returns:
            `path`, as text.

        Raises:
            DataprepError: Nothing has been trained or loaded yet, or `path` is a folder.
        """
        if self._maker.state is None:
            raise DataprepError("There is nothing to save yet. Call fit or load first.")
        self._maker.state.save(path)
        return os.fspath(path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Take the state that `save` wrote for the same model and optimizer.

        Args:
            path: The file's path or URL.

        Raises:
            DataprepError: The file is missing, damaged, or from a newer release.
        """
        self._maker = replace(self._maker, state=EstimatorState.load(path))

    def shutdown(self) -> None:
        """Do nothing. Orca ends its workers here, and ours have ended with each call."""

    def _call(
        self,
        sources: Mapping[Mode, UserData],
        steps: Mapping[Mode, int | None],
        batch_size: int | None,
        data_config: Mapping[str, Any] | None,
        columns: ColumnChoice,
        dataset_fn: DatasetFn | None,
        verbose: bool | None,
    ) -> EstimatorCall:
        config = {**self._maker.config, **(data_config or {})}
        size = config.get("batch_size") if batch_size is None else batch_size
        default = _PREDICTION_BATCH_SIZE if columns.predicting else _BATCH_SIZE
        config["batch_size"] = arguments.limit("batch_size", size) or default
        data = {
            mode: open_source(one, mode, config, columns, dataset_fn)
            for mode, one in sources.items()
        }
        kinds = set(map(type, data.values()))
        if dataset_fn and ReaderData not in kinds:
            raise DataprepError("dataset_fn applies only to a path or a reader. Leave it out.")
        if columns.names and SparkData not in kinds and (dataset_fn or ReaderData not in kinds):
            raise DataprepError(
                "A data_creator or dataset_fn chooses the features and labels itself. "
                "Leave feature_cols and label_cols out."
            )
        return EstimatorCall(
            maker=self._maker,
            batch_size=config["batch_size"],
            data=data,
            steps=steps,
            verbose=self._verbose if verbose is None else verbose,
        )

    def _launch(
        self, call: EstimatorCall, sources: Mapping[Mode, UserData], columns: ColumnChoice
    ) -> CallOutcome:
        on_spark = {mode: one for mode, one in sources.items() if spark.holds(one)}
        engine = "spark" if on_spark or spark.find_cluster() else "local"
        workers = self.num_workers
        if call.batch_size < workers:
            raise DataprepError(
                f"batch_size is that of all workers together, and {workers} workers can't share "
                f"{call.batch_size} examples. Raise it."
            )
        try:
            return launch(
                EntryPoint("trainer.estimator.worker:carry_out"),
                call,
                WorkerOptions(engine=engine, workers=workers, open_ports=self._open_ports),
                run_together=spool.deal(on_spark, columns, workers) if on_spark else None,
            )[0]
        except WorkerLostError as error:
            error.add_note("The Estimator is as it was before this call.")
            raise
