"""A model file's `custom_data_reader`, opened as the trainer opens it."""

import functools

import pyarrow as pa
import pytest

import dataprep
from dataprep.runtime.userfile import Bundle
from readers.errors import DataprepError
from trainer.compat.custom import open_custom
from trainer.data.sources import open_for_scoring, open_for_training

OWN_READER = """
from trainer.compat.readers import RecordIODataReader

class Own(RecordIODataReader):
    def read_records(self, task):
        return super().read_records(task)

def custom_data_reader(data_origin, **options):
    return Own(data_dir=data_origin)
"""


def test_a_subclassed_reader_keeps_a_datasets_splits_apart(tmp_path):
    (model := tmp_path / "model.py").write_text(OWN_READER)
    data, rows = tmp_path / "data", pa.table({"x": range(40)})
    made = dataprep.convert(rows, data, split="train=0.5,val=0.5", split_key="x", workers=1)
    opener = functools.partial(open_custom, Bundle.of(model), options={})

    reader, held_out = open_for_training(data, opener)
    assert sum(count for _, count in reader.create_shards().values()) == made.splits["train"] < 40
    assert held_out == str(data / "val")
    with pytest.raises(DataprepError, match="must not be mixed"):
        open_for_scoring(data, opener)
    both = open_for_scoring(data, functools.partial(opener, options={"split": "all"}))
    assert sum(count for _, count in both.create_shards().values()) == 40
