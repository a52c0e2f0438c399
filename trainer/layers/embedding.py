"""An embedding layer with no vocabulary."""

from __future__ import annotations

import contextvars
import dataclasses
import random
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from readers.errors import DataprepError, check_version
from readers.options import check_integer
from trainer.layers.initial import distribution, uniform_rows
from trainer.layers.table import Table, shard_devices
from trainer.private.keras import pass_inputs_unconverted

Ids: TypeAlias = tf.Tensor | tf.RaggedTensor | tf.SparseTensor

FORMAT_VERSION = 1
COMBINERS = ("sum", "mean", "sqrtn")
# Not NaN, or a row that diverged would silently start afresh.
_UNWRITTEN = float(np.finfo(np.float32).min)


@dataclasses.dataclass
class Lookups:
    """The rows that one forward pass read, which its tape watches in place of variables."""

    tape: tf.GradientTape
    graph: tf.Graph
    reads: list[tuple[Embedding, tf.Tensor, tf.Tensor]] = dataclasses.field(default_factory=list)


current_lookups: contextvars.ContextVar[Lookups | None] = contextvars.ContextVar(
    "lookups", default=None
)


@keras.saving.register_keras_serializable(package="trainer")
class Embedding(keras.Layer):
    """Maps any int64 ID to a trainable row of its own, with no vocabulary and no collisions.

    IDs may be dense, ragged or sparse. `trainer.train` and `trainer.Estimator` train the rows,
    which `model.fit` can't.

    Args:
        output_dim: The length of a row.
        embeddings_initializer: A uniform, normal, truncated normal or constant Keras initializer.
        mask_zero: Whether ID 0 is padding. A combiner leaves it out, and otherwise it is masked.
        combiner: `"sum"`, `"mean"` or `"sqrtn"`, to reduce the last axis of the IDs to one row.
        seed: Fixes the rows' first values. The default is the initializer's or Keras's seed.
        input_dim: Accepted for ElasticDL's model files, and without effect.
        input_length: Accepted for ElasticDL's model files, and without effect.
        **kwargs: The arguments of `keras.Layer`, such as `name`.

    Raises:
        DataprepError: `output_dim`, the initializer or the combiner is not supported.

    Example:
        >>> import numpy as np
        >>> from trainer.layers import Embedding
        >>> ids = np.array([[7, 2**62, 0], [7, 0, 0]])
        >>> Embedding(4)(ids).shape
        TensorShape([2, 3, 4])
        >>> Embedding(1, embeddings_initializer="ones", mask_zero=True, combiner="sum")(ids).numpy()
        array([[2.], [1.]], dtype=float32)
    """

    def __init__(
        self,
        output_dim: int,
        *,
        embeddings_initializer: str | dict | keras.Initializer = "uniform",
        mask_zero: bool = False,
        combiner: str | None = None,
        seed: int | None = None,
        input_dim: int | None = None,
        input_length: int | None = None,
        **kwargs: Any,
    ) -> None:
        check_integer("Embedding's output_dim", output_dim, least=1)
        if combiner not in (None, *COMBINERS):
            raise DataprepError(
                f"Embedding's combiner must be None or one of {', '.join(COMBINERS)}, "
                f"not {combiner!r}."
            )
        super().__init__(**{**kwargs, "autocast": False})
        self.output_dim = int(output_dim)
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        self.mask_zero = mask_zero
        self.combiner = combiner
        self.seed = seed
        self.supports_masking = True
        # Keras would take a plain list of IDs apart, and round NumPy's float64 ones.
        pass_inputs_unconverted(self)
        self._draw = distribution(self.embeddings_initializer, self.output_dim)
        self.table = Table([_UNWRITTEN] * self.output_dim, shard_devices())
        # As attributes of the layer, the shards are part of a SavedModel.
        for index, shard in enumerate(self.table.shards):
            setattr(self, f"_shard_{index}", shard)

        if seed is None:
            seed = self.embeddings_initializer.get_config().get("seed")
        self.row_seed = self.add_weight(
            name="row_seed",
            shape=(),
            dtype="int64",
            initializer=keras.initializers.Constant(
                seed if isinstance(seed, int) else random.getrandbits(31)
            ),
            trainable=False,
        )
        # Stands for the rows among the trainable weights, and stays zero. With it a model of
        # embeddings alone has something to optimize, and we notice a loop that would skip them.
        self.anchor = self.add_weight(name="anchor", shape=(), initializer="zeros", autocast=False)
        self.built = True

    @property
    def row_count(self) -> int:
        """The number of IDs that have been trained."""
        return sum(self.table.sizes())

    def call(self, ids: Ids, training: bool = False) -> tf.Tensor | tf.RaggedTensor:
        def embed(flat: tf.Tensor) -> tf.Tensor:
            return self._embed(flat, training)

        ids = _as_int64(ids, self.name)
        if self.combiner:
            output = self._combine(ids, embed)
        elif isinstance(ids, tf.SparseTensor):
            shape = tf.concat([ids.dense_shape, [self.output_dim]], 0)
            output = tf.scatter_nd(ids.indices, embed(ids.values), shape)
        elif isinstance(ids, tf.RaggedTensor):
            output = ids.with_flat_values(self._embed_dense(ids.flat_values, embed))
        else:
            output = self._embed_dense(ids, embed)
        if isinstance(output, tf.Tensor) and ids.shape.rank is not None:
            output.set_shape(self.compute_output_shape(ids.shape))
        return tf.cast(output, self.compute_dtype)

    def fill_unwritten(self, ids: tf.Tensor, rows: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """Give first values to those of `rows` whose IDs the table doesn't hold yet."""
        places = tf.where(tf.equal(rows[:, 0], _UNWRITTEN))
        first = self._draw(uniform_rows(tf.gather_nd(ids, places), seed, self.output_dim))
        return tf.tensor_scatter_nd_update(rows, places, first)

    def _embed(self, ids: tf.Tensor, training: bool) -> tf.Tensor:
        distinct, places = tf.unique(ids)
        seed = tf.convert_to_tensor(self.row_seed)
        rows = self.fill_unwritten(distinct, self.table.read(distinct), seed)
        lookups = current_lookups.get()
        if self.trainable and lookups:
            if lookups.graph is not tf.compat.v1.get_default_graph():
                raise DataprepError(
                    f"Embedding {self.name!r} is called inside a tf.function, tf.cond or loop of "
                    "the model's own, where its rows would get no gradient. Call it outside."
                )
            lookups.tape.watch(rows)
            lookups.reads.append((self, distinct, rows))
        elif self.trainable and training:
            rows = self._refuse_gradient(rows)
        return tf.gather(rows, places)

    def _refuse_gradient(self, rows: tf.Tensor) -> tf.Tensor:
        def backward(_: tf.Tensor) -> None:
            raise DataprepError(
                f"The rows of Embedding {self.name!r} aren't Keras variables, so model.fit and a "
                "model's own train_step would leave them untrained. Train it with `dataprep "
                "train`, trainer.train or trainer.Estimator, or freeze it with trainable=False."
            )

        guard = tf.custom_gradient(lambda rows, anchor: (tf.identity(rows), backward))
        return guard(rows, tf.convert_to_tensor(self.anchor))

    def _embed_dense(self, ids: tf.Tensor, embed: Callable) -> tf.Tensor:
        shape = tf.concat([tf.shape(ids), [self.output_dim]], 0)
        return tf.reshape(embed(tf.reshape(ids, [-1])), shape)

    def _combine(self, ids: Ids, embed: Callable) -> tf.Tensor | tf.RaggedTensor:
        if isinstance(ids, tf.RaggedTensor) and ids.shape.rank > 2:
            return ids.with_values(self._combine(ids.values, embed))
        flat, bags, outer = _bags(ids)
        if self.mask_zero:
            kept = tf.where(tf.not_equal(flat, 0))
            flat, bags = tf.gather_nd(flat, kept), tf.gather_nd(bags, kept)
        count = tf.reduce_prod(outer)
        output = tf.math.unsorted_segment_sum(embed(flat), bags, count)
        if self.combiner != "sum":
            sizes = tf.math.unsorted_segment_sum(tf.ones_like(bags, tf.float32), bags, count)
            sizes = tf.expand_dims(tf.maximum(sizes, 1.0), 1)
            output /= sizes if self.combiner == "mean" else tf.sqrt(sizes)
        output = tf.reshape(output, tf.concat([outer, [self.output_dim]], 0))
        return tf.ensure_shape(output, self.compute_output_shape(ids.shape))

    def compute_mask(self, ids: Ids, mask: Any = None) -> Any:
        if not self.mask_zero or self.combiner:
            return None
        if isinstance(ids, keras.KerasTensor):
            return keras.KerasTensor(ids.shape, dtype="bool")
        ids = _as_int64(ids, self.name)
        if isinstance(ids, tf.SparseTensor):
            ids = tf.sparse.to_dense(tf.sparse.reorder(ids))
        return tf.not_equal(ids, 0)

    def compute_output_shape(self, ids_shape: Iterable[int | None]) -> tuple:
        shape = tuple(ids_shape)
        return (*(shape[:-1] if self.combiner and len(shape) > 1 else shape), self.output_dim)

    def compute_output_spec(self, ids: Ids, training: bool = False) -> keras.KerasTensor:
        shape = self.compute_output_shape(ids.shape)
        ragged = bool(getattr(ids, "ragged", False)) and len(shape) > 2
        return keras.KerasTensor(shape, dtype=self.compute_dtype, ragged=ragged)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "output_dim": self.output_dim,
            "embeddings_initializer": keras.initializers.serialize(self.embeddings_initializer),
            "mask_zero": self.mask_zero,
            "combiner": self.combiner,
            "seed": self.seed,
        }

    def save_own_variables(self, store: Any) -> None:
        count = 0
        for count, (ids, rows) in enumerate(self.table.chunks(), 1):
            store[f"ids_{count}"], store[f"rows_{count}"] = ids, rows
        store["version"], store["chunks"] = np.int64(FORMAT_VERSION), np.int64(count)
        store["row_seed"] = self.row_seed

    def load_own_variables(self, store: Any) -> None:
        check_version(f"Embedding {self.name!r}", int(store["version"]), FORMAT_VERSION)
        self.row_seed.assign(store["row_seed"])
        self.table.clear()
        for number in range(1, int(store["chunks"]) + 1):
            rows = store[f"rows_{number}"]
            if rows.shape[1] != self.output_dim:
                raise DataprepError(
                    f"Embedding {self.name!r} has output_dim={self.output_dim}, but the saved rows "
                    f"have {rows.shape[1]} values. Load them into the model that wrote them."
                )
            self.table.write(store[f"ids_{number}"], rows)


