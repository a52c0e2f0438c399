"""Which version of its data a run resumes on, judged from its checkpoint and card alone."""

import pyarrow as pa
import pytest

import dataprep
from readers import open_reader
from readers.errors import PrunedError
from trainer.store.card import UNCHECKED, Card
from trainer.store.checkpoints import CheckpointStore
from trainer.store.versions import describe_versions, resumed_data


def write(dataset, value, **options):
    dataprep.convert(pa.table({"x": [value]}), dataset, workers=1, overwrite=True, **options)
    return open_reader(dataset)


def interrupt(run, data, eval_data, **card):
    """Leave what a run that was killed in its first epoch leaves."""
    identity = describe_versions(data, eval_data, epochs=2)
    state = {"identity": identity, "progress": {"stopped": False, "epoch": 0}}
    with (store := CheckpointStore(run)).locked():
        store.save(1, state, lambda folder: None)
    Card(is_finished=False, **card).write(run)
    return str(run)


def test_evaluation_data_moves_to_another_version_only_if_that_is_named(tmp_path):
    data, held = write(tmp_path / "data", 1), tmp_path / "held"
    run = interrupt(tmp_path / "run", data, write(held, 2))
    assert resumed_data(run, data, write(held, 3))[1].versions == [1]
    with pytest.raises(PrunedError, match=r"evaluation data. Version 1 .*--eval-data DATASET@"):
        resumed_data(run, data, write(held, 4, keep_days=0))
    assert resumed_data(run, data, open_reader(f"{held}@3"))[1].versions == [3]


@pytest.mark.parametrize(
    ("rejection", "remedy"),
    [(None, "--continue-from with a checkpoint in .*checkpoints"), (UNCHECKED, "another --output")],
)
def test_the_remedy_for_pruned_data_is_not_itself_refused(tmp_path, rejection, remedy):
    run = interrupt(tmp_path / "run", write(tmp_path / "data", 1), None, rejection=rejection)
    with pytest.raises(PrunedError, match=rf"{remedy}\.$"):
        resumed_data(run, write(tmp_path / "data", 2, keep_days=0), None)
