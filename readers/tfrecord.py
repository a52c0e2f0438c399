"""Writes TFRecord files one at a time, without TensorFlow."""

from readers.formats.tfrecord import TFRecordWriter as Writer

__all__ = ["Writer"]
