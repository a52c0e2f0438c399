"""One worker of a plain `strategy.run` loop under `MultiWorkerMirroredStrategy`.

It trains model.py on table.csv, which it holds in memory, and reports each epoch to the model
file's callback. The batches come straight from `tf.data`, as a distributed dataset is slower.
"""

import runpy
import sys

import numpy as np
import tensorflow as tf

epochs, batch_size = map(int, sys.argv[1:])
strategy = tf.distribute.MultiWorkerMirroredStrategy()
rank, workers = strategy.cluster_resolver.task_id, strategy.num_replicas_in_sync
model_file = runpy.run_path("model.py")
with strategy.scope():
    model, labels = model_file["custom_model"](), model_file["Labels"]()
    model.optimizer.build(model.trainable_variables)
table = np.loadtxt("table.csv", np.float32, delimiter=",", skiprows=1)[rank::workers]
rows = tf.data.Dataset.from_tensor_slices((table[:, :1], table[:, 1:]))
options = tf.data.Options()
options.autotune.enabled = False  # Its thread can hold up the end of an epoch.
batches = rows.shuffle(len(table)).batch(batch_size // workers).prefetch(4).with_options(options)


def replica_step(x, y):
    with tf.GradientTape() as tape:
        predictions = model(x, training=True)
        loss = tf.reduce_sum(tf.square(predictions - y)) / batch_size
    model.optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    labels.update_state(y, predictions)


step = tf.function(lambda batch: strategy.run(replica_step, batch))
(clock,) = model_file["callbacks"]()
for epoch in range(epochs):
    labels.reset_state()
    clock.on_epoch_begin(epoch, {})
    for batch in batches:
        step(batch)
    logs = {"labels": float(labels.result())}
    if rank == 0:
        clock.on_epoch_end(epoch, logs)
