"""A two-worker run whose dataset is updated and overwritten under it, and which is killed."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataprep
import trainer
from readers.errors import DataprepError
from tests import commands
from tests.trainer.runs import COUNTING, IDS, KEPT, SMALL_WINDOWS, X, Y, flags, plan_faults, stored

pytestmark = [pytest.mark.slow, pytest.mark.system, pytest.mark.timeout(900)]

# Version N holds five of the ten files, from number N - 1 on.
COMMIT = """
import dataprep

def commit(number, tables, dataset):
    mode = {"overwrite" if number == 5 else "update": True}
    files = [f"{tables}/{n}.parquet" for n in range(number - 1, number + 4)]
    dataprep.convert(files, dataset, records_per_file=10, workers=1, **mode)
"""
COMMITTING = """
class Commits(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        number = {1: 2, 3: 3, 8: 4, 9: 5}.get(int(self.model.optimizer.iterations))
        is_chief = json.loads(os.environ["TF_CONFIG"])["task"]["index"] == 0
        if number and is_chief and len(dataprep.versions(DATASET).versions) < number:
            commit(number, TABLES, DATASET)

def callbacks():
    return [Commits(), Faults()]
"""


@pytest.mark.parametrize("store", ["disk", "s3"])
def test_a_run_counts_each_record_of_its_own_version_once(tmp_path, store, request):
    top = request.getfixturevalue("s3") if store == "s3" else tmp_path
    tables, dataset, run = tmp_path / "tables", f"{top}/dataset", tmp_path / "run"
    tables.mkdir()
    rows = pa.table({"id": IDS, "x": pa.array(list(X)), "y": Y})
    for number in range(10):
        pq.write_table(rows.slice(10 * number, 10), tables / f"{number}.parquet")
    exec(COMMIT, scope := {})
    scope["commit"](1, tables, dataset)
    places = f"TABLES, DATASET = {str(tables)!r}, {dataset!r}\n"
    (model := tmp_path / "model.py").write_text(COUNTING.read_text() + COMMIT + places + COMMITTING)
    options = SMALL_WINDOWS | {"epochs": 3, "checkpoint_steps": 2, "workers": 2}
    options["model_params"] = plan_faults(tmp_path / "faults", "5-0-job")
    command = ["train", *flags(model=model, data=dataset, output=run, **options)]

    assert commands.run(*command, timeout=400).returncode < 0
    assert len(dataprep.versions(dataset).versions) == 3
    result = commands.succeed(*command, timeout=400)
    assert len(dataprep.versions(dataset).versions) == 5

    own = KEPT & (IDS < 50)
    assert result["resumed_from_step"] and result["records"] == 3 * own.sum()
    for counts in (array for array in stored(run) if array.shape == IDS.shape):
        np.testing.assert_array_equal(counts, 3 * own)
    assert json.loads((run / "model.json").read_text())["origin"][0]["version"] == 1
    with pytest.raises(DataprepError, match=r"has finished.*--continue-from.*dataset@1") as caught:
        trainer.train(model, dataset, run, **options)
    assert caught.value.kind == "changed"
    (run / "model.keras").unlink()  # As if it had been killed before its export.
    dataprep.versions(dataset, prune=True, keep_days=0)
    with pytest.raises(DataprepError, match=r"can't be resumed. Version 1 .* was pruned"):
        trainer.train(model, dataset, run, **options)
