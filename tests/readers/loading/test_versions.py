"""A PyTorch loader whose dataset is updated and overwritten under it, and which is killed."""

import json
import signal
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataprep

pytestmark = [pytest.mark.slow, pytest.mark.system, pytest.mark.timeout(600)]

# Version N holds five of the ten files, from number N - 1 on. The loop saves its state with
# the ids that it has had, as a checkpoint does.
LOOP = """
import json, os, pathlib, signal, sys
import torch
import dataprep
from readers.torch import TaskDataset

def commit(number):
    mode = {"overwrite" if number == 5 else "update": True}
    files = [f"{n}.parquet" for n in range(number - 1, number + 4)]
    dataprep.convert(files, sys.argv[1], records_per_file=40, workers=1, **mode)

saved = pathlib.Path("saved.json")
if not saved.exists():
    commit(1)
dataset = TaskDataset(sys.argv[1], decode=True, shuffle=True, shuffle_window=16, records_per_task=4)
loader = torch.utils.data.DataLoader(dataset, batch_size=10, num_workers=2)
ids = [[], []]
if saved.exists():
    state, ids = json.loads(saved.read_text())
    dataset.load_state_dict(state)
for epoch in range(dataset.epoch, 2):
    dataset.set_epoch(epoch)
    for batch in dataset.track(loader):
        ids[epoch] += batch["id"].tolist()
        saved.write_text(json.dumps([dataset.state_dict(), ids]))
        step = sum(map(len, ids)) // 10
        if number := {1: 2, 4: 3, 9: 4, 11: 5}.get(step):
            commit(number)
        if step == 7:
            os.killpg(0, signal.SIGKILL)
"""


@pytest.mark.parametrize("store", ["disk", "s3"])
def test_a_loader_counts_each_record_of_its_own_version_once(tmp_path, store, request):
    dataset = f"{request.getfixturevalue('s3') if store == 's3' else tmp_path}/dataset"
    for number in range(10):
        ids = range(40 * number, 40 * number + 40)
        pq.write_table(pa.table({"id": ids}), tmp_path / f"{number}.parquet")
    for code, versions in ((-signal.SIGKILL, 3), (0, 5)):
        command = [sys.executable, "-c", LOOP, dataset]
        done = subprocess.run(command, cwd=tmp_path, start_new_session=True, timeout=280)
        assert (done.returncode, len(dataprep.versions(dataset).versions)) == (code, versions)
    _, epochs = json.loads((tmp_path / "saved.json").read_text())
    assert list(map(sorted, epochs)) == [list(range(200))] * 2
