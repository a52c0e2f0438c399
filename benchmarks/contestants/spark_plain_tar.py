"""A plain Spark job: names in an RDD, each partition scans the tar, an Example per file."""

import os
import sys
import tarfile

from pyspark import SparkContext

tar, out = sys.argv[1:]


def convert(number, names):
    import tensorflow as tf

    wanted = set(names)
    with tarfile.open(tar) as archive, tf.io.TFRecordWriter(f"{out}/{number}.tfrecord") as writer:
        for member in archive:
            if member.name in wanted:
                example = tf.train.Example()
                features = example.features.feature
                features["name"].bytes_list.value.append(member.name.encode())
                features["data"].bytes_list.value.append(archive.extractfile(member).read())
                features["label"].int64_list.value.append(int(member.name.split("/")[-2]))
                writer.write(example.SerializeToString())
    return []


os.mkdir(out)
with SparkContext() as context, tarfile.open(tar) as archive:
    context.parallelize(archive.getnames(), 2).mapPartitionsWithIndex(convert).collect()
