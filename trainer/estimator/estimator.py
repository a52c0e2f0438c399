"""The Estimator in the caller's process: it checks a call, and picks where it runs."""

from __future__ import annotations

import os
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from readers.errors import DataprepError
from readers.options import check_integer
from trainer.data.sources import column_names, open_data, open_for_scoring, open_for_training
from trainer.distribute.launch import launch
from trainer.estimator import spark
from trainer.estimator.columns import Columns, Names
from trainer.estimator.plan import (
    RESTARTS,
    Config,
    CreatorData,
    Data,
    Outcome,
    Plan,
    ReaderData,
    SparkData,
)
from trainer.estimator.running import work, work_here
from trainer.estimator.state import State
from trainer.faults import WorkerLostError
from trainer.mode import Mode
from trainer.randomness import preserving_random_state

_PREDICTION_BATCH_SIZE = 256


class Estimator:
    """Trains the Keras model that `model_creator(config)` gives, on one worker or many.

    The model is compiled already, or with the dict from `compile_args_creator(config)`. Weights,
    optimizer state and the count of epochs carry over from one `fit` to the next.

    Data is a path, URL or reader; a `data_creator(config)` that gives a `tf.data.Dataset`; a Spark
    DataFrame; or `XShards`. docs/estimator.md describes each.
    """

    def __init__(
        self,
        model_creator: Callable[[Config], Any],
        compile_args_creator: Callable[[Config], dict[str, Any]] | None = None,
        config: Mapping[str, Any] | None = None,
        workers_per_node: int = 1,
        backend: str = "tf",
        verbose: bool = False,
    ) -> None:
        if backend == "horovod":
            raise DataprepError(
                'Horovod doesn\'t build with current TensorFlow. Use backend="tf", which averages '
                "gradients by all-reduce too. Horovod's warm-up and schedule callbacks become "
                "trainer.callbacks.LearningRateWarmup and StagedLearningRate."
            )
        if backend not in ("tf", "tf2"):
            raise DataprepError(f'backend must be "tf"; got {backend!r}.')
        if not callable(model_creator) or hasattr(model_creator, "compile"):
            raise DataprepError(
                "model_creator must be a function that takes the config and makes a Keras model, "
                f"since each worker makes its own; got a {type(model_creator).__name__}."
            )
        self._workers_per_node = check_integer("workers_per_node", workers_per_node, least=1)
        config = dict(config or {})
        seed = config.get("seed")
        self._plan = Plan(
            model_creator=model_creator,
            compile_args_creator=compile_args_creator,
            config=config,
            state=None,
            seed=random.getrandbits(31) if seed is None else check_integer("seed", seed) % 2**31,
            verbose=verbose,
        )

    def fit(
        self,
        data: Any,
        epochs: int = 1,
        batch_size: int | None = None,
        *,
        validation_data: Any = None,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        callbacks: Sequence[Any] | None = None,
        shuffle: bool = True,
        data_config: Mapping[str, Any] | None = None,
        feature_cols: Names = None,
        label_cols: Names = None,
        dataset_fn: Callable[..., Any] | None = None,
        verbose: bool | None = None,
    ) -> dict[str, Any]:
        """Train for `epochs` more epochs. `batch_size` is that of all workers together.

        Gives the last epoch's `train_loss` and other metrics, and with `validation_data` its
        `validation_loss` and the like. A call that fails leaves the Estimator as it was.
        """
        if _is_stored(data):
            data, own_split = open_for_training(data)
            validation_data = own_split if validation_data is None else validation_data
        sources = {Mode.TRAINING: data}
        if validation_data is not None:
            sources[Mode.EVALUATION] = validation_data
        columns = Columns.of(feature_cols, label_cols)
        plan = replace(
            self._plan_for(sources, batch_size, data_config, columns, dataset_fn, verbose),
            epochs=check_integer("epochs", epochs, least=1),
            shuffle=shuffle,
            callbacks=callbacks or (),
            steps={
                Mode.TRAINING: _limit("steps_per_epoch", steps_per_epoch),
                Mode.EVALUATION: _limit("validation_steps", validation_steps),
            },
        )
        outcome = self._run(plan, sources)
        self._plan = replace(self._plan, state=outcome.state)
        return {
            f"validation_{name[4:]}" if name.startswith("val_") else f"train_{name}": value
            for name, value in outcome.metrics.items()
        }

    def evaluate(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        steps: int | None = None,
        callbacks: Sequence[Any] | None = None,
        data_config: Mapping[str, Any] | None = None,
        feature_cols: Names = None,
        label_cols: Names = None,
        dataset_fn: Callable[..., Any] | None = None,
        verbose: bool | None = None,
    ) -> dict[str, Any]:
        """`validation_loss` and the other metrics, over all the data or `steps` batches."""
        sources = {Mode.EVALUATION: data}
        columns = Columns.of(feature_cols, label_cols)
        plan = replace(
            self._plan_for(sources, batch_size, data_config, columns, dataset_fn, verbose),
            callbacks=callbacks or (),
            steps={Mode.EVALUATION: _limit("steps", steps)},
        )
        metrics = self._run(plan, sources).metrics
        return {f"validation_{name}": value for name, value in metrics.items()}

    def predict(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        steps: int | None = None,
        data_config: Mapping[str, Any] | None = None,
        feature_cols: Names = None,
        dataset_fn: Callable[..., Any] | None = None,
    ) -> Any:
        """A DataFrame with a column `prediction`, or XShards with that key, computed on Spark.

        Other data is predicted in this process, and gives the model's outputs as numpy arrays.
        """
        columns = Columns.of(feature_cols, None, predicting=True)
        sources = {Mode.PREDICTION: data}
        plan = replace(
            self._plan_for(sources, batch_size, data_config, columns, dataset_fn, None),
            steps={Mode.PREDICTION: _limit("steps", steps)},
        )
        if spark.holds(data):
            if steps is not None:
                raise DataprepError("Every row on Spark gets a prediction. Leave `steps` out.")
            return spark.predict(plan, data, columns)
        with preserving_random_state():
            from trainer.estimator.predictor import predict_all

            return predict_all(plan)

    def get_model(self) -> Any:
        """A new Keras model in this process, with the weights and optimizer state so far."""
        with preserving_random_state():
            from trainer.estimator.models import restored_model

            return restored_model(self._plan, with_optimizer=True)

    def save(self, path: str | os.PathLike[str]) -> str:
        """Write the weights, the optimizer's state and the count of epochs to a file or URL."""
        if self._plan.state is None:
            raise DataprepError("There is nothing to save yet. Call fit or load first.")
        self._plan.state.save(path)
        return os.fspath(path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Go on from what `save` wrote for the same model and optimizer."""
        self._plan = replace(self._plan, state=State.load(path))

    def _plan_for(
        self,
        sources: Mapping[Mode, Any],
        batch_size: int | None,
        data_config: Mapping[str, Any] | None,
        columns: Columns,
        dataset_fn: Callable[..., Any] | None,
        verbose: bool | None,
    ) -> Plan:
        config = {**self._plan.config, **(data_config or {})}
        size = config.get("batch_size") if batch_size is None else batch_size
        if size is None and not columns.predicting:
            raise DataprepError(
                'No batch size is given. Pass batch_size, or put "batch_size" in data_config or '
                "in the Estimator's config."
            )
        config["batch_size"] = _limit("batch_size", size) or _PREDICTION_BATCH_SIZE
        data: dict[str, Data] = {
            mode: _data(one, mode, config, columns, dataset_fn) for mode, one in sources.items()
        }
        kinds = set(map(type, data.values()))
        if dataset_fn and ReaderData not in kinds:
            raise DataprepError("dataset_fn applies only to a path or a reader. Leave it out.")
        if columns.names and SparkData not in kinds and (dataset_fn or ReaderData not in kinds):
            raise DataprepError(
                "A data_creator or dataset_fn chooses the features and labels itself. "
                "Leave feature_cols and label_cols out."
            )
        return replace(
            self._plan,
            batch_size=config["batch_size"],
            data=data,
            verbose=self._plan.verbose if verbose is None else verbose,
        )

    def _run(self, plan: Plan, sources: Mapping[Mode, Any]) -> Outcome:
        on_spark = {mode: one for mode, one in sources.items() if spark.holds(one)}
        context = spark.context_for(list(on_spark.values()))
        workers = self._workers_per_node * (spark.count_nodes(context) if context else 1)
        if plan.batch_size < workers:
            raise DataprepError(
                f"batch_size is that of all workers together, and {workers} workers can't share "
                f"{plan.batch_size} examples. Raise it."
            )
        try:
            if context:
                return spark.run(context, plan, on_spark, workers)
            if workers > 1:
                return launch(work, (plan.pack(), {}), workers=workers, restarts=RESTARTS)[0]
        except WorkerLostError as error:
            error.add_note("The Estimator is as it was before this call.")
            raise
        with preserving_random_state():
            return work_here(plan)


def _data(
    source: Any, mode: Mode, config: Config, columns: Columns, dataset_fn: Callable[..., Any] | None
) -> Data:
    if spark.holds(source):
        spark.check_columns(source, columns)
        return SparkData(columns)
    if callable(source):
        return CreatorData(source, config)
    if not _is_stored(source):
        raise DataprepError(
            f"Data can't be a {type(source).__name__}. Give a path, a reader, a function that "
            "makes a tf.data.Dataset, a Spark DataFrame, or XShards.partition(arrays)."
        )
    reader = open_for_scoring(source) if mode == Mode.EVALUATION else open_data(source)
    if dataset_fn is None:
        columns.check(column_names(reader))
    return ReaderData(reader, columns, dataset_fn)


def _is_stored(source: Any) -> bool:
    paths = source if isinstance(source, list | tuple) else [source]
    return hasattr(source, "read_records") or all(isinstance(p, str | os.PathLike) for p in paths)


def _limit(name: str, value: Any) -> int | None:
    return None if value is None else check_integer(name, value, least=1)
