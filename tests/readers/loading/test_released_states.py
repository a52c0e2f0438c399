"""States that releases saved in the middle of an epoch, with the records that they had left."""

import itertools
import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataprep
from readers import DataprepError
from tests.readers.numbered import Numbered

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[2] / "fixtures"
CASES = {
    f"{name}{suffix}": case
    for file, suffix in (("torch-state-v2.json", ""), ("torch-state-v3.json", ", version 3"))
    for name, case in json.loads((FIXTURES / file).read_text()).items()
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    rows = {"id": range(800), "data": [random.Random(n).randbytes(50_000) for n in range(800)]}
    pq.write_table(pa.table(rows), folder / "t.parquet")
    dataprep.convert(folder / "t.parquet", data := folder / "data", records_per_file=300, workers=1)
    return {"dataset": data, "datasets": [data, data], "numbered": [Numbered(20), Numbered(15, 25)]}


def resume(sources, case, state, rank, world_size):
    from readers.torch import TaskDataset

    decode = case["source"] != "numbered"
    dataset = TaskDataset(
        sources[case["source"]],
        decode=decode,
        transform=lambda record: int(record["id"] if decode else record),
        rank=rank,
        world_size=world_size,
        **case["options"],
    )
    dataset.load_state_dict(json.loads(json.dumps(state)))
    return dataset


@pytest.mark.parametrize("name", CASES)
def test_the_epoch_ends_as_it_would_have_even_if_it_is_stopped_again(sources, name):
    case = CASES[name]
    for rank, left in case["left"].items():
        place = int(rank), case["world_size"]
        dataset = resume(sources, case, case["state"], *place)
        head = list(itertools.islice(dataset, 7))
        assert head + list(resume(sources, case, dataset.state_dict(), *place)) == left


@pytest.mark.parametrize("name", ["padded", "dropped", "store", "small window, version 3"])
def test_another_number_of_ranks_gets_the_records_that_were_left(sources, name):
    case = CASES[name]
    left = sorted(itertools.chain(*case["left"].values()))
    assert sorted(resume(sources, case, case["state"], 0, 1)) == left


def test_a_state_that_knew_only_its_own_rank_is_refused_on_another(sources):
    with pytest.raises(DataprepError, match="only rank 1 of 3"):
        resume(sources, CASES["kept"], CASES["kept"]["state"], 0, 3)
