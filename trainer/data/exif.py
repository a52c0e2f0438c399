"""Turns a decoded JPEG as its EXIF orientation says, which TensorFlow's decoders ignore.

Only graph operations are used, so that an exported model turns pictures as its training did.
"""

from __future__ import annotations

import tensorflow as tf

# EXIF is one of the first segments, and a segment takes at most 64 KiB.
_HEAD_BYTES = 1 << 18
_APP0, _APP1, _COMMENT = 0xFFE0, 0xFFE1, 0xFFFE
_ORIENTATION_TAG, _ENTRY_BYTES = 0x0112, 12


def upright(pixels: tf.Tensor, file: tf.Tensor) -> tf.Tensor:
    """Turn and mirror the (height, width, channels) `pixels` that were decoded from `file`."""
    is_jpeg = tf.strings.substr(file, 0, 2) == b"\xff\xd8"
    orientation = tf.cond(is_jpeg, lambda: _orientation(file), lambda: tf.constant(1))

    def turned() -> tf.Tensor:
        swapped = tf.cond(orientation > 4, lambda: tf.transpose(pixels, [1, 0, 2]), lambda: pixels)
        flips = tf.constant([[False, False], [False, True], [True, True], [True, False]])
        return tf.reverse(swapped, tf.where(flips[(orientation - 1) % 4])[:, 0])

    result = tf.cond((orientation > 1) & (orientation <= 8), turned, lambda: pixels)
    return tf.ensure_shape(result, [None, None, pixels.shape[-1]])


def _orientation(file: tf.Tensor) -> tf.Tensor:
    """Return a JPEG's orientation. It is outside 2 to 8 if there is nothing to turn."""
    head = tf.strings.substr(file, 0, _HEAD_BYTES)
    data = tf.io.decode_raw(head, tf.uint8)
    last = tf.size(data) - 1

    def short(at: tf.Tensor, is_little: tf.Tensor | bool = False) -> tf.Tensor:
        a, b = (
            tf.cast(tf.gather(data, tf.clip_by_value(at + n, 0, last)), tf.int32) for n in (0, 1)
        )
        return tf.where(is_little, b * 256 + a, a * 256 + b)

    def is_exif(at: tf.Tensor) -> tf.Tensor:
        name = tf.strings.substr(head, tf.minimum(at + 4, last), 6)
        return (short(at) == _APP1) & (name == b"Exif\0\0")

    def is_other_segment(at: tf.Tensor) -> tf.Tensor:
        return (at < last) & (short(at) >= _APP0) & (short(at) <= _COMMENT) & ~is_exif(at)

    (at,) = tf.while_loop(is_other_segment, lambda at: [at + 2 + short(at + 2)], [tf.constant(2)])

    def from_tiff() -> tf.Tensor:
        tiff = at + 10
        is_little = short(tiff) == 0x4949
        # The table's offset has four bytes, of which only the lower two can be used in a segment.
        table = tiff + short(tiff + tf.where(is_little, 4, 6), is_little)
        entries = table + 2 + _ENTRY_BYTES * tf.range(short(table, is_little))
        is_wanted = short(entries, is_little) == _ORIENTATION_TAG
        # A value of four bytes has its number in one half, and zeros in the other.
        halves = tf.maximum(short(entries + 8, is_little), short(entries + 10, is_little))
        values = tf.where(short(entries + 2, is_little) == 4, halves, short(entries + 8, is_little))
        return tf.reduce_max(tf.where(is_wanted, values, 0))

    return tf.cond(is_exif(at), from_tiff, lambda: tf.constant(1))