def _as_int64(ids: Ids, layer: str) -> Ids:
    if isinstance(ids, tf.SparseTensor):
        return ids.with_values(_as_int64(ids.values, layer))
    if isinstance(ids, tf.RaggedTensor):
        return ids.with_flat_values(_as_int64(ids.flat_values, layer))
    ids = tf.convert_to_tensor(ids)
    if ids.dtype.is_integer:
        return tf.cast(ids, tf.int64)
    if not ids.dtype.is_floating:
        raise DataprepError(
            f"Embedding {layer!r} takes integer IDs, not {ids.dtype.name}. Hash text first, as in "
            "tf.strings.to_hash_bucket_fast(text, 2**63 - 1)."
        )
    # keras.Input is float32 unless told otherwise, which would silently merge large IDs.
    limit = 2 ** {tf.float64: 53, tf.float32: 24, tf.float16: 11}.get(ids.dtype, 8)
    exact = tf.reduce_all((tf.abs(ids) < limit) & tf.equal(ids, tf.floor(ids)))
    message = (
        f"Embedding {layer!r} got {ids.dtype.name} IDs that aren't whole numbers below {limit}, so "
        'they may have been rounded. Keep IDs integers: keras.Input(..., dtype="int64").'
    )
    with tf.control_dependencies([tf.debugging.Assert(exact, [message])]):
        return tf.cast(ids, tf.int64)


def _bags(ids: Ids) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Return the flattened IDs, the output row of each, and the output's outer shape.

    With one axis only, that axis is the batch, and each ID is a bag of its own.
    """
    if isinstance(ids, tf.RaggedTensor):
        return ids.values, tf.cast(ids.value_rowids(), tf.int64), tf.stack([ids.nrows(tf.int64)])
    if isinstance(ids, tf.SparseTensor):
        if ids.shape.rank == 1:
            return ids.values, ids.indices[:, 0], ids.dense_shape
        outer = ids.dense_shape[:-1]
        strides = tf.math.cumprod(outer, exclusive=True, reverse=True)
        return ids.values, tf.reduce_sum(ids.indices[:, :-1] * strides, 1), outer
    shape = tf.shape(ids, tf.int64)
    numbers = tf.range(tf.size(ids, tf.int64))
    if ids.shape.rank <= 1:
        return tf.reshape(ids, [-1]), numbers, shape
    return tf.reshape(ids, [-1]), numbers // tf.maximum(shape[-1], 1), shape[:-1]
