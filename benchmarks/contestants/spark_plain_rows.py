"""A plain Spark job: a DataFrame's rows in Python, and an Example for each."""

import os
import sys

from pyspark.sql import SparkSession

parquet, out = sys.argv[1:]


def convert(number, rows):
    import tensorflow as tf

    with tf.io.TFRecordWriter(f"{out}/{number}.tfrecord") as writer:
        for row in rows:
            example = tf.train.Example()
            features = example.features.feature
            for name, value in zip(names, row, strict=True):
                if isinstance(value, str):
                    features[name].bytes_list.value.append(value.encode())
                elif isinstance(value, int):
                    features[name].int64_list.value.append(value)
                elif value is not None:
                    features[name].float_list.value.append(value)
            writer.write(example.SerializeToString())
    return []


os.mkdir(out)
with SparkSession.builder.getOrCreate() as spark:
    frame = spark.read.parquet(parquet)
    names = frame.columns
    frame.rdd.mapPartitionsWithIndex(convert).collect()
