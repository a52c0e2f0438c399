"""Writes single TFRecord files without TensorFlow. `readers.open_reader` reads them."""

from readers.formats.tfrecord import TFRecordWriter as Writer

__all__ = ["Writer"]
