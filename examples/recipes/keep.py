"""Keeps a dataset's records that have one of some labels. See docs/recipes.md."""

import pyarrow as pa
import pyarrow.compute as pc


def prepare_batch(batch, labels):
    return batch.filter(pc.is_in(batch["label"], pa.array(labels)))
