"""Decodes the features that Examples store as bytes: exact numbers, raw arrays and images."""

from __future__ import annotations

import math

import keras
import numpy as np
import tensorflow as tf

from readers.schema import RAW_DTYPES, Feature
from trainer.data.batches import Tensors
from trainer.data.exif import upright

_EXACT = {"double": tf.float64, "uint64": tf.uint64}
_CHANNELS = (1, 3, 4)


def kind_of(feature: Feature) -> str | None:
    """Return what a feature holds, however it is stored: "int64", "float" or "bytes"."""
    if feature.raw or (feature.kind == "bytes" and feature.dtype in _EXACT):
        return "float" if np.dtype(RAW_DTYPES[feature.dtype or ""]).kind == "f" else "int64"
    return feature.kind


def model_dtype(feature: Feature) -> tf.DType:
    """Return the type of a feature's tensor for a model that declares no input types."""
    if feature.kind == "bytes" and feature.dtype in _EXACT:
        return _EXACT[feature.dtype] if feature.fixed or feature.raw else tf.string
    return {"int64": tf.int64, "bytes": tf.string}.get(kind_of(feature) or "", tf.float32)


def numbers(stored: Tensors, feature: Feature) -> Tensors:
    """Decode a parsed batch of a feature whose bytes stand for numbers. Others pass unchanged.

    A raw array whose size varies becomes a flat ragged list, as an array in the default layout is.
    """
    if not feature.raw:
        is_exact = feature.kind == "bytes" and feature.dtype in _EXACT and feature.fixed
        if not is_exact:
            return stored
        return _viewed(tf.io.decode_raw(stored, tf.uint8, fixed_length=8), model_dtype(feature))
    dtype = (
        tf.uint8
        if feature.dtype == "bool"
        else tf.as_dtype(np.dtype(RAW_DTYPES[feature.dtype or ""]))
    )
    if feature.fixed:
        size = math.prod(feature.block) * dtype.size
        data = tf.io.decode_raw(stored, tf.uint8, fixed_length=size)
        return _viewed(tf.reshape(data, [-1, *feature.block, dtype.size]), dtype)
    data = tf.io.decode_raw(tf.strings.reduce_join(stored), tf.uint8)
    lengths = tf.cast(tf.strings.length(stored), tf.int64) // dtype.size
    values = _viewed(tf.reshape(data, [-1, dtype.size]), dtype)
    return tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)


def with_rests(floats: Tensors, rests: tf.Tensor) -> Tensors:
    """Return a parsed batch of float32s as the float64s that they and their rests stand for.

    `readers.examples.rests` has the layout. A record without a rest has an empty one.
    """
    is_ragged = isinstance(floats, tf.RaggedTensor)
    flat = floats.values if is_ragged else tf.reshape(floats, [-1])
    sizes = tf.cast(tf.strings.length(rests), tf.int64)
    each = math.prod(floats.shape[1:]) if not is_ragged else 0
    counts = tf.cast(floats.row_lengths(), tf.int64) if is_ragged else tf.ones_like(sizes) * each
    fits = tf.equal(sizes, 4 * counts) | tf.equal(sizes, 8 * counts)
    data = tf.strings.reduce_join(tf.where(fits, rests, b"")) + bytes(8)
    words = tf.cast(tf.io.decode_raw(data, tf.int32), tf.int64)
    widths = tf.repeat(tf.cast(fits, tf.int64) * sizes // tf.maximum(4 * counts, 1), counts)
    places = tf.cumsum(widths, exclusive=True)
    low, high = tf.gather(words, places), tf.gather(words, places + 1)
    rounded = _widened_bits(flat)
    near = rounded + (low - rounded + 2**31) % 2**32 - 2**31
    bits = tf.where(widths == 2, high * 2**32 + low % 2**32, tf.where(widths == 1, near, rounded))
    exact = tf.bitcast(bits, tf.float64)
    exact = tf.where(
        (tf.cast(exact, tf.float32) == flat) | tf.math.is_nan(flat) | (tf.abs(flat) < 2.0**-125),
        exact,
        tf.bitcast(rounded, tf.float64),
    )
    if is_ragged:
        return floats.with_values(exact)
    return tf.reshape(exact, [-1, *floats.shape[1:]])


def _widened_bits(floats: tf.Tensor) -> tf.Tensor:
    """Return the bits of float32s as float64s. A plain cast would flush subnormals to zero."""
    bits = tf.cast(tf.bitcast(floats, tf.int32), tf.int64)
    size = bits % 2**31
    small = tf.cast(size, tf.float64) * tf.constant(2.0**-149, tf.float64)
    wide = tf.where(size < 2**23, tf.where(bits < 0, -small, small), tf.cast(floats, tf.float64))
    return tf.bitcast(wide, tf.int64)


def _viewed(data: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Reinterpret the bytes along the last axis of `data` as numbers of `dtype`."""
    return tf.bitcast(data if dtype.size > 1 else data[..., 0], dtype)


def may_be_image(feature: Feature) -> bool:
    return kind_of(feature) == "bytes" and feature.shape == () and feature.dtype != "string"


def takes_images(target: keras.KerasTensor) -> bool:
    """Return True if a `keras.Input` has the shape (height, width), with or without channels."""
    shape = target.shape[1:]
    return target.dtype != "string" and (
        len(shape) == 2 or (len(shape) == 3 and shape[2] in _CHANNELS)
    )


def decode_image(data: tf.Tensor | bytes, target: keras.KerasTensor) -> tf.Tensor:
    """Decode an image file into pixels from 0 to 255, in the shape of the input `target`.

    A JPEG is turned as its EXIF says. The image is then resized as Keras's
    `image_dataset_from_directory` would resize it.
    """
    height, width, *channels = target.shape[1:]
    pixels = tf.io.decode_image(data, channels[0] if channels else 1, expand_animations=False)
    pixels = upright(pixels, tf.convert_to_tensor(data))
    if height or width:
        pixels = tf.image.resize(
            pixels, [height or tf.shape(pixels)[0], width or tf.shape(pixels)[1]]
        )
        pixels = pixels if tf.as_dtype(target.dtype).is_floating else tf.round(pixels)
    return tf.cast(pixels if channels else pixels[..., 0], target.dtype)


def decode_images(files: tf.Tensor, target: keras.KerasTensor) -> tf.Tensor:
    decode = tf.autograph.experimental.do_not_convert(lambda data: decode_image(data, target))
    spec = tf.TensorSpec(target.shape[1:], target.dtype)
    return tf.ensure_shape(tf.map_fn(decode, files, fn_output_signature=spec), target.shape)
